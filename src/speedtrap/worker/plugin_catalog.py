"""Lists the configs and suites that plug-ins add to this environment, without importing torch."""

from __future__ import annotations

import dataclasses
import pickle
from pathlib import Path

from speedtrap.core.config import Config
from speedtrap.core.installed import PluginKind, load_plugin, plugin_names
from speedtrap.core.jobs import PICKLE_PROTOCOL
from speedtrap.core.suite import Suite


def _load(kind: PluginKind, name: str) -> Config | Suite | str:
    """A broken plug-in becomes its error message, so that it stops only those who ask for it."""
    try:
        plugin = load_plugin(kind, name)
    except Exception as error:
        return str(error)
    if kind == "configs" and isinstance(plugin, Config):
        return dataclasses.replace(plugin, name=name)
    if kind == "suites" and isinstance(plugin, Suite):
        return Suite(name, plugin.description, list(plugin.entries))
    return f"the plug-in {name!r} must be a speedtrap.{kind[:-1].title()}, and is {plugin!r}."


def main(answer_path: str) -> None:
    kinds: tuple[PluginKind, ...] = ("configs", "suites")
    found = {kind: {name: _load(kind, name) for name in plugin_names(kind)} for kind in kinds}
    Path(answer_path).write_bytes(pickle.dumps(found, PICKLE_PROTOCOL))
