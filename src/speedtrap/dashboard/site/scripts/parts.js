// Small pieces that several views share. Colour never carries a meaning alone: each has a word or a shape too.
"use strict";

const parts = (() => {
  const COLOURS = 8;
  const TYPING_MS = 500;

  async function copy(text, button) {
    // The clipboard API is absent on a page served over plain HTTP from another machine.
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else {
      const field = document.body.appendChild(html("textarea", text));
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    const label = button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  }

  return {
    heading: (title, note, ...tools) =>
      html("div.heading", html("div", html("h1", title), note && html("p.muted", note)), html("div.actions", tools)),

    card: (title, note, ...content) =>
      html("section.card", html("header", html("h2", title), note && html("span.muted", note)), content),

    empty: (title, ...advice) => html("div.empty", html("h2", title), advice),

    nothingSelected() {
      const { suite, workload, id } = address.parameters;
      const href = address.spell(address.view, { suite: workload && suite, workload, id, days: "all" });
      return parts.empty(
        "Nothing matches these filters",
        html("p", html("a", { href }, "Clear them and show all time")),
      );
    },

    badge: (text, tone = "plain") => html(`span.badge.${tone}`, text),

    status(status) {
      const tone = status.failed ? "bad" : status.name === "pass" ? "good" : "plain";
      return parts.badge(status.name, tone);
    },

    /** The arrow says which way the figure went, and the colour and title whether that is bad. */
    change(ratio, worse, text = format.change(ratio)) {
      const word = worse ? "worse" : "better";
      return html(`span.delta.${word}`, { title: word }, `${ratio > 1 ? "▲" : "▼"} ${text}`, html("span.unseen", word));
    },

    /** For {before, after, ratio, worse}. A figure that rose from zero has no ratio. */
    changeOf: ({ before, after, ratio, worse }) =>
      ratio === null ? parts.change(after > before ? 2 : 0, worse, "") : parts.change(ratio, worse),

    nthColour: (index) => `var(--series-${index % COLOURS})`,

    colour: (config) => parts.nthColour(site.choices.config.indexOf(config)),

    config: (config) => html("span.config", html("i.swatch", { style: { color: parts.colour(config) } }), config),

    /** The address of a cell's page, at a run if one is given. With a `base` too, both are picked, `on` a metric. */
    cellAddress: (cell, run, base, on) =>
      address.of("workload", {
        suite: cell.suite,
        workload: cell.workload,
        cell: cell.config && parts.cellKey(cell),
        run: run?.name,
        pick: base && [base.name, run.name].join(),
        on,
      }),

    workloadLink: (cell, run) => html("a.name", { href: parts.cellAddress(cell, run) }, cell.workload),

    cellKey: (cell) => [cell.config, cell.mode, cell.dtype, cell.device].join(" "),

    /** Columns for the fields that differ among the rows. The CSV has them all. */
    cellColumns(rows, cellOf, runOf = () => undefined, fields = DIMENSIONS) {
      const shown = varying(rows.map(cellOf), fields);
      const workload = {
        name: "workload",
        value: (row) => cellOf(row).workload,
        show: (row) => parts.workloadLink(cellOf(row), runOf(row)),
      };
      const column = (name) => ({
        name,
        value: (row) => cellOf(row)[name],
        show: (row) => (name === "config" ? parts.config(cellOf(row).config) : html("span.muted", cellOf(row)[name])),
        onlyInCsv: !shown.includes(name),
      });
      return [workload, ...fields.map(column)];
    },

    /** As `cellColumns`, with the machine if it differs, and the config if the store has several. */
    trackColumns(rows, trackOf, runOf) {
      const columns = parts.cellColumns(rows, trackOf, runOf, [...DIMENSIONS, "machine"]);
      columns.find(({ name }) => name === "config").onlyInCsv = site.choices.config.length < 2;
      return columns;
    },

    /** `endsOf(row)` gives the arguments of `cellAddress`. */
    whyColumn: (endsOf) => ({
      name: "why",
      label: "",
      onlyOnPage: true,
      show: (row) => html("a.why", { href: parts.cellAddress(...endsOf(row)), title: "Explain or bisect" }, "Why"),
    }),

    copyButton: (label, text) => html("button", { onclick: (event) => copy(text, event.currentTarget) }, label),

    /** Lines break between words, and not at a flag's hyphens. */
    command: (text) =>
      html(
        "div.command",
        html(
          "code",
          text.split(/( +)/).map((word) => (word.trim() ? html("span", word) : word)),
        ),
        parts.copyButton("Copy", text),
      ),

    /** A command that reads the store. */
    storeCommand: (text) => parts.command(`${text} ${site.store_option}`.trim()),

    /** Where an export has no room for something: `what` is missing, and these words after `speedtrap` give it. */
    notExported: (what, words) => [
      html("p", `This export does not hold ${what}. Serve the dashboard, or use:`),
      parts.storeCommand(["speedtrap", ...words].map(format.quoted).join(" ")),
    ],

    /** Labels beside values. A row without a value is left out. */
    facts: (rows) =>
      html(
        "dl.facts",
        rows
          .filter(([, value]) => value?.length !== 0 && value)
          .map(([name, value]) => [html("dt", name), html("dd", value)]),
      ),

    tile: (label, value, note, tone = "plain") =>
      html(`div.tile.${tone}`, html("span.muted", label), html("strong", value), note && html("span.muted", note)),

    /** Links that work as a switch. Each option is [label, href, isCurrent]. */
    tabs: (label, options) =>
      html(
        "nav.tabs",
        { "aria-label": label },
        options.map(([text, href, current], index) =>
          html("a", { href, id: `${label}-${index}`, "aria-current": current && "true" }, text),
        ),
      ),

    /** Each option is [value, label]. A value from the address that is not among them still shows. */
    select(id, label, options, value, onchange) {
      const all = options.some(([each]) => each === value) ? options : [...options, [value, value]];
      const control = html(
        "select",
        { id, onchange: () => onchange(control.value) },
        all.map(([each, text]) => html("option", { value: each, selected: each === value }, text)),
      );
      return html("label.field", html("span", label), control);
    },

    /** Most keys leave a valid date behind, so one counts only when the typing pauses. A year has to be whole. */
    date(id, label, value, onchange) {
      let timer;
      const settle = () => {
        clearTimeout(timer);
        if (!input.isConnected || !(input.value >= "1970")) return;
        delete input.dataset.typing;
        onchange(input.value);
      };
      const oninput = () => {
        clearTimeout(timer);
        input.dataset.typing = "true";
        timer = setTimeout(settle, TYPING_MS);
      };
      const onkeydown = ({ key }) => key === "Enter" && settle();
      const input = html("input", { id, type: "date", max: "9999-12-31", value, oninput, onkeydown });
      return html("label.field", html("span", label), input);
    },

    /** What a run measured, in a few words. */
    revision(run) {
      const torch = [run.torch, run.torch_commit && format.commit(run.torch_commit)].filter(Boolean).join(" at ");
      const hasProject = run.commit && run.commit !== run.torch_commit;
      return [torch && `torch ${torch}`, hasProject && `${run.branch || "commit"} ${format.commit(run.commit)}`]
        .filter(Boolean)
        .join(" · ");
    },
  };
})();
