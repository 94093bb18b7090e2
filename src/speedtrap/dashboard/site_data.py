"""Every data file of the page, by name, for one state of a store. The server and the export both read from here."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import platform
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from speedtrap import __version__
from speedtrap.analysis.config_tradeoffs import ConfigPairs
from speedtrap.analysis.findings.review import remember, review
from speedtrap.analysis.summary import PASS_RATE
from speedtrap.core.cell import SCOPE_FIELDS, STATUSES
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.errors import UserError
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import METRICS, describe, in_usual_order
from speedtrap.dashboard import cells, comparisons, details, findings, runs
from speedtrap.dashboard.encoding import file_id, script
from speedtrap.dashboard.lines import Json, Lines
from speedtrap.dashboard.privacy import Censor
from speedtrap.dashboard.summaries import summaries
from speedtrap.report.advice import Adviser
from speedtrap.store import Store

ASSETS = Path(__file__).with_name("site")
# Samples outweigh all else in a store, so an export has them only for its newest runs, up to this many outcomes.
_EXPORTED_OUTCOMES = 50_000
_LOG_NAME = re.compile(r"log-(\w+)-(\d{1,9})")


def version_of(store: Store) -> str:
    """Changes whenever the runs or the decisions do."""
    decisions = [(path.name, path.stat().st_mtime_ns) for path in store.decision_files()]
    state = [__version__, sorted(store.fingerprints().items()), decisions]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


class SiteData:
    """A `live` site is served, and has every run's details. Only a `private` one has logs and local paths."""

    COMMON_FILES = ("summaries", "tracks", "micro", "version", "site")

    def __init__(self, store: Store, *, live: bool, private: bool) -> None:
        self._store, self._live, self._private = store, live, private
        # Taken first, so that what is written during the analysis shows as a change next time.
        self.version = version_of(store)
        self._review = review(store)
        # Not for a served page, which also sees every run while most of its results are still to come.
        if not live:
            remember(store, self._review)
        self._censor = Censor([platform.node(), *store.hosts()])
        self._history = self._review.everything
        self._lines = Lines(self._review)
        self._order = {run.name: index for index, run in enumerate(self._history.runs)}
        self._findings = [finding for finding in self._review.findings if finding.first_run in self._order]
        self._read = functools.lru_cache(maxsize=4)(store.read_files)
        workloads = [(track.cell.suite, track.cell.workload) for track in self._history.tracks]
        self._tracks_of = grouped(range(len(workloads)), workloads.__getitem__)
        self._choices = self._filter_choices()
        self._detailed = self._detailed_runs()
        self._makers = dict(self._files())
        self.script = functools.lru_cache(maxsize=128 if live else 0)(self._script)

    def _filter_choices(self) -> dict[str, list[str]]:
        found = {name: sorted({getattr(track.cell, name) for track in self._history.tracks}) for name in SCOPE_FIELDS}
        return found | {"config": in_usual_order(found["config"], BUILT_IN_CONFIGS)}

    def _detailed_runs(self) -> set[int]:
        newest_first = list(reversed(range(len(self._history.runs))))
        if self._live:
            return set(newest_first)
        sizes = itertools.accumulate(self._history.planned.sum(axis=0)[::-1].tolist(), initial=0)
        last_of_plan = {run.plan: index for index, run in enumerate(self._history.runs)}
        recent = [index for index, before in zip(newest_first, sizes, strict=False) if before < _EXPORTED_OUTCOMES]
        return {*recent, *last_of_plan.values()}

    def _files(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """A run's files come together, so that it is read once. `site` is last, so that an export is whole by then."""
        history, lines = self._history, self._lines
        adviser = Adviser(self._store, history.runs)
        for key, numbers in self._tracks_of.items():
            yield f"workload-{file_id(*key)}", partial(self._workload, numbers)
        for index, suite in enumerate(self._choices["suite"]):
            yield f"grid-{index}", partial(cells.grid, history, suite)
        for (one, base), (other, new) in itertools.permutations(enumerate(self._choices["config"]), 2):
            yield f"configs-{one}-{other}", partial(self._configs, base, new)
        for finding in self._findings:
            whole = partial(findings.whole, finding, adviser, history, lines, self._private)
            yield f"finding-{file_id(finding.id)}", whole
        parts = sorted({details.part_of(track.cell) for track in history.tracks})
        for index, run in enumerate(history.runs):
            read = partial(self._read, run.name) if index in self._detailed and not run.imported else None
            yield f"run-{file_id(run.name)}", partial(comparisons.run_figures, self._review, lines, index, read)
            for part in parts if index in self._detailed else ():
                yield f"details-{file_id(run.name)}-{part}", partial(self._details, run.name, part)
        yield "summaries", partial(summaries, self._review, lines.main_line, self._choices["config"])
        yield "tracks", partial(comparisons.tracks, self._review, lines)
        yield "micro", partial(cells.micro, history, lines, self._read)
        yield "version", dict
        yield "site", self._site

    def _workload(self, numbers: list[int]) -> list[Json]:
        found = self._lines.of_tracks(numbers)
        return sorted(found, key=lambda track: self._choices["config"].index(track["config"]))

    def _details(self, run: str, part: str) -> list[Json]:
        return details.details(self._store, self._read(run), part, self._private)

    @functools.cached_property
    def _config_pairs(self) -> ConfigPairs:
        return ConfigPairs(self._review.history, self._lines.marks.margins, self._review.limits)

    def _configs(self, base: str, new: str) -> Json:
        return comparisons.configs(self._config_pairs, self._lines.main_line.tolist(), base, new)

    def _site(self) -> Json:
        history = self._history
        briefs = [
            run | {"detailed": index in self._detailed}
            for index, run in enumerate(runs.briefs(self._store, self._review))
        ]
        metrics = map(describe, dict.fromkeys([*METRICS, *history.metrics]))
        return {
            "live": self._live,
            "problems": [f"A run is left out: {problem}" for problem in self._store.damage],
            "runs": briefs,
            "schedules": runs.schedules(history),
            "statuses": [{"name": status.value, "failed": status.failed} for status in STATUSES],
            "metrics": [PASS_RATE, *metrics],
            "choices": self._choices | {"branch": sorted({run["branch"] for run in briefs if run["kind"] == "branch"})},
            "workloads": [
                {
                    "suite": suite,
                    "workload": workload,
                    "id": file_id(suite, workload),
                    "part": details.part_of(history.tracks[numbers[0]].cell),
                }
                for (suite, workload), numbers in self._tracks_of.items()
            ],
            "findings": [findings.brief(finding, self._order) for finding in self._findings],
        }

    def _log(self, name: str) -> str:
        if self._private and (match := _LOG_NAME.fullmatch(name)):
            for run in self._order:
                if file_id(run) == match[1]:
                    return details.log_text(self._store, self._read(run), int(match[2]))
        raise FileNotFoundError(name)

    def _script(self, name: str) -> bytes:
        """Raises `FileNotFoundError` for a name that is no file's."""
        content = self._makers[name]() if name in self._makers else self._log(name)
        encode = partial(script, self.version)
        return encode(content) if self._private else self._censor.encoded(content, encode)

    def names(self) -> Iterator[str]:
        for index in sorted(self._detailed) if self._private else ():
            run = self._read(self._history.runs[index].name)
            for number, outcome in enumerate(run.outcomes):
                if self._store.log_path(run.name, outcome):
                    yield details.log_name(run, number)
        yield from self._makers

    def warm_up(self) -> None:
        """Prepares what the first views need."""
        for name in [*self.COMMON_FILES, *(name for name in self._makers if name.startswith("grid-"))]:
            self.script(name)
        with contextlib.suppress(UserError):
            for run in self._history.runs[-1:]:
                self._read(run.name)
