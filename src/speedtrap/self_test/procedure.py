"""Measures the planted faults: first as the cells of a run, then as the two sides of a comparison."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from speedtrap.compare.results import SIDES, CellPairs, LiveComparison
from speedtrap.compare.rounds import Rounds
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.config import BUILT_IN_CONFIGS, Config
from speedtrap.core.run import Options, Plan
from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.cells import options_for
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import Settings
from speedtrap.runner.device_lock import turn
from speedtrap.runner.doctor import Check
from speedtrap.runner.execute import RunObserver
from speedtrap.runner.rerun import Rerunner
from speedtrap.runner.session import Session
from speedtrap.self_test import readings
from speedtrap.store import Store
from speedtrap.suites.planted.catalog import ENTRY, PRODUCTS, config

_SUITE = "self_test"
# With many threads, products this small would mostly time the threads' start.
_OPTIONS = Options(timeout_s=300, threads=1)
# `compare`'s own default.
_TOLERANCE = 0.05
_PAIRS_BUDGET_S = 480
_LOG_LINES = 15


@dataclasses.dataclass(frozen=True)
class _Planted:
    subject: str
    config: Config
    mode: str
    expected: Status
    read: Callable[[Outcome], readings.SelfTestAnswer]
    """For an outcome of the expected status."""


_TIMER = _Planted("timer", config("reads_back"), "inference", Status.PASS, readings.timer)
_IN_A_RUN = (
    _Planted("right result", config("no_fault"), "training", Status.PASS, readings.right_result),
    _Planted("wrong gradient", config("wrong_gradient"), "training", Status.WRONG, readings.wrong_gradient),
    _Planted("wrong output", config("wrong_output"), "inference", Status.WRONG, readings.wrong_output),
    _Planted("allocation", config("allocates"), "inference", Status.PASS, readings.allocation),
    _Planted("out of memory", config("out_of_memory"), "inference", Status.OOM, readings.out_of_memory),
    _TIMER,
    _Planted("graph replay", BUILT_IN_CONFIGS["cudagraphs"], "training", Status.PASS, readings.graph_replay),
)
_BASE = config("no_fault")
_IN_PAIRS = {"10% slowdown": (config("slower"), 1 + 1 / PRODUCTS), "no change": (_BASE, 1.0)}


def _plan(columns: Sequence[tuple[Config, str]], device: str, selection: Selection) -> Plan:
    return Plan(
        [Cell(_SUITE, ENTRY.name, column.name, mode, "float32", device) for column, mode in columns],
        configs={column.name: column for column, _ in columns},
        entries={_SUITE: {ENTRY.name: ENTRY}},
        options=options_for(selection, _OPTIONS),
    )


def _with_log(detail: str, log: str) -> str:
    return "\n".join([detail, *log.strip().splitlines()[-_LOG_LINES:]])


def _check(planted: _Planted, outcome: Outcome, folder: Path) -> Check:
    if outcome.status is Status.SKIPPED and planted.config.skip_reason(planted.mode, outcome.cell.device):
        return Check(planted.subject, None, f"speedtrap knows of no graphs on {outcome.cell.device}")
    if outcome.status is not planted.expected:
        detail = f"it should be {planted.expected}, and was {readings.status_line(outcome)}"
        return Check(planted.subject, False, _with_log(detail, (folder / outcome.log).read_text("utf-8", "replace")))
    return Check(planted.subject, *planted.read(outcome))


def _in_a_run(session: Session, selection: Selection, observer: RunObserver) -> list[Check]:
    plan = _plan([(planted.config, planted.mode) for planted in _IN_A_RUN], session.device, selection)
    with tempfile.TemporaryDirectory(prefix="speedtrap-") as scratch:
        store = Store(Path(scratch))
        run = session.start(store, plan, "self-test", None, observer)
        outcomes = zip(_IN_A_RUN, run.outcomes, strict=True)
        return [_check(planted, outcome, store.folder(run.name)) for planted, outcome in outcomes]


def _in_pairs(python: Interpreter, device: str, selection: Selection, observer: RunObserver) -> Iterator[Check]:
    plan = _plan([(new, "inference") for new, _ in _IN_PAIRS.values()], device, selection)
    base = next(cell for cell in plan.cells if cell.config == _BASE.name)
    matches = [CellPairs({"base": base, "new": cell}, only_metrics=("latency_ms",)) for cell in plan.cells]
    comparison = LiveComparison({}, matches, _TOLERANCE, _PAIRS_BUDGET_S)

    def on_pair(_: LiveComparison, match: CellPairs) -> None:
        observer.note(f"Comparing {match.cell.config} with {_BASE.name}: pair {len(match.pairs)}")

    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(turn(device, plan.options.device_indices, observer.note))
        rerunners = {side: cleanup.enter_context(Rerunner(plan, python)) for side in SIDES}
        for rerunner in rerunners.values():
            rerunner.check_device()
        Rounds(comparison, rerunners, on_pair).run()
    for (subject, (_, ratio)), match in zip(_IN_PAIRS.items(), matches, strict=True):
        passed, detail = readings.paired(match.result(comparison.rule), ratio)
        logs = (sample.log for side in SIDES for sample in match.failures(side))
        yield Check(subject, passed, detail if passed else _with_log(detail, next(logs, "")))


def self_test(python: str | None, device: str, observer: RunObserver) -> Iterator[Check]:
    """On the first device named, or the one that `run` would choose. Nothing is kept."""
    selection, interpreter = Selection(device=device.partition(",")[0]), Interpreter.find(python)
    with Session(selection, Settings(), interpreter) as session:
        device_name, checks = session.device, _in_a_run(session, selection, observer)
    yield from checks
    if any(check.subject == _TIMER.subject and check.passed for check in checks):
        yield from _in_pairs(interpreter, device_name, selection, observer)
    else:
        yield from (Check(subject, None, "not tried, since the timer failed") for subject in _IN_PAIRS)
