"""For each planted fault: whether it was read rightly, and what was read."""

from __future__ import annotations

from speedtrap.compare.results import CellResult
from speedtrap.compare.sequential import CompareVerdict
from speedtrap.core.cell import Outcome, Status
from speedtrap.core.metrics import describe, format_bytes
from speedtrap.core.text import format_ratio, plural
from speedtrap.suites.planted.catalog import ALLOCATED_BYTES

SelfTestAnswer = tuple[bool | None, str]
"""None for what the device does not offer."""

# The two times are of the same work. A launch alone takes a small part of that, and noise moves it by far less.
_TIMES_AGREE = 1.5
# An allocator rounds a large block up, to 2 MiB on CUDA.
_MEMORY_AGREES = 0.05
_RATIO_AGREES = 0.04


def status_line(outcome: Outcome) -> str:
    return f"read as {outcome.status}" + (f": {outcome.reason}" if outcome.reason else "")


def right_result(outcome: Outcome) -> SelfTestAnswer:
    return True, status_line(outcome)


def wrong_output(outcome: Outcome) -> SelfTestAnswer:
    return bool(outcome.accuracy and outcome.accuracy.tensor == "output"), status_line(outcome)


def wrong_gradient(outcome: Outcome) -> SelfTestAnswer:
    return bool(outcome.accuracy and "grad" in outcome.accuracy.tensor), status_line(outcome)


def out_of_memory(outcome: Outcome) -> SelfTestAnswer:
    return True, f"read as {Status.OOM}"


def timer(outcome: Outcome) -> SelfTestAnswer:
    """The eager side is timed by the device's own means, and the compiled side reads its result back."""
    timed, waited = outcome.metrics["eager_latency_ms"], outcome.metrics["latency_ms"]
    show = describe("latency_ms").format
    seen = f"a step was timed at {show(timed)}, and takes {show(waited)} until its result can be read"
    if waited > _TIMES_AGREE * timed:
        return False, f"{seen}. The device's synchronize() or time_step() does not wait for all queued work."
    return timed <= _TIMES_AGREE * waited, seen


def allocation(outcome: Outcome) -> SelfTestAnswer:
    if why := outcome.not_measured.get("peak_memory_bytes"):
        return None, why
    more = outcome.metrics["peak_memory_bytes"] - outcome.metrics["eager_peak_memory_bytes"]
    seen = f"{format_bytes(ALLOCATED_BYTES)} planted, {format_bytes(more)} read"
    return abs(more / ALLOCATED_BYTES - 1) <= _MEMORY_AGREES, seen


def graph_replay(outcome: Outcome) -> SelfTestAnswer:
    replays = int(outcome.evidence.get("cuda_graph_replays", 0))
    return replays > 0, f"{status_line(outcome)}, with {plural(replays, 'CUDA graph replay')} in a step"


def paired(result: CellResult, planted_ratio: float) -> SelfTestAnswer:
    if not result.metrics:
        return False, result.overall.reason
    (latency,) = result.metrics
    ratio, verdict = latency.estimate.ratio, latency.estimate.verdict
    seen = f"read as {verdict}: {format_ratio(ratio, precise=True)} in {plural(latency.pairs, 'pair')} of processes"
    if verdict is CompareVerdict.INCONCLUSIVE:
        return False, f"{seen}. Try again when the machine and the device are quiet."
    expected = CompareVerdict.WORSE if planted_ratio > 1 else CompareVerdict.SAME
    return verdict is expected and abs(ratio - planted_ratio) <= _RATIO_AGREES, seen
