"""Copies what one store has and another lacks. Nothing is ever deleted, so pushes and pulls can go in any order."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from speedtrap.core.errors import UserError
from speedtrap.core.same_run import first_mismatch
from speedtrap.core.text import printable
from speedtrap.store.files import (
    MARKER,
    NOT_FOR_GIT,
    PLAN,
    RUN_FILE,
    DamagedRun,
    check_marker,
    decode_parts,
    decode_plan,
)
from speedtrap.store.imported import Part, can_join
from speedtrap.store.remotes.places import Place

PRUNED = ".pruned"
"""In a run's folder: its logs were deleted on purpose, and are not to come back."""
_AT_ONCE = 8
_ANOTHER = "it is another run"
_log = logging.getLogger(__name__)
# No hidden file is shared, and no name from a bucket can climb out of the store.
_SHARED = re.compile(r"(runs/{0}|originals/{0}|decisions)(/{0})+".format(r"[^./\\\x00][^/\\\x00]*"))


class NoStore(UserError):
    """Nothing has been stored or pushed there yet."""


@dataclass
class Transfer:
    files: int = 0
    bytes: int = 0
    runs: set[str] = field(default_factory=set)
    conflicts: dict[str, str] = field(default_factory=dict)
    """Names that stand for one run here and another there, and how those differ."""

    def refuse_conflicts(self, target: object) -> None:
        if self.conflicts:
            details = "".join(f" In {name}, {how}." for name, how in self.conflicts.items() if how != _ANOTHER)
            raise UserError(
                printable(
                    f"not copied, since {target} has another run of the same name: {', '.join(self.conflicts)}."
                    f"{details} To keep both, rename its folder under runs/ in one store, and try again."
                )
            )


def _run_of(key: str) -> str:
    top, name, *_ = key.split("/", 2)
    return name if top == "runs" else ""


def _is_result(key: str) -> bool:
    return bool(_run_of(key) and RUN_FILE.fullmatch(key.split("/", 2)[2]))


def _imports(keys: Collection[str]) -> dict[str, set[str]]:
    """The import files of each run."""
    found: dict[str, set[str]] = {}
    for key in keys:
        if _SHARED.fullmatch(key) and _is_result(key) and key.endswith(".json") and not key.endswith(f"/{PLAN}"):
            found.setdefault(_run_of(key), set()).add(key)
    return found


def _parts(place: Place, keys: Collection[str]) -> list[Part]:
    return [part for key in sorted(keys) for part in decode_parts(f"{place}/{key}", place.get(key) or b"")]


def _imports_agree(source: Place, target: Place, here: set[str], there: set[str]) -> bool:
    """If one side has all that the other has, an import or an earlier copy has already accepted them together."""
    return here <= there or there <= here or can_join(_parts(source, here - there), _parts(target, there - here))


def _plans_differ(key: str, source: Place, target: Place, dry_run: bool) -> str:
    """Copies the plan, unless the target has another run of this name. Then it says how that differs."""
    plan = source.get(key) or b""
    if not dry_run and target.get(key) is None:
        target.create(key, plan)
    if (other := target.get(key)) is None or other == plan:
        return ""
    try:
        here, there = decode_plan(key, plan), decode_plan(key, other)
    except DamagedRun:
        return "one of its plans is damaged"
    if not (here.plan.shard_count and there.plan.shard_count):
        return _ANOTHER
    if change := first_mismatch(there, here):
        return f"between its shards {change}"
    if set(zip(here.plan.cells, here.plan.shards, strict=True)) != set(
        zip(there.plan.cells, there.plan.shards, strict=True)
    ):
        _log.warning(
            "The shards of %s were balanced by different histories, so cells may be missing. "
            "`speedtrap run --resume` measures them; next time give every shard the same --durations.",
            here.name,
        )
    # Shards in separate stores each froze the plan. The earliest stands, so that the order of merging does not show.
    if not dry_run and (here.started, plan) < (there.started, other):
        target.put(key, plan)
    return ""


def copy_store(source: Place, target: Place, logs: bool = True, dry_run: bool = False) -> Transfer:
    markers = [place.get(MARKER) for place in (source, target)]
    for place, marker in zip((source, target), markers, strict=True):
        if marker is not None:
            check_marker(f"{place}/{MARKER}", marker)
    here, there = source.sizes(), target.sizes()
    if markers[0] is None and not here:
        raise NoStore(f"there is no store at {source}. Check the path, or push one there first.")

    def is_wanted(key: str) -> bool:
        # A journal or a log only grows, so the longer copy holds the shorter.
        if _is_result(key):
            return key not in there or (key.endswith(".jsonl") and here[key] > there[key])
        run = _run_of(key)
        return here[key] > there.get(key, -1) and (not run or (logs and f"runs/{run}/{PRUNED}" not in there))

    imports_here, imports_there = _imports(here), _imports(there)

    def conflict(name: str) -> str:
        if (plan := f"runs/{name}/{PLAN}") in here:
            return _ANOTHER if name in imports_there else _plans_differ(plan, source, target, dry_run)
        mine, theirs = (imports.get(name, set()) for imports in (imports_here, imports_there))
        return "" if target.get(plan) is None and _imports_agree(source, target, mine, theirs) else _ANOTHER

    def copy(key: str) -> None:
        if not key.endswith(f"/{PLAN}") and (content := source.get(key)) is not None:
            target.put(key, content)

    keys = [key for key in sorted(here) if _SHARED.fullmatch(key) and is_wanted(key)]
    transfer = Transfer(runs={_run_of(key) for key in keys} - {""})
    if markers[0] and not markers[1] and not dry_run:
        target.create(".gitignore", NOT_FOR_GIT)
        target.put(MARKER, markers[0])
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        names = sorted(transfer.runs)
        transfer.conflicts = {name: how for name, how in zip(names, pool.map(conflict, names), strict=True) if how}
        transfer.runs -= set(transfer.conflicts)
        keys = [key for key in keys if _run_of(key) not in transfer.conflicts]
        # Results go last, so that none ever points to a log or an original that has not arrived.
        for results in () if dry_run else (False, True):
            list(pool.map(copy, [key for key in keys if _is_result(key) == results]))
    transfer.files, transfer.bytes = len(keys), sum(here[key] for key in keys)
    return transfer
