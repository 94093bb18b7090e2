// The command that bisects one cell between two runs. Its words come with the cell's line and with each run.
"use strict";

const bisection = (() => {
  const note = (text) => html("p.muted.bisection", text);

  /** What both runs record a revision of, and not the same one. */
  function searches([before, after]) {
    return after.revisions
      .map((now) => ({
        ...now,
        ends: [before.revisions.find(({ option }) => option === now.option)?.revision, now.revision],
      }))
      .filter(({ ends }) => ends[0] && ends[0] !== ends[1]);
  }

  /** A change of status comes first, then the metric that was picked, then what moved most. */
  function subjectOf({ lost, fixed, differences }, on) {
    if (lost.length || fixed.length) return { metric: "status", isFix: fixed.length > 0 };
    const row = differences.find(({ metric }) => metric === on) ?? differences[0];
    // A ratio to eager is searched by the compiled side's own figure, which can be timed in pairs.
    return row && { metric: metricNamed(row.metric).own_figure || row.metric, isFix: row.moved && !row.worse };
  }

  function command(line, search, { metric, isFix }) {
    const [opening, cell] = line.bisection;
    const [good, bad] = isFix ? search.ends.toReversed() : search.ends;
    const threshold = line.series.find((series) => series.metric === metric)?.threshold;
    const words = ["--good", good, "--bad", bad, "--metric", metric, ...(threshold ? ["--threshold", threshold] : [])];
    return [opening, search.option, ...words.map(format.quoted), site.store_option, cell].filter(Boolean).join(" ");
  }

  return {
    async draw(cell, on, base, run) {
      const isOwn = (track) => isSameCell(track, cell);
      const names = [`workload-${workloadOf(cell).id}`, `run-${base.id}`, `run-${run.id}`];
      const [lines, ...files] = await Promise.all(names.map(data.load));
      const [line, found] = [lines.find((each) => isOwn(each) && each.runs.includes(run.index)), searches(files)];
      if (!found.length) return note("No commit or release lies between these runs to bisect.");
      const subject = subjectOf(await pairing.join([base], [run], isOwn, { everything: true, anyway: true }), on);
      if (!subject || !line?.bisection) return note(`Nothing to bisect: both runs need a result of ${cell.config}.`);
      const search = found.find(({ name }) => name === address.get("search")) ?? found[0];
      const options = found.map(({ name }) => [name, name]);
      const what = `${subject.isFix ? "the gain in " : ""}${format.label(subject.metric)}`;
      return html(
        "div.bisection",
        html(
          "div.fields",
          html("span", `Bisect ${what} of `, html("b", cell.workload), " ", parts.config(cell.config)),
          found.length > 1 &&
            parts.select("bisect-search", "in", options, search.name, (name) => address.change({ search: name })),
        ),
        parts.command(command(line, search, subject)),
      );
    },
  };
})();
