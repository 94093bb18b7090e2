"""Reads `speedtrap.toml`: users' own configs, their named plans, and how those run unattended."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from speedtrap.core.config import BUILT_IN_CONFIGS, Config
from speedtrap.core.errors import UserError, unknown
from speedtrap.core.scripts import script_entry
from speedtrap.core.suite import Entry
from speedtrap.plan.named import CycleSettings, NamedPlan, NamedScript, Slurm, WarningLimits, WorkflowSettings
from speedtrap.plan.runners import is_hosted, most_minutes

FILE_NAME = "speedtrap.toml"
MAX_BYTES = 4 << 20
_NOT_INHERITED = ("schedule", "tag", "extra_configs")
_T = TypeVar("_T", Config, NamedPlan, NamedScript, Slurm, CycleSettings, WorkflowSettings, WarningLimits)


@dataclass(frozen=True)
class Settings:
    configs: dict[str, Config] = field(default_factory=dict)
    plans: dict[str, NamedPlan] = field(default_factory=dict)
    scripts: dict[str, Entry] = field(default_factory=dict)
    report: WarningLimits = field(default_factory=WarningLimits)
    cycle: CycleSettings = field(default_factory=CycleSettings)
    workflows: WorkflowSettings = field(default_factory=WorkflowSettings)
    path: Path = Path(FILE_NAME)
    text: str = ""

    def plan(self, name: str) -> NamedPlan:
        if name not in self.plans:
            hint = f"Plans are the [plans.NAME] tables of {self.path}"
            raise unknown("plan", name, self.plans, f"{hint}." if self.text else f"{hint}; `speedtrap init` writes it.")
        return self.plans[name]

    def mistake(self, problem: object, *table: str, key: str = "") -> UserError:
        """The error for a problem with this key, or this table, with its place in the file."""
        line = _line_of(self.text, (*table, key))
        place = f"in [{'.'.join(table)}]" if table else "in the top level"
        return UserError(f"{self.path}{f', line {line}' if line else ''}, {place}: {problem}")


def _line_of(text: str, path: tuple[str, ...]) -> int | None:
    """Of the key, or else of the nearest table that holds it. No TOML reader tells, so ever longer starts are read."""
    lines = text.split("\n")
    ends = [*(number for number, line in enumerate(lines) if "=" in line or "[" in line), len(lines)]

    def keys_found(last_line: int) -> int:
        # A start that ends inside a value is no TOML, and stands for the next one that is.
        for end in ends[bisect.bisect_left(ends, last_line) :]:
            with contextlib.suppress(msgspec.DecodeError):
                return _depth(msgspec.toml.decode("\n".join([*lines[:end], ""])), path)
        return 0

    return bisect.bisect_left(range(len(lines) + 1), keys_found(len(lines)), key=keys_found) or None


def _depth(table: object, path: tuple[str, ...]) -> int:
    return 1 + _depth(table[path[0]], path[1:]) if path and isinstance(table, dict) and path[0] in table else 0


def load_settings(path: Path | None = None) -> Settings:
    """From the file given, else from `speedtrap.toml` in the current folder if there is one."""
    if path is None:
        return load_settings(Path(FILE_NAME)) if Path(FILE_NAME).exists() else Settings()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB.")
        text = path.read_text("utf-8-sig")
        return _parse(msgspec.toml.decode(text), Settings(path=path, text=text))
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None


def _parse(document: dict[str, Any], file: Settings) -> Settings:
    _refuse_unknown_keys(document, ["configs", "plans", "scripts", "report", "cycle", "workflows"], file)
    plans = _tables(document, "plans", file)
    settings = dataclasses.replace(
        file,
        configs={name: _config(name, table, file) for name, table in _tables(document, "configs", file).items()},
        plans={name: _plan(name, plans, file) for name in plans},
        scripts={name: _script(name, table, file) for name, table in _tables(document, "scripts", file).items()},
        report=_convert(document.get("report", {}), WarningLimits, file, "report"),
        cycle=_convert(document.get("cycle", {}), CycleSettings, file, "cycle"),
        workflows=_convert(document.get("workflows", {}), WorkflowSettings, file, "workflows"),
    )
    if (compared := settings.workflows.pull_request) and compared not in plans:
        raise file.mistake(unknown("plan", compared, plans), "workflows", key="pull_request")
    return settings


def _config(name: str, table: dict[str, Any], file: Settings) -> Config:
    if name in BUILT_IN_CONFIGS:
        raise file.mistake("that would change a built-in config, and mix two series. Rename it.", "configs", name)
    if "name" in table:
        raise file.mistake("a config takes its name from its heading. Remove this key.", "configs", name, key="name")
    config = _convert({"name": name, **table}, Config, file, "configs", name)
    try:
        config.refuse_secrets()
    except UserError as error:
        raise file.mistake(error, "configs", name, key="environment") from None
    return dataclasses.replace(config, options=_dotted(config.options)) if config.backend == "inductor" else config


def _script(name: str, table: dict[str, Any], file: Settings) -> Entry:
    script = _convert(table, NamedScript, file, "scripts", name)
    try:
        return script_entry(name, script.words, (file.path.absolute().parent / script.folder).resolve(), script.mode)
    except UserError as error:
        raise file.mistake(error, "scripts", name, key="command") from None


def _inherited(
    name: str, tables: dict[str, dict[str, Any]], file: Settings, extended_by: tuple[str, ...]
) -> dict[str, Any]:
    """A plan's keys, with those of the plans that it extends."""
    table = tables[name]
    if "command" in table:
        problem = 'give the command a [scripts.NAME] table, and write suites = ["scripts:NAME"] here.'
        raise file.mistake(problem, "plans", name, key="command")
    if isinstance(table.get("slurm"), dict):
        _convert(table["slurm"], Slurm, file, "plans", name, "slurm")
    own = _convert(table, NamedPlan, file, "plans", name)
    if own.extends:
        if own.extends not in tables:
            raise file.mistake(unknown("plan", own.extends, tables), "plans", name, key="extends")
        if own.extends in (*extended_by, name):
            raise file.mistake(f"{name} would extend itself.", "plans", name, key="extends")
        base = _inherited(own.extends, tables, file, (*extended_by, name))
        table = {key: value for key, value in base.items() if key not in _NOT_INHERITED} | table
    if own.extra_configs:
        table = table | {"configs": list(dict.fromkeys([*table.get("configs", ["default"]), *own.extra_configs]))}
    return table


def _plan(name: str, tables: dict[str, dict[str, Any]], file: Settings) -> NamedPlan:
    plan = _convert(_inherited(name, tables, file, ()), NamedPlan, file, "plans", name)
    if (minutes := plan.time_limit_minutes or 0) > (most := most_minutes(plan.labels)):
        other = ', or set runner = "self-hosted"' if is_hosted(plan.labels) else ""
        problem = (
            f"the time limit of {minutes:g} minutes is more than the runner {', '.join(plan.labels)} can give: "
            f"GitHub ends its jobs at {most} minutes. Lower it and add shards{other}."
        )
        key = "time_limit_minutes" if "time_limit_minutes" in tables[name] else "runner"
        raise file.mistake(problem, "plans", name, key=key)
    return plan.relative_to(file.path.absolute().parent)


def _tables(document: dict[str, Any], key: str, file: Settings) -> dict[str, dict[str, Any]]:
    tables = document.get(key, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise file.mistake(f"each of the {key} needs a table of its own, headed [{key}.NAME].", key)
    return dict(tables)


def _dotted(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `triton.cudagraphs = true` as a nested table, and Inductor wants the dotted name."""
    flat = {}
    for name, value in options.items():
        nested = isinstance(value, dict) and value and not prefix and not name.endswith("_options")
        flat.update(_dotted(value, f"{name}.") if nested else {prefix + name: value})
    return flat


def _refuse_unknown_keys(table: dict[str, Any], known: list[str], file: Settings, *place: str) -> None:
    for key in table:
        if key not in known:
            raise file.mistake(unknown("key", key, known), *place, key=key)


def _convert(table: Any, kind: type[_T], file: Settings, *place: str) -> _T:
    if not isinstance(table, dict):
        raise file.mistake(f"it must be a table, headed [{'.'.join(place)}].", *place)
    _refuse_unknown_keys(table, [known.name for known in dataclasses.fields(kind)], file, *place)
    try:
        return msgspec.convert(table, kind)
    except (msgspec.ValidationError, UserError) as error:
        raise file.mistake(str(error).replace("`$.", "`"), *place, key=_wrong_key(table, kind, error)) from None


def _wrong_key(table: dict[str, Any], kind: type[_T], error: Exception) -> str:
    """The first with which this very error appears. Those before it may give another, that a later key puts right."""
    for count, key in enumerate(table, 1):
        try:
            msgspec.convert(dict(itertools.islice(table.items(), count)), kind)
        except (msgspec.ValidationError, UserError) as partial:
            if str(partial) == str(error):
                return key
    return ""
