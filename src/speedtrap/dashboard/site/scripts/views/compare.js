// Two runs, branches or dates: what moved, and what dropped out.
"use strict";

function compareTabs() {
  return parts.tabs(
    "Compare",
    [
      ["Runs", "compare"],
      ["Configs", "configs"],
    ].map(([label, view]) => [label, address.of(view), address.view === view]),
  );
}

{
  const LISTED_EVENTS = 6;

  /** A run's name; else a branch, for its latest run; else a date, for the last run of the main line by then. */
  function resolve(text) {
    const until = Scope.endOf(text);
    const mainLine = site.runs.filter((run) => run.kind !== "branch" && until !== null && run.time <= until);
    // A weekly or manual run on the same day would stand for the date with only a few of its cells.
    const nightly = mainLine.findLast((run) => run.kind === "nightly" && run.time > mainLine.at(-1).time - 7 * DAY);
    return runNamed(text) ?? site.runs.findLast((run) => run.branch === text) ?? nightly ?? mainLine.at(-1);
  }

  function side(name, title, run) {
    const given = address.get(name);
    const branches = distinct(site.runs.map((each) => each.branch).filter(Boolean));
    const describe = (each) =>
      [format.runDate(each), each.kind === "branch" ? each.branch : each.kind, each.name].join(" · ");
    const options = [
      ...branches.map((each) => [each, `Latest on ${each}`]),
      ...site.runs.toReversed().map((each) => [each.name, describe(each)]),
    ];
    const choose = (value) => address.change({ [name]: value });
    const onchange = ({ target }) => target.value >= "1970" && choose(target.value);
    const date = html("input", { id: `${name}-date`, type: "date", value: run?.started.slice(0, 10), onchange });
    return parts.card(
      title,
      run && parts.revision(run),
      html(
        "div.side",
        html(
          "div.fields",
          parts.select(`${name}-run`, "run", options, branches.includes(given) ? given : (run?.name ?? given), choose),
          html("label.field", html("span", "date"), date),
        ),
      ),
    );
  }

  function intervalBar(row, reach) {
    const x = (ratio) => 50 + 48 * Math.max(-1, Math.min(1, Math.log(ratio) / reach));
    const ends = pairing.interval(row);
    return svg(
      `svg.interval.${row.moved ? (row.worse ? "worse" : "better") : "muted"}`,
      { width: 100, height: 16, "aria-hidden": "true" },
      svg("path.zero", { d: "M50 0v16" }),
      ends && svg("path", { d: `M${x(ends[0])} 8H${x(ends[1])}` }),
      svg("circle", { cx: x(row.ratio ?? (row.is > row.was ? Infinity : 0)), cy: 8, r: 3 }),
    );
  }

  function movedColumns(rows, run) {
    const reach = Math.max(
      0.1,
      marks.extent(rows.map((row) => (row.size < Infinity ? row.size + row.margin : null)))?.[1] ?? 0,
    );
    const figure = (name, field) => ({
      name,
      numeric: true,
      value: (row) => row[field],
      show: (row) => format.value(row.metric, row[field]),
    });
    const change = (row) => {
      if (row.ratio === null) return row.moved ? parts.change(row.is > row.was ? 2 : 0, row.worse, "") : "–";
      return row.moved ? parts.change(row.ratio, row.worse) : html("span.muted", format.change(row.ratio));
    };
    const interval = (row) => html("span.muted", pairing.interval(row)?.map(format.change).join(" to ") ?? "–");
    return [
      ...parts.cellColumns(
        rows,
        (row) => row.track,
        () => run,
      ),
      { name: "metric", value: (row) => row.metric, show: (row) => format.label(row.metric) },
      figure("base", "was"),
      figure("new", "is"),
      {
        name: "ratio",
        label: "Change",
        numeric: true,
        value: (row) => row.ratio,
        order: (row) => (row.worse ? row.size : -row.size),
        show: change,
      },
      { name: "interval", label: "95% interval", numeric: true, onlyOnPage: true, show: interval },
      { name: "bar", label: "", onlyOnPage: true, show: (row) => intervalBar(row, reach) },
      ...["low", "high"].map((name, end) => ({
        name: `ratio_${name}`,
        numeric: true,
        onlyInCsv: true,
        value: (row) => pairing.interval(row)?.[end],
      })),
      {
        name: "verdict",
        onlyInCsv: true,
        value: (row) => (row.moved ? (row.worse ? "worse" : "better") : "within noise"),
      },
    ];
  }

  function movedTable({ compared, differences, metrics }, run) {
    const [metric, everything] = [address.get("metric"), address.get("show") === "all"];
    const rows = differences.filter((row) => !metric || row.metric === metric);
    rows.sort((a, b) => (b.moved && b.worse) - (a.moved && a.worse) || b.moved - a.moved || b.size - a.size || 0);
    const options = [["", "All"], ...metrics.map((each) => [each, format.label(each)])];
    const tools = [
      parts.tabs("Rows", [
        ["Beyond noise", address.with({ show: "" }), !everything],
        ["Everything", address.with({ show: "all" }), everything],
      ]),
      parts.select("moved-metric", "metric", options, metric, (value) => address.change({ metric: value })),
    ];
    const empty = compared
      ? "Nothing moved by more than its noise."
      : "These runs share no figures that can be compared.";
    return table.draw({
      id: "moved",
      title: "What moved",
      note: "worst first",
      columns: movedColumns(rows, run),
      rows,
      tools,
      empty,
    });
  }

  function statusTable(id, title, rows, run) {
    const status = (name, field) => ({
      name,
      value: (row) => row[field]?.name,
      show: (row) => (row[field] ? parts.status(row[field]) : "–"),
    });
    const reason = { name: "reason", value: (row) => row.reason, show: (row) => html("span.prose.muted", row.reason) };
    const columns = [
      ...parts.cellColumns(
        rows,
        (row) => row.track,
        () => run,
      ),
      status("base", "was"),
      status("new", "is"),
      reason,
    ];
    rows.sort((a, b) => Boolean(b.is?.failed) - Boolean(a.is?.failed));
    return rows.length > 0 && table.draw({ id, title, columns, rows, pageRows: 5 });
  }

  function unlikeNotice(reasons) {
    const anyway = address.get("unlike") === "compare";
    const counts = [...groupBy(reasons, (reason) => reason)].map(
      ([reason, alike]) => `${format.plural(alike.length, "cell")}: ${reason}. `,
    );
    const link = html(
      "a",
      { id: "unlike", href: address.with({ unlike: anyway ? "" : "compare" }) },
      anyway ? "Leave them out" : "Compare them anyway",
    );
    return (
      counts.length > 0 &&
      html("p.banner.warn", html("strong", anyway ? "Not comparable. " : "Not compared. "), counts, link)
    );
  }

  async function comparison(base, run, scope) {
    const files = await Promise.all([`run-${base.id}`, `run-${run.id}`, "tracks"].map(data.load));
    const joined = pairing.join(...files, scope, {
      everything: address.get("show") === "all",
      anyway: address.get("unlike") === "compare",
    });
    const { compared, lost, gained, differences } = joined;
    const cells = (worse) =>
      new Set(differences.filter((row) => row.moved && row.worse === worse).map((row) => row.track)).size;
    const tile = (label, count, tone) =>
      parts.tile(label, format.count(count), count === 1 ? "cell" : "cells", count ? tone : "plain");
    const tiles = [
      tile("Compared", compared),
      tile("Worse", cells(true), "bad"),
      tile("Better", cells(false), "good"),
      tile("Dropped out", lost.length, "bad"),
      tile("Came in", gained.length),
    ];
    return [
      unlikeNotice(joined.unlike),
      html("section.card.tiles", tiles),
      statusTable("lost", "Dropped out", lost, run),
      movedTable(joined, run),
      statusTable("gained", "Came in", gained, run),
    ];
  }

  function environmentNotice(base, run) {
    const between = site.runs.slice(Math.min(base.index, run.index) + 1, Math.max(base.index, run.index) + 1);
    const events = between
      .filter((each) => each.kind !== "branch" || each === run)
      .flatMap((each) => each.events.map((event) => `${event} (${format.runDate(each)})`));
    const more = events.length > LISTED_EVENTS && `, and ${events.length - LISTED_EVENTS} earlier`;
    return (
      events.length > 0 &&
      html(
        "p.banner.warn",
        html("strong", "Also changed between them: "),
        events.slice(-LISTED_EVENTS).join("; "),
        more,
      )
    );
  }

  function advice(base, run) {
    const unknown = !run ? address.get("new") : !base && address.get("base");
    if (unknown)
      return parts.empty(`No run, branch or date matches “${unknown}”`, html("p.muted", "Choose one above."));
    return parts.empty(
      "Choose two runs",
      html("p.muted", site.runs.length > 1 ? "Choose a base run above." : "The store has only one so far."),
    );
  }

  views.set("compare", {
    unused: ["time", "branch"],
    async draw(scope) {
      const run = address.get("new") ? resolve(address.get("new")) : (scope.latest ?? site.runs.at(-1));
      const base = address.get("base") ? resolve(address.get("base")) : run && baseOf(run);
      const both = base && run;
      const tools = [
        both &&
          picks.bisectButton(
            base,
            run,
            site.findings.filter((finding) => scope.concerns(finding)),
          ),
        both && html("a.button", { id: "swap", href: address.with({ base: run.name, new: base.name }) }, "Swap"),
        compareTabs(),
      ];
      return {
        title: "Compare",
        content: [
          parts.heading("Compare", "Any two runs, branches or dates", tools),
          html("div.columns.wide", side("base", "Base", base), side("new", "New", run)),
          both && environmentNotice(base, run),
          both ? await comparison(base, run, scope) : advice(base, run),
        ],
      };
    },
  });
}
