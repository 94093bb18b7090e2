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

  /** {run, runs}: a run by its name; else how things stood after a branch's last run, or at the end of a date. */
  function resolve(text) {
    const until = Scope.endOf(text);
    if (runNamed(text)) return alone(runNamed(text));
    const run =
      site.runs.findLast((each) => each.branch === text) ??
      site.runs.findLast((each) => each.kind !== "branch" && until !== null && each.time <= until);
    return run && { run, runs: standingAt(run), isMoment: true };
  }

  const alone = (run) => ({ run, runs: [run] });

  /** A side that is not chosen follows the other: a date is compared with the present, and a run with its base. */
  function sides(scope) {
    const latest = scope.latest ?? site.runs.at(-1);
    const given = address.get("base") && resolve(address.get("base"));
    const present = given?.isMoment ? { run: latest, runs: standingAt(latest), isMoment: true } : alone(latest);
    const now = address.get("new") ? resolve(address.get("new")) : present;
    if (address.get("base") || !now) return [given, now];
    const bases = site.runs.filter(({ index }) => now.runs.some((run) => run.base === index));
    return [bases.length > 0 && { run: bases.at(-1), runs: bases }, now];
  }

  function side(name, title, chosen) {
    const [given, { run, runs = [] }] = [address.get(name), chosen || {}];
    const branches = distinct(site.runs.map((each) => each.branch).filter(Boolean));
    const describe = (each) =>
      [format.runDate(each), each.kind === "branch" ? each.branch : each.kind, each.name].join(" · ");
    const options = [
      ...branches.map((each) => [each, `Latest on ${each}`]),
      ...site.runs.toReversed().map((each) => [each.name, describe(each)]),
    ];
    const choose = (value) => address.change({ [name]: value });
    const date = Scope.time(given) === null || runNamed(given) ? run?.started : given;
    const isSeveral = runs.length > 1 && !branches.includes(given);
    const value = isSeveral ? "" : branches.includes(given) ? given : (run?.name ?? given);
    if (isSeveral) options.unshift(["", "The last run of each plan"]);
    return parts.card(
      title,
      run && parts.revision(runs.at(-1)),
      html(
        "div.side",
        html(
          "div.fields",
          parts.select(`${name}-run`, "run", options, value, choose),
          parts.date(`${name}-date`, "date", date?.slice(0, 10), choose),
        ),
        runs.length > 1 && html("p.muted", { id: `${name}-runs` }, runs.map((each) => each.name).join(", ")),
      ),
    );
  }

  /** For rows that have a `base`, a `result` or both. */
  function cellColumns(rows) {
    const runOf = (row) => (row.result ?? row.base).run;
    return parts.trackColumns(rows, (row) => row.track, runOf);
  }

  const whyColumn = parts.whyColumn(({ track, base, result, metric }) => [track, result.run, base.run, metric]);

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

  function movedColumns(rows) {
    const reach = Math.max(0.1, marks.extent(rows.map((row) => (row.ratio ? row.size + row.margin : null)))?.[1] ?? 0);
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
      ...cellColumns(rows),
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
      whyColumn,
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

  function movedTable({ compared, differences, metrics }, everything) {
    const metric = address.get("metric");
    const rows = differences.filter((row) => !metric || row.metric === metric);
    const options = [["", "All"], ...metrics.map((each) => [each, format.label(each)])];
    const tools = [
      parts.tabs("Rows", [
        ["Beyond noise", address.with({ show: "moved" }), !everything],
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
      columns: movedColumns(rows),
      rows,
      tools,
      empty,
    });
  }

  function statusTable(id, title, rows) {
    const status = (name, field) => ({
      name,
      value: (row) => row[field]?.status.name ?? "not run",
      show: (row) => (row[field] ? parts.status(row[field].status) : html("span.muted", "not run")),
    });
    const why = (row) => row.result?.reason || row.base?.reason || "";
    const reason = { name: "reason", value: why, show: (row) => html("span.prose.muted", why(row)) };
    const arePaired = rows.every((row) => row.base && row.result);
    const columns = [...cellColumns(rows), status("base", "base"), status("new", "result"), reason];
    return (
      rows.length > 0 &&
      table.draw({ id, title, columns: arePaired ? [...columns, whyColumn] : columns, rows, pageRows: 5 })
    );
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

  function limitsNotice(runs) {
    const run = runs.find((each) => each.limits !== each.index);
    const later = run && format.runDate(site.runs[run.limits]);
    const text = `This export knows each series' noise only as of ${later}, so \`speedtrap report\` may list other rows.`;
    return run && html("p.banner.warn", text);
  }

  async function comparison(base, now, scope) {
    const { workload, show = workload ? "all" : "moved", unlike } = scope.parameters;
    const isChosen = (track) => scope.matches(track) && (!workload || track.workload === workload);
    const everything = show === "all";
    const joined = await pairing.join(base.runs, now.runs, isChosen, { everything, anyway: unlike === "compare" });
    const { compared, lost, fixed, unpaired, differences } = joined;
    const cells = (worse) =>
      new Set(differences.filter((row) => row.moved && row.worse === worse).map((row) => row.track)).size;
    const tile = (label, count, tone) =>
      parts.tile(label, format.count(count), count === 1 ? "cell" : "cells", count ? tone : "plain");
    const tiles = [
      tile("Compared", compared),
      tile("Worse", cells(true), "bad"),
      tile("Better", cells(false), "good"),
      tile("Dropped out", lost.length, "bad"),
      tile("Fixed", fixed.length, "good"),
      tile("Not in both", unpaired.length),
    ];
    const others = html("a", { href: address.with({ workload: "" }) }, "Show the other workloads");
    return [
      limitsNotice(now.runs),
      unlikeNotice(joined.unlike),
      workload && html("p", "Only ", html("b", workload), ". ", others),
      html("section.card.tiles", tiles),
      statusTable("lost", "Dropped out", lost),
      movedTable(joined, everything),
      statusTable("fixed", "Fixed", fixed),
      statusTable("unpaired", "Not in both", unpaired),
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
      const [base, now] = sides(scope);
      const both = base && now;
      const nameOf = (name, { run, isMoment }) => address.get(name) || (isMoment ? format.isoDate(run.time) : run.name);
      const swapped = both && address.with({ base: nameOf("new", now), new: nameOf("base", base) });
      const tools = [both && html("a.button", { id: "swap", href: swapped }, "Swap"), compareTabs()];
      return {
        title: "Compare",
        content: [
          parts.heading("Compare", "Any two runs, branches or dates", tools),
          html("div.columns.wide", side("base", "Base", base), side("new", "New", now)),
          both && environmentNotice(base.run, now.run),
          both ? await comparison(base, now, scope) : advice(base, now),
        ],
      };
    },
  });
}
