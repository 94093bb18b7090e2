// The filter bar, and the box that finds a workload.
"use strict";

const filters = (() => {
  const RANGES = [
    ["7", "7 days"],
    ["30", "30 days"],
    ["", `${DEFAULT_DAYS} days`],
    ["365", "1 year"],
    ["all", "All"],
  ];
  const narrow = matchMedia("(max-width: 720px)");
  let openOnPhone = false;

  function dateField(name, dates) {
    const choose = (date) => address.change({ days: "", run: "", [name]: date });
    const field = parts.date(`filter-${name}`, name, dates[name].slice(0, 10), choose);
    field.classList.add("active");
    return field;
  }

  function timeFields(scope) {
    const { days = "", from, to } = scope.parameters;
    const [first, last] = [scope.runs[0] ?? site.runs[0], scope.runs.at(-1) ?? site.runs.at(-1)];
    const dates = { days: "", run: "", from: from ?? format.isoDate(first.time), to: to ?? format.isoDate(last.time) };
    const choose = (value) => address.change(value === "dates" ? dates : { days: value, from: "", to: "", run: "" });
    return [
      parts.select("filter-days", "time", [...RANGES, ["dates", "Dates"]], from || to ? "dates" : days, choose),
      (from || to) && [dateField("from", dates), dateField("to", dates)],
    ];
  }

  function choiceField(name, choices, every, scope) {
    const value = scope.parameters[name] ?? "";
    if (choices.length < (name === "branch" ? 1 : 2) && !value) return null;
    const options = [["", every], ...choices.map((each) => [each, each])];
    const field = parts.select(`filter-${name}`, name, options, value, (chosen) => address.change({ [name]: chosen }));
    field.classList.toggle("active", Boolean(value));
    return field;
  }

  return {
    /** A filter with nothing to choose between is not shown. */
    bar(scope, unused = []) {
      const fields = [
        !unused.includes("time") && timeFields(scope),
        DIMENSIONS.filter((name) => !unused.includes(name)).map((name) =>
          choiceField(name, site.choices[name], "All", scope),
        ),
        !unused.includes("branch") && choiceField("branch", site.choices.branch, "Main line", scope),
      ]
        .flat(Infinity)
        .filter(Boolean);
      if (!fields.length) return null;
      const active = FILTERS.filter((name) => scope.parameters[name] && !unused.includes(name));
      const clear = address.with(Object.fromEntries(active.map((name) => [name, ""])));
      return html(
        "details.filters",
        { open: !narrow.matches || openOnPhone, ontoggle: ({ target }) => (openOnPhone = target.open) },
        html("summary", "Filters", html("span.muted", active.map((name) => scope.parameters[name]).join(" · "))),
        html("div.fields", fields, active.length > 0 && html("a", { href: clear }, "Reset")),
      );
    },

    finder() {
      const labelOf = (each) => `${each.workload} (${each.suite})`;
      const open = (found) => {
        if (!found) return;
        input.value = "";
        location.hash = address.of("workload", { suite: found.suite, workload: found.workload });
      };
      const nearest = (text) =>
        site.workloads.find((each) => each.workload.toLowerCase() === text) ??
        site.workloads.find((each) => labelOf(each).toLowerCase().includes(text));
      const input = html("input", {
        id: "find",
        type: "search",
        list: "workloads",
        placeholder: "Find a workload",
        "aria-label": "Find a workload",
        "aria-keyshortcuts": "/",
        oninput: () => open(site.workloads.find((each) => labelOf(each) === input.value)),
        onkeydown: ({ key }) => key === "Enter" && input.value && open(nearest(input.value.trim().toLowerCase())),
      });
      const options = site.workloads.map((each) => html("option", { value: labelOf(each) }));
      return [input, html("datalist", { id: "workloads" }, options)];
    },
  };
})();
