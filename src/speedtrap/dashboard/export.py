"""The page as a static site. Every file begins with a mark, and only a file with that mark is replaced or removed."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.dashboard.site_data import ASSETS, SiteData
from speedtrap.store import Store

_NOTICE = "Written by speedtrap dashboard; the next export replaces or removes this file."
_MARKS = {".html": f"<!-- {_NOTICE} -->\n", ".js": f"// {_NOTICE}\n", ".css": f"/* {_NOTICE} */\n"}


def _mark(path: Path) -> bytes:
    return _MARKS[path.suffix].encode()


def _is_ours(path: Path) -> bool:
    if path.suffix not in _MARKS or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        # Without its line end, which git may have changed.
        return file.read(len(_mark(path))).startswith(_mark(path).rstrip())


def _require_free(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path) and not _is_ours(path):
            raise UserError(f"{path} is in the way, and no export wrote it. Move it, or choose another --out.")


def _require_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
            raise UserError(f"{folder} is in the way: the site needs a folder there. Move it, or choose another --out.")


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, but not synced: thousands of syncs would take longer than another export."""
    _require_free([path])
    draft = path.with_name(f".new-{secrets.token_hex(8)}{path.suffix}")
    try:
        draft.write_bytes(_mark(path) + content)
        # Some file systems sync a file that replaces another.
        path.unlink(missing_ok=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def export_site(store: Store, out: Path, *, logs: bool = False) -> Path:
    """Returns the page to open. Logs, local paths, guards and generated code are left out unless `logs` is set."""
    out = out.resolve()
    assets = {out / path.relative_to(ASSETS): path for path in sorted(ASSETS.rglob("*")) if path.suffix in _MARKS}
    folders = sorted({out / "data", *(path.parent for path in assets)})
    _require_folders(folders)
    _require_free([*assets, *(out / "data" / f"{name}.js" for name in SiteData.COMMON_FILES)])
    if any(map(_is_ours, out.glob("data/run-*.js"))) and not store.runs():
        raise UserError(
            f"{store.path} has no runs, and exporting it would empty the site in {out}. "
            "Check --store, or pull the history first. To start afresh, delete that folder."
        )
    site = SiteData(store, live=False, private=logs)
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)

    written = set(assets)
    for name in site.names():
        written.add(path := out / "data" / f"{name}.js")
        _write(path, site.script(name))
    for path, source in assets.items():
        _write(path, source.read_bytes())
    for path in [path for folder in folders if folder != out for path in folder.iterdir()]:
        if path not in written and _is_ours(path):
            path.unlink()
    return out / "index.html"
