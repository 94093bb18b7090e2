"""Makes the user's project import from another checkout, however it is installed."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

from speedtrap.core.installed import source_folders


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
    roots = filter(None, map(redirection.counterpart, source_folders(sys.path)))
    sys.path[:] = [*map(str, roots), *(str(redirection.counterpart(Path(entry)) or entry) for entry in sys.path)]
    sys.meta_path.insert(0, redirection)
