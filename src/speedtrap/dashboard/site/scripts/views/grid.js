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
    const onclick = (event) => (location.hash = parts.cellAddress(row.cell, runAt(event)));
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

  /** `now` is its status in the newest standing run that has it. Without one, it is not planned. */
  function tally(cell, runs, standing) {
    const statuses = runs.map((run) => statusAt(cell.statuses, run.index)).filter(Boolean);
    const run = standing.findLast(({ index }) => statusAt(cell.statuses, index));
    const now = run && statusAt(cell.statuses, run.index);
    const [, since, reason] = now?.failed ? cell.failures.findLast(([first]) => first <= run.index) : [];
    const failures = statuses.filter((status) => status.failed).length;
    const hasBroken = since > cell.statuses.search(/\S/);
    return { cell, planned: statuses.length, failures, run, now, since: site.runs[since], hasBroken, reason };
  }

  const ROWS = new Map([
    ["", ["Failing now", (row) => row.since]],
    ["failed", ["Failed in this range", (row) => row.since || row.failures]],
    ["all", ["Every cell", () => true]],
  ]);

  /** Those that broke lately, then those that never worked, then the rest by how often they failed. */
  const rank = ({ since, hasBroken, failures }) => (hasBroken ? since.index : since ? -1 : -2 - 1 / (1 + failures));

  const sinceColumn = {
    name: "since",
    value: (row) => row.since?.name,
    order: (row) => row.since?.index,
    show: ({ since, hasBroken }) =>
      since && html("span.muted", hasBroken ? (since.started ? format.runDate(since) : since.name) : "its first run"),
  };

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
      const chosen = ROWS.has(address.get("show")) ? address.get("show") : "";
      const standing = standingAt(scope.latest);
      const planned = cells.map((cell) => tally(cell, scope.runs, standing)).filter((row) => row.planned || row.now);
      const rows = planned.filter(ROWS.get(chosen)[1]);
      rows.sort((a, b) => rank(b) - rank(a));
      const dates = html(
        "span.strip-dates",
        [scope.runs[0], scope.runs.at(-1)].map((run) => html("span", format.runDate(run))),
      );
      const columns = [
        ...parts.trackColumns(
          rows,
          (row) => row.cell,
          (row) => row.run,
        ),
        { name: "runs", label: dates, onlyOnPage: true, show: (row) => strip(row, scope.runs) },
        { name: "failures", numeric: true, value: (row) => row.failures, onlyInCsv: !chosen },
        {
          name: "now",
          value: (row) => row.now?.name ?? "not planned",
          show: (row) => (row.now ? parts.status(row.now) : html("span.muted", "not planned")),
        },
        sinceColumn,
        {
          name: "reason",
          value: (row) => row.reason,
          show: (row) => row.reason && html("span.prose.muted.brief", { title: row.reason }, row.reason),
        },
        ...scope.runs.map((run) => ({
          name: run.name,
          numeric: true,
          onlyInCsv: true,
          value: (row) => statusAt(row.cell.statuses, run.index)?.name,
        })),
      ];
      const tabs = parts.tabs(
        "Rows",
        [...ROWS].map(([show, [label]]) => [label, address.with({ show }), show === chosen]),
      );
      const listing = table.draw({
        id: "status",
        title: format.plural(rows.length, "cell"),
        note: "failing now first, and of those the latest to break",
        columns,
        rows,
        empty: chosen ? "No cell failed in this range." : "No cell is failing.",
      });
      return {
        title: "Status",
        content: [
          parts.heading("Status", `Each cell in each run. Now is ${standing.map((run) => run.name).join(", ")}`, tabs),
          planned.length ? [key(rows), listing] : parts.nothingSelected(),
        ],
      };
    },
  });
}
