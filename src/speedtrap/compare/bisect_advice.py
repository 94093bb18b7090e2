"""The `speedtrap bisect` command that follows a comparison's gravest regression to its culprit."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from packaging.utils import canonicalize_name

from speedtrap.compare.results import SIDES, LiveComparison
from speedtrap.compare.sequential import CompareVerdict
from speedtrap.compare.sides import PreparedSide, SharedOptions
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.torch_requirements import by_name

_Options = list[tuple[str, object]]
# Percent. A change that is less than twice bisect's own threshold could pass for none.
_SMALL = 20


def bisect_command(
    comparison: LiveComparison, sides: Mapping[str, PreparedSide], shared: SharedOptions, settings_path: Path | None
) -> str:
    """Empty if nothing regressed, or if the sides do not differ in one thing that can be searched."""
    regressed = [each for each in comparison.results() if each.overall.regression and each.match.runs_on("base")]
    worst = next((each for each in regressed if "new" in each.match.cells), None)
    base, new = (sides[side] for side in SIDES)
    if not worst or base.spec.config != new.spec.config:
        return ""
    if not (ends := _commits(base, new, shared) if base.commit or new.commit else _versions(comparison, sides, shared)):
        return ""
    cell, selection = worst.match.cell, shared.selection
    place = next((str(file) for file in shared.files if file.stem == cell.suite), cell.suite)
    worse = next((each for each in worst.metrics if each.estimate.verdict is CompareVerdict.WORSE), None)
    percent = 100 * (worse.estimate.ratio - 1) if worse else _SMALL
    options: _Options = [
        *ends,
        ("workload", f"{place}:{cell.workload}"),
        ("metric", worst.overall.metric),
        ("threshold", percent < _SMALL and f"{percent / 2:.2g}"),
        *((name, getattr(cell, name)) for name in ("config", "mode", "dtype")),
        ("device", selection.device.partition(",")[0] or cell.device),
        ("batch-size", selection.batch_size),
        ("threads", selection.threads),
        ("python", new.spec.python or shared.python),
        ("settings", settings_path),
    ]
    words = (word for name, value in options if value for word in (f"--{name}", str(value)))
    return shlex.join(["speedtrap", "bisect", *words])


def _commits(base: PreparedSide, new: PreparedSide, shared: SharedOptions) -> _Options:
    overlay = base.python.overlay or new.python.overlay
    if not overlay or base.spec.requirements or new.spec.requirements or base.spec.python != new.spec.python:
        return []
    good, bad = (side.commit or Repository.find(overlay.original).resolve("HEAD") for side in (base, new))
    if good == bad:
        return []
    return [
        ("repo", os.path.relpath(overlay.original)),
        ("good", good[:12]),
        ("bad", bad[:12]),
        ("build", shared.build),
    ]


def _versions(comparison: LiveComparison, sides: Mapping[str, PreparedSide], shared: SharedOptions) -> _Options:
    """Of torch if that differs, else of the one package that a side names."""
    old, new = (
        {str(canonicalize_name(name)): version for name, version in comparison.sides[side].environment.packages.items()}
        for side in SIDES
    )
    named = {"torch", *by_name(each for side in sides.values() for each in side.spec.requirements)}
    ends = {name: [side[name].partition("+")[0] for side in (old, new)] for name in named & old.keys() & new.keys()}
    changed = [name for name, (good, bad) in ends.items() if good != bad]
    if "torch" not in changed and len(changed) != 1:
        return []
    package = "torch" if "torch" in changed else changed[0]
    others = [*shared.extra_requirements, *sides["new"].implied, *sorted(named - {"torch", package})]
    return [("package", package), ("good", ends[package][0]), ("bad", ends[package][1]), *(("with", w) for w in others)]
