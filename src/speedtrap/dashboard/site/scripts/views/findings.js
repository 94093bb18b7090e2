// The list of findings, and one finding with its evidence.
"use strict";

const findingParts = {
  link: (finding) =>
    html("a.prose", { href: address.of("findings", { id: finding.id }), title: finding.title }, finding.title),

  state: ({ state }) => parts.badge(state, { confirmed: "bad", suspected: "warn", resolved: "good" }[state]),

  /** What was decided or learnt about it. */
  remarks: ({ accepted, bisected }) =>
    [accepted && `Accepted: ${accepted}`, bisected && `Bisected: ${bisected}`]
      .filter(Boolean)
      .map((text) => html("span.prose.muted", text)),

  /** Where an export shows the findings of a later run for the range's end. */
  standIn({ end }) {
    const title = html("strong", `These findings are as of ${format.runDate(site.runs[end.known])}.`);
    const advice = parts.notExported(`those of ${format.runDate(end)}`, ["findings", "--as-of", end.name]);
    return end.known !== end.index && html("div.banner.warn.stack", title, advice);
  },

  span({ first, resolved }) {
    const day = (index) => (site.runs[index].started ? format.day(site.runs[index].time) : site.runs[index].name);
    return resolved === null ? `since ${day(first)}` : `${day(first)} to ${day(resolved)}`;
  },
};

{
  const STATES = new Map([
    ["", ["All", () => true]],
    ["open", ["Open", (finding) => finding.open]],
    ["closed", ["Closed", (finding) => !finding.open]],
  ]);

  async function list(scope) {
    const chosen = STATES.has(address.get("state")) ? address.get("state") : "";
    const onlyNew = address.get("began") === "here";
    const rows = (await scope.findings())
      .filter(STATES.get(chosen)[1])
      .filter((finding) => !onlyNew || finding.first >= scope.start.index);
    const tabs = [
      parts.tabs("Began", [
        ["Began at any time", address.with({ began: "" }), !onlyNew],
        ["In this range", address.with({ began: "here" }), onlyNew],
      ]),
      parts.tabs(
        "State",
        [...STATES].map(([state, [label]]) => [label, address.with({ state }), state === chosen]),
      ),
    ];
    const run = (name, label) => ({
      name: `${name}_run`,
      label,
      value: (row) => site.runs[row[name]]?.name,
      order: (row) => row[name],
      show: (row) => html("span.muted", row[name] === null ? "–" : format.runDate(site.runs[row[name]])),
    });
    const columns = [
      {
        name: "finding",
        value: (row) => row.title,
        show: (row) => [findingParts.link(row), findingParts.remarks(row)],
      },
      { name: "state", value: (row) => row.state, show: findingParts.state },
      run("first", "Began"),
      run("resolved", "Resolved"),
      { name: "workloads", numeric: true, value: (row) => row.workloads },
      { name: "id", label: "ID", value: (row) => row.id, show: (row) => html("code.muted", row.id) },
      ...["accepted", "bisected"].map((name) => ({ name, value: (row) => row[name], onlyInCsv: true })),
    ];
    const listing = table.draw({
      id: "findings",
      title: format.plural(rows.length, "finding"),
      note: "open ones first, then the most serious",
      columns,
      rows,
      empty: "None in this range.",
    });
    const asOf = scope.reachesPresent ? "" : `, as known on ${format.runDate(scope.end)}`;
    const note = `Changes for the worse, grouped by likely cause${asOf}`;
    return {
      title: "Findings",
      content: [parts.heading("Findings", note, tabs), findingParts.standIn(scope), listing],
    };
  }

  function regressionTable(regressions, usual, first) {
    const isStatus = (row) => row.metric === "status";
    const labelOf = (metric) => (metric === "status" ? metric : format.label(metric));
    const metrics = distinct(regressions.map((row) => row.metric));
    const chosen = address.get("metric") || (regressions.length > 20 && metrics.includes(usual) ? usual : "all");
    const rows = regressions.filter((row) => chosen === "all" || row.metric === chosen);
    const show = (row, name) =>
      isStatus(row)
        ? parts.status(site.statuses.find((each) => each.name === row[name]))
        : format.value(row.metric, row[name]);
    const figure = (name) => ({
      name,
      numeric: true,
      value: (row) => row[name],
      order: (row) => (isStatus(row) ? null : row[name]),
      show: (row) => show(row, name),
    });
    const columns = [
      ...parts.cellColumns(
        rows,
        (row) => row.cell,
        () => first,
      ),
      { name: "metric", value: (row) => row.metric, show: (row) => labelOf(row.metric) },
      figure("before"),
      figure("after"),
      {
        name: "ratio",
        label: "Change",
        numeric: true,
        value: (row) => row.ratio,
        show: (row) => !isStatus(row) && parts.changeOf({ ...row, worse: true }),
        onlyInCsv: rows.every(isStatus),
      },
      {
        name: "certainty",
        value: (row) => (row.confirmed ? "confirmed" : "suspected"),
        show: (row) => html("span.muted", row.confirmed ? "confirmed" : "suspected"),
      },
      {
        name: "reason",
        value: (row) => row.reason,
        show: (row) => html("span.prose.muted", row.reason),
        onlyInCsv: !rows.some((row) => row.reason),
      },
      parts.whyColumn((row) => [row.cell, runNamed(row.first_run), runNamed(row.base_run), row.metric]),
    ];
    const options = [["all", "All"], ...metrics.map((metric) => [metric, labelOf(metric)])];
    const tools =
      metrics.length > 1 &&
      parts.select("evidence-metric", "metric", options, chosen, (metric) => address.change({ metric }));
    return (
      regressions.length > 0 &&
      table.draw({ id: "evidence", title: "What got worse", note: "worst first", columns, rows, tools, pageRows: 150 })
    );
  }

  function story(finding, whole) {
    const [base, first, resolved] = [finding.base, finding.first, finding.resolved].map((index) => site.runs[index]);
    const describe = (run) => run && [format.runTime(run), html("span.muted", ` · ${run.name}`)];
    const difference = ({ what, before, after, url }) =>
      html(
        "div",
        `${what}: `,
        url ? html("a", { href: url, rel: "noreferrer" }, `${before} → ${after}`) : `${before} → ${after}`,
      );
    const facts = parts.facts([
      ["Last good", describe(base)],
      ["First bad", describe(first)],
      ["Resolved", describe(resolved)],
      [
        "What differed",
        whole.differences.length
          ? whole.differences.map(difference)
          : html("span.muted", "Nothing that the runs record"),
      ],
      ...whole.decisions.map(({ kind, note, time }) => [
        format.capital(kind),
        [note, html("span.muted", ` ${format.date(Date.parse(time))}`)],
      ]),
    ]);
    const commands = whole.commands.map(([purpose, command]) => [html("h3", purpose), parts.storeCommand(command)]);
    return html(
      "div.columns.wide",
      parts.card(
        "What happened",
        null,
        html("div.body", whole.notes.length > 0 && html("p", whole.notes.join(" ")), facts),
      ),
      commands.length > 0 && parts.card("What to do", null, html("div.body.tight", commands)),
    );
  }

  /** A finding is shown as it is now. `then` is how it stood at the range's end, and is all there is of one that went. */
  function hindsight(finding, then, { end }) {
    if (!then || end.known === site.runs.length - 1) return null;
    const rest = finding === then ? "Later runs did not bear it out." : "Below is what is known now.";
    const opening = `On ${format.runDate(site.runs[end.known])} it was `;
    return html("p.banner.plain", opening, findingParts.state(then), `: ${then.title}. ${rest}`);
  }

  async function one(finding, then, scope) {
    const whole = finding.whole ?? (await data.load(`finding-${finding.file}`));
    const picked = whole.charts
      .flatMap(({ tracks }) => tracks)
      .find(
        (track) =>
          `${track.suite}:${track.workload}` === address.get("of") && parts.cellKey(track) === address.get("cell"),
      );
    const [base, first] = [site.runs[finding.base], site.runs[finding.first]];
    const around = new Scope(scope.parameters, first);
    const charts = whole.charts.map(({ cell, metric, tracks }, index) =>
      chart.draw({
        id: `evidence-${index}`,
        title: parts.workloadLink(cell, first),
        note: format.label(metric),
        metric,
        lines: chart.lines(tracks, metric),
        scope: around,
        height: 170,
        focus: first,
      }),
    );
    const compare =
      base &&
      html("a.button", { href: address.of("compare", { base: base.name, new: first.name }) }, "Compare the two runs");
    return {
      title: finding.title,
      content: [
        parts.heading(
          finding.title,
          [findingParts.state(finding), ` Finding ${finding.id} · ${findingParts.span(finding)}`],
          compare,
        ),
        hindsight(finding, then, scope),
        finding.bisected && html("p.banner.good", html("strong", "Bisected. "), finding.bisected),
        story(finding, whole),
        charts.some(Boolean) && html("div.columns", charts),
        regressionTable(
          whole.regressions.filter((row) => scope.matches(row.cell)),
          whole.metric,
          first,
        ),
        await picks.bar(picked),
      ],
    };
  }

  views.set("findings", {
    async draw(scope) {
      const start = address.get("id").trim().toLowerCase();
      if (!start) return list(scope);
      const earlier = await data.load(`known-${scope.end.known}`);
      const known = new Map([...earlier, ...site.findings].map((finding) => [finding.id, finding]));
      const [id, ...others] = [...known.keys()].filter((each) => each.startsWith(start));
      const then = earlier.find((each) => each.id === id);
      if (id && !others.length) return one(known.get(id), then, scope);
      const all = html("p", html("a", { href: address.of("findings") }, "See all findings"));
      const title = id ? `${others.length + 1} findings begin with “${start}”` : `No finding has the id “${start}”`;
      return { title: "Unknown finding", content: parts.empty(title, all) };
    },
  });
}
