"""Why a cell is as it is, as `explain` has it: in one run, and between two."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from speedtrap.analysis.explanation.changes import parts
from speedtrap.analysis.explanation.of_cell import Explanation
from speedtrap.core.groups import distinct
from speedtrap.core.text import map_text
from speedtrap.dashboard.lines import Json
from speedtrap.store.history import History

_LEFT_OUT = "(left out of this export)"
_EXPORTED_PAIRS, _EXPORTED_CELLS = 60, 10_000


def shown(explanation: Explanation, private: bool) -> Json:
    """Unless `private`, without generated code, and without guards, which are expressions of the workload's source."""
    new, base = explanation.new, explanation.base
    own_parts = {"kernels": new.kernels_ms, "eager_kernels": new.eager_kernels_ms, "phases": new.phases_s}
    found = {
        "causes": [cause.text for cause in explanation.causes],
        "advice": distinct(cause.advice for cause in explanation.causes if cause.advice),
        "breaks": [{"place": str(one.place), "reason": one.reason} for one in new.graph_breaks],
        "recompiles": [{"place": str(one.place), "count": one.count, "guard": one.guard} for one in new.recompiles],
        "notes": [f"{what} not measured: {why}" for what, why in new.not_measured.items()],
        "parts": {"kernels": explanation.kernels, "phases": parts(base.phases_s, new.phases_s)}
        if base
        else {kind: sorted(times.items(), key=lambda part: -part[1]) for kind, times in own_parts.items()},
        "code_changed": explanation.code_diff is not None,
        "code_diff": explanation.code_diff if private else None,
    }
    if private or not (guards := sorted({one.guard for one in new.recompiles}, key=len, reverse=True)):
        return found
    return map_text(found, functools.partial(re.compile("|".join(map(re.escape, guards))).sub, _LEFT_OUT))


def exported_pairs(history: History, runs: Sequence[int], ends: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Of these measured runs: the `ends` of findings, then those of one plan, the nearest and newest first."""
    of_plan = [[run for run in runs if history.runs[run].plan == plan] for plan in {run.plan for run in history.runs}]
    nearest = (
        pair
        for gap in range(1, _EXPORTED_PAIRS)
        for pair in sorted((pair for alike in of_plan for pair in zip(alike, alike[gap:], strict=False)), reverse=True)
    )
    firsts = [pair for pair in ends if not any(history.runs[run].imported for run in pair)]
    wanted = distinct([*firsts, *itertools.islice(nearest, _EXPORTED_PAIRS)])[:_EXPORTED_PAIRS]
    spent = itertools.accumulate((history.planned[:, new].sum() for _, new in wanted), initial=0)
    return sorted(pair for pair, before in zip(wanted, spent, strict=False) if before < _EXPORTED_CELLS)
