// From times and values to pixels, and the ticks that label them.
"use strict";

const scales = (() => {
  const HOUR = DAY / 24;
  const TIME_STEPS = [1 / 3600, 1 / 360, 1 / 60, 1 / 12, 1 / 4, 1, 3, 6, 12, 24, 48, 168, 336, 504].map(
    (hours) => hours * HOUR,
  );
  const MONDAY = 4 * DAY;
  const LOGARITHMIC_FROM = 50;

  function linear([low, high], [start, end]) {
    return (value) => start + ((value - low) / (high - low)) * (end - start);
  }

  function multiples(step, low, high, offset = 0) {
    const [first, last] = [Math.ceil((low - offset) / step), Math.floor((high - offset) / step)];
    return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step + offset);
  }

  function roundStep(rough) {
    const power = 10 ** Math.floor(Math.log10(rough));
    return power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  }

  function monthTicks(low, high, count) {
    const monthOf = (time) => new Date(time).getUTCFullYear() * 12 + new Date(time).getUTCMonth();
    const needed = (monthOf(high) - monthOf(low)) / count;
    const step = [1, 2, 3, 6].find((each) => each >= needed) ?? 12 * Math.ceil(needed / 12);
    const times = multiples(step, monthOf(low), monthOf(high)).map((month) => Date.UTC(1970, month - 1970 * 12));
    return times.filter((time) => time >= low).map((time) => [time, format.month(time)]);
  }

  function timeTicks(low, high, count, wholeDays) {
    const step = TIME_STEPS.find((each) => (high - low) / each <= count && (!wholeDays || each >= DAY));
    if (!step) return monthTicks(low, high, count);
    const clock = step < HOUR / 60 ? (time) => new Date(time).toISOString().slice(11, 19) : format.clock;
    return multiples(step, low, high, MONDAY).map((time) => [time, time % DAY ? clock(time) : format.day(time)]);
  }

  function span(runs) {
    const [first, last] = [runs[0].time, runs.at(-1).time];
    return first === last ? [first - DAY, last + DAY] : [first, last];
  }

  function labelled(metric, values) {
    return format.ticks(metric, values).map((label, index) => [values[index], label]);
  }

  /** Widened to at least this share of its size, so that a flat series looks flat. */
  function padded(low, high, leastShare) {
    const least = leastShare * Math.max(Math.abs(low), Math.abs(high)) || 1;
    const pad = Math.max((least - (high - low)) / 2, 0.06 * (high - low));
    return [low >= 0 ? Math.max(0, low - pad) : low - pad, high + pad];
  }

  return {
    linear,
    padded,
    span,

    time(runs, pixels) {
      const domain = span(runs);
      const count = Math.max(2, (pixels[1] - pixels[0]) / 76);
      const dated = runs.find((run) => run.started)?.time ?? Infinity;
      const ticks = timeTicks(
        ...domain,
        count,
        runs.every((run) => run.started.length <= 10),
      );
      return {
        at: linear(domain, pixels),
        ticks: ticks.filter(([time]) => time >= dated || (runs.length === 1 && runs[0].started)),
      };
    },

    value(metric, least, most, pixels) {
      if (least > 0 && most / least > LOGARITHMIC_FROM) {
        const domain = [Math.log10(least) - 0.1, Math.log10(most) + 0.1];
        const at = linear(domain, pixels);
        const powers = multiples(Math.ceil((domain[1] - domain[0]) / 5), ...domain);
        return {
          at: (value) => at(Math.log10(Math.max(value, least / 2))),
          ticks: labelled(
            metric,
            powers.map((power) => 10 ** power),
          ),
          logarithmic: true,
        };
      }
      const { style } = metricNamed(metric);
      const [low, high] = padded(least, most, 0.1);
      const top = style === "percent" && most <= 1 ? Math.min(high, 1.005) : high;
      const step = Math.max(
        roundStep((top - low) / Math.max(5, Math.abs(pixels[1] - pixels[0]) / 24)),
        style === "count" ? 1 : 0,
      );
      return { at: linear([low, top], pixels), ticks: labelled(metric, multiples(step, low, top)) };
    },
  };
})();
