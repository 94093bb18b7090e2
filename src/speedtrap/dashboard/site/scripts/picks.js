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

  /** The flags that make a bisection measure one cell. */
  cellFlags(cell, fails) {
    const known = ["config", ...SETTING].filter((name) => cell[name] !== "unknown");
    return [
      ["--workload", cell.source ?? `${cell.suite}:${cell.workload}`],
      fails ? ["--metric", "status"] : [],
      ...known.map((name) => [`--${name}`, cell[name]]),
    ].flat();
  },

  /** A finding between two measured runs knows its own cell and ends. With no cell either, the reader has to say. */
  bisectButton(good, bad, findings, cell) {
    const isBetween = ({ base, first }) => base >= good.index && first <= bad.index && !site.runs[first].imported;
    const finding = findings.find(isBetween);
    const search = picks.search(good, bad);
    if (!finding && !search) return null;
    const fails = cell && statusAt(cell.statuses, cell.runs.indexOf(bad.index))?.failed;
    const subject = cell ? picks.cellFlags(cell, fails) : ["--workload", "SUITE:WORKLOAD"];
    const words = finding ? ["--finding", finding.id] : [...search, ...subject];
    const command = ["speedtrap", "bisect", ...words].map(format.quoted).join(" ");
    return Object.assign(parts.copyButton("Copy bisect command", command), { title: command });
  },

  /** `findings` are those that concern what the page shows, and `cell` is its track if it shows one. */
  bar(findings, cell) {
    const [base, run] = picks.runs().sort((a, b) => a.index - b.index);
    if (!base) return null;
    const clear = html("a", { href: address.with({ pick: "" }) }, "Clear");
    const named = (each) => html("b", { title: each.name }, format.runTime(each));
    if (!run) return html("div.picks", named(base), html("span.muted", "Pick a second run to compare."), clear);
    const href = address.of("compare", { base: base.name, new: run.name, "moved.search": cell?.workload });
    return html(
      "div.picks",
      html("span", named(base), " → ", named(run)),
      html("a.button.primary", { href }, "Compare"),
      picks.bisectButton(base, run, findings, cell) ?? html("span.muted", "No revisions to bisect between"),
      clear,
    );
  },
};
