"""How long cells took before, by which shards are balanced."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from speedtrap.core.cell import Cell, Status
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan
from speedtrap.core.scripts import SCRIPTS_SUITE
from speedtrap.store import Store
from speedtrap.store.results import Result

# Far enough back to reach a weekly plan among the daily ones.
_RECENT_RUNS = 30
_MOST_BYTES = 256 << 20


class _Duration(msgspec.Struct):
    cell: Cell
    seconds: float


def _awaits_a_shard(plan: Plan, results: Sequence[Result]) -> bool:
    """Then that shard, whatever name it runs under, must be divided as those before it were."""
    reported = itertools.compress(plan.shards, (result.status is not Status.MISSING for result in results))
    return set(reported) != set(plan.shards)


def recent_durations(store: Store) -> dict[Cell, float]:
    """Each cell's latest. Of an imported one only the compile time is known, which is most of it."""
    measured: dict[Cell, float] = {}
    compiled: dict[Cell, float] = {}
    for run in store.runs()[-_RECENT_RUNS:]:
        results = store.results(run.name)
        is_unfinished = Status.MISSING in run.statuses and not run.imported
        if is_unfinished and _awaits_a_shard(store.heading(run.name).plan, results):
            continue
        for result in results:
            if result.seconds is not None:
                measured[result.cell] = result.seconds
                if result.cell.suite == SCRIPTS_SUITE:
                    measured[result.cell.unlabelled] = result.seconds
            elif (seconds := result.metrics.get("compile_s", 0)) > 0:
                compiled[result.cell] = seconds
    return compiled | measured


def encode_durations(durations: Mapping[Cell, float]) -> bytes:
    return msgspec.json.Encoder().encode_lines([_Duration(*item) for item in sorted(durations.items())])


def read_durations(path: Path) -> dict[Cell, float]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        lines = msgspec.json.Decoder(_Duration).decode_lines(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        if bad := [line for line in lines if not 0 <= line.seconds < 1e9]:
            raise ValueError(f"{bad[0].cell} cannot take {bad[0].seconds:g} s")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path} ({error}). Write it with `speedtrap store durations`.") from None
    return {line.cell: line.seconds for line in lines}
