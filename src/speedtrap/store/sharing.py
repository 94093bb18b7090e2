"""Copies what one store has and another lacks. Nothing is ever deleted, so pushes and pulls can go in any order."""

from __future__ import annotations

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from speedtrap.core.errors import UserError
from speedtrap.store.files import MARKER, NOT_FOR_GIT, PLAN, RUN_FILE, check_marker, decode_parts
from speedtrap.store.imported import Part, can_join
from speedtrap.store.places import Place

PRUNED = ".pruned"
"""In a run's folder: its logs were deleted on purpose, and are not to come back."""
_AT_ONCE = 8
# No hidden file is shared, and no name from a bucket can climb out of the store.
_SHARED = re.compile(r"(runs/{0}|originals/{0}|decisions)(/{0})+".format(r"[^./\\\x00][^/\\\x00]*"))


@dataclass
class Transfer:
    files: int = 0
    bytes: int = 0
    runs: set[str] = field(default_factory=set)
    conflicts: list[str] = field(default_factory=list)
    """Names that stand for one run here and another there."""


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


def _plans_agree(key: str, source: Place, target: Place, dry_run: bool) -> bool:
    """Copies the plan, unless the target has another run of this name."""
    plan = source.get(key) or b""
    if not dry_run and target.get(key) is None:
        target.create(key, plan)
    return target.get(key) in (None, plan)


def copy_store(source: Place, target: Place, logs: bool = True, dry_run: bool = False) -> Transfer:
    markers = [place.get(MARKER) for place in (source, target)]
    for place, marker in zip((source, target), markers, strict=True):
        if marker is not None:
            check_marker(f"{place}/{MARKER}", marker)
    here, there = source.sizes(), target.sizes()
    if markers[0] is None and not here:
        raise UserError(f"there is no store at {source}. Check the path, or push one there first.")

    def is_wanted(key: str) -> bool:
        # A journal or a log only grows, so the longer copy holds the shorter.
        if _is_result(key):
            return key not in there or (key.endswith(".jsonl") and here[key] > there[key])
        run = _run_of(key)
        return here[key] > there.get(key, -1) and (not run or (logs and f"runs/{run}/{PRUNED}" not in there))

    imports_here, imports_there = _imports(here), _imports(there)

    def agrees(name: str) -> bool:
        if (plan := f"runs/{name}/{PLAN}") in here:
            return name not in imports_there and _plans_agree(plan, source, target, dry_run)
        mine, theirs = (imports.get(name, set()) for imports in (imports_here, imports_there))
        return target.get(plan) is None and _imports_agree(source, target, mine, theirs)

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
        transfer.conflicts = [name for name, same in zip(names, pool.map(agrees, names), strict=True) if not same]
        transfer.runs -= set(transfer.conflicts)
        keys = [key for key in keys if _run_of(key) not in transfer.conflicts]
        # Results go last, so that none ever points to a log or an original that has not arrived.
        for results in () if dry_run else (False, True):
            list(pool.map(copy, [key for key in keys if _is_result(key) == results]))
    transfer.files, transfer.bytes = len(keys), sum(here[key] for key in keys)
    return transfer
