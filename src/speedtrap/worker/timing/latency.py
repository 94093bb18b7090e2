"""From interleaved timings to a cell's latency, speedup and rates."""

from __future__ import annotations

import os
import statistics
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from speedtrap.core.cell import LATENCY_AT, TAIL_LATENCY, UNTUNED_LATENCY, Outcome, Status
from speedtrap.core.groups import grouped
from speedtrap.core.intervals import median_interval
from speedtrap.core.metrics import describe
from speedtrap.core.workload import Inputs
from speedtrap.worker import host, pauses
from speedtrap.worker.phases import CellEnded, describe_error
from speedtrap.worker.timing import allocator, paired, peaks, profiles
from speedtrap.worker.timing.sampling import BUDGET_S, Gather, Timer, alone, interleave, sample
from speedtrap.worker.workload import inputs
from speedtrap.worker.workload.prepared import PreparedWorkload
from speedtrap.worker.workload.side import Side

_ATTEMPTS = 2
_FEWEST_FOR_TAIL = 20
_EAGERS_DIFFER, _TRIES_OF_OWN_EAGER = 1.1, 3
_TOGETHER = "configs_timed_together"
# A handful of steps cannot show a smaller difference.
_UNTUNED_MATTERS = 1.3


def _timer(side: Side, given: Inputs, changes_inputs: bool) -> Timer:
    device = side.prepared.device
    clock = device.time_kernel if side.prepared.is_kernel else device.time_step
    same_step = None if changes_inputs else side.step(side.own_copy(given))

    def timer() -> float:
        step = same_step or side.step(side.own_copy(given))
        allocator.make_room()
        with side.active():
            return clock(step)

    return timer


def time_with_untuned_allocator(compiled: Side, changes_inputs: bool) -> float | None:
    """A step's seconds in a process like the user's own, if page faults could matter there."""
    prepared = compiled.prepared
    if prepared.device.torch_type != "cpu" or not allocator.is_untuned_glibc():
        return None
    timers = [_timer(compiled, given, changes_inputs) for given in prepared.timed_inputs]
    return allocator.seconds_with_page_faults(lambda: statistics.fmean(timer() for timer in timers))


def record_untuned_latency(outcome: Outcome, seconds: float) -> None:
    """As evidence and not as a metric: it varies too much from process to process to be watched."""
    milliseconds, steady = seconds * 1e3, outcome.samples["latency_ms"]
    if milliseconds > max(_UNTUNED_MATTERS * outcome.metrics["latency_ms"], max(steady)):
        outcome.evidence[UNTUNED_LATENCY] = _milliseconds(seconds)
        shown = describe("latency_ms").format(milliseconds)
        outcome.notes.append(
            f"with glibc's allocator as it comes, page faults make a step take {shown}. "
            f"To get the latency shown, run your program with {allocator.CURE}"
        )


def _blaming_eager(timer: Timer, eager: Side) -> Timer:
    def guarded() -> float:
        try:
            return timer()
        except Exception as error:
            if eager.prepared.device.is_out_of_memory(error):
                raise
            traceback.print_exc()
            raise CellEnded(Status.EAGER_ERROR, f"while it was timed: {describe_error(error)}") from error

    return guarded


def record_samples(outcome: Outcome, metric: str, seconds: Sequence[float]) -> None:
    # Six digits are far finer than any clock here, and halve the stored size.
    samples = outcome.samples[metric] = [float(f"{value * 1e3:.6g}") for value in seconds]
    outcome.metrics[metric] = statistics.median(samples)
    outcome.intervals[metric] = median_interval(samples)


def record_quiet(outcome: Outcome, activity: str, quiet: bool | None) -> None:
    if quiet is not None:
        outcome.evidence[f"quiet_while_{activity}"] = quiet


def _record_recompiles(outcome: Outcome, recompiles: int) -> None:
    outcome.evidence["recompiles_while_timing"] = recompiles
    if recompiles:
        outcome.notes.append("it kept compiling while it was timed")


def measure_in_turns(
    outcome: Outcome, compiled: Side, changes_inputs: bool, compiles: Callable[[], int], folder: str
) -> float:
    """Times the compiled side against another process. Fills in the outcome, and returns the median seconds."""
    prepared, before = compiled.prepared, compiles()
    timers = {"latency_ms": [_timer(compiled, given, changes_inputs) for given in prepared.timed_inputs]}
    for metric, given in prepared.workload.parts.items():
        timers[metric] = [_timer(compiled, prepared.place(given), changes_inputs)]

    on_one_core = prepared.device.torch_type == "cpu" and torch.get_num_threads() == 1
    taken = paired.take_turns(
        Path(folder), timers, on_one_core, lambda: profiles.kernel_shares(compiled.every_step(), prepared.device)
    )
    _record_recompiles(outcome, compiles() - before)
    for metric, seconds in taken.items():
        record_samples(outcome, metric, seconds)
    return statistics.median(taken["latency_ms"])


def _kernel_settings() -> tuple[object, ...]:
    """A backend may change these for its whole process, and so for the eager side that it times for others."""
    backends = torch.backends
    switches = backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.benchmark
    return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), *switches


def _is_like(timer: Timer, samples: Sequence[float]) -> bool:
    """Whether this process's eager side is as fast as another's, whatever else may differ between them."""
    low, high = min(samples) / _EAGERS_DIFFER, max(samples) * _EAGERS_DIFFER
    return any(low <= sample(timer) <= high for _ in range(_TRIES_OF_OWN_EAGER))


def measure_latency(
    outcome: Outcome,
    eager: Side,
    compiled: Side,
    changes_inputs: bool,
    compiles: Callable[[], int],
    least_rounds: int,
    gather: Gather,
) -> list[float]:
    """Fills in the outcome. Returns the compiled side's median seconds for each input set."""
    prepared = eager.prepared
    sets, parts = prepared.timed_inputs, prepared.workload.parts
    eager_timers = [_blaming_eager(_timer(eager, given, changes_inputs), eager) for given in sets]
    timers = [_timer(compiled, given, changes_inputs) for given in (*sets, *map(prepared.place, parts.values()))]

    def take(gather: Gather) -> tuple[list[list[float]], bool]:
        """The samples, and whether another process took eager's."""
        for _ in range(_ATTEMPTS):
            place, sessions = gather(os.getsid(0))
            neighbours, before, start = host.Neighbours(sessions), compiles(), pauses.clock()
            samples = interleave(timers, least_rounds, common=eager_timers, gather=gather)
            quiet, recompiles = neighbours.were_quiet(), compiles() - before
            if prepared.device.is_busy_elsewhere():
                quiet = False
            # Other work that has outlasted the whole budget is no passing thing.
            is_final = quiet is not False or pauses.clock() - start > BUDGET_S
            if all(gather(is_final and not recompiles)[1]):
                break
        _record_recompiles(outcome, recompiles)
        record_quiet(outcome, "timing", quiet)
        outcome.evidence[_TOGETHER] = len(sessions)
        return samples, place > 0

    settings = gather(own_settings := _kernel_settings())[1]
    samples, is_borrowed = take(gather)
    if is_borrowed and (own_settings != settings[0] or not _is_like(eager_timers[-1], samples[len(sets) - 1])):
        samples, _ = take(alone)
    if outcome.evidence[_TOGETHER] == 1:
        del outcome.evidence[_TOGETHER]

    eager_sets, compiled_sets = samples[: len(sets)], samples[len(sets) : 2 * len(sets)]
    eager_rounds, rounds = (
        list(map(statistics.fmean, zip(*side, strict=True))) for side in (eager_sets, compiled_sets)
    )
    record_rounds(outcome, eager_rounds, rounds)
    for metric, taken in zip(parts, samples[2 * len(sets) :], strict=True):
        record_samples(outcome, metric, taken)
    if len(sets) > 1:
        by_shape = grouped(zip(sets, compiled_sets, strict=True), lambda pair: inputs.shapes_text(pair[0]))
        record_spread(outcome, {shapes: [s for _, taken in alike for s in taken] for shapes, alike in by_shape.items()})
    return [statistics.median(taken) for taken in compiled_sets]


def record_rounds(outcome: Outcome, eager_rounds: Sequence[float], rounds: Sequence[float]) -> None:
    record_samples(outcome, "eager_latency_ms", eager_rounds)
    record_samples(outcome, "latency_ms", rounds)
    speedup = outcome.metrics["speedup"] = outcome.metrics["eager_latency_ms"] / outcome.metrics["latency_ms"]
    low, high = median_interval([slow / fast for slow, fast in zip(eager_rounds, rounds, strict=True)])
    outcome.intervals["speedup"] = (min(low, speedup), max(high, speedup))


def record_spread(outcome: Outcome, by_shape: Mapping[str, Sequence[float]]) -> None:
    """As evidence, since the tail is too noisy to be watched."""
    if len(every := [seconds for taken in by_shape.values() for seconds in taken]) >= _FEWEST_FOR_TAIL:
        outcome.evidence[TAIL_LATENCY] = _milliseconds(statistics.quantiles(every, n=20, method="inclusive")[-1])
    if len(by_shape) > 1:
        outcome.evidence |= {
            LATENCY_AT + shapes: _milliseconds(statistics.median(by_shape[shapes])) for shapes in by_shape
        }


def _milliseconds(seconds: float) -> float:
    return float(f"{seconds * 1e3:.4g}")


def record_figure(outcome: Outcome, metric: str, value: float | str) -> None:
    """Text says why it was not measured."""
    if isinstance(value, str):
        outcome.not_measured[metric] = value
    else:
        outcome.metrics[metric] = value


def add_rates(outcome: Outcome, prepared: PreparedWorkload, seconds: Sequence[float], worker_dir: str) -> None:
    """Each rate is the mean over the input sets, as upstream's is over its shapes."""
    workload, device = prepared.workload, prepared.device
    for metric, work, unit in (
        ("bandwidth_gb_s", workload.bytes, 1e9),
        ("flop_s", workload.flops, 1),
        ("tokens_s", workload.tokens, 1),
    ):
        if work is None:
            continue
        amounts = work if isinstance(work, Sequence) else [work] * len(seconds)
        rates = [amount / taken / unit for amount, taken in zip(amounts, seconds, strict=True)]
        outcome.metrics[metric] = statistics.fmean(rates)
        if len(rates) > 1:
            outcome.evidence[f"{metric} by input set"] = ", ".join(f"{rate:.4g}" for rate in rates)
    for rate, share in (("bandwidth_gb_s", "peak_bandwidth_share"), ("flop_s", "peak_flop_share")):
        if rate in outcome.metrics:
            try:
                peak = peaks.peak(rate, device, prepared.compute_dtype, worker_dir)
            except RuntimeError as error:
                outcome.not_measured[share] = f"the device's peak could not be measured: {describe_error(error)}"
            else:
                outcome.evidence[f"peak {rate}"] = float(f"{peak:.4g}")
                outcome.metrics[share] = outcome.metrics[rate] / peak
    if prepared.is_kernel:
        outcome.evidence["cache"] = device.cache_policy
    name = device.describe().lower()
    outcome.targets = {
        target.metric: target.value
        for target in workload.targets
        if target.device.lower() in name and (not target.configs or outcome.cell.config in target.configs)
    }
