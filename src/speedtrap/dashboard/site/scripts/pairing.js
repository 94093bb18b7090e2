// Two sides' runs, joined cell by cell.
//
// An exported site cannot hold an answer for every pair of runs. So this divides one run's value by the other's, and
// looks all else up: what a change of status means, which cells are unlike, and each series' limit as of the new run.
"use strict";

const pairing = (() => {
  /** By track, the result in the newest of these runs that has it. */
  async function side(runs, tracks, isChosen) {
    const files = await Promise.all(runs.map((run) => data.load(`run-${run.id}`)));
    const found = new Map();
    files.forEach((file, index) => {
      const series = new Map(file.series.map((each) => [each.metric, each]));
      file.tracks.forEach((number, position) => {
        if (!isChosen(tracks[number])) return;
        found.set(number, {
          run: runs[index],
          track: tracks[number],
          number,
          position,
          series,
          status: statusAt(file.statuses, position),
          state: file.states[position],
          version: file.versions[position],
          reason: file.reasons[position] ?? "",
        });
      });
    });
    return found;
  }

  function difference({ base, result }, metric, shared) {
    const [was, is] = [base, result].map((each) => each.series.get(metric)?.values[each.position] ?? null);
    if (was === null || is === null) return null;
    if (base.series.get(metric).compile_cores !== result.series.get(metric).compile_cores) return null;
    const ratio = was > 0 && is >= 0 ? is / was : null;
    const size = ratio ? Math.abs(Math.log(ratio)) : was === is ? 0 : shared.size_from_zero;
    const worse = metricNamed(metric).higher_is_better ? is < was : is > was;
    return { metric, was, is, ratio, size, worse };
  }

  /** The edge is inside the limit, whichever way the quotient rounds. Nothing is beyond a limit that is absent. */
  const isBeyond = ({ ratio, size }, limit) => limit !== null && size - 1e-12 > (ratio ? Math.log1p(limit) : 0);

  /** One metric's differences beyond noise, or with `everything` all that both runs measured. */
  function differences(pairs, { metric, margins: usual, weight }, shared, limitsOf, everything) {
    const found = [];
    for (const pair of pairs) {
      const { base, result } = pair;
      const row = difference(pair, metric, shared);
      if (!row) continue;
      // A ratio to eager has moved only if the compiled side's own figure has.
      const own = difference(pair, metricNamed(metric).own_figure, shared) ?? row;
      const limit = limitsOf.get(result.run).get(metric)[base.number];
      const moved = isBeyond(row, limit) && isBeyond(own, limit) && own.worse === row.worse;
      if (!moved && !everything) continue;
      const margins = [base, result].map(
        (each) => each.series.get(metric).margins?.[each.position] ?? usual[result.number],
      );
      const margin = row.ratio && !margins.includes(null) ? Math.hypot(...margins) : null;
      found.push({ ...row, ...pair, track: result.track, margin, moved, harm: weight * row.size });
    }
    return found;
  }

  async function limitsIn(run) {
    const file = await data.load(`limits-${run.limits}`);
    return [run, new Map(file.map(({ metric, limits }) => [metric, limits]))];
  }

  const worstFirst = (a, b) => (b.moved && b.worse) - (a.moved && a.worse) || b.moved - a.moved || b.harm - a.harm;

  function interval({ ratio, margin }) {
    return margin === null ? null : [ratio * Math.exp(-margin), ratio * Math.exp(margin)];
  }

  /** Cells that changed machine, method or version are listed as `unlike`, and compared only if asked `anyway`. */
  async function join(baseRuns, newRuns, isChosen, { everything, anyway }) {
    const [shared, ...limits] = await Promise.all([data.load("tracks"), ...newRuns.map(limitsIn)]);
    const tracks = unpackTracks(shared);
    const [before, after] = await Promise.all([baseRuns, newRuns].map((runs) => side(runs, tracks, isChosen)));
    const byCell = (results) => groupBy(results.values(), ({ track }) => track.cell);
    const [cellsBefore, cellsAfter] = [before, after].map(byCell);
    const found = { compared: 0, lost: [], fixed: [], unlike: [], unpaired: [] };
    const pairs = [];
    for (const result of after.values()) {
      const { track, number } = result;
      const base = before.get(number) ?? (cellsBefore.has(track.cell) && newestOf(cellsBefore.get(track.cell)));
      if (!base) found.unpaired.push({ track, result });
      if (!base || base.run === result.run) continue;
      const became = shared.changes[base.state][result.state];
      const unlike =
        shared.unlike[shared.origins[base.number]][shared.origins[number]] ||
        (base.version !== result.version && shared.edited);
      if (became === "failing") found.lost.push({ track, base, result });
      else if (became === "fixed") found.fixed.push({ track, base, result });
      else if (became && unlike) found.unlike.push(unlike);
      if (unlike && !anyway) continue;
      found.compared += became === "ran";
      pairs.push({ base, result });
    }
    for (const base of before.values())
      if (!cellsAfter.has(base.track.cell)) found.unpaired.push({ track: base.track, base });
    const rows = shared.noise.flatMap((noise) => differences(pairs, noise, shared, new Map(limits), everything));
    return { ...found, differences: rows.sort(worstFirst), metrics: shared.noise.map(({ metric }) => metric) };
  }

  return { interval, join };
})();
