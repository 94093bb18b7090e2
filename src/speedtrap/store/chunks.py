"""How the index holds a run's results: once, as packed arrays, in chunks that keep each workload whole.

One workload's history reads one chunk of each run, and an analysis of every series hands the arrays to NumPy.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from array import array
from collections.abc import Iterable, Iterator

import msgspec

from speedtrap.core.cell import OF_MACHINE, STATUSES, Cell
from speedtrap.core.groups import numbered
from speedtrap.core.run import Run
from speedtrap.store.results import Result

# Smaller chunks make one workload quicker to read, and a whole history slower.
_RESULTS_IN_A_CHUNK = 256

Key = tuple[Cell, str, str]
"""A cell, its kind of machine, and its method."""


@functools.lru_cache(128)
def unpack_keys(packed: bytes) -> list[Key]:
    """Cached, since a plan gives the same keys night after night."""
    return msgspec.msgpack.decode(zlib.decompress(packed), type=list[Key])


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """Each result is a row. A status is a byte, `seconds` and `values` are float64, and other arrays are int32."""

    keys: bytes
    plan_positions: bytes
    statuses: bytes
    seconds: bytes
    """NaN where unknown."""
    workload_hashes: list[str]
    versions: bytes
    """Each row's index into `workload_hashes`."""
    reasons: dict[int, str]
    disturbed: dict[int, list[str]]
    counts: bytes
    """How many figures each row has."""
    metric_names: list[str]
    metrics: bytes
    """Each figure's index into `metric_names`, row after row."""
    values: bytes
    compile_cores: int

    def results(self) -> Iterator[tuple[int, Result]]:
        """Each with its position in the plan."""
        positions, versions, counts, metrics = (
            memoryview(packed).cast("i") for packed in (self.plan_positions, self.versions, self.counts, self.metrics)
        )
        seconds, values = memoryview(self.seconds).cast("d"), memoryview(self.values).cast("d")
        starts = [0, *itertools.accumulate(counts)]
        for row, key in enumerate(unpack_keys(self.keys)):
            status, reason = STATUSES[self.statuses[row]], self.reasons.get(row, "")
            total = None if math.isnan(seconds[row]) else seconds[row]
            figures = {self.metric_names[metrics[at]]: values[at] for at in range(starts[row], starts[row + 1])}
            version = self.workload_hashes[versions[row]]
            yield positions[row], Result(*key, status, reason, version, total, figures, self.compile_cores)


def chunk_of(workload: str, chunk_count: int) -> int:
    return zlib.crc32(workload.encode(errors="replace")) % chunk_count


def _numbered(texts: Iterable[str]) -> tuple[list[str], bytes]:
    words, indices = numbered(texts)
    return words, array("i", indices).tobytes()


def _pack(run: Run, positions: list[int]) -> Chunk:
    outcomes = [run.outcomes[position] for position in positions]
    keys = [(outcome.cell, run.environment.machine_kind(outcome.cell.device), run.method) for outcome in outcomes]
    return Chunk(
        zlib.compress(msgspec.msgpack.encode(keys), 1),
        array("i", positions).tobytes(),
        bytes(STATUSES.index(outcome.status) for outcome in outcomes),
        array(
            "d", [outcome.seconds.get(OF_MACHINE, outcome.seconds.get("total", math.nan)) for outcome in outcomes]
        ).tobytes(),
        *_numbered(outcome.workload_hash for outcome in outcomes),
        {row: outcome.reason for row, outcome in enumerate(outcomes) if outcome.reason},
        {row: names for row, outcome in enumerate(outcomes) if (names := outcome.disturbed_metrics)},
        array("i", [len(outcome.metrics) for outcome in outcomes]).tobytes(),
        *_numbered(name for outcome in outcomes for name in outcome.metrics),
        array("d", [value for outcome in outcomes for value in outcome.metrics.values()]).tobytes(),
        run.plan.options.compile_cores or 0,
    )


def chunks_of(run: Run) -> list[Chunk]:
    positions: list[list[int]] = [[] for _ in range(1 + len(run.outcomes) // _RESULTS_IN_A_CHUNK)]
    for position, outcome in enumerate(run.outcomes):
        positions[chunk_of(outcome.cell.workload, len(positions))].append(position)
    return [_pack(run, of_chunk) for of_chunk in positions]
