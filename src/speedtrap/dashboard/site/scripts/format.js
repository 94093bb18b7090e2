// Figures and dates as text. Times are in UTC, as they are in the store.
"use strict";

const DAY = 86_400_000;

const format = (() => {
  const PREFIXES = [
    [1e12, "T"],
    [1e9, "G"],
    [1e6, "M"],
    [1e3, "k"],
    [0, ""],
  ];
  const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
  const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

  function figure(value) {
    const size = Math.abs(value);
    if (size >= 100 || size === 0) return WHOLE.format(value);
    return size >= 0.001
      ? String(Number(value.toPrecision(3)).toFixed(2 - Math.floor(Math.log10(size))))
      : value.toExponential(2);
  }

  function inUnit(name, value, digits) {
    const { unit, style } = metricNamed(name);
    if (style === "percent") return `${digits(100 * value)}%`;
    if (style === "ratio") return `${digits(value)}×`;
    const [factor, prefix] = style === "scaled" ? PREFIXES.find(([least]) => Math.abs(value) >= least) : [1, ""];
    return `${digits(value / (factor || 1))}\u00a0${prefix}${unit}`.trim();
  }

  const DIGITS = {
    percent: (value) => value.toFixed(value > 99 && value < 100 ? 1 : 0),
    ratio: (value) => (value > 0 && value < 0.01 ? value.toPrecision(2) : value.toFixed(2)),
    count: (value) => WHOLE.format(value),
  };

  return {
    count: (value) => WHOLE.format(value),
    plural: (count, noun) => `${WHOLE.format(count)} ${noun}${count === 1 ? "" : "s"}`,
    capital: (text) => text.charAt(0).toUpperCase() + text.slice(1),
    label: (metric) => metricNamed(metric).label,

    value(metric, value) {
      if (value === null || value === undefined) return "–";
      return inUnit(metric, value, DIGITS[metricNamed(metric).style] ?? figure);
    },

    /** Labels for an axis, with as many decimals as its finest tick needs. */
    ticks(metric, values) {
      const shortest = (number) => String(Number(number.toPrecision(6)));
      const labels = values.map((value) => inUnit(metric, value, shortest));
      const decimals = Math.max(0, ...labels.map((label) => /\.(\d+)/.exec(label)?.[1].length ?? 0));
      const padded = (number) =>
        decimals <= 3 && number && number < 100 ? number.toFixed(decimals) : shortest(number);
      return values.map((value) => inUnit(metric, value, padded));
    },

    /** A ratio of new to old: a percentage while that is easy to read, then a factor. */
    change(ratio) {
      if (ratio >= 3) return `×${figure(ratio)}`;
      if (ratio > 0 && ratio <= 1 / 3) return `1/${figure(1 / ratio)}`;
      const percent = Math.abs(100 * (ratio - 1));
      return `${ratio < 1 ? "−" : "+"}${percent.toFixed(percent < 10 ? 1 : 0)}%`;
    },

    day(time) {
      const date = new Date(time);
      return `${date.getUTCDate()} ${MONTHS[date.getUTCMonth()]}`;
    },
    month: (time) => `${MONTHS[new Date(time).getUTCMonth()]} ${new Date(time).getUTCFullYear()}`,
    date: (time) => `${format.day(time)} ${new Date(time).getUTCFullYear()}`,
    clock: (time) => new Date(time).toISOString().slice(11, 16),
    isoDate: (time) => new Date(time).toISOString().slice(0, 10),

    runDate: (run) => (run.started ? format.date(run.time) : "undated"),
    runTime: (run) => format.runDate(run) + (run.started.length > 10 ? `, ${format.clock(run.time)} UTC` : ""),
    commit: (hash) => hash.slice(0, 10),

    /** One word of a shell command. */
    quoted: (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`),
  };
})();
