"""What there is to run."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from speedtrap.core.suite import Entry, Skip
from speedtrap.plan.catalog import Catalog
from speedtrap.plan.settings import Settings
from speedtrap.report.render import document as doc

Sections = dict[str, list[dict[str, Any]]]


def overview(catalog: Catalog, settings: Settings) -> Sections:
    suites: list[dict[str, Any]] = [
        {"name": name, "workloads": 0, "description": suite}
        if isinstance(suite, str)
        else {"name": name, "workloads": len(suite.entries), "description": suite.description}
        for name, suite in catalog.suites().items()
    ]
    configs = [
        {"name": name, "only": "", "description": config}
        if isinstance(config, str)
        else {
            "name": name,
            "only": ", ".join([*(config.modes if len(config.modes) == 1 else ()), *config.devices]),
            "description": config.description or f"backend {config.backend}",
        }
        for name, config in catalog.configs().items()
    ]
    plans = [
        {"name": name, "suites": " ".join(plan.suites), "configs": " ".join(plan.configs) or plan.dashboard_tag}
        for name, plan in settings.plans.items()
    ]
    return {"suites": suites, "configs": configs, "plans": plans}


def _describe_skip(skip: Skip) -> str:
    where = " ".join([*skip.devices, *skip.modes, *skip.dtypes, *skip.configs])
    return f"skipped for {where}: {skip.reason}" if where else f"skipped: {skip.reason}"


def _notes(entry: Entry, siblings: Mapping[str, Entry]) -> str:
    usual_reason = statistics.mode(sibling.batch_size_reason for sibling in siblings.values())
    notes = [_describe_skip(skip) for skip in entry.skips]
    if entry.batch_size_reason and entry.batch_size_reason != usual_reason:
        notes.append(f"batch size: {entry.batch_size_reason}")
    if entry.tolerance:
        notes.append(f"tolerance {entry.tolerance.value:g}: {entry.tolerance.reason}")
    return "; ".join(notes)


def workloads(entries: Mapping[str, Mapping[str, Entry]]) -> Sections:
    return {
        suite: [
            {
                "name": entry.name,
                "batch_size": entry.batch_size,
                "cpu_batch_size": entry.batch_size_on("cpu"),
                "only": ", ".join([*(entry.modes if len(entry.modes) == 1 else ()), *entry.dtypes, *entry.devices]),
                "notes": _notes(entry, listed),
            }
            for entry in listed.values()
        ]
        for suite, listed in entries.items()
    }


def section_blocks(sections: Sections) -> Iterator[doc.Block]:
    """Notes go below their table, which they would make too wide."""
    for title, rows in sections.items():
        if rows:
            keys = [key for key in rows[0] if key != "notes" and any(row[key] for row in rows)]
            yield doc.Heading(title, 3)
            yield doc.Table(
                [key.replace("_", " ") for key in keys], [[str(row[key] or "") for key in keys] for row in rows]
            )
            yield doc.Bullets([f"{row['name']}: {row['notes']}" for row in rows if row.get("notes")])
