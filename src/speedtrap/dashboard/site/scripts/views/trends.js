// Each suite's summaries over time.
"use strict";

{
  const EVERY_METRIC = "all";

  views.set("trends", {
    async draw(scope) {
      const summaries = await data.load("summaries");
      const groups = scope.lines(summaries.groups);
      const panels = panelsOf(groups);
      const offered = [EVERY_METRIC, ...summaries.metrics];
      const usual = panels.length > 2 ? "speedup" : EVERY_METRIC;
      const chosen = offered.includes(address.get("metric")) ? address.get("metric") : usual;
      const labelOf = (metric) => (metric === EVERY_METRIC ? "All" : format.capital(format.label(metric)));
      const tabs = parts.tabs(
        "Metric",
        offered.map((metric) => [labelOf(metric), address.with({ metric }), metric === chosen]),
      );

      const draw = (alike, metric, title, note) =>
        chart.draw({
          id: `trend-${panels.indexOf(alike)}-${metric}`,
          title,
          note,
          metric,
          lines: chart.lines(alike, metric),
          scope,
          height: 240,
        });
      const suiteLink = ([{ suite }]) =>
        html("a.plain", { href: address.with({ suite, metric: EVERY_METRIC }) }, suite);
      const everyMetric = (alike) => [
        html("h2.section", alike[0].suite, " ", html("span.muted", settingOf(alike[0]))),
        html(
          "div.columns",
          summaries.metrics.map((metric) => draw(alike, metric, labelOf(metric), summaries.notes[metric])),
        ),
      ];
      const charts =
        chosen === EVERY_METRIC
          ? panels.map(everyMetric)
          : html(
              "div.columns.wide",
              panels.map((alike) => draw(alike, chosen, suiteLink(alike), settingOf(alike[0]))),
            );
      const note =
        chosen === EVERY_METRIC
          ? "Each suite's summaries over time"
          : `${labelOf(chosen)} of each suite: ${summaries.notes[chosen]}`;
      return {
        title: "Trends",
        content: [
          parts.heading("Trends", note, tabs),
          groups.length
            ? [chart.hint(scope), charts, scope.parameters.suite && (await latestResults(groups, scope))]
            : parts.nothingSelected(),
          await picks.bar(),
        ],
      };
    },
  });
}
