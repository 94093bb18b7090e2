// How a line is drawn. Nightly runs are joined; every other kind of run stands apart, in a shape of its own.
//
// A line is {runs, statuses, values, bands, changes}. The first three run in step, a band is
// [first run, last run, low, high], and a change is {run, before, after, ratio, worse}. A summary's line has
// counts of cells in place of statuses, and a workload's has the runs of its `code_changes`.
// A point is what a line holds for one selected run.
"use strict";

const marks = (() => {
  const FEW_POINTS = 8;
  const round = (pixels) => Math.round(pixels * 10) / 10;
  const SHAPES = {
    weekly: (cx, cy, r) => svg("circle", { cx, cy, r }),
    nightly: (cx, cy, r) => svg("circle", { cx, cy, r: 0.6 * r }),
    manual: (x, y, r) => svg("path", { d: `M${x} ${y - r}l${r} ${r}l${-r} ${r}l${-r} ${-r}z` }),
    branch: (x, y, r) => svg("rect", { x: x - 0.85 * r, y: y - 0.85 * r, width: 1.7 * r, height: 1.7 * r }),
  };

  const cross = (x, y, r = 3) => `M${round(x - r)} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`;

  /** Stretches of nightly points. A failure ends one, so nothing is drawn across it. */
  function stretches(points) {
    const found = [[]];
    for (const point of points) {
      if (point.run.kind !== "nightly") continue;
      if (point.value === null) found.push([]);
      else found.at(-1).push(point);
    }
    return found.filter((stretch) => stretch.length);
  }

  function trace(line, points, x, y, radius) {
    const place = (point) => [round(x(point.run.time)), round(y(point.value))];
    const joined = stretches(points);
    const d = joined
      .filter((each) => each.length > 1)
      .map((each) => `M${each.map(place).join("L")}`)
      .join("");
    // A line alone would hide how few points it joins.
    const lone = joined.filter((each) => each.length === 1 || points.length <= FEW_POINTS).flat();
    const apart = points.filter((point) => point.value !== null && point.run.kind !== "nightly");
    const dots = [...groupBy([...lone, ...apart], (point) => point.run.kind)].map(([kind, alike]) =>
      svg(
        `g.dots.${kind}`,
        alike.map((point) => SHAPES[kind](...place(point), radius)),
      ),
    );
    return [d && svg("path.line", { d, "stroke-dasharray": line.dash }), dots];
  }

  function bands(line, points, x, y) {
    const [first, last] = [points[0].run.index, points.at(-1).run.index];
    const boxes = line.bands
      .filter(([from, to]) => from < last && to > first)
      .map(([from, to, low, high]) => {
        const [left, right] = [Math.max(from, first), Math.min(to, last)].map((run) => round(x(site.runs[run].time)));
        return `M${left} ${round(y(low))}H${right}V${round(y(high))}H${left}z`;
      });
    return boxes.length > 0 && svg("path.band", { d: boxes.join("") });
  }

  const ring = (cx, cy, worse, r = 5.5) => svg(`circle.change.${worse ? "worse" : "better"}`, { cx, cy, r });

  const flag = (x, y) => `M${round(x) - 3.5} ${y - 6}h7l-3.5 6z`;

  /** {failed, word}: what stands in the place of a value. */
  function stateAt(line, position) {
    if (line.statuses) {
      const status = statusAt(line.statuses, position);
      return { failed: status.failed, word: status.name };
    }
    if (line.cells && line.missing[position] === line.cells[position]) return { failed: false, word: "not run" };
    const failed = line.planned?.[position] > 0 && !line.passed[position] && !line.unchecked[position];
    return { failed, word: failed ? "all failed" : undefined };
  }

  function points(line, scope) {
    const changes = new Map(scope.changes(line).map((change) => [change.run, change]));
    return scope.positions(line).map((position) => ({
      run: site.runs[line.runs[position]],
      value: line.values[position],
      ...stateAt(line, position),
      change: changes.get(line.runs[position]),
      hasNewCode: line.code_changes?.includes(line.runs[position]),
      position,
    }));
  }

  function extent(values) {
    let [least, most] = [Infinity, -Infinity];
    for (const value of values) {
      if (value === null) continue;
      least = Math.min(least, value);
      most = Math.max(most, value);
    }
    return least <= most ? [least, most] : null;
  }

  function sparkline(line, scope, colour) {
    if (scope.runs.length < 2) return null;
    const [width, height, all] = [72, 24, points(line, scope)];
    const x = scales.linear(scales.span(scope.runs), [3, width - 3]);
    const range = extent(all.map((point) => point.value));
    const failures = all.filter((point) => point.failed).map((point) => cross(x(point.run.time), height - 3, 1.5));
    return svg(
      "svg.spark",
      { width, height, "aria-hidden": "true", style: { color: colour } },
      range && trace(line, all, x, scales.linear(scales.padded(...range, 0.2), [height - 2, 2]), 1.8),
      failures.length > 0 && svg("path.failure", { d: failures.join("") }),
    );
  }

  /** What the shapes mean, for those that these runs bring. */
  function key(scope, lines) {
    const sample = (label, ...shape) =>
      html("span", svg("svg", { width: 18, height: 14, "aria-hidden": "true" }, shape), label);
    const kinds = distinct(scope.runs.map((run) => run.kind));
    return html(
      "p.key",
      kinds.includes("nightly") && sample("nightly", svg("path.line", { d: "M1 7h16" })),
      ["weekly", "manual", "branch"]
        .filter((kind) => kinds.includes(kind))
        .map((kind) => sample(kind, svg(`g.dots.${kind}`, SHAPES[kind](9, 7, 4)))),
      sample("noise", svg("path.band", { d: "M1 2h16v10H1z" })),
      sample("got worse", ring(9, 7, true)),
      sample("got better", ring(9, 7, false)),
      sample("failed", svg("path.failure", { d: cross(9, 7) })),
      lines.some((line) => line.code_changes?.length) &&
        sample("generated code changed", svg("path.dots", { d: flag(9, 10) })),
      scope.runs.some((run) => run.events.length) &&
        sample("machine or packages changed", svg("path.event", { d: "M9 0v14" })),
    );
  }

  return { bands, cross, extent, flag, key, points, ring, sparkline, stateAt, trace };
})();
