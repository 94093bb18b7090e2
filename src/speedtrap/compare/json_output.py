"""A comparison as JSON."""

from __future__ import annotations

import dataclasses
from typing import Any

from speedtrap.compare import differences
from speedtrap.compare.results import SIDES, CellPairs, CellResult, LiveComparison
from speedtrap.compare.sides import PreparedSide
from speedtrap.core.environment import EnvironmentChange

_MOST_KERNELS = 20


def _changes(changes: list[EnvironmentChange]) -> list[dict[str, str | None]]:
    return [{"name": change.name, "base": change.before or None, "new": change.after or None} for change in changes]


def _side(side: PreparedSide) -> dict[str, Any]:
    return {
        "label": side.spec.label,
        "python": side.environment.python,
        "torch": side.environment.torch_version,
        "commit": side.commit or None,
        "notes": side.notes,
    }


def _cell_side(match: CellPairs, side: str) -> dict[str, Any] | None:
    if not (outcome := match.outcome(side)):
        return None
    return {
        "config": outcome.cell.config,
        "status": outcome.status.value,
        "reason": outcome.reason,
        "graph_breaks": outcome.metrics.get("graph_breaks"),
        "recompiles": outcome.metrics.get("recompiles"),
        "code_hash": outcome.code_hash or None,
        "log": next((failure.log for failure in match.failures(side)), None),
    }


def _cell(result: CellResult, comparison: LiveComparison) -> dict[str, Any]:
    match, ratios = result.match, result.match.ratios()
    return {
        **dataclasses.asdict(match.cell),
        **result.overall._asdict(),
        **{side: _cell_side(match, side) for side in SIDES},
        "metrics": {
            figure.metric: {
                **dataclasses.asdict(figure.estimate),
                "base": figure.base,
                "new": figure.new,
                "ratios": ratios[figure.metric],
            }
            for figure in result.metrics
        },
        "kernels": [kernel._asdict() for kernel in match.kernels()[:_MOST_KERNELS]],
        "graph_breaks": _changes(differences.graph_breaks(match)),
        "new_graph_breaks": differences.new_graph_breaks(match),
        "new_recompiles": differences.new_recompiles(match),
        "generated_code": differences.generated_code(match),
        "compile_phase": differences.compile_phase(result) or None,
        "defaults_tried": comparison.defaults_tried.get(match.cell),
        "notes": differences.notes(match),
    }


def record(comparison: LiveComparison) -> dict[str, Any]:
    results = comparison.results()
    return {
        "regression": any(result.overall.regression for result in results),
        "undecided": comparison.undecided,
        **{side: _side(comparison.sides[side]) for side in SIDES},
        "tolerance": comparison.tolerance,
        "seconds": round(comparison.seconds, 1),
        "interrupted": comparison.interrupted,
        "next_command": comparison.next_command or None,
        "cells": [_cell(result, comparison) for result in results],
        "packages": _changes(differences.packages(comparison)),
        "compiler_defaults": _changes(differences.compiler_defaults(comparison)),
    }
