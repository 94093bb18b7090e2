"""Every data file of the page, by name, for one state of a store. The server and the export both read from here."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import platform
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from speedtrap import __version__
from speedtrap.analysis.absences import failing_since
from speedtrap.analysis.config_tradeoffs import ConfigPairs
from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import remember, review
from speedtrap.analysis.summary import PASS_RATE
from speedtrap.core.cell import SCOPE_FIELDS, STATUSES, Cell, Outcome
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.errors import UserError
from speedtrap.core.groups import grouped
from speedtrap.core.metrics import METRICS, describe, in_usual_order
from speedtrap.dashboard import cells, comparisons, details, explanations, findings, moments, runs
from speedtrap.dashboard.encoding import file_id, script
from speedtrap.dashboard.lines import Json, Lines
from speedtrap.dashboard.privacy import Censor
from speedtrap.dashboard.summaries import summaries
from speedtrap.dashboard.workloads import WorkloadFiles
from speedtrap.report.advice import Adviser
from speedtrap.store import Store
from speedtrap.store.history import Ints

ASSETS = Path(__file__).with_name("site")
# Only a run's own files hold samples and diagnostics, and they outweigh all else in a store. So an export, and a chart
# of diagnostics, has them for the newest runs, up to this many outcomes.
_RECENT_OUTCOMES = 50_000
_LOG_NAME = re.compile(r"log-(\w+)-(\d{1,9})")
_CHANGES_NAME = re.compile(r"changes-(\d{1,9})-(\d{1,9})-(\w)")


def version_of(store: Store) -> str:
    """Changes whenever the runs or the decisions do."""
    decisions = [(path.name, path.stat().st_mtime_ns) for path in store.decision_files()]
    state = [__version__, sorted(store.fingerprints().items()), decisions]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


class SiteData:
    """A `live` site is served, and has every run's details. Only a `private` one has logs and local paths."""

    COMMON_FILES = ("summaries", "tracks", "micro", "site")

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
        self._findings = self._listed(self._review.findings)
        self._adviser = Adviser(store, self._history.runs)
        self._read = functools.lru_cache(maxsize=4)(store.read_files)
        self._heading = functools.lru_cache(maxsize=4)(store.heading)
        workloads = [(track.cell.suite, track.cell.workload) for track in self._history.tracks]
        self._tracks_of = grouped(range(len(workloads)), workloads.__getitem__)
        self._choices = self._filter_choices()
        every_run, recent = list(self._order.values()), self._recent_runs()
        self._recorded = [index for index in recent if not self._history.runs[index].imported]
        self._workloads = WorkloadFiles(store, self._review, self._lines, self._recorded, live, private)
        last_of_plan = {run.plan: index for index, run in enumerate(self._history.runs)}
        self._detailed = set(every_run) if live else {*recent, *last_of_plan.values()}
        self._known_at, self._limits_at = (every_run, every_run) if live else moments.exported(self._history)
        self._makers = dict(self._files())
        self.script = functools.lru_cache(maxsize=128 if live else 0)(self._script)

    def _filter_choices(self) -> dict[str, list[str]]:
        found = {name: sorted({getattr(track.cell, name) for track in self._history.tracks}) for name in SCOPE_FIELDS}
        return found | {"config": in_usual_order(found["config"], BUILT_IN_CONFIGS)}

    def _listed(self, found: list[Finding]) -> list[Finding]:
        return [finding for finding in found if finding.first_run in self._order]

    def _recent_runs(self) -> list[int]:
        sizes = itertools.accumulate(self._history.planned.sum(axis=0)[::-1].tolist(), initial=0)
        newest_first = zip(reversed(self._order.values()), sizes, strict=False)
        return sorted(index for index, before in newest_first if before < _RECENT_OUTCOMES)

    @functools.cached_property
    def _explained_pairs(self) -> list[tuple[int, int]]:
        """Those of an export. A server explains any two runs when it is asked."""
        order, found = self._order, (finding for finding in self._findings if finding.is_open)
        ends = [(order[finding.base_run], order[finding.first_run]) for finding in found if finding.base_run in order]
        return [] if self._live else explanations.exported_pairs(self._history, self._recorded, ends)

    def _files(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """A run's files come together, so that it is read once. `site` is last, so that an export is whole by then."""
        history, lines = self._history, self._lines
        for key, numbers in self._tracks_of.items():
            yield f"workload-{file_id(*key)}", partial(self._workload, numbers)
        for index, suite in enumerate(self._choices["suite"]):
            yield f"grid-{index}", partial(self._grid, suite)
        for (one, base), (other, new) in itertools.permutations(enumerate(self._choices["config"]), 2):
            yield f"configs-{one}-{other}", partial(self._configs, base, new)
        for finding in self._findings:
            yield f"finding-{file_id(finding.id)}", partial(self._whole, finding)
        parts = [details.part_of(track.cell) for track in history.tracks]
        every_part, pairs = sorted(set(parts)), grouped(self._explained_pairs, lambda pair: pair[1])
        for index, run in enumerate(history.runs):
            yield f"run-{file_id(run.name)}", partial(self._run, index)
            for part in every_part if index in self._detailed else ():
                yield f"details-{file_id(run.name)}-{part}", partial(self._details, run.name, part)
            for earlier, _ in pairs.get(index, ()):
                for part in sorted(set(itertools.compress(parts, history.planned[:, index]))):
                    yield f"changes-{earlier}-{index}-{part}", partial(self._changes, earlier, index, part)
            if self._known_at[index] == index:
                yield f"verdict-{index}", partial(moments.verdict, self._store, self._review, run.name)
                yield f"known-{index}", partial(self._known, run.name)
            if self._limits_at[index] == index:
                yield f"limits-{index}", partial(self._limits, run.name)
        yield "summaries", partial(summaries, self._review, lines.main_line, self._choices["config"])
        yield "tracks", partial(comparisons.tracks, history, lines)
        yield "micro", partial(cells.micro, history, lines, self._outcomes)
        yield "site", self._site

    def _outcomes(self, index: int, wanted: Collection[Cell]) -> Mapping[Cell, Outcome]:
        if (run := self._history.runs[index]).imported:
            return {outcome.cell: outcome for outcome in self._read(run.name).outcomes if outcome.cell in wanted}
        return self._store.outcomes_of(run.name, wanted)

    def _workload(self, numbers: list[int]) -> list[Json]:
        return sorted(self._workloads.of(numbers), key=lambda track: self._choices["config"].index(track["config"]))

    @functools.cached_property
    def _failing_since(self) -> Ints:
        return failing_since(self._history)

    def _grid(self, suite: str) -> list[Json]:
        return cells.grid(self._history, self._failing_since, suite)

    def _run(self, index: int) -> Json:
        run = self._history.runs[index]
        read = partial(self._read, run.name) if index in self._detailed and not run.imported else None
        revisions = [] if run.imported else details.revisions(self._heading(run.name), self._private)
        return comparisons.run_figures(self._store, self._history, self._lines, index, read) | {"revisions": revisions}

    def _limits(self, run: str) -> list[Json]:
        return comparisons.limits(self._history, moments.limits(self._review, run))

    def _whole(self, finding: Finding) -> Json:
        return findings.whole(finding, self._adviser, self._history, self._lines, self._private)

    def _known(self, run: str) -> list[Json]:
        """A suspect that has gone away since has no file of its own, and so comes whole."""
        lasting = {finding.id for finding in self._findings if finding.regressions}
        return [
            findings.brief(finding, self._order)
            | ({} if finding.id in lasting else {"whole": self._whole(finding) | {"commands": []}})
            for finding in self._listed(self._review.as_of(run).findings)
        ]

    def _details(self, run: str, part: str) -> list[Json]:
        return details.details(self._store, self._read(run), part, self._private)

    def _changes(self, base: int, new: int, part: str) -> list[Json]:
        wanted = {track.cell for track in self._history.tracks if details.part_of(track.cell) == part}
        before, after = (
            replace(self._heading(self._history.runs[index].name), outcomes=[*self._outcomes(index, wanted).values()])
            for index in (base, new)
        )
        return details.changes(self._store, before, after, self._private)

    @functools.cached_property
    def _config_pairs(self) -> ConfigPairs:
        return ConfigPairs(self._review.history, self._lines.marks.margins, self._review.limits)

    def _configs(self, base: str, new: str) -> Json:
        return comparisons.configs(self._config_pairs, self._lines.main_line.tolist(), base, new)

    def _store_option(self) -> str:
        """What is published may name the store only if that says nothing of the folders around it."""
        path = self._store.path
        place = str(path) if self._private else path.name if path.parent == Path.cwd() else ""
        return place and shlex.join(["--store", place])

    def _site(self) -> Json:
        history = self._history
        briefs = [
            run
            | {"detailed": index in self._detailed, "known": self._known_at[index], "limits": self._limits_at[index]}
            for index, run in enumerate(runs.briefs(self._store, history))
        ]
        metrics = map(describe, dict.fromkeys([*METRICS, *history.metrics]))
        return {
            "live": self._live,
            "private": self._private,
            "store_option": self._store_option(),
            "explained_pairs": self._explained_pairs,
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

    def _on_request(self, name: str) -> object:
        """The files that are too many to list."""
        pair = _CHANGES_NAME.fullmatch(name)
        if self._live and pair and max(ends := (int(pair[1]), int(pair[2]))) < len(self._order):
            return self._changes(*ends, pair[3])
        if self._private and (match := _LOG_NAME.fullmatch(name)):
            for run in self._order:
                if file_id(run) == match[1]:
                    return details.log_text(self._store, self._read(run), int(match[2]))
        raise FileNotFoundError(name)

    def _script(self, name: str) -> bytes:
        """Raises `FileNotFoundError` for a name that is no file's."""
        content = self._makers[name]() if name in self._makers else self._on_request(name)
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
        latest = [f"{kind}-{index}" for kind in ("verdict", "known", "limits") for index in self._known_at[-1:]]
        for name in [*self.COMMON_FILES, *latest, *(name for name in self._makers if name.startswith("grid-"))]:
            self.script(name)
        with contextlib.suppress(UserError):
            for run in self._history.runs[-1:]:
                self._read(run.name)
