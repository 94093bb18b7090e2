"""Finds the run that `--resume` means, and finishes it."""

from __future__ import annotations

import dataclasses

from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError
from speedtrap.core.run import METHOD, Run
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import Settings
from speedtrap.runner.execute import Observer
from speedtrap.runner.session import Session
from speedtrap.store import Store


def _is_unfinished(run: Run) -> bool:
    return (
        not run.imported and run.method == METHOD and any(outcome.status is Status.MISSING for outcome in run.outcomes)
    )


def resume_run(
    store: Store, name: str | None, selection: Selection, settings: Settings, python: str | None, observer: Observer
) -> Run:
    """The command that started the run may be given again, or left out."""
    run = store.read(name) if name else next(filter(_is_unfinished, map(store.read, reversed(store.names()))), None)
    if run is None:
        raise UserError(f"no run in {store.path} is unfinished. Start a new one without --resume.")
    if not _is_unfinished(run):
        return run
    device = run.plan.cells[0].device
    if selection.device_name not in ("", device):
        raise UserError(f"{run.name} runs on {device}. Leave --device out to resume it.")
    selection = dataclasses.replace(
        selection, device=selection.device if selection.device_indices else run.plan.device_text
    )
    with Session(selection, settings, python or run.environment.python) as session:
        if (selection.suites or selection.dashboard_tag) and set(session.plan().cells) != set(run.plan.cells):
            raise UserError(
                f"{run.name} planned other cells than these arguments give. Pass --resume alone to finish it, "
                "or --name for another run."
            )
        return session.resume(store, run, observer)
