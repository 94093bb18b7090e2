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

  /** The number to show, and what follows it. */
  function inUnit(name, value) {
    const { unit, style } = metricNamed(name);
    if (style === "percent") return [100 * value, "%"];
    if (style === "ratio") return [value, "×"];
    const [factor, prefix] = style === "scaled" ? PREFIXES.find(([least]) => Math.abs(value) >= least) : [1, ""];
    return [value / (factor || 1), unit && `\u00a0${prefix}${unit}`];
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
      const [number, unit] = inUnit(metric, value);
      return (DIGITS[metricNamed(metric).style] ?? figure)(number) + unit;
    },

    /** Labels for an axis, with as many decimals as its finest tick needs. */
    ticks(metric, values) {
      const rounded = (number) => Number(number.toPrecision(6));
      const ticks = values.map((value) => inUnit(metric, value)).map(([number, unit]) => [rounded(number), unit]);
      const decimals = [0, 1, 2, 3].find((count) =>
        ticks.every(([number]) => Number.isInteger(rounded(number * 10 ** count))),
      );
      return ticks.map(
        ([number, unit]) => (decimals && number && number < 100 ? number.toFixed(decimals) : number) + unit,
      );
    },

    /** A ratio of new to old, as `format_ratio` writes it in reports. */
    change(ratio) {
      const factor = Math.max(ratio, 1 / ratio);
      if (ratio > 0 && factor >= 2)
        return `${factor < 10 ? factor.toFixed(1) : WHOLE.format(factor)}× ${ratio > 1 ? "higher" : "lower"}`;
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
