"""Makes the user's project import from another checkout, however it is installed."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from urllib.parse import unquote, urlparse


def _installed_from_folders() -> Iterator[Path]:
    for entry in sys.path:
        for record in Path(entry).glob("*.dist-info/direct_url.json"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                origin = json.loads(record.read_text())
                if "dir_info" in origin:
                    yield Path(unquote(urlparse(origin["url"]).path))


class _Redirection:
    """An import hook, since editable installs may find their packages by hooks of their own."""

    def __init__(self, original: Path, copy: Path) -> None:
        self._original, self._copy = original, copy

    def counterpart(self, path: Path) -> Path | None:
        path = path.resolve()
        # An environment may lie inside the project. It is not in the copy, and so stays.
        moved = self._copy / path.relative_to(self._original) if path.is_relative_to(self._original) else None
        return moved if moved and moved.exists() else None

    def find_spec(self, name: str, parent: object = None, target: object = None) -> ModuleSpec | None:
        if parent is not None:
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        moved = self.counterpart(Path(spec.origin)) if spec and spec.origin and spec.has_location else None
        return importlib.util.spec_from_file_location(name, moved) if moved else spec


def redirect_imports(original: Path, copy: Path) -> None:
    """Without this, both sides of a comparison would import the same code, and always agree."""
    redirection = _Redirection(original, copy)
    projects = filter(None, map(redirection.counterpart, _installed_from_folders()))
    roots = [folder for project in projects for folder in (project / "src", project) if folder.is_dir()]
    sys.path[:] = [*map(str, roots), *(str(redirection.counterpart(Path(entry)) or entry) for entry in sys.path)]
    sys.meta_path.insert(0, redirection)
