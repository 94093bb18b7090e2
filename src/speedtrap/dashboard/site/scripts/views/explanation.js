// Why a cell is as it is, in the words of the command `explain`: in one run, and between two picks.
"use strict";

const explanation = (() => {
  const KINDS = {
    kernels: ["Kernels", "latency_ms"],
    eager_kernels: ["Kernels in eager", "latency_ms"],
    phases: ["Compile phases", "compile_s"],
  };
  const DIFF_TONES = { "+": "span.came", "-": "span.went", "@": "span.muted" };

  const text = (name, selector = "span.prose") => ({
    name,
    value: (row) => row[name],
    show: (row) => html(selector, row[name]),
  });
  const bullets = (lines) =>
    html(
      "ul.causes",
      lines.map((line) => html("li", line)),
    );

  function places({ breaks, recompiles }) {
    const listing = (name, title, rows, ...columns) =>
      rows.length > 0 &&
      table.draw({
        id: `own-${name}`,
        title,
        columns: [text("place", "code.prose"), ...columns],
        rows,
        pageRows: 10,
      });
    const count = { name: "count", label: "Times", numeric: true, value: (row) => row.count };
    return [
      listing("breaks", "Graph breaks", breaks, text("reason")),
      listing(
        "recompiles",
        "Recompiles",
        recompiles,
        { ...text("guard", "code.prose"), label: "Guard that failed" },
        count,
      ),
    ];
  }

  function words(id, found) {
    const advice = found.advice.length > 0 && [html("h3", "What to try"), bullets(found.advice)];
    const notes = found.notes.map((note) => html("p.muted", format.capital(note)));
    return parts.card("Why", null, html("div.body.tight", { id }, bullets(found.causes), advice, notes));
  }

  /** A table for each kind of part. A row is [name, ...times], and `columnsOf(metric, rows)` shows the times. */
  function partTables(id, found, columnsOf) {
    const name = { name: "name", value: ([part]) => part, show: ([part]) => html("span.prose", part) };
    const tables = Object.entries(found.parts).map(([kind, rows]) => {
      const [title, metric] = KINDS[kind];
      const columns = [name, ...columnsOf(metric, rows)];
      return rows.length > 0 && table.draw({ id: `${id}-${kind}`, title, columns, rows, pageRows: 6 });
    });
    return tables.some(Boolean) && html("div.columns", tables);
  }

  const figure = (name, metric, value) => ({
    name,
    numeric: true,
    value,
    show: (row) => format.value(metric, value(row) || null),
  });

  function shareColumns(metric, rows) {
    const total = rows.reduce((sum, [, time]) => sum + time, 0);
    return [figure("time", metric, ([, time]) => time), figure("share", "pass_rate", ([, time]) => time / total)];
  }

  function changeColumns(metric) {
    const value = ([, before, after]) => after - before;
    const show = (row) => `${value(row) < 0 ? "−" : "+"}${format.value(metric, Math.abs(value(row)))}`;
    const ends = ["base", "new"].map((name, end) => figure(name, metric, (row) => row[1 + end]));
    return [...ends, { name: "change", numeric: true, value, show }];
  }

  function codeCard({ code_changed: hasChanged, code_diff: diff }) {
    const why = site.private
      ? "The source that changed was not kept. For a diff, make both runs with --explain."
      : "This export leaves generated code out. --logs includes it.";
    const lines = diff && diff.split("\n").map((line) => html(DIFF_TONES[line[0]] ?? "span", `${line}\n`));
    const body = lines ? html("pre.log", { id: "code-diff", tabindex: 0 }, lines) : html("p.muted", why);
    return hasChanged && parts.card("Generated code", "what changed", html("div.body", body));
  }

  async function changes(workload, cell, base, run) {
    if (!site.live && !site.explained_pairs.some(([one, other]) => one === base.index && other === run.index)) {
      const command = ["explain", run.name, cell.workload, "--base", base.name, "--config", cell.config];
      return parts.card("Why", null, html("div.body", parts.notExported("the explanation of these two runs", command)));
    }
    const file = cell.runs.includes(run.index)
      ? await data.load(`changes-${base.index}-${run.index}-${workload.part}`)
      : [];
    const found = file.find((each) => isSameCell(each.cell, cell));
    if (!found) return html("p.muted", "Only one of these runs has a result of this cell.");
    return [words("between", found), partTables("between", found, changeColumns), codeCard(found)];
  }

  return {
    own: (found) => [words("own", found), places(found)],

    shares: (found) => partTables("own", found, shareColumns),

    between: async (workload, cell, base, run) =>
      run && [
        html("h2.section", { id: "landing" }, cell.config, " ", html("span.muted", `from ${base.name} to ${run.name}`)),
        await changes(workload, cell, base, run),
      ],
  };
})();
