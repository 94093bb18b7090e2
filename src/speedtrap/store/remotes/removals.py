"""A removal is a file that is shared like any other, and makes each store that it reaches delete what it names.

It names files and not a run's name, so that the name is free again, and another run of that name is safe. Removing
what is damaged is a way to mend a store, so it never costs another store its whole copy.
"""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import msgspec

from speedtrap.core.errors import unknown
from speedtrap.store import files
from speedtrap.store.files import PLAN, REMOVALS, Files, Removal
from speedtrap.store.remotes.directory import Directory
from speedtrap.store.remotes.remote import Remote


def _plan_digest(remote: Remote, run: str) -> str:
    plan = remote.get(f"runs/{run}/{PLAN}")
    return hashlib.sha256(plan).hexdigest() if plan is not None else ""


def read_removals(remote: Remote, keys: Iterable[str]) -> list[Removal]:
    contents = ((f"{remote.address}/{key}", remote.get(key)) for key in keys if key.startswith(f"{REMOVALS}/"))
    found = (files.decode_or_warn(place, content, Removal) for place, content in contents if content is not None)
    return list(filter(None, found))


def _is_damaged(remote: Remote, keys: Iterable[str]) -> bool:
    """Of a run's files, or a decision. Journals cannot be read without a plan, but outlive a damaged line."""
    records = [key for key in keys if not key.endswith(".jsonl")]
    return not records or any(files.is_damaged(key, remote.get(key) or b"") for key in records)


def _copy_of(removal: Removal, keys: Collection[str]) -> list[str]:
    """The files that go by the name of what was removed."""
    if removal.run:
        return [key for key in keys if key.startswith(f"runs/{removal.run}/")]
    return [key for key in removal.files if key in keys]


def _covered(remote: Remote, keys: Collection[str], removal: Removal) -> list[str]:
    """A run goes whole, with the shards, imports and logs that its remover never had."""
    plan, named = f"runs/{removal.run}/{PLAN}", [key for key in removal.files if key in keys]
    if not named and not (plan in keys and _plan_digest(remote, removal.run) == removal.plan_digest):
        return []
    copy = _copy_of(removal, keys)
    results = [key for key in copy if not removal.run or files.RUN_FILE.fullmatch(key.split("/", 2)[2])]
    # All emptied plans are alike, so one does not tell whose journals lie beside it.
    if removal.was_damaged and not ((named or results == [plan]) and _is_damaged(remote, results)):
        return []
    return sorted(copy, key=lambda key: (key in named, key == plan))


def removed_keys(remote: Remote, keys: Collection[str], removals: Iterable[Removal]) -> list[str]:
    """Those that a removal covers. What tells a run comes last, so that a deletion cut short is finished next time."""
    return list(dict.fromkeys(key for removal in removals for key in _covered(remote, keys, removal)))


def kept_names(removals: Iterable[Removal], here: Collection[str], there: Collection[str]) -> list[str]:
    """What was removed here, while something of its name stays there."""
    kept = (removal for removal in removals if _copy_of(removal, there) and not _copy_of(removal, here))
    return sorted({removal.run or removal.files[0] for removal in kept})


def _remove(local: Directory, run: str, keys: list[str], is_damaged: bool) -> None:
    """`keys` are the files that tell it from any other. `run` is empty for a decision."""
    named = [key for key in keys if not key.endswith(f"/{PLAN}")]
    removal = Removal(files.FORMAT_VERSION, run, _plan_digest(local, run), named, is_damaged)
    local.put(f"{REMOVALS}/{run or 'decision'}/{time.time_ns()}.json", msgspec.json.encode(removal) + b"\n")
    for key in keys:
        local.delete(key)


def remove(store: Files, names: Sequence[str], dry_run: bool = False) -> list[str]:
    """Deletes these runs or decision files here, and records that for the other stores. One wrong name stops all.

    Returns those that were damaged.
    """
    local, decisions = Directory(str(store.path)), {path.name for path in store.decision_files("*")}
    wanted = []
    with contextlib.ExitStack() as claims:
        for name in dict.fromkeys(names):
            if Path(name).name in decisions:
                wanted.append(("", [f"decisions/{Path(name).name}"]))
            elif store.has(name):
                claims.enter_context(store.claimed(name))
                wanted.append((name, [f"runs/{name}/{file.name}" for file in store.run_files(name)]))
            else:
                raise unknown("run", name, store.fingerprints(), "Give a run's exact name, or a decision's file.")
        damaged = []
        for run, keys in wanted:
            if is_damaged := _is_damaged(local, keys):
                damaged.append(run or keys[0])
            if not dry_run:
                _remove(local, run, keys, is_damaged)
    return damaged
