// The address holds the whole view: #/VIEW?name=value&...
"use strict";

const DIMENSIONS = ["suite", "config", "mode", "dtype", "device"];
const FILTERS = ["days", "from", "to", ...DIMENSIONS, "branch"];

/** Each view registers {draw: async (scope) => {title, content}, unused: the filters that it has no use for}. */
const views = new Map();

const address = {
  get view() {
    return location.hash.replace(/^#\/?/, "").split("?")[0] || "overview";
  },

  get parameters() {
    const start = location.hash.indexOf("?");
    return Object.fromEntries(new URLSearchParams(start < 0 ? "" : location.hash.slice(start)));
  },

  get(name) {
    return address.parameters[name] ?? "";
  },

  spell(view, parameters) {
    const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
    return `#/${view}${query && `?${query}`}`;
  },

  /** A link to another view. The filters come along. */
  of(view, parameters = {}) {
    const current = address.parameters;
    return address.spell(view, { ...Object.fromEntries(FILTERS.map((name) => [name, current[name]])), ...parameters });
  },

  /** A link to this view with some parameters changed. An empty value removes one. */
  with(changes) {
    return address.spell(address.view, { ...address.parameters, ...changes });
  },

  change(changes) {
    location.hash = address.with(changes);
  },

  /** For what is already on the screen, such as a table's order: no redraw, and no step for the Back button. */
  note(changes) {
    history.replaceState(null, "", address.with(changes));
  },
};
