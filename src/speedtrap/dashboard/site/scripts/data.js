// Loads data files. Each is a script that calls speedtrap.receive, since a page on disk may not fetch.
"use strict";

/** The runs, metrics, workloads and findings in brief. Other files refer to these by position. */
let site;

const FIRST_LETTER = "a".charCodeAt(0);

/** A file belongs to a newer state of the store than `site` does. */
class Outdated extends Error {}

class NotThere extends Error {}

const data = (() => {
  const KEPT_FILES = 64;
  const kept = new Map();

  window.speedtrap = {
    receive(version, json) {
      document.currentScript.received = { version, content: JSON.parse(json) };
    },
  };

  function request(name, version) {
    return new Promise((resolve, reject) => {
      const script = html("script", { src: `data/${name}.js?v=${version}` });
      script.onload = script.onerror = () => {
        script.remove();
        if (script.received) resolve(script.received);
        else reject(new NotThere(`data/${name}.js could not be loaded.`));
      };
      document.head.append(script);
    });
  }

  async function requestCurrent(name) {
    const wanted = site.version;
    const { version, content } = await request(name, wanted);
    if (version !== wanted) throw new Outdated("The store keeps changing.");
    return content;
  }

  return {
    async loadSite() {
      const { version, content } = await request("site", Date.now());
      kept.clear();
      site = { ...content, version, metrics: new Map(content.metrics.map((metric) => [metric.name, metric])) };
      site.statuses.forEach((status, index) => (status.letter = String.fromCharCode(FIRST_LETTER + index)));
      site.runs.forEach((run, index) => (run.index = index));
    },

    load(name) {
      if (!kept.has(name)) {
        if (kept.size >= KEPT_FILES) kept.delete(kept.keys().next().value);
        kept.set(name, requestCurrent(name));
        kept.get(name).catch(() => kept.delete(name));
      }
      return kept.get(name);
    },

    /** `problem` says why a served page cannot follow its store. */
    async news() {
      try {
        const { version, content } = await request("version", Date.now());
        return { isNewer: version !== site.version, problem: content.problem };
      } catch {
        return { isNewer: false, problem: "The server does not answer. Start `speedtrap dashboard` again." };
      }
    },
  };
})();

/** A line's statuses are a letter for each of its runs. */
function statusAt(letters, position) {
  return site.statuses[letters.charCodeAt(position) - FIRST_LETTER];
}

/** The runs that say how things stood after this one: the last of each plan and machine, oldest first. */
function standingAt(run) {
  return run.standing.map((index) => site.runs[index]);
}

/** A metric that only failed cells recorded has no series, and so no entry. */
function metricNamed(name) {
  return site.metrics.get(name) ?? { label: name, unit: "", style: "plain" };
}

function runNamed(name) {
  return site.runs.find((run) => run.name === name);
}

function workloadOf({ suite, workload }) {
  return site.workloads.find((each) => each.workload === workload && (!suite || each.suite === suite));
}

/** The `tracks` file holds a column for each field. */
function unpackTracks({ cells, columns }) {
  const fields = Object.entries(columns);
  return cells.map((cell, number) => {
    const track = { cell };
    for (const [name, { words, numbers }] of fields) track[name] = words[numbers[number]];
    return track;
  });
}
