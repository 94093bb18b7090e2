"""A removal is a file that is shared like any other, and makes each store that it reaches delete what it names.

It names files and not a run's name, so that the name is free again, and another run of that name is safe.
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
    return hashlib.sha256(plan).hexdigest() if plan else ""


def read_removals(remote: Remote, keys: Iterable[str]) -> list[Removal]:
    contents = ((f"{remote.address}/{key}", remote.get(key)) for key in keys if key.startswith(f"{REMOVALS}/"))
    found = (files.decode_or_warn(place, content, Removal) for place, content in contents if content is not None)
    return list(filter(None, found))


def removed_keys(remote: Remote, keys: Collection[str], removals: Iterable[Removal]) -> list[str]:
    """Those that a removal covers. What tells a run comes last, so that a deletion cut short is finished next time."""
    covered: list[str] = []
    for removal in removals:
        folder, named = f"runs/{removal.run}/", [key for key in removal.files if key in keys]
        digest = _plan_digest(remote, removal.run) if folder + PLAN in keys else ""
        if (digest and digest == removal.plan_digest) or any(key.endswith(".jsonl") for key in named):
            # A measured run goes whole, with the shards and logs that its remover never had.
            others = {key for key in keys if key.startswith(folder)} - {*named}
            covered += sorted(others, key=lambda key: key == folder + PLAN)
        covered += named
    return list(dict.fromkeys(covered))


def _remove(local: Directory, run: str, keys: list[str]) -> None:
    """`keys` are the files that tell it from any other. `run` is empty for a decision."""
    named = [key for key in keys if not key.endswith(f"/{PLAN}")]
    removal = Removal(files.FORMAT_VERSION, run, _plan_digest(local, run), named)
    local.put(f"{REMOVALS}/{run or 'decision'}/{time.time_ns()}.json", msgspec.json.encode(removal) + b"\n")
    for key in keys:
        local.delete(key)


def remove(store: Files, names: Sequence[str], dry_run: bool = False) -> None:
    """Deletes these runs or decision files here, and records that for the other stores. One wrong name stops all."""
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
        for run, keys in () if dry_run else wanted:
            _remove(local, run, keys)
