// One metric over time, for several lines. Beyond what marks.js needs, a line has a `label` and a `colour`.
"use strict";

const chart = (() => {
  const MARGIN = { top: 14, right: 12, bottom: 24 };
  const FAILURE_LANE = 14;
  const CHARACTER_WIDTH = 6.6;
  const WIDEST_BAR = 22;
  const DASHES = [undefined, "6 3", "2 3", "8 3 2 3"];

  function axes(metric, x, y, frame) {
    const grid = y.ticks.map(([tick]) => `M${frame.left} ${Math.round(y.at(tick)) + 0.5}H${frame.right}`);
    const isRatio = metricNamed(metric).style === "ratio";
    const parity = isRatio && y.at(1) > frame.top && y.at(1) < frame.bottom;
    const clamp = (pixel, text) => Math.min(pixel, frame.width - (text.length * CHARACTER_WIDTH) / 2);
    return svg(
      "g.axes",
      svg("path.rule", { d: grid.join("") }),
      parity && svg("path.parity", { d: `M${frame.left} ${Math.round(y.at(1)) + 0.5}H${frame.right}` }),
      y.ticks.map(([tick, text]) => svg("text.value", { x: frame.left - 8, y: y.at(tick) + 4 }, text)),
      x.ticks.map(([time, text]) => svg("text.time", { x: clamp(x.at(time), text), y: frame.bottom + 18 }, text)),
      y.logarithmic && svg("text.aside", { x: frame.right, y: 9 }, "log scale"),
    );
  }

  function uprights(selector, runs, x, frame) {
    const d = runs.map((run) => `M${Math.round(x(run.time)) + 0.5} ${frame.top}V${frame.bottom}`).join("");
    return d && svg(selector, { d });
  }

  function lineMarks({ line, points }, x, y, frame) {
    const failures = points
      .filter((point) => point.failed)
      .map((point) => marks.cross(x(point.run.time), frame.bottom - 5));
    const changed = points.filter((point) => point.change && point.value !== null);
    const flags = points
      .filter((point) => point.hasNewCode)
      .map((point) => marks.flag(x(point.run.time), frame.top - 2));
    return svg(
      "g.series",
      { "data-label": line.label, style: { color: line.colour } },
      marks.bands(line, points, x, y),
      marks.trace(line, points, x, y, 3.75),
      changed.map((point) => marks.ring(x(point.run.time), y(point.value), point.change.worse)),
      failures.length > 0 && svg("path.failure", { d: failures.join("") }),
      flags.length > 0 && svg("path.dots.code", { d: flags.join("") }),
    );
  }

  /** Gives each point the `floor` that the lines before it reach in its run. */
  function stack(traces) {
    const heights = new Map();
    for (const point of traces.flatMap(({ points }) => points)) {
      point.floor = heights.get(point.run) ?? 0;
      heights.set(point.run, point.floor + point.value);
    }
  }

  function barMarks({ line, points }, x, y, frame, count) {
    const width = Math.max(1, Math.min(WIDEST_BAR, (0.6 * (frame.right - frame.left)) / count));
    const bar = ({ run, floor, value }) =>
      `M${x(run.time) - width / 2} ${y(floor)}h${width}V${y(floor + value)}h${-width}z`;
    const attributes = { "data-label": line.label, style: { color: line.colour } };
    return svg("g.series", attributes, svg("path.bars", { d: points.map(bar).join("") }));
  }

  /** Spells out the largest change for the worse, which is what a reader would otherwise hover for first. */
  function callout({ metric, focus }, traces, x, y, frame) {
    const size = ({ change }) => Math.abs(Math.log(change.ratio ?? 1));
    const worse = traces.flatMap(({ points }) =>
      points.filter((point) => point.change?.worse && point.change.net && point.value !== null),
    );
    const [point] = worse.filter(({ run }) => !focus || run === focus).sort((a, b) => size(b) - size(a));
    if (!point) return null;
    const text = `${format.value(metric, point.change.before)} → ${format.value(metric, point.change.after)}`;
    const fitsLeft = x(point.run.time) - text.length * CHARACTER_WIDTH - 12 > frame.left;
    const place = {
      x: x(point.run.time) + (fitsLeft ? -11 : 11),
      y: y(point.change.after) + (point.change.after > point.change.before ? -3 : 6),
    };
    return svg("text.callout", { ...place, "text-anchor": fitsLeft ? "end" : "start" }, text);
  }

  function readings(metric, traces, { run, line: chosen }) {
    const rows = traces.map(({ line, points }) => {
      const point = points.find((each) => each.run === run);
      if (!point) return null;
      const figure =
        point.value === null && (point.failed || line.cells)
          ? html(point.failed ? "span.worse" : "span.muted", point.word ?? "–")
          : format.value(metric, point.value);
      const change = point.change?.ratio && parts.change(point.change.ratio, point.change.worse);
      const hasRun = line.planned && line.missing[point.position] < line.cells[point.position];
      const count = hasRun && html("span.muted", `${line.passed[point.position]}/${line.planned[point.position]}`);
      const code = point.hasNewCode && html("span.event-note", "new code");
      const attributes = { "aria-current": line === chosen && "true" };
      return html("div.reading", attributes, legendEntry(line), code, change, html("b", figure), count);
    });
    return html("div.readings", rows);
  }

  function legendEntry(line) {
    const isWeekly = !line.isBar && line.runs.every((run) => site.runs[run].kind === "weekly");
    const stroke = isWeekly
      ? svg("circle.dots", { cx: 8, cy: 5, r: 3.75 })
      : svg("path.line", { d: "M1 5h14", "stroke-dasharray": line.dash });
    return html("span.entry", svg("svg", { width: 16, height: 10, style: { color: line.colour } }, stroke), line.label);
  }

  function plot(element, options, traces, width) {
    const { metric, scope, height, stacked } = options;
    const ends = ({ value, floor }) => (stacked ? [floor, floor + value] : [value]);
    const range = marks.extent(traces.flatMap(({ points }) => points.flatMap(ends)));
    const lane = traces.some(({ points }) => points.some((point) => point.failed)) ? FAILURE_LANE : 0;
    const frame = { top: MARGIN.top, bottom: height - MARGIN.bottom, right: width - MARGIN.right, width };
    const y = range ? scales.value(metric, ...range, [frame.bottom - lane, frame.top]) : { at: () => NaN, ticks: [] };
    frame.left = 12 + CHARACTER_WIDTH * Math.max(4, ...y.ticks.map(([, text]) => text.length));
    const inset = stacked ? WIDEST_BAR / 2 : 6;
    const x = scales.time(scope.runs, [frame.left + inset, frame.right - inset]);
    const inFrame = (value) => Math.max(frame.top, Math.min(frame.bottom, y.at(value) || 0));
    const runs = distinct(traces.flatMap(({ points }) => points.map((point) => point.run))).sort(
      (a, b) => a.index - b.index,
    );
    fill(
      element,
      axes(metric, x, y, frame),
      uprights(
        "path.event",
        runs.filter((run) => run.events.length),
        x.at,
        frame,
      ),
      uprights(
        "path.pick",
        picks.runs().filter((run) => scope.selected.has(run.index)),
        x.at,
        frame,
      ),
      traces.map((trace) => (stacked ? barMarks : lineMarks)(trace, x.at, inFrame, frame, scope.runs.length)),
      callout(options, traces, x.at, inFrame, frame),
    );
    const heightOf = ({ value, floor }) =>
      value === null ? frame.bottom : inFrame(stacked ? floor + value / 2 : value);
    const spots = traces.flatMap(({ line, points }) =>
      points.map((point) => ({ line, run: point.run, y: heightOf(point) })),
    );
    const describe = (spot) => readings(metric, traces, spot);
    followPointer({ element, runs, spots, metric, x: x.at, ...frame, describe });
  }

  function csvButton(id, title, metric, traces) {
    const columns = [
      { name: "line", value: ({ line }) => line.label },
      ...["name", "started", "kind"].map((field) => ({
        name: field === "name" ? "run" : field,
        value: ({ run }) => run[field],
      })),
      { name: "status", value: ({ word }) => word },
      { name: metric, value: ({ value }) => value },
    ];
    return table.csvButton(id, title, columns, () =>
      traces.flatMap(({ line, points }) => points.map((point) => ({ line, ...point }))),
    );
  }

  return {
    /** With a `focus`, only a change in that run is spelt out. `stacked` lines are the parts of a bar for each run. */
    draw({ id, title, note, metric, lines, scope, height, focus, stacked }) {
      const traces = lines
        .map((line) => ({ line, points: marks.points(line, scope) }))
        .filter(({ points }) => points.length);
      if (!traces.some(({ points }) => points.some((point) => point.value !== null || point.failed))) return null;
      if (stacked) stack(traces);
      const element = svg("svg.chart", {
        id,
        height,
        tabindex: 0,
        role: "application",
        "aria-label": `Chart of ${format.label(metric)}. Arrow keys move between runs and lines, Enter picks a run, plus and minus zoom.`,
      });
      const holder = html("div.plot", element);
      new ResizeObserver(([{ contentRect }]) => {
        if (contentRect.width) plot(element, { metric, scope, height, focus, stacked }, traces, contentRect.width);
      }).observe(holder);
      const tools = html("div.actions", csvButton(id, format.label(metric), metric, traces));
      const header = html("header", html("h2", title), note && html("span.muted", note), tools);
      // An edited workload is another line under the same label.
      const legend = [...groupBy(traces, ({ line }) => line.label).values()].map(([{ line }]) => legendEntry(line));
      return html("section.card.figure", header, holder, html("div.legend", legend));
    },

    /** One metric's line for each config. Where a config has several, machine and method tell them apart. */
    lines(sources, metric, nameOf = (source) => source.config) {
      const origins = varying(sources, ["machine", "method"]);
      const originOf = (source) => origins.map((name) => source[name] || "unknown machine").join(", ");
      const known = distinct(sources.map(originOf));
      const nothing = (source) => ({ values: source.runs.map(() => null), bands: [], changes: [] });
      const rank = (source) => site.choices.config.indexOf(source.config);
      return sources
        .toSorted((a, b) => rank(a) - rank(b))
        .map((source) => ({
          ...source,
          ...(source.series.find((series) => series.metric === metric) ?? nothing(source)),
          label: origins.length ? `${nameOf(source)} (${originOf(source)})` : nameOf(source),
          colour: parts.colour(source.config),
          dash: DASHES[known.indexOf(originOf(source)) % DASHES.length],
        }));
    },

    hint: (scope, lines = []) =>
      html("div.hint", marks.key(scope, lines), html("p.muted", "Drag to zoom. Click two runs to compare them.")),
  };
})();
