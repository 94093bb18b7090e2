// Small pieces that several views share. Colour never carries a meaning alone: each has a word or a shape too.
"use strict";

const parts = (() => {
  const COLOURS = 8;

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

    nothingSelected: () =>
      parts.empty(
        "Nothing matches these filters",
        html("p", html("a", { href: address.spell(address.view, { days: "all" }) }, "Clear them and show all time")),
      ),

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

    colour: (config) => `var(--series-${site.choices.config.indexOf(config) % COLOURS})`,

    config: (config) => html("span.config", html("i.swatch", { style: { color: parts.colour(config) } }), config),

    /** A link to a cell's page, at a run if one is given. */
    workloadLink(cell, run) {
      const href = address.of("workload", {
        suite: cell.suite,
        workload: cell.workload,
        cell: cell.config && parts.cellKey(cell),
        run: run?.name,
      });
      return html("a.name", { href }, cell.workload);
    },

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
