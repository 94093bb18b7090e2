// Two runs' files, joined cell by cell.
//
// This is the page's only arithmetic on figures: an exported site cannot hold an answer for every pair of runs, so it
// divides one run's value by the other's here. Each value's margin, and the least change that counts, come ready.
"use strict";

const pairing = (() => {
  function results(file, tracks, scope) {
    const found = new Map();
    file.tracks.forEach((number, position) => {
      const [track, status] = [tracks[number], statusAt(file.statuses, position)];
      const [version, reason] = [file.versions[position], file.reasons[position] ?? ""];
      if (scope.matches(track)) found.set(track.cell, { track, version, number, position, status, reason });
    });
    return found;
  }

  function whyUnlike(before, after) {
    if (before.machine !== after.machine)
      return `another machine: ${before.machine || "unknown"}, then ${after.machine || "unknown"}`;
    return before.method === after.method
      ? "the workload changed"
      : `another method: ${before.method}, then ${after.method}`;
  }

  function difference({ base, result }, before, after) {
    const [was, is] = [before?.values[base.position] ?? null, after?.values[result.position] ?? null];
    if (was === null || is === null) return null;
    const ratio = was > 0 && is >= 0 ? is / was : null;
    const size = ratio ? Math.abs(Math.log(ratio)) : was === is ? 0 : Infinity;
    const worse = metricNamed(after.metric).higher_is_better ? is < was : is > was;
    return { metric: after.metric, was, is, ratio, size, worse };
  }

  /** `has_moved` of analysis/two_runs.py: the edge is inside the limit, whichever way the quotient rounds. */
  const hasMoved = ({ size }, limit) => size - 1e-12 > Math.log1p(limit);

  /** One metric's differences beyond noise, or with `everything` all that both runs measured. */
  function differences(pairs, files, noise, everything) {
    const seriesOf = (name) => files.map((file) => file.series.find((series) => series.metric === name));
    const [before, after] = seriesOf(noise.metric);
    const ownSeries = seriesOf(metricNamed(noise.metric).own_figure);
    const found = [];
    for (const pair of pairs) {
      const { base, result } = pair;
      const row = difference(pair, before, after);
      if (!row) continue;
      // As `RunDifference.add` has it: a speedup that fell only because eager got faster has not moved.
      const own = difference(pair, ...ownSeries) ?? row;
      const limit = noise.limits[result.number];
      const moved = hasMoved(row, limit) && hasMoved(own, limit) && own.worse === row.worse;
      if (!moved && !everything) continue;
      const usual = noise.margins[result.number];
      const margins = [before.margins?.[base.position] ?? usual, after.margins?.[result.position] ?? usual];
      const margin = row.ratio && !margins.includes(null) ? Math.hypot(...margins) : null;
      found.push({ ...row, track: result.track, margin, moved });
    }
    return found;
  }

  function interval({ ratio, margin }) {
    return margin === null ? null : [ratio * Math.exp(-margin), ratio * Math.exp(margin)];
  }

  /** Cells that changed machine, method or version are listed as `unlike`, and compared only if asked `anyway`. */
  function join(baseFile, newFile, shared, scope, { everything, anyway }) {
    const tracks = unpackTracks(shared);
    const [before, after] = [baseFile, newFile].map((file) => results(file, tracks, scope));
    const worked = ({ status }) => !status.failed && status.name !== "skipped";
    const [pairs, lost, gained, unlike] = [[], [], [], []];
    for (const [key, base] of before) {
      const result = after.get(key);
      const row = { track: base.track, was: base.status, is: result?.status, reason: result?.reason };
      if (!result) lost.push({ ...row, reason: "not in the new run's plan" });
      else if (worked(base) && !worked(result)) lost.push(row);
      else if (!worked(base) && worked(result)) gained.push({ ...row, reason: base.reason });
      else if (worked(base)) {
        const alike = base.track === result.track && base.version === result.version;
        if (!alike) unlike.push(whyUnlike(base.track, result.track));
        if (alike || anyway) pairs.push({ base, result });
      }
    }
    for (const [key, { track, status }] of after)
      if (!before.has(key)) gained.push({ track, is: status, reason: "not in the base run's plan" });
    return {
      compared: pairs.length,
      lost,
      gained,
      unlike,
      differences: shared.noise.flatMap((noise) => differences(pairs, [baseFile, newFile], noise, everything)),
      metrics: shared.noise.map(({ metric }) => metric),
    };
  }

  return { interval, join };
})();
