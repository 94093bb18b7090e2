// Two configs: which is faster, and after how many calls the faster one repays its compile time.
"use strict";

{
  /** It is a ratio of two noisy differences, so more digits would only look exact. */
  const roughly = (calls) => format.plural(Number(calls.toPrecision(2)), "call");

  function payoffText(row) {
    if (!("compile_s" in row.base && "compile_s" in row.new)) return "compile not timed";
    if (!row.moved) return "no clear gain";
    if (row.calls === null) return "never";
    return row.calls ? `after ${roughly(row.calls)}` : "at once";
  }

  function figures(metric, label) {
    const column = (side) => ({
      name: `${side}_${metric}`,
      numeric: true,
      onlyInCsv: true,
      value: (row) => row[side][metric],
    });
    const show = (row) => [
      html("span.muted", `${format.value(metric, row.base[metric])} → `),
      format.value(metric, row.new[metric]),
    ];
    return [
      { name: metric, label, numeric: true, onlyOnPage: true, value: (row) => row.new[metric], show },
      column("base"),
      column("new"),
    ];
  }

  function workloadTable(rows) {
    const change = (row) =>
      row.moved ? parts.change(row.ratio, row.ratio > 1) : html("span.muted", format.change(row.ratio));
    const columns = [
      ...parts.cellColumns(
        rows,
        (row) => row.cell,
        (row) => site.runs[row.run],
      ),
      ...figures("latency_ms", "Latency"),
      { name: "latency_ratio", label: "Change", numeric: true, value: (row) => row.ratio, show: change },
      {
        name: "interval",
        label: "95% interval",
        numeric: true,
        onlyOnPage: true,
        show: (row) => html("span.muted", row.interval?.map(format.change).join(" to ") ?? "–"),
      },
      ...figures("compile_s", "Compile"),
      ...figures("peak_memory_bytes", "Memory"),
      {
        name: "calls_to_repay",
        label: "Repays its compile",
        numeric: true,
        value: (row) => row.calls || payoffText(row),
        order: (row) => row.calls ?? Infinity,
        show: (row) => html(row.calls === null ? "span.muted" : "b", payoffText(row)),
      },
    ];
    return table.draw({
      id: "payoff",
      title: "Workloads",
      note: "largest gain first",
      columns,
      rows,
      empty: "No workload has a latency under both configs.",
    });
  }

  function suiteTable(rows) {
    const count = (name, label) => ({ name, label, numeric: true, value: (row) => row[name] });
    const columns = [
      ...["suite", ...SETTING].map((name) => ({ name, value: (row) => row[name] })),
      {
        name: "run",
        label: "Measured",
        value: (row) => site.runs[row.run].name,
        show: (row) => html("span.muted", `${format.runDate(site.runs[row.run])} · ${site.runs[row.run].kind}`),
      },
      count("workloads"),
      count("faster"),
      count("slower"),
      {
        name: "latency_ratio",
        label: "Latency, geomean",
        numeric: true,
        value: (row) => row.ratio,
        show: (row) => html("b", format.change(row.ratio)),
      },
      {
        name: "median_calls_to_repay",
        label: "Median to repay",
        numeric: true,
        value: (row) => row.calls,
        show: (row) => (row.calls === null ? "–" : html("b", roughly(row.calls))),
      },
    ];
    return (
      rows.length > 0 &&
      table.draw({
        id: "totals",
        title: "Suites",
        note: "the median is over the workloads that got faster",
        columns,
        rows,
      })
    );
  }

  function oneSided(rows, base, config) {
    const status = (side, index, label) => ({
      name: `${side}_status`,
      label,
      value: (row) => row.statuses[index],
      show: (row) => parts.status(site.statuses.find(({ name }) => name === row.statuses[index])),
    });
    const columns = [...parts.cellColumns(rows, (row) => row.cell), status("base", 0, base), status("new", 1, config)];
    return rows.length > 0 && table.draw({ id: "alone", title: "Works under only one", columns, rows, pageRows: 5 });
  }

  async function comparison(base, config, scope) {
    const [from, to] = [base, config].map((name) => site.choices.config.indexOf(name));
    if (from < 0 || to < 0 || from === to) return parts.empty("Choose two different configs");
    const file = await data.load(`configs-${from}-${to}`);
    const selected = (rows) => rows.filter((row) => scope.matches(row.cell ?? row, "config"));
    return [
      suiteTable(selected(file.totals)),
      oneSided(selected(file.one_sided), base, config),
      workloadTable(selected(file.tradeoffs)),
    ];
  }

  views.set("configs", {
    unused: ["time", "config", "branch"],
    async draw(scope) {
      const configs = site.choices.config;
      const base = address.get("base") || configs[0];
      const others = configs.filter((each) => each !== base);
      const config = address.get("new") || (others.find((each) => each.includes("autotune")) ?? others[0]);
      const heading = parts.heading("Compare", "Each workload's latest figures under two configs", compareTabs());
      if (!config) {
        const advice = parts.command(`speedtrap run smoke --config ${format.quoted(base)} --config max_autotune`);
        return {
          title: "Compare configs",
          content: [heading, parts.empty("Only one config has been measured", advice)],
        };
      }
      const choice = (name, value) =>
        parts.select(
          `${name}-config`,
          name,
          configs.map((each) => [each, each]),
          value,
          (chosen) => address.change({ base, new: config, [name]: chosen }),
        );
      const swap = html("a.button", { id: "swap", href: address.with({ base: config, new: base }) }, "Swap");
      return {
        title: "Compare configs",
        content: [
          heading,
          html("div.fields", choice("base", base), "→", choice("new", config), swap),
          await comparison(base, config, scope),
        ],
      };
    },
  });
}
