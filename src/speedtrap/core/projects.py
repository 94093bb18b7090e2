"""Where an environment's packages were installed from, if that was a folder."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlparse


def source_folders(search_path: Iterable[str | Path]) -> list[Path]:
    """The folders that such a project's packages may lie in. They need not exist."""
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
