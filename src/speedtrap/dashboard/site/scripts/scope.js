// What the filters in the address select.
"use strict";

const DEFAULT_DAYS = 90;
const SETTING = ["mode", "dtype", "device"];

class Scope {
  /** `around` is a run that must show whatever the filters say, such as the one that a link leads to. */
  constructor(parameters, around = runNamed(parameters.run)) {
    this.parameters = { ...parameters };
    if (around?.kind === "branch") this.parameters.branch = around.branch;
    const { branch } = this.parameters;
    const onBranch = site.runs.filter((run) => run.kind !== "branch" || run.branch === branch);
    const eligible = onBranch.length ? onBranch : site.runs;
    const newest = eligible.at(-1).time;
    let [from, to] = Scope.range(this.parameters, newest);
    if (around && (around.time < from || around.time > to)) {
      Object.assign(this.parameters, Scope.datesAround(around));
      [from, to] = Scope.range(this.parameters, newest);
    }
    this.runs = eligible.filter((run) => run.time >= from && run.time <= to);
    this.latest = (branch && this.runs.findLast((run) => run.branch === branch)) || this.runs.at(-1);
    // Findings are the main line's whatever branch is chosen, so they go by these two.
    this.start = site.runs.find((run) => run.time >= from);
    this.end = site.runs.findLast((run) => run.time <= to);
    this.narrowed = DIMENSIONS.filter((name) => parameters[name]);
    this.reachesPresent = to >= newest;
    this.selected = new Set(this.runs.map((run) => run.index));
  }

  /** Days count back from the newest run and not from today, so that an archive does not open empty. */
  static range({ days, from, to }, newest) {
    if (from || to) return [Scope.time(from) ?? -Infinity, Scope.endOf(to) ?? Infinity];
    return [days === "all" ? -Infinity : newest - (Number(days) || DEFAULT_DAYS) * DAY, Infinity];
  }

  static datesAround(run) {
    const reach = (DEFAULT_DAYS / 3) * DAY;
    return { days: "", from: format.isoDate(run.time - reach), to: format.isoDate(run.time + reach) };
  }

  static time(text) {
    const time = /^\d{4}-\d\d-\d\d/.test(text)
      ? Date.parse(text.length > 10 ? `${text.replace(/Z$/, "")}Z` : text)
      : NaN;
    return Number.isNaN(time) ? null : time;
  }

  static endOf(text) {
    const time = Scope.time(text);
    return time === null ? null : time + (text.length > 10 ? 999 : DAY - 1);
  }

  /** Whether a cell, or anything with some of a cell's fields, passes the filters. */
  matches(cell, ignoring = "") {
    return this.narrowed.every(
      (name) => name === ignoring || cell[name] === undefined || cell[name] === this.parameters[name],
    );
  }

  /** Where in a line its selected runs are. */
  positions(line) {
    const found = [];
    line.runs.forEach((run, position) => this.selected.has(run) && found.push(position));
    return found;
  }

  /** A line's last point up to a run, or else its first in the range. */
  last(line, until = this.latest) {
    const positions = this.positions(line);
    const position = positions.findLast((each) => line.runs[each] <= until.index) ?? positions[0];
    return { position, run: site.runs[line.runs[position]] };
  }

  /** The lines that pass the filters and have a run in the range. */
  lines(lines) {
    return lines.filter((line) => this.matches(line) && line.runs.some((run) => this.selected.has(run)));
  }

  /** A line's changes in the range. A level that also rests on later runs is the median of those up to its end. */
  changes(line) {
    const asSeen = (change) => {
      if (change.through <= this.end.index) return change;
      const isSeen = (value, at) => value !== null && line.runs[at] >= change.run && line.runs[at] <= this.end.index;
      const seen = line.values.filter(isSeen).sort((a, b) => a - b);
      const after = seen[seen.length >> 1];
      const restated = (ends) => ends && { ...ends, after, ratio: ends.ratio && after / ends.before };
      return { ...restated(change), net: restated(change.net) };
    };
    return line.changes.filter((change) => this.selected.has(change.run)).map(asSeen);
  }

  /** As they stood at the range's end, in the command line's order. Those resolved before its start are left out. */
  async findings() {
    const findings = await data.load(`known-${this.end.known}`);
    const isChosen = (values) => this.matches(Object.fromEntries(DIMENSIONS.map((name, at) => [name, values[at]])));
    return findings.filter(
      ({ first, resolved, scopes }) =>
        first <= this.end.index &&
        (resolved ?? Infinity) >= this.start.index &&
        (!this.narrowed.length || scopes.some(isChosen)),
    );
  }
}

function settingOf(cell) {
  return SETTING.map((name) => cell[name])
    .filter((value) => value !== "unknown")
    .join(" · ");
}

function isSameCell(one, other) {
  return ["workload", ...DIMENSIONS].every((name) => one[name] === other[name]);
}

/** Summaries that share a chart: those of one suite and setting. */
function panelsOf(groups) {
  return [...groupBy(groups, (group) => JSON.stringify([group.suite, settingOf(group)])).values()];
}

function newestOf(rows) {
  return rows.reduce((newest, row) => (row.run.index > newest.run.index ? row : newest));
}

/** Of these fields, the ones that tell the cells apart. */
function varying(cells, fields = DIMENSIONS) {
  return fields.filter((name) => cells.some((cell) => cell[name] !== cells[0][name]));
}
