// One workload: its cells in one run, the changes detected, and every metric over time with eager beside compiled.
"use strict";

{
  const eagerOf = (metric) => `eager_${metric}`;
  const seriesOf = (track, metric) => track.series.find((series) => series.metric === metric);

  /** Each cell's last result up to a run, so that a weekly config stays in sight on other nights. */
  function cellsAt(tracks, until, scope) {
    const rows = tracks
      .map((track) => ({ track, series: track.series, ...scope.last(track, until) }))
      .filter((row) => row.run.index <= until.index)
      .map((row) => ({ ...row, status: statusAt(row.track.statuses, row.position) }));
    return [...groupBy(rows, (row) => parts.cellKey(row.track)).values()].map(newestOf);
  }

  function cellTable(rows, current, until, scope) {
    const choose = (row) =>
      html(
        "a",
        { id: `cell-${rows.indexOf(row)}`, href: address.with({ cell: parts.cellKey(row.track) }) },
        parts.config(row.track.config),
      );
    const columns = [
      { name: "config", value: (row) => row.track.config, show: choose },
      ...parts.cellColumns(rows, (row) => row.track, undefined, SETTING).slice(1),
      ...resultColumns(rows, until),
    ];
    const options = scope.runs.toReversed().map((run) => [run.name, `${format.runTime(run)} · ${run.kind}`]);
    const tools = parts.select("cell-run", "as of", options, until.name, (run) => address.change({ run }));
    return table.draw({
      id: "cells",
      title: "Cells",
      columns,
      rows,
      tools,
      isCurrent: (row) => row === current,
      empty: "It had not been measured by this run.",
    });
  }

  function charts(tracks, chosen, scope) {
    const measured = (metric) => tracks.some((track) => seriesOf(track, metric));
    const metrics = [...site.metrics.keys()].filter(measured);
    const alone = metrics.filter((metric) => !metrics.some((other) => eagerOf(other) === metric));
    const ownTracks = tracks.filter((track) => track.config === chosen.config);
    return (alone.length ? alone : ["speedup"]).map((metric, index) => {
      const eager = measured(eagerOf(metric)) ? chart.lines(ownTracks, eagerOf(metric), () => "eager baseline") : [];
      const lines = [
        ...eager.map((line) => ({ ...line, colour: "var(--muted)", dash: "4 3", isEager: true, code_changes: [] })),
        ...chart.lines(tracks, metric),
      ];
      return chart.draw({
        id: `metric-${index}`,
        title: format.capital(format.label(metric)),
        metric,
        lines,
        scope,
        height: 200,
      });
    });
  }

  /** Of the chosen cell, over all versions of its workload. */
  function phaseChart(tracks, chosen, scope) {
    const own = tracks.filter((track) => track.config === chosen.config);
    const phases = own.flatMap((track) => track.phases.map((phase) => ({ ...track, ...phase })));
    const names = distinct(phases.map((phase) => phase.label));
    const lines = phases.map((phase) => ({
      ...phase,
      colour: parts.nthColour(site.choices.config.length + names.indexOf(phase.label)),
      isBar: true,
      statuses: null,
      changes: [],
      code_changes: [],
    }));
    const title = "Compile time by phase";
    return chart.draw({
      id: "phases",
      title,
      note: chosen.config,
      metric: "compile_s",
      lines,
      scope,
      height: 200,
      stacked: true,
    });
  }

  function changeTable(tracks, scope) {
    const rows = tracks.flatMap((track) =>
      track.series.flatMap((series) =>
        scope
          .changes({ ...series, runs: track.runs })
          .map((change) => ({ ...change, track, metric: series.metric, run: site.runs[change.run] })),
      ),
    );
    const size = (row) => Math.abs(Math.log(row.ratio ?? Math.E));
    rows.sort((a, b) => b.worse - a.worse || size(b) - size(a) || 0);
    const figure = (name) => ({
      name,
      numeric: true,
      value: (row) => row[name],
      show: (row) => format.value(row.metric, row[name]),
    });
    const findingOf = (row) => site.findings.find((finding) => finding.id === row.finding);
    const columns = [
      {
        name: "run",
        label: "From",
        value: (row) => row.run.name,
        order: (row) => row.run.index,
        show: (row) =>
          html(
            "a",
            { href: address.with({ run: row.run.name, cell: parts.cellKey(row.track) }) },
            format.runDate(row.run),
          ),
      },
      { name: "config", value: (row) => row.track.config, show: (row) => parts.config(row.track.config) },
      { name: "metric", value: (row) => row.metric, show: (row) => format.label(row.metric) },
      figure("before"),
      figure("after"),
      { name: "ratio", label: "Change", numeric: true, value: (row) => row.ratio, show: (row) => parts.changeOf(row) },
      {
        name: "finding",
        value: (row) => findingOf(row)?.title,
        show: (row) => findingOf(row) && findingParts.link(findingOf(row)),
      },
    ];
    return (
      rows.length > 0 &&
      table.draw({ id: "changes", title: "Detected changes", note: "worst first", columns, rows, pageRows: 6 })
    );
  }

  views.set("workload", {
    unused: ["suite"],
    async draw(scope) {
      const [name, workload] = [scope.parameters.workload, workloadOf(scope.parameters)];
      if (!workload)
        return {
          title: "Unknown workload",
          content: parts.empty(`No workload is named “${name ?? ""}”`, html("p.muted", "Press / to find one.")),
        };
      const tracks = scope.lines(await data.load(`workload-${workload.id}`));
      const suiteLink = html("a", { href: address.of("trends", { suite: workload.suite }) }, workload.suite);
      if (!tracks.length) return { title: name, content: [parts.heading(name, suiteLink), parts.nothingSelected()] };

      const until =
        runNamed(address.get("run")) ?? picks.runs().findLast((run) => scope.selected.has(run.index)) ?? scope.latest;
      const rows = cellsAt(tracks, until, scope);
      const current =
        rows.find((row) => parts.cellKey(row.track) === address.get("cell")) ??
        rows.find((row) => row.status.failed) ??
        rows[0];
      const chosen = current?.track ?? tracks[0];
      const alike = tracks.filter((track) => settingOf(track) === settingOf(chosen));
      const details =
        current &&
        (await cellDetails.load(current.run, workload)).find(
          ({ cell }) => parts.cellKey(cell) === parts.cellKey(chosen),
        );
      const [between, bar] = await Promise.all([
        explanation.between(workload, chosen, ...picks.pair()),
        picks.bar(chosen),
      ]);
      const hasHistory =
        distinct(alike.flatMap((track) => scope.positions(track).map((position) => track.runs[position]))).length > 1;
      return {
        title: name,
        content: [
          parts.heading(name, [suiteLink, settingOf(chosen) && ` · ${settingOf(chosen)}`]),
          cellTable(rows, current, until, scope),
          hasHistory && [
            html("div.columns", charts(alike, chosen, scope), phaseChart(alike, chosen, scope)),
            chart.hint(scope, alike),
          ],
          between,
          hasHistory && changeTable(alike, scope),
          current && [
            html("h2.section", chosen.config, " ", html("span.muted", `in ${current.run.name}`)),
            cellDetails.draw(current.run, chosen, details),
          ],
          bar,
        ],
      };
    },
  });
}
