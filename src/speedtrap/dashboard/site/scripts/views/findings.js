// The list of findings, and one finding with its evidence.
"use strict";

const findingParts = {
  link: (finding) =>
    html("a.prose", { href: address.of("findings", { id: finding.id }), title: finding.title }, finding.title),

  state: ({ state }) => parts.badge(state, { confirmed: "bad", suspected: "warn", resolved: "good" }[state]),

  isOpen: (finding, run) =>
    finding.state !== "accepted" && finding.first <= run.index && (finding.resolved ?? Infinity) > run.index,

  span({ first, resolved }) {
    const day = (index) => (site.runs[index].started ? format.day(site.runs[index].time) : site.runs[index].name);
    return resolved === null ? `since ${day(first)}` : `${day(first)} to ${day(resolved)}`;
  },
};

{
  const STATES = new Map([
    ["", ["All", () => true]],
    ["open", ["Open", (finding, run) => findingParts.isOpen(finding, run)]],
    ["closed", ["Closed", (finding, run) => !findingParts.isOpen(finding, run)]],
  ]);

  function list(scope) {
    const chosen = STATES.has(address.get("state")) ? address.get("state") : "";
    const rows = scope.findings().filter((finding) => STATES.get(chosen)[1](finding, scope.latest));
    const tabs = parts.tabs(
      "State",
      [...STATES].map(([state, [label]]) => [label, address.with({ state }), state === chosen]),
    );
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
        show: (row) => [findingParts.link(row), row.bisected && html("span.prose.muted", `Bisected: ${row.bisected}`)],
      },
      { name: "state", value: (row) => row.state, show: findingParts.state },
      run("first", "Began"),
      run("resolved", "Resolved"),
      { name: "workloads", numeric: true, value: (row) => row.workloads },
      { name: "id", label: "ID", value: (row) => row.id, show: (row) => html("code.muted", row.id) },
      { name: "bisected", value: (row) => row.bisected, onlyInCsv: true },
    ];
    const listing = table.draw({
      id: "findings",
      title: format.plural(rows.length, "finding"),
      note: "open ones first, then the most serious",
      columns,
      rows,
      empty: "None in this range.",
    });
    return {
      title: "Findings",
      content: [parts.heading("Findings", "Changes for the worse, grouped by likely cause", tabs), listing],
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
    const commands = whole.commands.map(([purpose, command]) => [html("h3", purpose), parts.command(command)]);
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

  async function one(finding, scope) {
    const whole = await data.load(`finding-${finding.file}`);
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
        finding.bisected && html("p.banner.good", html("strong", "Bisected. "), finding.bisected),
        story(finding, whole),
        charts.some(Boolean) && html("div.columns", charts),
        regressionTable(
          whole.regressions.filter((row) => scope.matches(row.cell)),
          whole.metric,
          first,
        ),
        picks.bar([finding]),
      ],
    };
  }

  views.set("findings", {
    draw(scope) {
      const id = address.get("id");
      const finding = site.findings.find((each) => each.id === id);
      if (!id) return list(scope);
      const all = html("p", html("a", { href: address.of("findings") }, "See all findings"));
      return finding
        ? one(finding, scope)
        : { title: "Unknown finding", content: parts.empty(`No finding has the id “${id}”`, all) };
    },
  });
}
