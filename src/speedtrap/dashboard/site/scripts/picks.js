// The runs picked on a chart, and what can be done with two of them.
"use strict";

const picks = {
  /** In the order picked. */
  runs: () => address.get("pick").split(",").map(runNamed).filter(Boolean).slice(-2),

  /** Oldest first, and none unless there are two. */
  pair: () => (picks.runs().length === 2 ? picks.runs().sort((a, b) => a.index - b.index) : []),

  /** The address also takes what the pick is of: a suite or a workload, its cell, and the metric it is `on`. */
  toggle(run, line, metric) {
    const others = picks.runs().filter((each) => each !== run);
    const chosen = others.length < picks.runs().length ? others : [...others.slice(-1), run];
    const cell = line.workload && parts.cellKey(line);
    const of = address.view !== "workload" && [line.suite, line.workload].filter(Boolean).join(":");
    address.change({ pick: chosen.map((each) => each.name).join(), run: "", of, cell, on: metric });
  },

  /** `cell` is the one that the page shows or that was picked, if there is one. */
  async bar(cell) {
    const [first] = picks.runs();
    if (!first) return null;
    const clear = html("a", { href: address.with({ pick: "", of: "", on: "" }) }, "Clear");
    const named = (each) => html("b", { title: each.name }, format.runTime(each));
    const [base, run] = picks.pair();
    if (!run) return html("div.picks", named(first), html("span.muted", "Pick a second run to compare."), clear);
    const [of, on] = ["of", "on"].map(address.get);
    const subject = cell
      ? { suite: cell.suite, workload: cell.workload }
      : site.choices.suite.includes(of) && { suite: of };
    const href = address.of("compare", { base: base.name, new: run.name, ...subject });
    return html(
      "div.picks",
      html("span", named(base), " → ", named(run)),
      html("a.button.primary", { id: "to-picks", href }, "Compare"),
      clear,
      cell
        ? await bisection.draw(cell, on, base, run)
        : html("p.muted.bisection", "To bisect, choose a cell in the comparison."),
    );
  },
};
