"""Entry points through which other packages add devices, configs and suites."""

from __future__ import annotations

from importlib import metadata
from typing import Any, Literal

from speedtrap.core.errors import UserError

Kind = Literal["devices", "configs", "suites"]


def plugin_names(kind: Kind) -> list[str]:
    return sorted(metadata.entry_points(group=f"speedtrap.{kind}").names)


def load_plugin(kind: Kind, name: str) -> Any:
    entry_point = metadata.entry_points(group=f"speedtrap.{kind}")[name]
    try:
        return entry_point.load()
    except Exception as error:
        raise UserError(
            f"the plug-in {name!r} ({entry_point.value}) failed to load: {error!r}. Fix or uninstall its package."
        ) from error
