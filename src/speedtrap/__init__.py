"""Tells whether torch.compile got slower, wronger or hungrier, and which change did it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speedtrap.analysis.detect.single_series import Change as Change
    from speedtrap.analysis.detect.single_series import find_changes as find_changes
    from speedtrap.analysis.two_runs import Comparison as Comparison
    from speedtrap.analysis.two_runs import compare_results as compare_results
    from speedtrap.core.cell import Cell as Cell
    from speedtrap.core.cell import Status as Status
    from speedtrap.core.config import Config as Config
    from speedtrap.core.errors import UserError as UserError
    from speedtrap.core.suite import Entry as Entry
    from speedtrap.core.suite import Skip as Skip
    from speedtrap.core.suite import Suite as Suite
    from speedtrap.core.workload import Context as Context
    from speedtrap.core.workload import Inputs as Inputs
    from speedtrap.core.workload import Target as Target
    from speedtrap.core.workload import Tolerance as Tolerance
    from speedtrap.core.workload import Unavailable as Unavailable
    from speedtrap.core.workload import Workload as Workload
    from speedtrap.core.workload import step as step
    from speedtrap.core.workload import workload as workload
    from speedtrap.store import Store as Store
    from speedtrap.store.results import Result as Result
    from speedtrap.store.results import RunInfo as RunInfo
    from speedtrap.store.results import Series as Series
    from speedtrap.worker.devices import Device as Device

__version__ = "0.1.0"

# Loaded on first use: this file is imported both where torch is absent and where our dependencies are.
_HOMES = {
    "Cell": "core.cell",
    "Change": "analysis.detect.single_series",
    "Comparison": "analysis.two_runs",
    "Config": "core.config",
    "Context": "core.workload",
    "Device": "worker.devices",
    "Entry": "core.suite",
    "Inputs": "core.workload",
    "Result": "store.results",
    "RunInfo": "store.results",
    "Series": "store.results",
    "Skip": "core.suite",
    "Status": "core.cell",
    "Store": "store",
    "Suite": "core.suite",
    "Target": "core.workload",
    "Tolerance": "core.workload",
    "Unavailable": "core.workload",
    "UserError": "core.errors",
    "Workload": "core.workload",
    "compare_results": "analysis.two_runs",
    "find_changes": "analysis.detect.single_series",
    "step": "core.workload",
    "workload": "core.workload",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'speedtrap' has no attribute {name!r}")
    return getattr(importlib.import_module(f"speedtrap.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
