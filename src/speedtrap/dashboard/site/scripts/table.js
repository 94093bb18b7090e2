// A table that sorts, searches, pages and downloads as CSV.
//
// A column is {name, label?, value(row), show?(row), numeric?, order?(row), onlyInCsv?, onlyOnPage?}.
// `value` is what is sorted and downloaded, and `show` what is drawn; a search finds the words of both. Rows come in
// their natural rank.
"use strict";

const table = (() => {
  const PAGE_ROWS = 40;
  const SEARCH_FROM_ROWS = 12;
  const FORMULA = /^\s*[=+\-@]|^[\t\r]/;
  const byText = new Intl.Collator("en", { numeric: true }).compare;

  const labelOf = (column) => column.label ?? format.capital(column.name);

  function csvCell(value) {
    if (typeof value !== "string") return String(value ?? "");
    return `"${(FORMULA.test(value) ? `'${value}` : value).replaceAll('"', '""')}"`;
  }

  function download(name, columns, rows) {
    const kept = columns.filter((column) => !column.onlyOnPage);
    const lines = [kept.map((column) => column.name), ...rows.map((row) => kept.map((column) => column.value(row)))];
    // The byte order mark tells Excel that this is UTF-8.
    const text = `\ufeff${lines.map((line) => line.map(csvCell).join(",")).join("\r\n")}\r\n`;
    const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
    html("a", { href, download: `speedtrap-${name}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** Rows with one value look alike, and drawing each of thousands would be slow. */
  function wordsOf(column) {
    const known = new Map();
    return (row) => {
      const value = column.value(row) ?? "";
      if (!known.has(value)) known.set(value, `${value} ${html("p", column.show?.(row)).textContent}`);
      return known.get(value);
    };
  }

  function searched(rows, columns, text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    if (!words.length) return rows;
    const textual = columns.filter((column) => !column.numeric && !column.onlyOnPage).map(wordsOf);
    return rows.filter((row) => {
      const whole = textual
        .map((of) => of(row))
        .join(" ")
        .toLowerCase();
      return words.every((word) => whole.includes(word));
    });
  }

  /** Rows without a value go last, whichever the direction. */
  function sorted(rows, columns, sort) {
    const column = columns.find(({ name }) => sort === name || sort === `-${name}`);
    if (!column) return rows;
    const sign = sort === column.name ? 1 : -1;
    const compare = column.numeric || column.order ? (a, b) => a - b : byText;
    return rows
      .map((row) => [(column.order ?? column.value)(row) ?? null, row])
      .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b)))
      .map(([, row]) => row);
  }

  function headerCell(id, column, sort, onsort) {
    const label = labelOf(column);
    const [up, down] = [column.name, `-${column.name}`];
    const [first, second] = column.numeric ? [down, up] : [up, down];
    const onclick = () => onsort(sort === first ? second : sort === second ? "" : first, `${id}-by-${column.name}`);
    return html(
      column.numeric ? "th.number" : "th",
      { scope: "col", "aria-sort": sort === up ? "ascending" : sort === down && "descending" },
      column.value ? html("button", { id: `${id}-by-${column.name}`, onclick }, label) : label,
    );
  }

  function bodyRow(row, columns, isCurrent) {
    const cells = columns.map((column) => {
      const content = column.show ? column.show(row) : String(column.value(row) ?? "–");
      return column.numeric ? html("td.number", { "data-label": labelOf(column) }, content) : html("td", content);
    });
    return html("tr", { "aria-current": isCurrent?.(row) && "true" }, cells);
  }

  function draw({ id, title, note, columns, rows, pageRows = PAGE_ROWS, empty = "Nothing here.", tools, isCurrent }) {
    const drawn = columns.filter((column) => !column.onlyInCsv);
    const [body, foot] = [html("div.scroll"), html("footer")];
    const state = (name) => address.get(`${id}.${name}`);
    const chosen = () => sorted(searched(rows, columns, state("search")), columns, state("sort"));

    function update(name, value, focus) {
      address.note({ [`${id}.${name}`]: value });
      redraw();
      if (focus) document.getElementById(focus)?.focus({ preventScroll: true });
    }

    function redraw() {
      const all = chosen();
      const limit = Math.max(Number(state("rows")) || 0, pageRows);
      const head = drawn.map((column) => headerCell(id, column, state("sort"), (...how) => update("sort", ...how)));
      const lines = all.slice(0, limit).map((row) => bodyRow(row, drawn, isCurrent));
      const whole = html("table", { id }, html("thead", html("tr", head)), html("tbody", lines));
      fill(body, all.length ? whole : html("p.muted.none", rows.length ? "No row matches the search." : empty));
      const onclick = () => update("rows", limit + 4 * pageRows, `${id}-more`);
      const count = html("span.muted", `${format.count(limit)} of ${format.count(all.length)}`);
      fill(foot, all.length > limit && [count, html("button", { id: `${id}-more`, onclick }, "Show more")]);
    }

    const search = html("input", {
      id: `${id}-search`,
      type: "search",
      placeholder: "Search",
      "aria-label": `Search ${title}`,
      value: state("search"),
      oninput: () => update("search", search.value),
    });
    const actions = [
      tools,
      (rows.length > SEARCH_FROM_ROWS || state("search")) && search,
      rows.length > 0 && csvButton(id, title, columns, chosen),
    ];
    redraw();
    const header = html("header", html("h2", title), note && html("span.muted", note), html("div.actions", actions));
    return html("section.card.listing", header, body, foot);
  }

  function csvButton(id, title, columns, rowsOf) {
    const onclick = () => download(id, columns, rowsOf());
    return html("button.quiet", { id: `${id}-csv`, "aria-label": `Download ${title} as CSV`, onclick }, "↓ CSV");
  }

  return { draw, csvButton };
})();
