// The address holds the whole view: #/VIEW?name=value&...
"use strict";

const DIMENSIONS = ["suite", "config", "mode", "dtype", "device"];
const FILTERS = ["days", "from", "to", ...DIMENSIONS, "branch"];

/** Each view registers {draw: async (scope) => {title, content}, unused: the filters that it has no use for}. */
const views = new Map();

const address = {
  parse(hash) {
    const [, view, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(hash);
    return { view: view || "overview", parameters: Object.fromEntries(new URLSearchParams(query)) };
  },

  spell(view, parameters) {
    const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
    return `#/${view}${query && `?${query}`}`;
  },

  get view() {
    return address.parse(location.hash).view;
  },

  get parameters() {
    return address.parse(location.hash).parameters;
  },

  get(name) {
    return address.parameters[name] ?? "";
  },

  /** A link to another view. The filters come along, except a workload's suite, which is part of its name. */
  of(to, parameters = {}) {
    const { view, parameters: current } = address.parse(location.hash);
    const kept = FILTERS.filter((name) => name !== "suite" || view !== "workload").map((name) => [name, current[name]]);
    return address.spell(to, { ...Object.fromEntries(kept), ...parameters });
  },

  /** A link to this view with some parameters changed. An empty value removes one. */
  with(changes, hash = location.hash) {
    const { view, parameters } = address.parse(hash);
    return address.spell(view, { ...parameters, ...changes });
  },

  change(changes) {
    location.hash = address.with(changes);
  },

  /** For what is already on the screen, such as a table's order: no redraw, and no step for the Back button. */
  note(changes) {
    history.replaceState(null, "", address.with(changes));
    for (const link of document.querySelectorAll(`main a[href^="#/${CSS.escape(address.view)}"]`)) {
      link.setAttribute("href", address.with(changes, link.hash));
    }
  },
};
