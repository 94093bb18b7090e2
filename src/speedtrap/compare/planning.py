"""Plans a comparison on each side, and matches the two sides' cells."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path

from speedtrap.compare.results import CellPairs
from speedtrap.compare.sides import PreparedSide, SharedOptions
from speedtrap.core import jobs
from speedtrap.core.cell import Cell
from speedtrap.core.errors import UserError, unknown
from speedtrap.envs.torch_requirements import is_cpu_work
from speedtrap.plan.selection import Selection, Source
from speedtrap.plan.settings import FILE_NAME, load_settings
from speedtrap.runner.rerun import Rerunner
from speedtrap.runner.session import Session


def _config_of(side: PreparedSide, sides: Mapping[str, PreparedSide], selection: Selection) -> tuple[str, ...]:
    if side.spec.config or not any(other.spec.config for other in sides.values()):
        return (side.spec.config,) if side.spec.config else selection.configs
    if len(selection.configs) > 1:
        raise UserError("a config: side is compared with one other config. Give the other side one too.")
    return selection.configs or ("default",)


def _session(side: PreparedSide, sides: Mapping[str, PreparedSide], shared: SharedOptions) -> Session:
    chosen, first_device = _config_of(side, sides, shared.selection), shared.selection.device.partition(",")[0]
    selection = dataclasses.replace(shared.selection, configs=chosen, device=first_device)
    settings = load_settings(shared.settings_path)
    # A revision's own definition of a config or a script is part of what is being compared.
    if side.python.overlay and (own := side.python.locate(shared.settings_path or Path(FILE_NAME))).is_file():
        theirs = load_settings(own)
        configs, scripts = settings.configs | theirs.configs, settings.scripts | theirs.scripts
        settings = dataclasses.replace(settings, configs=configs, scripts=scripts)
    return Session(_selection_for(side, selection), settings, side.python)


def _start(side: PreparedSide, session: Session) -> Rerunner:
    try:
        plan = session.plan()
        [workers] = session.set_up(plan, plan.cells, 1)
    except UserError as error:
        raise UserError(f"on the side {side.spec.label}: {error}") from None
    side.environment = session.description.environment
    side.compiler_defaults = workers.attempt(jobs.ListDefaults()) or {}
    side.modules_by_package = workers.attempt(jobs.ListModules()) or {}
    rerunner = Rerunner(plan, side.python, workers)
    rerunner.take_as_checked(session.description)
    return rerunner


def start_sides(
    sides: Mapping[str, PreparedSide], shared: SharedOptions, cleanup: contextlib.ExitStack
) -> dict[str, Rerunner]:
    work = [(side, cleanup.enter_context(_session(side, sides, shared))) for side in sides.values()]
    # An accelerator may admit one process at a time, and each side tries it as it starts.
    at_once = len(work) if is_cpu_work(shared.selection.device_name) else 1
    # Unlike an executor, this pool does not make an interrupt wait for its threads.
    with ThreadPool(at_once) as pool:
        rerunners = dict(zip(sides, pool.starmap(_start, work), strict=True))
    base, new = (rerunner.plan.cells[0].device for rerunner in rerunners.values())
    if base != new:
        raise UserError(f"the base would run on {base} and the new side on {new}. Choose one with --device.")
    return rerunners


def match_cells(rerunners: Mapping[str, Rerunner], shared: SharedOptions, across_configs: bool) -> list[CellPairs]:
    matches: dict[Cell, CellPairs] = {}
    selection = shared.selection
    for side, rerunner in rerunners.items():
        for cell in rerunner.plan.cells:
            if _is_wanted(cell.suite, cell.workload, selection):
                key = dataclasses.replace(cell, config="") if across_configs else cell
                matches.setdefault(key, CellPairs({}, only_metrics=shared.metrics)).cells[side] = cell
    known = {cell.workload for rerunner in rerunners.values() for cell in rerunner.plan.cells}
    for source in selection.sources:
        if source.is_file and source.workload and source.workload not in known and selection.keeps(source.workload):
            raise unknown("workload", source.workload, known)
    if not matches:
        raise UserError("that leaves nothing to compare. Check -k and -x.")
    return list(matches.values())


def _selection_for(side: PreparedSide, selection: Selection) -> Selection:
    """Another revision may lack a workload, so there whole files are planned, and `_is_wanted` picks from them."""
    if not side.python.overlay:
        return selection
    sources = [
        Source(str(side.python.locate(Path(source.place))), "") if source.is_file else source
        for source in selection.sources
    ]
    return dataclasses.replace(selection, suites=tuple(map(str, sources)), select=())


def _is_wanted(suite: str, workload: str, selection: Selection) -> bool:
    names = [source.workload for source in selection.sources if source.is_file and Path(source.place).stem == suite]
    return selection.keeps(workload) and (not names or "" in names or workload in names)
