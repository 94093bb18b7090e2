"""Plans a comparison on each side, and matches the two sides' cells."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from speedtrap.compare.results import CellPairs, SideFacts
from speedtrap.compare.sides import PreparedSide, is_wanted, selection_for
from speedtrap.core import jobs
from speedtrap.core.cell import Cell
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.run import Plan
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import FILE_NAME, load_settings
from speedtrap.runner.session import Session
from speedtrap.runner.worker_pool import WorkerPool


@dataclass
class Lineup:
    """One side, ready to be measured."""

    plan: Plan
    bench: WorkerPool
    """The one that planned, which serves for the first pair too."""
    facts: SideFacts


def _config_of(side: PreparedSide, sides: Mapping[str, PreparedSide], selection: Selection) -> tuple[str, ...]:
    if side.spec.config or not any(each.spec.config for each in sides.values()):
        return (side.spec.config,) if side.spec.config else selection.configs
    if len(selection.configs) > 1:
        raise UserError("a config: side is held against one other config. Give the other side one too.")
    return selection.configs or ("default",)


def _session(side: PreparedSide, selection: Selection, settings_path: Path | None) -> Session:
    settings = load_settings(settings_path)
    # A revision's own definition of a config is part of what is being compared.
    if side.python.overlay and (own := side.python.locate(settings_path or Path(FILE_NAME))).is_file():
        settings = dataclasses.replace(settings, configs=settings.configs | load_settings(own).configs)
    return Session(selection_for(side, selection), settings, side.python)


def _lineup(side: PreparedSide, session: Session) -> Lineup:
    try:
        plan = session.plan()
        plan.options = dataclasses.replace(plan.options, warm_compile=False)
        [bench] = session.set_up(plan, plan.cells, 1)
    except UserError as error:
        raise UserError(f"on the side {side.spec.label}: {error}") from None
    facts = SideFacts(side.spec.label, session.description.environment, side.commit, notes=side.notes)
    facts.compiler_defaults = bench.attempt(jobs.ListDefaults()) or {}
    return Lineup(plan, bench, facts)


def line_up(
    sides: Mapping[str, PreparedSide], selection: Selection, settings_path: Path | None, cleanup: contextlib.ExitStack
) -> dict[str, Lineup]:
    selection = dataclasses.replace(selection, device=",".join(selection.device.split(",")[:1]))
    sessions = {
        name: _session(side, dataclasses.replace(selection, configs=_config_of(side, sides, selection)), settings_path)
        for name, side in sides.items()
    }
    work = [(sides[name], cleanup.enter_context(session)) for name, session in sessions.items()]
    # Unlike an executor, this pool does not make an interrupt wait for its threads.
    with ThreadPool(len(work)) as pool:
        lineups = dict(zip(sessions, pool.starmap(_lineup, work), strict=True))
    base, new = (lineup.plan.cells[0].device for lineup in lineups.values())
    if base != new:
        raise UserError(f"the base would run on {base} and the new side on {new}. Choose one with --device.")
    return lineups


def match_cells(lineups: Mapping[str, Lineup], selection: Selection, across_configs: bool) -> list[CellPairs]:
    matches: dict[Cell, CellPairs] = {}
    for side, lineup in lineups.items():
        for cell in lineup.plan.cells:
            if is_wanted(cell.suite, cell.workload, selection):
                key = dataclasses.replace(cell, config="") if across_configs else cell
                matches.setdefault(key, CellPairs({})).cells[side] = cell
    known = {cell.workload for lineup in lineups.values() for cell in lineup.plan.cells}
    for source in selection.sources:
        if source.is_file and source.workload and source.workload not in known and selection.keeps(source.workload):
            raise unknown("workload", source.workload, known)
    if not matches:
        raise UserError("that leaves nothing to compare. Check -k and -x.")
    return list(matches.values())
