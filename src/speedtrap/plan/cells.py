"""Turns a selection into a plan."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from speedtrap.core.cell import MODES, UNKNOWN, Cell
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.errors import UserError, require_known, unknown
from speedtrap.core.run import Options, Plan
from speedtrap.core.scripts import SCRIPTS_SUITE
from speedtrap.core.suite import Entry
from speedtrap.plan.catalog import Catalog
from speedtrap.plan.selection import Selection, Source
from speedtrap.plan.tags import DASHBOARD_SUITES, expand_tag
from speedtrap.plan.workload_file import WorkloadFile

ListWorkloads = Callable[[WorkloadFile], "list[str] | None"]
"""The workloads that importing a file shows, or None if it fails."""


def workload_files(selection: Selection) -> dict[str, WorkloadFile]:
    files = {source.place: WorkloadFile(Path(source.place)) for source in selection.sources if source.is_file}
    if any(file.slow_imports is None for file in files.values()):
        for file in files.values():
            file.slow_imports = None
    return files


def _file_entries(file: WorkloadFile, wanted: str, discover: ListWorkloads) -> list[Entry]:
    names = discover(file)
    if names is None:
        # It fails on import, and its workloads should fail by name, not just vanish.
        names = [wanted] if wanted else file.apparent_names() or [file.path.stem]
    elif not names:
        raise UserError(
            f"{file.path} holds no workload. Give an nn.Module class a get_example_inputs() method, "
            "or mark a function with @speedtrap.workload. To measure a script as it is, put -- python before it."
        )
    elif wanted and wanted not in names:
        raise unknown("workload", wanted, names)
    return [file.entry(name) for name in ([wanted] if wanted else names)]


def _suite_entries(source: Source, catalog: Catalog) -> list[Entry]:
    suite = catalog.suite(source.place)
    listed = {entry.name: entry for entry in suite.entries}
    if not source.workload:
        return list(listed.values())
    if source.workload in listed:
        return [listed[source.workload]]
    if suite.other:
        return [suite.other(source.workload)]
    raise unknown("workload", source.workload, listed, f"`speedtrap list {suite.name}` shows them.")


def chosen_entries(
    selection: Selection, device: str | None, catalog: Catalog, files: dict[str, WorkloadFile], discover: ListWorkloads
) -> dict[str, dict[str, Entry]]:
    defaults = () if selection.command else DASHBOARD_SUITES if selection.dashboard_tag else ("smoke",)
    found: dict[str, dict[str, Entry]] = {}
    if selection.command:
        script = catalog.script(selection.command, "".join(selection.modes))
        found[SCRIPTS_SUITE] = {script.name: script}
    origins: dict[str, str] = {}
    for source in selection.sources or map(Source.parse, defaults):
        if source.is_file:
            file = files[source.place]
            suite, origin = file.path.stem, str(file.path.resolve())
            entries = _file_entries(file, source.workload, discover)
        else:
            suite = origin = source.place
            entries = _suite_entries(source, catalog)
        if origins.setdefault(suite, origin) != origin:
            raise UserError(f"{origins[suite]} and {origin} would both be the suite {suite!r}. Rename a file.")
        here = [entry for entry in entries if source.workload or not entry.devices or device in (None, *entry.devices)]
        found.setdefault(suite, {}).update({entry.name: entry for entry in here})
    names = [name for entries in found.values() for name in entries]
    for pattern in selection.select:
        if not any(map(Selection(select=(pattern,)).keeps, names)):
            raise unknown("workload pattern", pattern, names)
    return {
        suite: {name: entry for name, entry in entries.items() if selection.keeps(name)}
        for suite, entries in found.items()
    }


def _columns(entry: Entry, selection: Selection, tagged: list[tuple[str, str, str]]) -> Iterator[tuple[str, str, str]]:
    """Mode, dtype and config, with the configs that share references side by side."""
    untagged = itertools.product(selection.modes or ["inference"], [""], selection.configs or entry.configs)
    if entry.command:
        modes = selection.modes or MODES
        configs = (config for mode, _, config in tagged if mode in entry.modes) if tagged else selection.configs
        if set(modes) & set(entry.modes):
            yield from ((UNKNOWN, UNKNOWN, config) for config in configs or entry.configs)
        return
    for mode, columns in itertools.groupby(tagged or untagged, key=lambda column: column[0]):
        if mode in entry.modes:
            _, default_dtypes, names = zip(*columns, strict=True)
            dtypes = selection.dtypes or entry.dtypes or (default_dtypes[0] or "float32",)
            allowed = [dtype for dtype in dtypes if (dtype in entry.dtypes if entry.dtypes else dtype != "int8")]
            yield from itertools.product([mode], allowed, names)


def make_plan(
    selection: Selection, device: str, catalog: Catalog, files: dict[str, WorkloadFile], discover: ListWorkloads
) -> Plan:
    if selection.dashboard_tag and (selection.configs or selection.modes):
        raise UserError("a dashboard tag chooses the configs and modes itself. Give either the tag or those.")
    tagged = expand_tag(selection.dashboard_tag, device) if selection.dashboard_tag else []
    entries = chosen_entries(selection, device, catalog, files, discover)
    cells = dict.fromkeys(
        Cell(suite, name, config, mode, dtype, device)
        for suite, listed in entries.items()
        for name, entry in listed.items()
        for mode, dtype, config in _columns(entry, selection, tagged)
    )
    if not cells:
        raise UserError("that leaves nothing to measure. `speedtrap list SUITE` shows its workloads, modes and dtypes.")
    planned = {(cell.suite, name) for cell in cells for name in (cell.workload, "")}
    for source in selection.sources:
        kept = entries.get(source.place, {})
        if (source.workload in kept if source.workload else kept) and (source.place, source.workload) not in planned:
            raise UserError(
                f"{source} has none of these modes or dtypes. `speedtrap list {source.place}` shows its own."
            )
    configs = {name: catalog.config(name) for name in dict.fromkeys(cell.config for cell in cells)}
    for config in configs.values():
        config.refuse_secrets()
    return Plan(list(cells), configs=configs, entries=entries, options=options_for(selection, Options()))


def switched_off(switches: str) -> frozenset[str]:
    """Of lines like `training=false`. One with no value, as a workflow gives on a schedule, changes nothing."""
    pairs = [line.strip().rpartition("=") for line in switches.replace(",", "\n").splitlines() if line.strip()]
    for name, _, value in pairs:
        if not name or value not in ("true", "false", ""):
            raise UserError(f"cannot read the switch {f'{name}={value}'.lstrip('=')!r}. Write NAME=true or NAME=false.")
    return frozenset(name for name, _, value in pairs if value == "false")


def without(plan: Plan, names: Collection[str]) -> Plan:
    """The plan without these modes and configs."""
    if not names:
        return plan
    require_known("mode or config", sorted(names), [*MODES, *BUILT_IN_CONFIGS, *plan.configs])
    cells = [cell for cell in plan.cells if cell.mode not in names and cell.config not in names]
    if all(map(plan.skip_reason, cells)):
        raise UserError("these switches leave nothing to measure. Turn on a mode, and a config that applies to it.")
    return dataclasses.replace(plan, cells=cells)


def options_for(selection: Selection, defaults: Options) -> Options:
    given = {
        "timeout_s": selection.timeout,
        "memory_cap_bytes": selection.memory_cap_gb and int(selection.memory_cap_gb * 1e9),
        "threads": selection.threads,
        "compile_cores": selection.compile_cores,
        "batch_size": selection.batch_size,
        "warm_compile": selection.warm_compile,
        "no_skip": selection.no_skip,
        "device_indices": tuple(selection.device_indices),
    }
    return dataclasses.replace(defaults, **{name: value for name, value in given.items() if value})  # type: ignore[arg-type]
