// The latest verdict, the findings, and each suite's summaries.
"use strict";

{
  const SIGNS = { good: "✓", warn: "?", bad: "!", plain: "–" };
  const LISTED_FINDINGS = 5;
  const MOST_CHARTS = 6;
  // A store of one's own models is small enough to show whole.
  const FEW_WORKLOADS = 20;

  /** Against the reader's clock, so that an exported page that nobody updates says so too. */
  function silences() {
    return site.schedules
      .filter((schedule) => Date.now() > schedule.silent_after)
      .map((schedule) =>
        html(
          "p.banner.warn",
          { role: "alert" },
          html("strong", `The ${schedule.plan} schedule has gone silent. `),
          `Its last run was on ${format.runDate(site.runs[schedule.last])}, and another was due on ${format.date(schedule.due)}.`,
        ),
      );
  }

  /** A short plan often runs after a long one, and its verdict must not hide that the long one lost cells. */
  function shortfalls(latest) {
    return site.schedules
      .filter((schedule) => schedule.incomplete && schedule.last !== latest.index)
      .map((schedule) => {
        const run = site.runs[schedule.last];
        return html(
          "p.banner.bad",
          { role: "alert" },
          html("strong", `The last ${schedule.plan} run is incomplete. `),
          `${run.name} has reported ${format.count(run.reported)} of its ${format.count(run.planned)} cells. `,
          html("a", { href: address.of("grid") }, "See which"),
        );
      });
  }

  /** An export has the verdicts of only so many runs. */
  function verdictOf(run) {
    if (run.known !== run.index) return { tone: "plain", text: "No verdict in this export" };
    return data.load(`verdict-${run.index}`);
  }

  /** Of the cells that the filters choose: those of the latest run, and those that stood failed after it. */
  function counts(groups, { index }) {
    const sum = (countOf) => groups.reduce((total, group) => total + (countOf(group) ?? 0), 0);
    const [planned, missing] = ["cells", "missing"].map((name) =>
      sum((group) => group[name][group.runs.indexOf(index)]),
    );
    return { planned, reported: planned - missing, failing: sum((group) => group.failing[index]) };
  }

  function verdict(run, { tone, text }, { planned, reported, failing }, open) {
    const link = (view, count, parameters) => html("a", { href: address.of(view, parameters) }, format.count(count));
    const compare =
      run.base !== null && html("a", { href: address.of("compare", { new: run.name }) }, "See what moved");
    const among = run.standing.length > 1 || run.standing[0] !== run.index ? ", in each plan's last run" : "";
    const about = [
      run.started && `${format.capital(run.kind)} run of ${format.runTime(run)}`,
      run.name,
      parts.revision(run),
    ];
    const words = html(
      "div",
      html("h1", text),
      html("p.muted", about.filter(Boolean).join(" · "), compare && " · ", compare),
    );
    return html(
      `section.card.verdict.${tone}`,
      html("div.words", html("span.sign", { "aria-hidden": "true" }, SIGNS[tone]), words),
      html(
        "div.tiles",
        parts.tile(
          "Coverage",
          `${format.count(reported)}/${format.count(planned)}`,
          "cells reported",
          reported < planned ? "bad" : "plain",
        ),
        parts.tile("Failing", link("grid", failing), (failing === 1 ? "cell" : "cells") + among),
        parts.tile("Open", link("findings", open, { state: "open" }), open === 1 ? "finding" : "findings"),
      ),
    );
  }

  function findingList(title, findings, state, empty) {
    const rows = findings
      .slice(0, LISTED_FINDINGS)
      .map((finding) =>
        html(
          "li",
          html("div", findingParts.link(finding), findingParts.remarks(finding)),
          html("span.muted", findingParts.span(finding)),
          finding.state !== "resolved" && findingParts.state(finding),
        ),
      );
    const all =
      findings.length > rows.length &&
      html("a", { href: address.of("findings", { state }) }, `All ${format.count(findings.length)}`);
    const header = html("header", html("h2", title), html("div.actions", all));
    return html("section.card", header, rows.length ? html("ul.findings", rows) : html("p.muted.none", empty));
  }

  function speedupCharts(groups, scope) {
    const panels = panelsOf(groups).filter((alike) =>
      chart.lines(alike, "speedup").some(({ values }) => values.some(Boolean)),
    );
    const charts = panels.slice(0, MOST_CHARTS).map((alike, index) =>
      chart.draw({
        id: `speedup-${index}`,
        title: html("a.plain", { href: address.of("trends", { suite: alike[0].suite }) }, alike[0].suite),
        note: settingOf(alike[0]),
        metric: "speedup",
        lines: chart.lines(alike, "speedup"),
        scope,
        height: 170,
      }),
    );
    const more =
      panels.length > MOST_CHARTS && html("a.more", { href: address.of("trends") }, `All ${panels.length} charts`);
    return (
      charts.some(Boolean) && [
        html("h2.section", "Speedup over eager ", html("span.muted", "geometric mean"), more),
        html("div.columns", charts),
        chart.hint(scope),
      ]
    );
  }

  function passCount({ passed, planned, unchecked }, at) {
    return `${unchecked[at] ? `${unchecked[at]} unchecked · ` : ""}${passed[at]}/${planned[at]}`;
  }

  /** A fall that was undone is no gain, and a rise that was undone no loss. */
  function lastChange(change, latest) {
    const title = `Changed on ${format.runDate(site.runs[change.run])}`;
    const hasPassed = change.until !== null && change.until <= latest.index;
    if (hasPassed || !change.net) return change.worse === hasPassed && html("span.muted", { title }, "recovered");
    return html("span", { title }, parts.changeOf(change.net));
  }

  function summaryColumn(metric, scope) {
    const lineOf = (row) => chart.lines([row.group], metric)[0];
    const value = (row) => lineOf(row).values[row.position];
    const show = (row) => {
      const line = lineOf(row);
      const change = scope.changes(line).findLast((each) => each.run <= row.run.index);
      if (marks.stateAt(line, row.position).word === "not run") return html("span.muted", "not run");
      const count = metric === "pass_rate" && html("span.muted", passCount(line, row.position));
      const figure = html(
        "span",
        change && lastChange(change, scope.latest),
        count,
        html("b", format.value(metric, value(row))),
      );
      const href = address.of("trends", { suite: row.group.suite, metric });
      return html("a.summary", { href }, figure, marks.sparkline(line, scope, line.colour));
    };
    return { name: metric, label: format.capital(format.label(metric)), numeric: true, value, show };
  }

  function summaryTable(groups, metrics, scope) {
    const rows = groups.map((group) => ({ group, ...scope.last(group) }));
    const fields = [...DIMENSIONS, "machine"];
    const cellColumns = parts.cellColumns(rows, (row) => row.group, undefined, fields).slice(1);
    cellColumns
      .filter(({ name }) => name === "suite" || name === "config")
      .forEach((column) => (column.onlyInCsv = false));
    const columns = [
      ...cellColumns,
      measuredColumn(rows, scope.latest),
      ...metrics.map((metric) => summaryColumn(metric, scope)),
    ];
    return table.draw({
      id: "suites",
      title: "Suites",
      note: "latest figures, and the last change detected",
      columns,
      rows,
    });
  }

  views.set("overview", {
    async draw(scope) {
      const { latest } = scope;
      // One after the other, so that a server analyses the runs up to this one only once.
      const [summaries, judged] = await Promise.all([data.load("summaries"), verdictOf(latest)]);
      const findings = await scope.findings();
      const groups = scope.lines(summaries.groups);
      const chosen = summaries.groups.filter((group) => scope.matches(group));
      const open = findings.filter((finding) => finding.open);
      const closed = findings.filter((finding) => !finding.open).sort((a, b) => b.severity - a.severity);
      const lists = [
        findingList("Open findings", open, "open", "None."),
        closed.length > 0 && findingList("Closed in this range", closed, "closed"),
      ];
      return {
        title: "Overview",
        content: [
          scope.reachesPresent && [silences(), shortfalls(latest)],
          verdict(latest, judged, counts(chosen, latest), open.length),
          findingParts.standIn(scope),
          findings.length > 0 && html("div.columns.wide", lists),
          groups.length
            ? [scope.runs.length > 1 && speedupCharts(groups, scope), summaryTable(groups, summaries.headline, scope)]
            : parts.nothingSelected(),
          groups.length > 0 && site.workloads.length <= FEW_WORKLOADS && (await latestResults(groups, scope)),
          await picks.bar(),
        ],
      };
    },
  });
}
