"""Deletes old runs' logs and traces. Results are never deleted."""

from __future__ import annotations

import shutil
from datetime import datetime, timedelta, timezone

from speedtrap.store.remotes.sharing import PRUNED
from speedtrap.store.store import Store

_BULKY = ("logs", "explain")


def prune(store: Store, older_than_days: int, dry_run: bool = False) -> dict[str, int]:
    """Returns the bytes freed, by run."""
    cutoff = (datetime.now(timezone.utc) - timedelta(days=older_than_days)).isoformat()
    freed = {}
    for run in store.runs():
        folder = store.folder(run.name)
        bulky = [path for name in _BULKY if (path := folder / name).is_dir() and not path.is_symlink()]
        if bulky and run.started and run.started < cutoff:
            freed[run.name] = sum(path.lstat().st_size for top in bulky for path in top.rglob("*") if not path.is_dir())
            if not dry_run:
                for path in bulky:
                    shutil.rmtree(path)
                # Afterwards, since the disk may have been full.
                (folder / PRUNED).touch()
    return freed
