"""Reads `speedtrap.toml`: users' own configs and their named plans."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from speedtrap.core.config import BUILT_IN_CONFIGS, Config
from speedtrap.core.errors import UserError, unknown
from speedtrap.plan.selection import Selection

FILE_NAME = "speedtrap.toml"
MAX_BYTES = 4 << 20
_T = TypeVar("_T", Config, Selection)


@dataclass(frozen=True)
class Settings:
    configs: dict[str, Config] = field(default_factory=dict)
    plans: dict[str, Selection] = field(default_factory=dict)

    def plan(self, name: str) -> Selection:
        if name not in self.plans:
            raise unknown("plan", name, self.plans, f"Plans are the [plans.NAME] tables of {FILE_NAME}.")
        return self.plans[name]


def load_settings(path: Path | None = None) -> Settings:
    """From the file given, else from `speedtrap.toml` in the current folder if there is one."""
    if path is None:
        return load_settings(Path(FILE_NAME)) if Path(FILE_NAME).exists() else Settings()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"it is larger than {MAX_BYTES >> 20} MiB.")
        return _parse(msgspec.toml.decode(path.read_text("utf-8-sig")), path.absolute().parent)
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (UserError, msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None


def _parse(document: dict[str, Any], folder: Path) -> Settings:
    _refuse_unknown_keys(document, ["configs", "plans"], "the top level")
    configs, plans = {}, {}
    for name, table in _tables(document, "configs").items():
        if name in BUILT_IN_CONFIGS:
            raise UserError(f"[configs.{name}] would change a built-in config, and mix two series. Rename it.")
        if "name" in table:
            raise UserError(f"[configs.{name}] takes its name from its heading. Remove the key 'name'.")
        config = _convert({**table, "name": name}, Config, f"[configs.{name}]")
        configs[name] = dataclasses.replace(
            config, options=_dotted(config.options) if config.backend == "inductor" else config.options
        )
    for name, table in _tables(document, "plans").items():
        plans[name] = _convert(table, Selection, f"[plans.{name}]").relative_to(folder)
    return Settings(configs, plans)


def _tables(document: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    tables = document.get(key, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise UserError(f"each of the {key} needs a table of its own, headed [{key}.NAME].")
    return tables


def _dotted(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `triton.cudagraphs = true` as a nested table, and Inductor wants the dotted name."""
    flat = {}
    for name, value in options.items():
        nested = isinstance(value, dict) and value and not prefix and not name.endswith("_options")
        flat.update(_dotted(value, f"{name}.") if nested else {prefix + name: value})
    return flat


def _refuse_unknown_keys(table: dict[str, Any], known: list[str], place: str) -> None:
    for key in table:
        if key not in known:
            raise UserError(f"in {place}: {unknown('key', key, known)}")


def _convert(table: dict[str, Any], kind: type[_T], place: str) -> _T:
    _refuse_unknown_keys(table, [each.name for each in dataclasses.fields(kind)], place)
    try:
        return msgspec.convert(table, kind)
    except (msgspec.ValidationError, UserError) as error:
        raise UserError(f"in {place}: {str(error).replace('`$.', '`')}") from None
