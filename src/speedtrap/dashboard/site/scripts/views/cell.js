// All that one run recorded of one cell: figures, samples, its explanation, the log, and how to run it again.
"use strict";

const cellDetails = (() => {
  const ROW_HEIGHT = 46;
  const SCATTER = 0.618;

  /** Every side on one axis, each sample a dot in a strip. */
  function samplePlot({ samples, metrics }, colour) {
    const [{ metric }] = samples;
    const y = (row) => row * ROW_HEIGHT + 28;
    const { at, ticks } = scales.value(metric, ...marks.extent(samples.flatMap((each) => each.values)), [4, 96]);
    const x = (value) => `${at(value)}%`;
    const strips = samples.map((side, row) => {
      const median = metrics.find((each) => each.metric === side.metric)?.value;
      return svg(
        "g",
        { style: { color: side.metric.startsWith("eager") ? "var(--muted)" : colour } },
        svg("text", { y: y(row) - 16 }, `${format.label(side.metric)}, ${format.plural(side.count, "sample")}`),
        side.values.map((value, index) =>
          svg("circle", { cx: x(value), cy: y(row) - 7 + 14 * ((index * SCATTER) % 1), r: 3 }),
        ),
        median && svg("line.median", { x1: x(median), x2: x(median), y1: y(row) - 11, y2: y(row) + 11 }),
      );
    });
    const bottom = samples.length * ROW_HEIGHT + 2;
    const axis = ticks.map(([tick, text]) => svg("text.time", { x: x(tick), y: bottom + 14 }, text));
    return svg(
      "svg.samples",
      { height: bottom + 20, role: "img", "aria-label": "Timing samples" },
      svg("line.rule", { x2: "100%", y1: bottom, y2: bottom }),
      strips,
      axis,
    );
  }

  function samplesCard(details, colour) {
    if (!details.samples.length) return null;
    const columns = ["metric", "value"].map((name) => ({ name, value: (row) => row[name] }));
    const rows = () => details.samples.flatMap(({ metric, values }) => values.map((value) => ({ metric, value })));
    const header = html(
      "header",
      html("h2", "Samples"),
      html("span.muted", "the tick is the figure reported"),
      html("div.actions", table.csvButton("samples", "samples", columns, rows)),
    );
    return html("section.card", header, html("div.body", samplePlot(details, colour)));
  }

  function figuresCard({ metrics }) {
    const figure = (name) => ({
      name,
      numeric: true,
      value: (row) => row[name],
      show: (row) => format.value(row.metric, row[name]),
      onlyInCsv: metrics.every((row) => row[name] === null),
    });
    const columns = [
      { name: "metric", value: (row) => row.metric, show: (row) => format.capital(format.label(row.metric)) },
      figure("value"),
      { ...figure("low"), label: "95% from" },
      { ...figure("high"), label: "to" },
      figure("target"),
    ];
    return metrics.length > 0 && table.draw({ id: "figures", title: "Figures", columns, rows: metrics });
  }

  function shapesCard({ shapes }) {
    const columns = [
      { name: "shape", label: "Inputs", value: ([shape]) => shape, show: ([shape]) => html("code.prose", shape) },
      {
        name: "latency_ms",
        label: "Latency",
        numeric: true,
        value: ([, ms]) => ms,
        show: ([, ms]) => format.value("latency_ms", ms),
      },
    ];
    return (
      shapes.length > 0 && table.draw({ id: "shapes", title: "Latency by shape", columns, rows: shapes, pageRows: 10 })
    );
  }

  /** For a run that did not record where they are. */
  function breaksCard(breaks) {
    const columns = [
      { name: "reason", value: ([reason]) => reason, show: ([reason]) => html("span.prose", reason) },
      { name: "count", numeric: true, value: ([, count]) => count },
    ];
    return (
      breaks.length > 0 && table.draw({ id: "breaks", title: "Graph breaks", columns, rows: breaks, pageRows: 10 })
    );
  }

  function logCard(details, status) {
    if (!details.log)
      return (
        details.log_withheld &&
        html("p.muted", "This export leaves logs out. ", html("code", "--logs"), " includes them.")
      );
    const text = html("pre.log", { tabindex: 0 }, "Loading…");
    const ontoggle = async () => {
      if (!card.open) return;
      text.textContent = (await data.load(details.log).catch((error) => error.message)) || "The log is empty.";
      text.scrollTop = text.scrollHeight;
    };
    const card = html(
      "details.card",
      { open: status.failed, ontoggle },
      html("summary", "Log"),
      html("div.body", text),
    );
    return card;
  }

  function notExported(run, cell) {
    const words = ["show", run.name, cell.workload, "--config", cell.config];
    return parts.card("Details", null, html("div.body", parts.notExported("this run's samples and evidence", words)));
  }

  return {
    async load(run, workload) {
      if (!run.detailed) return [];
      const file = await data.load(`details-${run.id}-${workload.part}`);
      return file.filter(({ cell }) => cell.suite === workload.suite && cell.workload === workload.workload);
    },

    draw(run, cell, details) {
      if (!details) return notExported(run, cell);
      const status = site.statuses[details.status];
      const recorded = parts.facts([
        ["Status", parts.status(status)],
        ["Reason", details.reason],
        ["Machine", cell.machine],
        ["Revision", parts.revision(run)],
        ...details.facts,
      ]);
      const reproduce = details.reproduce && [html("h3", "Reproduce"), parts.command(details.reproduce)];
      return [
        html(
          "div.columns.wide",
          html(
            "div.stack",
            parts.card("Outcome", null, html("div.body", recorded, reproduce)),
            details.explanation && explanation.own(details.explanation),
            !details.explanation?.breaks.length && breaksCard(details.graph_breaks),
          ),
          details.metrics.length > 0 &&
            html(
              "div.stack",
              samplesCard(details, parts.colour(cell.config)),
              shapesCard(details),
              figuresCard(details),
            ),
        ),
        details.explanation && explanation.shares(details.explanation),
        logCard(details, status),
      ];
    },
  };
})();
