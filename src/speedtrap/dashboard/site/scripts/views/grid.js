// Every cell's status in every run.
"use strict";

{
  const HEIGHT = 16;
  const GAPS_UP_TO_RUNS = 120;

  function heightOf(status) {
    return status.failed ? HEIGHT : HEIGHT / 2.5;
  }

  /** One path for each status, which stays quick with hundreds of runs. */
  function boxes(row, runs) {
    const width = runs.length > GAPS_UP_TO_RUNS ? 1 : 0.84;
    const byLetter = groupBy(runs.keys(), (column) => row.cell.statuses[runs[column].index]);
    byLetter.delete(" ");
    return [...byLetter].map(([letter, columns]) => {
      const status = statusAt(letter, 0);
      const height = heightOf(status);
      return svg(`path.status.${status.name}`, {
        d: columns.map((column) => `M${column} ${(HEIGHT - height) / 2}h${width}v${height}h${-width}z`).join(""),
      });
    });
  }

  function strip(row, runs) {
    const runAt = ({ clientX }) => {
      const { left, width } = element.getBoundingClientRect();
      return runs[Math.max(0, Math.min(runs.length - 1, Math.floor(((clientX - left) / width) * runs.length)))];
    };
    const onpointermove = (event) => {
      const status = statusAt(row.cell.statuses, runAt(event).index);
      const reading = html(
        "div.readings",
        html("div.reading", html("span", row.cell.workload), status ? parts.status(status) : "not planned"),
      );
      tooltip.show([tooltip.about(runAt(event)), reading], event.clientX, event.clientY + 12);
    };
    const onclick = (event) => (location.hash = parts.workloadLink(row.cell, runAt(event)).hash);
    const label = `Failed in ${row.failures} of ${format.plural(row.planned, "run")}`;
    const attributes = {
      viewBox: `0 0 ${runs.length} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": label,
    };
    const element = svg(
      "svg.strip",
      { ...attributes, onpointermove, onpointerleave: tooltip.hide, onclick },
      boxes(row, runs),
    );
    return element;
  }

  function tally(cell, runs) {
    let [planned, failures, last, since] = [0, 0, null, null];
    for (const run of runs) {
      const status = statusAt(cell.statuses, run.index);
      if (!status) continue;
      if (status.failed !== last?.failed) since = run.index;
      planned += 1;
      failures += status.failed;
      last = status;
    }
    return { cell, planned, failures, last, since };
  }

  function key(rows) {
    const shown = site.statuses.filter(({ letter }) => rows.some(({ cell }) => cell.statuses.includes(letter)));
    const sample = (status) =>
      svg(
        "svg",
        { width: 8, height: HEIGHT, "aria-hidden": "true" },
        svg(`rect.status.${status.name}`, { y: (HEIGHT - heightOf(status)) / 2, width: 8, height: heightOf(status) }),
      );
    return html(
      "p.key",
      shown.map((status) => html("span", sample(status), status.name)),
    );
  }

  views.set("grid", {
    async draw(scope) {
      const suites = site.choices.suite.map((suite, index) => scope.matches({ suite }) && data.load(`grid-${index}`));
      const cells = (await Promise.all(suites.filter(Boolean))).flat().filter((cell) => scope.matches(cell));
      const everything = address.get("show") === "all";
      const planned = cells.map((cell) => tally(cell, scope.runs)).filter((row) => row.planned);
      const rows = planned.filter((row) => everything || row.failures);
      rows.sort(
        (a, b) =>
          (a.failures === a.planned) - (b.failures === b.planned) || b.last.failed - a.last.failed || b.since - a.since,
      );
      const dates = html(
        "span.strip-dates",
        [scope.runs[0], scope.runs.at(-1)].map((run) => html("span", format.runDate(run))),
      );
      const columns = [
        ...parts.cellColumns(rows, (row) => row.cell),
        { name: "runs", label: dates, onlyOnPage: true, show: (row) => strip(row, scope.runs) },
        { name: "failures", numeric: true, value: (row) => row.failures },
        { name: "latest", value: (row) => row.last.name, show: (row) => parts.status(row.last) },
        ...scope.runs.map((run) => ({
          name: run.name,
          numeric: true,
          onlyInCsv: true,
          value: (row) => statusAt(row.cell.statuses, run.index)?.name,
        })),
      ];
      const tabs = parts.tabs("Rows", [
        ["With failures", address.with({ show: "" }), !everything],
        ["Every cell", address.with({ show: "all" }), everything],
      ]);
      const listing = table.draw({
        id: "status",
        title: format.plural(rows.length, "cell"),
        note: "latest to break first",
        columns,
        rows,
        empty: "No cell failed in this range.",
      });
      return {
        title: "Status",
        content: [
          parts.heading("Status", "Each cell in each run", tabs),
          planned.length ? [key(rows), listing] : parts.nothingSelected(),
        ],
      };
    },
  });
}
