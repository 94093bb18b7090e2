"""Copies what one store has and another lacks. Removals are files too, so pushes and pulls can go in any order."""

from __future__ import annotations

import functools
import itertools
import logging
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from speedtrap.core.errors import UserError
from speedtrap.core.run import first_mismatch
from speedtrap.store import files
from speedtrap.store.files import MARKER, PLAN, PRUNED, DamagedRun
from speedtrap.store.imported import Part, can_join
from speedtrap.store.remotes.mending import is_whole, mended
from speedtrap.store.remotes.remote import Remote, Transfer
from speedtrap.store.remotes.removals import kept_names, read_removals, removed_keys

_AT_ONCE = 8
_log = logging.getLogger(__name__)
# No hidden file is shared, and no name from a bucket can climb out of the store.
_SHARED = re.compile(r"(runs/{0}|originals/{0}|decisions|removals)(/{0})+".format(r"[^./\\\x00][^/\\\x00]*"))


class NoStore(UserError):
    """Nothing has been stored or pushed there yet."""


def _run_of(key: str) -> str:
    top, name, *_ = key.split("/", 2)
    return name if top == "runs" else ""


def _is_result(key: str) -> bool:
    return bool(_run_of(key) and files.RUN_FILE.fullmatch(key.split("/", 2)[2]))


def _is_record(key: str) -> bool:
    """A file that we wrote as JSON, so that damage to it shows."""
    return _is_result(key) or not key.startswith(("runs/", "originals/"))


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
        return "one of its plans is damaged: copy the other way to mend it"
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


def _share_marker(source: Remote, target: Remote, dry_run: bool) -> None:
    ours, theirs = (remote.get(MARKER) for remote in (source, target))
    is_sound = is_whole(theirs or b"")
    if theirs and is_sound:
        files.check_marker(f"{target.address}/{MARKER}", theirs)
    # A damaged marker stops the copy only if there is no whole one.
    if ours is not None and (is_whole(ours) or not is_sound):
        files.check_marker(f"{source.address}/{MARKER}", ours)
    if ours and not is_sound and not dry_run:
        target.put(".gitignore", files.NOT_FOR_GIT, replace=False)
        target.put(MARKER, ours)


def _journals(keys: Collection[str], run: str) -> set[str]:
    return {key for key in keys if key.startswith(f"runs/{run}/journal-")}


@dataclass(frozen=True)
class CopyOptions:
    logs: bool = True
    dry_run: bool = False
    verify: bool = False
    """Also compare the results and decisions that have the same size on both sides."""


class _Copy:
    def __init__(self, source: Remote, target: Remote, options: CopyOptions) -> None:
        self._source, self._target, self._options = source, target, options
        self._here, self._there = (
            {key: size for key, size in remote.sizes().items() if _SHARED.fullmatch(key) or key.endswith(f"/{PRUNED}")}
            for remote in (source, target)
        )

    def _remove(self) -> tuple[int, list[str]]:
        """Deletes from the target, and holds back from the source, what either knows to be removed."""
        ours = read_removals(self._source, self._here)
        removals = ours + read_removals(self._target, self._there)
        for key in removed_keys(self._source, self._here, removals):
            del self._here[key]
        for key in (removed := removed_keys(self._target, self._there, removals)):
            del self._there[key]
            if not self._options.dry_run:
                self._target.delete(key)
        return len(removed), kept_names(ours, self._here, self._there)

    def _mend(self, key: str) -> bool:
        """For a result or a decision that both have. Returns whether the target's copy lacked something."""
        ours, theirs = self._source.get(key) or b"", self._target.get(key) or b""
        their_journals = _journals(self._there, _run_of(key)) if key.endswith(f"/{PLAN}") else set()
        content = mended(key, ours, theirs, is_same_run=not their_journals or bool(their_journals & self._here.keys()))
        if content and not self._options.dry_run:
            self._target.put(key, content)
        return content is not None

    def _may_differ(self, key: str) -> bool:
        return _is_record(key) and key in self._there and (self._options.verify or self._here[key] != self._there[key])

    def _is_lacking(self, key: str) -> bool:
        if _is_record(key):
            return key not in self._there
        # A log only grows, so the longer copy holds the shorter.
        run = _run_of(key)
        is_wanted = not run or (self._options.logs and f"runs/{run}/{PRUNED}" not in self._there)
        return is_wanted and self._here[key] > self._there.get(key, -1)

    @functools.cached_property
    def _import_files(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        return _imports(self._here), _imports(self._there)

    def _conflict(self, name: str) -> str | None:
        plan, (ours, theirs) = f"runs/{name}/{PLAN}", (imports.get(name, set()) for imports in self._import_files)
        if plan not in self._here:
            return None if plan not in self._there and _imports_agree(self._source, self._target, ours, theirs) else ""
        if theirs:
            return ""
        if self._options.dry_run and plan not in self._there:
            return None
        return _plans_differ(plan, self._source, self._target, self._options.dry_run)

    def _copy(self, key: str) -> None:
        if not key.endswith(f"/{PLAN}") and (content := self._source.get(key)) is not None:
            self._target.put(key, content)

    def run(self) -> Transfer:
        if not self._here and self._source.get(MARKER) is None:
            raise NoStore(f"there is no store at {self._source.address}. Check the path, or push one there first.")
        _share_marker(self._source, self._target, self._options.dry_run)
        removed, kept = self._remove()
        shared = sorted(filter(_SHARED.fullmatch, self._here))
        suspects, lacking = list(filter(self._may_differ, shared)), list(filter(self._is_lacking, shared))
        runs = sorted({_run_of(key) for key in lacking} - {""})
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            completed = list(itertools.compress(suspects, pool.map(self._mend, suspects)))
            found = zip(runs, pool.map(self._conflict, runs), strict=True)
            conflicts = {run: how for run, how in found if how is not None}
            lacking = [key for key in lacking if _run_of(key) not in conflicts]
            # Results go last, so that none ever points to a log or an original that has not arrived.
            for results in () if self._options.dry_run else (False, True):
                list(pool.map(self._copy, [key for key in lacking if _is_result(key) == results]))
        keys = completed + lacking
        size, copied_runs = sum(self._here[key] for key in keys), set(map(_run_of, keys)) - {""}
        return Transfer(self._target.address, len(keys), size, copied_runs, conflicts, removed, kept)


def copy_store(source: Remote, target: Remote, options: CopyOptions) -> Transfer:
    return _Copy(source, target, options).run()
