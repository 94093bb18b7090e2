"""One flat record for each cell."""

from __future__ import annotations

from typing import Any

from speedtrap.core.cell import Cell
from speedtrap.core.run import Run


def planned_record(run_name: str | None, cell: Cell) -> dict[str, Any]:
    return {"run": run_name, **vars(cell)}


def records(run: Run) -> list[dict[str, Any]]:
    return [
        {
            **planned_record(run.name, outcome.cell),
            "status": outcome.status.value,
            **({"reason": outcome.reason} if outcome.reason else {}),
            "metrics": outcome.metrics,
        }
        for outcome in run.outcomes
    ]
