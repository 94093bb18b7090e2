"""The `speedtrap bisect` command that follows a comparison's most serious regression to its culprit."""

from __future__ import annotations

import math
import os
import shlex

from speedtrap.compare.results import COUNTS, SIDES, CellResult, LiveComparison
from speedtrap.compare.sides import PreparedSide, SharedOptions
from speedtrap.core.cell import UNKNOWN
from speedtrap.core.scripts import SCRIPTS_SUITE
from speedtrap.envs.checkouts import Repository, short
from speedtrap.envs.rebuildable import release_changes
from speedtrap.envs.torch_requirements import by_name, name_of

_Options = list[tuple[str, object]]
# Percent. A change that is less than twice bisect's own threshold could pass for none.
_SMALL = 20


def bisect_command(comparison: LiveComparison, shared: SharedOptions) -> str:
    """Empty if nothing regressed, or if the sides do not differ in one thing that can be searched."""
    regressed = [
        result for result in comparison.results() if result.overall.regression and result.match.runs_on("base")
    ]
    worst = next((result for result in regressed if "new" in result.match.cells), None)
    base, new = (comparison.sides[side] for side in SIDES)
    if not worst or base.spec.config != new.spec.config:
        return ""
    if not (ends := (_commits if base.commit or new.commit else _versions)(base, new, shared)):
        return ""
    cell, selection = worst.match.cells["new"], shared.selection
    place = next((str(file) for file in shared.files if file.stem == cell.suite), cell.suite)
    is_given = selection.command and cell.suite == SCRIPTS_SUITE
    percent = _percent_worse(worst)
    options: _Options = [
        *ends,
        ("workload", not is_given and f"{place}:{cell.workload}"),
        ("metric", worst.overall.metric or (is_given and "status")),
        ("threshold", percent < _SMALL and f"{percent / 2:.2g}"),
        *((name, value) for name in ("config", "mode", "dtype") if (value := getattr(cell, name)) != UNKNOWN),
        ("device", selection.device.partition(",")[0] or cell.device),
        ("batch-size", selection.batch_size),
        ("threads", selection.threads),
        ("python", new.spec.python or shared.python),
        ("settings", shared.settings_path),
    ]
    words = (word for name, value in options if value for word in (f"--{name}", str(value)))
    return shlex.join(["speedtrap", "bisect", *words, *(("--", *selection.command) if is_given else ())])


def _percent_worse(result: CellResult) -> float:
    """In the metric that decided it. Infinite for a failure, and for a count that leaves zero."""
    base, metric = result.match.outcome("base"), result.overall.metric
    if metric in COUNTS and base and base.metrics[metric]:
        return 100 * result.match.added(metric) / base.metrics[metric]
    return next((100 * (figure.estimate.ratio - 1) for figure in result.metrics if figure.metric == metric), math.inf)


def _commits(base: PreparedSide, new: PreparedSide, shared: SharedOptions) -> _Options:
    overlay = base.python.overlay or new.python.overlay
    if not overlay or base.spec.requirements or new.spec.requirements or base.spec.python != new.spec.python:
        return []
    good, bad = (side.commit or Repository.find(overlay.original).resolve("HEAD") for side in (base, new))
    if good == bad:
        return []
    return [
        ("repo", os.path.relpath(overlay.original)),
        ("good", short(good)),
        ("bad", short(bad)),
        ("build", shared.build),
    ]


def _versions(base: PreparedSide, new: PreparedSide, shared: SharedOptions) -> _Options:
    """Of torch if that differs, else of the one package that a side names."""
    named = {"torch", *by_name([*base.spec.requirements, *new.spec.requirements])}
    releases = release_changes(base.environment, new.environment)
    changed = [change for change in releases if name_of(change.name) in named]
    if not changed or (changed[0].kind != "torch" and len(changed) > 1):
        return []
    package = name_of(changed[0].name)
    good, bad = (version.partition("+")[0] for version in (changed[0].before, changed[0].after))
    others = [*shared.extra_requirements, *new.implied, *sorted(named - {"torch", package})]
    return [("package", package), ("good", good), ("bad", bad), *(("with", other) for other in others)]
