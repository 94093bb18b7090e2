"""A comparison as JSON."""

from __future__ import annotations

import dataclasses
from typing import Any

from speedtrap.compare import differences
from speedtrap.compare.results import SIDES, Contest, Match, SideFacts, Standing

_MOST_KERNELS = 20


def _side(facts: SideFacts) -> dict[str, Any]:
    environment = facts.environment
    return {
        "label": facts.label,
        "python": environment.python,
        "torch": environment.torch_version,
        "commit": facts.commit or None,
        "notes": facts.notes,
    }


def _cell_side(match: Match, side: str) -> dict[str, Any] | None:
    if not (outcome := match.outcome(side)):
        return None
    return {
        "config": outcome.cell.config,
        "status": outcome.status.value,
        "reason": outcome.reason,
        "graph_breaks": outcome.metrics.get("graph_breaks"),
        "log": next((failure.log for failure in match.failures(side)), None),
    }


def _cell(result: Standing) -> dict[str, Any]:
    match, ratios = result.match, result.match.ratios()
    return {
        **dataclasses.asdict(match.cell),
        **result.ruling._asdict(),
        **{side: _cell_side(match, side) for side in SIDES},
        "metrics": {
            each.metric: {
                **dataclasses.asdict(each.estimate),
                "base": each.base,
                "new": each.new,
                "ratios": ratios[each.metric],
            }
            for each in result.metrics
        },
        "kernels": [kernel._asdict() for kernel in match.kernels()[:_MOST_KERNELS]],
        "graph_breaks": [each._asdict() for each in differences.graph_breaks(match)],
        "notes": differences.notes(match),
    }


def record(contest: Contest) -> dict[str, Any]:
    results = contest.results()
    return {
        "regression": any(result.ruling.regression for result in results),
        "undecided": contest.undecided,
        **{side: _side(contest.sides[side]) for side in SIDES},
        "tolerance": contest.tolerance,
        "seconds": round(contest.seconds, 1),
        "interrupted": contest.interrupted,
        "next_command": contest.next_command or None,
        "cells": list(map(_cell, results)),
        "packages": [each._asdict() for each in differences.packages(contest)],
        "compiler_defaults": [each._asdict() for each in differences.compiler_defaults(contest)],
    }
