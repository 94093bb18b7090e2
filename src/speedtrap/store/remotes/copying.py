"""Copies what one store has and another lacks. Nothing is ever deleted, so pushes and pulls can go in any order."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from speedtrap.core.errors import UserError
from speedtrap.core.run import first_mismatch
from speedtrap.store import files
from speedtrap.store.files import MARKER, PLAN, PRUNED, DamagedRun
from speedtrap.store.imported import Part, can_join
from speedtrap.store.remotes.remote import Remote, Transfer

_AT_ONCE = 8
_log = logging.getLogger(__name__)
# No hidden file is shared, and no name from a bucket can climb out of the store.
_SHARED = re.compile(r"(runs/{0}|originals/{0}|decisions)(/{0})+".format(r"[^./\\\x00][^/\\\x00]*"))


class NoStore(UserError):
    """Nothing has been stored or pushed there yet."""


def _run_of(key: str) -> str:
    top, name, *_ = key.split("/", 2)
    return name if top == "runs" else ""


def _is_result(key: str) -> bool:
    return bool(_run_of(key) and files.RUN_FILE.fullmatch(key.split("/", 2)[2]))


def _imports(keys: Collection[str]) -> dict[str, set[str]]:
    """The import files of each run."""
    found: dict[str, set[str]] = {}
    for key in keys:
        if _SHARED.fullmatch(key) and _is_result(key) and key.endswith(".json") and not key.endswith(f"/{PLAN}"):
            found.setdefault(_run_of(key), set()).add(key)
    return found


def _imports_agree(source: Remote, target: Remote, here: set[str], there: set[str]) -> bool:
    """If one side has all that the other has, an import or an earlier copy has already accepted them together."""

    def parts(remote: Remote, keys: set[str]) -> list[Part]:
        contents = {f"{remote.address}/{key}": remote.get(key) or b"" for key in sorted(keys)}
        return [part for place, content in contents.items() for part in files.decode_parts(place, content)]

    return here <= there or there <= here or can_join(parts(source, here - there), parts(target, there - here))


def _plans_differ(key: str, source: Remote, target: Remote, dry_run: bool) -> str | None:
    """Copies the plan and returns None, unless the target has another run of this name: see `Transfer.conflicts`."""
    plan = source.get(key) or b""
    if not dry_run and target.get(key) is None:
        target.put(key, plan, replace=False)
    if (other := target.get(key)) is None or other == plan:
        return None
    try:
        here, there = files.decode_plan(key, plan), files.decode_plan(key, other)
    except DamagedRun:
        return "one of its plans is damaged"
    if not (here.plan.shard_count and there.plan.shard_count):
        return ""
    if change := first_mismatch(there, here):
        return f"between its shards {change}"
    ours, theirs = (dict(zip(run.plan.cells, run.plan.shards, strict=True)) for run in (here, there))
    if ours != theirs:
        _log.warning(
            "The shards of %s were balanced by different histories, so cells may be missing. "
            "`speedtrap run --resume` measures them; next time give every shard the same --durations.",
            here.name,
        )
    # Shards in separate stores each froze the plan. The earliest stands, so that the order of merging does not show.
    if not dry_run and (here.started, plan) < (there.started, other):
        target.put(key, plan)
    return None


def copy_store(source: Remote, target: Remote, logs: bool, dry_run: bool) -> Transfer:
    markers = [remote.get(MARKER) for remote in (source, target)]
    for remote, marker in zip((source, target), markers, strict=True):
        if marker is not None:
            files.check_marker(f"{remote.address}/{MARKER}", marker)
    here, there = source.sizes(), target.sizes()
    if markers[0] is None and not here:
        raise NoStore(f"there is no store at {source.address}. Check the path, or push one there first.")

    def is_wanted(key: str) -> bool:
        # A journal or a log only grows, so the longer copy holds the shorter.
        if _is_result(key):
            return key not in there or (key.endswith(".jsonl") and here[key] > there[key])
        run = _run_of(key)
        return here[key] > there.get(key, -1) and (not run or (logs and f"runs/{run}/{PRUNED}" not in there))

    imports_here, imports_there = _imports(here), _imports(there)

    def conflict(name: str) -> str | None:
        if (plan := f"runs/{name}/{PLAN}") in here:
            return "" if name in imports_there else _plans_differ(plan, source, target, dry_run)
        mine, theirs = (imports.get(name, set()) for imports in (imports_here, imports_there))
        return None if target.get(plan) is None and _imports_agree(source, target, mine, theirs) else ""

    def copy(key: str) -> None:
        if not key.endswith(f"/{PLAN}") and (content := source.get(key)) is not None:
            target.put(key, content)

    keys = [key for key in sorted(here) if _SHARED.fullmatch(key) and is_wanted(key)]
    runs = sorted({_run_of(key) for key in keys} - {""})
    if markers[0] and not markers[1] and not dry_run:
        target.put(".gitignore", files.NOT_FOR_GIT, replace=False)
        target.put(MARKER, markers[0])
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        conflicts = {run: how for run, how in zip(runs, pool.map(conflict, runs), strict=True) if how is not None}
        keys = [key for key in keys if _run_of(key) not in conflicts]
        # Results go last, so that none ever points to a log or an original that has not arrived.
        for results in () if dry_run else (False, True):
            list(pool.map(copy, [key for key in keys if _is_result(key) == results]))
    return Transfer(target.address, len(keys), sum(here[key] for key in keys), {*runs} - {*conflicts}, conflicts)
