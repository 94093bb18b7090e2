// Tables of cells with their headline figures.
"use strict";

const HEADLINE_METRICS = [
  "speedup",
  "latency_ms",
  "eager_latency_ms",
  "compile_s",
  "peak_memory_bytes",
  "graph_breaks",
  "bandwidth_gb_s",
  "flop_s",
  "tokens_s",
];

/** A row is {run, status, position, series}: its figures are at that position in each of the series. */
function resultColumns(rows, usualRun) {
  const valueOf = (row, metric) => row.series.find((each) => each.metric === metric)?.values[row.position] ?? null;
  const figure = (metric) => ({
    name: metric,
    label: format.capital(format.label(metric)),
    numeric: true,
    value: (row) => valueOf(row, metric),
    show: (row) => format.value(metric, valueOf(row, metric)),
  });
  return [
    measuredColumn(rows, usualRun),
    { name: "status", value: (row) => row.status.name, show: (row) => parts.status(row.status) },
    ...HEADLINE_METRICS.filter((metric) => rows.some((row) => valueOf(row, metric) !== null)).map(figure),
  ];
}

/** Which run each row is from. It is shown only if that is not the same for all. */
function measuredColumn(rows, usualRun) {
  return {
    name: "run",
    label: "Measured",
    value: (row) => row.run.name,
    order: (row) => row.run.index,
    show: ({ run }) =>
      html(
        "span.muted",
        { title: run.name },
        run.started ? format.day(run.time) : "undated",
        run.kind !== "nightly" && ` · ${run.kind}`,
      ),
    onlyInCsv: rows.every((row) => row.run === usualRun),
  };
}

/** Each cell of these summaries, from the last run that had it among the summaries' last runs. */
async function latestResults(groups, scope) {
  const runs = distinct(groups.map((group) => scope.last(group).run));
  const [shared, ...files] = await Promise.all(["tracks", ...runs.map((run) => `run-${run.id}`)].map(data.load));
  const tracks = unpackTracks(shared);
  const all = files.flatMap((file, index) =>
    file.tracks.map((number, position) => ({
      track: tracks[number],
      run: runs[index],
      status: statusAt(file.statuses, position),
      position,
      series: file.series,
    })),
  );
  const rows = [
    ...groupBy(
      all.filter((row) => scope.matches(row.track)),
      (row) => row.track.cell,
    ).values(),
  ].map(newestOf);
  rows.sort((a, b) => b.status.failed - a.status.failed || a.track.cell - b.track.cell);
  const columns = [...parts.cellColumns(rows, (row) => row.track), ...resultColumns(rows, scope.latest)];
  return table.draw({ id: "results", title: "Workloads", note: "latest figures, failures first", columns, rows });
}
