// Two runs' files, joined cell by cell.
//
// This is the page's only arithmetic on figures: an exported site cannot hold an answer for every pair of runs, so it
// divides one run's value by the other's here. Each value's margin, and the least change that counts, come ready.
"use strict";

const pairing = (() => {
  const cellKey = (track) => JSON.stringify([track.suite, track.workload, parts.cellKey(track)]);

  function results(file, tracks, scope) {
    const found = new Map();
    file.tracks.forEach((number, position) => {
      const track = tracks[number];
      if (!scope.matches(track)) return;
      track.key ??= cellKey(track);
      found.set(track.key, { track, number, position, status: statusAt(file.statuses, position), reason: file.reasons[position] ?? "" });
    });
    return found;
  }

  function unlike(before, after) {
    if (before.machine !== after.machine) return `another machine: ${before.machine || "unknown"}, then ${after.machine || "unknown"}`;
    return before.method === after.method ? "the workload changed" : `another method: ${before.method}, then ${after.method}`;
  }

  /** For each metric that both runs have, a function from a pair to its difference, or to null if either lacks it. */
  function differs(baseFile, newFile, noise) {
    return newFile.series.flatMap((after) => {
      const { metric } = after;
      const [before, own] = [baseFile.series, noise].map((all) => all.find((each) => each.metric === metric));
      const { higher_is_better: higherIsBetter } = site.metrics.get(metric);
      const difference = ([base, result]) => {
        const [was, is] = [before.values[base.position], after.values[result.position]];
        if (was === null || is === null) return null;
        const usual = own.margins[result.number];
        const margins = [before.margins?.[base.position] ?? usual, after.margins?.[result.position] ?? usual];
        const ratio = was > 0 && is >= 0 ? is / was : null;
        const size = ratio ? Math.abs(Math.log(ratio)) : was === is ? 0 : Infinity;
        const margin = ratio && !margins.includes(null) ? Math.hypot(...margins) : null;
        const moved = size > own.least[result.number];
        return { track: result.track, metric, was, is, ratio, size, margin, moved, worse: was !== is && is < was === higherIsBetter };
      };
      return before ? [[metric, difference]] : [];
    });
  }

  function interval({ ratio, margin }) {
    return margin === null ? null : [ratio * Math.exp(-margin), ratio * Math.exp(margin)];
  }

  function join(baseFile, newFile, { tracks, noise }, scope) {
    const [before, after] = [baseFile, newFile].map((file) => results(file, tracks, scope));
    const worked = ({ status }) => !status.failed && status.name !== "skipped";
    const [pairs, lost, gained] = [[], [], []];
    for (const [key, base] of before) {
      const result = after.get(key);
      const row = { track: base.track, was: base.status, is: result?.status, reason: result?.reason };
      if (!result) lost.push({ ...row, reason: "not in the new run's plan" });
      else if (worked(base) && !worked(result)) lost.push(row);
      else if (!worked(base) && worked(result)) gained.push({ ...row, reason: base.reason });
      else if (worked(base) && base.track !== result.track) lost.push({ ...row, reason: `not compared; ${unlike(base.track, result.track)}` });
      else if (worked(base)) pairs.push([base, result]);
    }
    for (const [key, { track, status }] of after) if (!before.has(key)) gained.push({ track, is: status, reason: "not in the base run's plan" });
    return { pairs, lost, gained, differs: new Map(differs(baseFile, newFile, noise)) };
  }

  return { interval, join };
})();
