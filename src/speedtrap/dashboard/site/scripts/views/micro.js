// Micro-benchmarks against the device's peak and their targets.
"use strict";

{
  /** The whole bar is the device's peak. Where that is unknown, the target sits at four fifths. */
  function gauge(row) {
    const whole = Math.max(row.peak ?? row.target * 1.25, row.value ?? 0, row.target ?? 0);
    if (!row.peak && !(row.target > 0)) return null;
    const at = (value) => `${(100 * value) / whole}%`;
    return svg(
      `svg.gauge.${row.missed ? "worse" : "better"}`,
      { height: 16, "aria-hidden": "true" },
      row.peak && svg("rect.track", { y: 3, width: at(row.peak), height: 10, rx: 3 }),
      row.value > 0 && svg("rect.reached", { y: 3, width: at(row.value), height: 10, rx: 3 }),
      row.target && svg("line.target", { x1: at(row.target), x2: at(row.target), y2: 16 }),
    );
  }

  function verdictText(row) {
    if (row.value === null) return row.status.name;
    return row.target === null ? "no target" : row.missed ? "missed" : "met";
  }

  function verdict(row) {
    if (row.value === null) return parts.status(row.status);
    return row.target === null
      ? html("span.muted", verdictText(row))
      : parts.badge(verdictText(row), row.missed ? "bad" : "good");
  }

  function listing(rows, scope, index) {
    const { metric, machine } = rows[0];
    const figure = (name, label, unit = metric) => ({
      name,
      label,
      numeric: true,
      value: (row) => row[name],
      show: (row) => format.value(unit, row[name]),
    });
    const columns = [
      ...parts.cellColumns(
        rows,
        (row) => row,
        (row) => row.run,
      ),
      { ...figure("value", "Measured"), name: metric, show: (row) => html("b", format.value(metric, row.value)) },
      { name: "gauge", label: "", onlyOnPage: true, show: gauge },
      ...(rows.some((row) => row.peak) ? [figure("share", "Of peak", "pass_rate"), figure("peak")] : []),
      figure("target"),
      { name: "verdict", value: verdictText, show: verdict },
      { name: "trend", onlyOnPage: true, show: (row) => marks.sparkline(row, scope, parts.colour(row.config)) },
      { name: "run", onlyInCsv: true, value: (row) => row.run.name },
    ];
    return table.draw({
      id: `micro-${index}`,
      title: format.capital(format.label(metric)),
      note: machine,
      columns,
      rows,
    });
  }

  function latest(line, scope) {
    const { position, run } = scope.last(line);
    const at = (name) => line[name][position];
    return {
      ...line,
      run,
      status: statusAt(line.statuses, position),
      value: at("values"),
      share: at("shares"),
      peak: at("peaks"),
      target: at("targets"),
      missed: at("misses"),
    };
  }

  views.set("micro", {
    async draw(scope) {
      const lines = await data.load("micro");
      // An edited workload has a line for each version.
      const versions = groupBy(scope.lines(lines), (line) =>
        JSON.stringify([line.metric, line.machine, line.suite, line.workload, parts.cellKey(line)]),
      );
      const rows = [...versions.values()].map((alike) => newestOf(alike.map((line) => latest(line, scope))));
      const tables = [...groupBy(rows, (row) => JSON.stringify([row.metric, row.machine])).values()].map(
        (alike, index) => listing(alike, scope, index),
      );
      const none = parts.empty(
        "No micro-benchmarks yet",
        html("p", "They time single kernels against what the device can deliver:"),
        parts.command("speedtrap run micro"),
      );
      const heading = parts.heading(
        "Micro-benchmarks",
        "A bar's full length is the device's measured peak, and its tick is the target",
      );
      return {
        title: "Micro-benchmarks",
        content: !lines.length ? none : [heading, rows.length ? tables : parts.nothingSelected()],
      };
    },
  });
}
