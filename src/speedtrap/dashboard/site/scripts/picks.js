// The runs picked on a chart, and what can be done with two of them.
"use strict";

const picks = {
  /** In the order picked. */
  runs: () => address.get("pick").split(",").map(runNamed).filter(Boolean).slice(-2),

  toggle(run) {
    const others = picks.runs().filter((each) => each !== run);
    const chosen = others.length < picks.runs().length ? others : [...others.slice(-1), run];
    address.change({ pick: chosen.map((each) => each.name).join(), run: "" });
  },

  /** What a bisection between two runs would search, or null if they record no revisions that differ. */
  search(good, bad) {
    const between = (where, field) =>
      good[field] && bad[field] && good[field] !== bad[field] && [...where, "--good", good[field], "--bad", bad[field]];
    return (
      between(["--package", "torch"], "release") ||
      between(["--repo", "pytorch", "--recipe", "pytorch"], "torch_commit") ||
      between(["--repo", "."], "commit") ||
      null
    );
  },

  /** `cell` has whichever of a cell's fields the page has settled. */
  bisectCommand(good, bad, cell) {
    const search = picks.search(good, bad);
    if (!search) return null;
    const target = cell.source ?? (cell.workload ? `${cell.suite}:${cell.workload}` : cell.suite);
    const flags = ["config", ...SETTING]
      .filter((name) => cell[name] && cell[name] !== "unknown")
      .flatMap((name) => [`--${name}`, cell[name]]);
    return ["speedtrap", "bisect", ...search, "--", "speedtrap", "run", target, ...flags]
      .filter(Boolean)
      .map(format.quoted)
      .join(" ");
  },

  bar(cell) {
    const [base, run] = picks.runs().sort((a, b) => a.index - b.index);
    if (!base) return null;
    const clear = html("a", { href: address.with({ pick: "" }) }, "Clear");
    const named = (each) => html("b", { title: each.name }, format.runTime(each));
    if (!run) return html("div.picks", named(base), html("span.muted", "Pick a second run to compare."), clear);
    const command = picks.bisectCommand(base, run, cell);
    const href = address.of("compare", { base: base.name, new: run.name, "moved.search": cell.workload });
    return html(
      "div.picks",
      html("span", named(base), " → ", named(run)),
      html("a.button.primary", { href }, "Compare"),
      command ? parts.copyButton("Copy bisect command", command) : html("span.muted", "No revisions to bisect between"),
      clear,
    );
  },
};
