"""Makes the user's project import from another checkout, however it is installed."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse


def _installed_from_folders() -> Iterator[Path]:
    for entry in sys.path:
        for record in Path(entry).glob("*.dist-info/direct_url.json"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                origin = json.loads(record.read_text())
                if "dir_info" in origin:
                    yield Path(unquote(urlparse(origin["url"]).path))


def redirect_imports(original: Path, copy: Path) -> None:
    """Without this, both sides of a comparison would import the same code, and always agree."""

    def counterpart(path: Path) -> Path | None:
        path = path.resolve()
        # An environment may lie inside the project. It is not in the copy, and so stays.
        moved = copy / path.relative_to(original) if path.is_relative_to(original) else None
        return moved if moved and moved.exists() else None

    projects = filter(None, map(counterpart, _installed_from_folders()))
    roots = [folder for project in projects for folder in (project / "src", project) if folder.is_dir()]
    sys.path[:] = [*map(str, roots), *(str(counterpart(Path(entry)) or entry) for entry in sys.path)]
