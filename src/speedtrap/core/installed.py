"""What installed packages say of themselves: the plug-ins that they add, and the folders that they came from."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlparse

from speedtrap.core.errors import UserError

PluginKind = Literal["devices", "configs", "suites"]


def plugin_names(kind: PluginKind) -> list[str]:
    return sorted(metadata.entry_points(group=f"speedtrap.{kind}").names)


def load_plugin(kind: PluginKind, name: str) -> Any:
    entry_point = metadata.entry_points(group=f"speedtrap.{kind}")[name]
    try:
        return entry_point.load()
    except Exception as error:
        raise UserError(
            f"the plug-in {name!r} ({entry_point.value}) failed to load: {error!r}. Fix or uninstall its package."
        ) from error


def source_folders(search_path: Iterable[str | Path]) -> list[Path]:
    """Where the packages of projects that were installed from a folder may lie. They need not exist."""
    installed: dict[str, Path] = {}
    for entry in search_path:
        for package in Path(entry).glob("*.dist-info"):
            installed.setdefault(package.name.partition("-")[0].lower(), package)
    folders = []
    for package in installed.values():
        with contextlib.suppress(OSError, ValueError, KeyError):
            if "dir_info" in (origin := json.loads((package / "direct_url.json").read_bytes())):
                project = Path(unquote(urlparse(origin["url"]).path))
                folders += [project / "src", project]
    return folders
