"""Why a cell differs between two runs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from speedtrap.analysis.explanation import causes
from speedtrap.analysis.explanation.causes import Cause, kernels_ms, milliseconds, recorded, seconds
from speedtrap.analysis.explanation.generated_code import code_change
from speedtrap.analysis.two_runs import has_moved
from speedtrap.core.cell import COMPILE_CORES, Outcome
from speedtrap.core.diagnostics import OTHER_KERNELS, OUTSIDE_KERNELS, GraphBreak, Recompile
from speedtrap.core.metrics import COMPILE, describe
from speedtrap.core.text import format_ratio, listed

# Two profiles of one kernel can differ by this factor, and so rank it differently.
_NEAR = 1.5
_BOTH = "both runs"
# A compile of a second or so is moved further than its threshold by one slow import.
_LEAST_COMPILE_CHANGE_S = 0.5
# Some phase always moves a little, also when the change lies outside them all.
_LEAST_SHARE_OF_CHANGE = 0.1


class ChangedPart(NamedTuple):
    name: str
    base: float
    new: float


def parts(base: Mapping[str, float], new: Mapping[str, float]) -> list[ChangedPart]:
    """Kernels or phases on both sides, the most changed first. Empty unless both sides have some."""
    found = [ChangedPart(name, base.get(name, 0), new.get(name, 0)) for name in {**base, **new}] if base and new else []
    return sorted(found, key=lambda part: -abs(part.new - part.base))


def kernel_parts(base: Outcome, new: Outcome) -> list[ChangedPart]:
    """A kernel that only one side names may be among the other's unnamed ones, and take up to their least."""
    sides = [kernels_ms(base), kernels_ms(new)]
    for own, other in (sides, sides[::-1]):
        named = [value for name, value in other.items() if name not in (OTHER_KERNELS, OUTSIDE_KERNELS)]
        at_most = min([*named, other.get(OTHER_KERNELS, 0)])
        for name in [name for name in own if name not in (*other, OTHER_KERNELS) and own[name] < _NEAR * at_most]:
            own[OTHER_KERNELS] = own.get(OTHER_KERNELS, 0) + own.pop(name)
    return parts(*sides)


def _largest(found: Sequence[ChangedPart], rose: bool) -> ChangedPart | None:
    return next((part for part in found if part.new != part.base and (part.new > part.base) == rose), None)


def _has_recorded(outcome: Outcome, what: str) -> bool:
    return outcome.diagnostics is not None and what not in outcome.diagnostics.not_measured


def new_graph_breaks(base: Outcome, new: Outcome) -> list[GraphBreak]:
    """Lines shift and releases reword reasons, so only a rise in their number counts."""
    before, after = recorded(base).graph_breaks, recorded(new).graph_breaks
    has_more = new.metrics.get("graph_breaks", 0) > base.metrics.get("graph_breaks", 0) or len(after) > len(before)
    if not (has_more and _has_recorded(base, "graph breaks")):
        return []
    known, places = {(one.place.function, one.reason) for one in before}, {one.place for one in before}
    unknown = [one for one in after if (one.place.function, one.reason) not in known]
    return [one for one in unknown if one.place not in places] or unknown or [one for one in after if one not in before]


def new_recompiles(base: Outcome, new: Outcome) -> list[Recompile]:
    def kind(one: Recompile) -> tuple[str, str]:
        return one.place.function, re.sub(r"[\d.]+", "", one.guard)

    if not _has_recorded(base, "guards") or new.metrics.get("recompiles", 0) <= base.metrics.get("recompiles", 0):
        return []
    known = {kind(one): one.count for one in recorded(base).recompiles}
    added = (replace(one, count=one.count - known.get(kind(one), 0)) for one in recorded(new).recompiles)
    return [one for one in added if one.count > 0]


def changed_settings(base: Outcome, new: Outcome) -> list[str]:
    if not all(_has_recorded(one, "settings") for one in (base, new)):
        return []
    before, after = recorded(base).settings, recorded(new).settings
    return [
        f"{name} went from {before.get(name, 'its default')} to {after.get(name, 'its default')}"
        for name in sorted(before | after)
        if before.get(name) != after.get(name)
    ]


def phase_behind(base: Outcome, new: Outcome, rose: bool) -> str:
    """The phase that moved compile time most in that direction, and the pass in it that did, if one stands out."""
    before, after = recorded(base), recorded(new)
    if not (phase := _largest(parts(before.phases_s, after.phases_s), rose)):
        return ""
    whole = abs(new.metrics.get("compile_s", 0) - base.metrics.get("compile_s", 0))
    if abs(phase.new - phase.base) < _LEAST_SHARE_OF_CHANGE * whole:
        return ""
    text = f"{phase.name} went from {seconds(phase.base)} to {seconds(phase.new)}"
    slow, fast = (after, before) if rose else (before, after)
    # Only the longest are kept, so one that is absent took at most as long as the last of them.
    at_most = min(fast.passes_s.values(), default=0)
    for name, taken in slow.passes_s.items():
        within, _, event = name.partition(": ")
        if within == phase.name and taken - fast.passes_s.get(name, at_most) > abs(phase.new - phase.base) / 2:
            return f"{text}, mostly in {event}"
    return text


def _move(base: Outcome, new: Outcome, metric: str) -> float | None:
    """New over base, if that is beyond the metric's threshold and both intervals."""
    before, after = base.metrics.get(metric), new.metrics.get(metric)
    if not (before and after and has_moved(before, after, describe(metric).aspect.threshold)):
        return None
    other_cores = base.evidence.get(COMPILE_CORES) != new.evidence.get(COMPILE_CORES)
    if describe(metric).aspect is COMPILE and (other_cores or abs(after - before) < _LEAST_COMPILE_CHANGE_S):
        return None
    lows, highs = zip(*(one.intervals.get(metric, (one.metrics[metric],) * 2) for one in (base, new)), strict=True)
    return after / before if max(lows) > min(highs) else None


def _moved(base: Outcome, new: Outcome, metric: str) -> str:
    about, before, after = describe(metric), base.metrics[metric], new.metrics[metric]
    change = about.format_change(before, after)
    return f"{about.label.capitalize()} went from {about.format(before)} to {about.format(after)} ({change})"


def _busy_in(base: Outcome, new: Outcome, metric: str, ratio: float) -> str:
    """Where other work disturbed the slower of the two."""
    slower, faster = (new, base) if ratio > 1 else (base, new)
    if metric not in slower.disturbed_metrics:
        return ""
    return _BOTH if metric in faster.disturbed_metrics else "this run" if ratio > 1 else "the base"


def _kernel_behind(part: ChangedPart) -> str:
    name = "the time outside kernels" if part.name == OUTSIDE_KERNELS else part.name
    if part.base and part.new:
        return f"{name} went from {milliseconds(part.base)} to {milliseconds(part.new)}"
    return f"{name} {'now takes' if part.new else 'took'} {milliseconds(part.new or part.base)}"


def _latency(base: Outcome, new: Outcome, ratio: float) -> Cause:
    text, code = _moved(base, new, "latency_ms"), code_change(base, new)
    busy, part = _busy_in(base, new, "latency_ms", ratio), _largest(kernel_parts(base, new), ratio > 1)
    eager = _move(base, new, "eager_latency_ms")
    # Eager ran in turns with it, so a speedup that moved too is not the machine's doing.
    is_shared = (not code or code.is_same) and eager and (eager > 1) == (ratio > 1) and not _move(base, new, "speedup")
    if is_shared and busy not in ("", _BOTH):
        text += f": the machine was busy with other work in {busy}, and eager moved with it"
        return Cause("machine", f"{text}{f'; {_kernel_behind(part)}' if part else ''}.", causes.QUIET_MACHINE)
    text += f": {_kernel_behind(part)}." if part else "."
    if is_shared and eager:
        text += f" Eager moved with it ({format_ratio(eager)}): the cause is the machine, or a library that both use."
    if busy:
        text += f" The machine was busy with other work in {busy}."
    kind = "library" if is_shared else "overhead" if part and part.name == OUTSIDE_KERNELS else "kernel"
    return Cause(kind, text, causes.QUIET_MACHINE * bool(busy))


def _compile_time(base: Outcome, new: Outcome, ratio: float) -> Cause:
    text, busy = _moved(base, new, "compile_s"), _busy_in(base, new, "compile_s", ratio)
    text += f": {phase}." if (phase := phase_behind(base, new, ratio > 1)) else "."
    if busy:
        text += f" The machine was busy with other work in {busy}."
    return Cause("compile time", text, causes.QUIET_MACHINE * bool(busy))


def _counts(base: Outcome, new: Outcome) -> Iterator[Cause]:
    breaks = [causes.graph_break(one, "A new graph break") for one in new_graph_breaks(base, new)]
    recompiles = [causes.recompile(one, "new recompile") for one in new_recompiles(base, new)]
    for metric, found in (("graph_breaks", breaks), ("recompiles", recompiles)):
        yield from causes.first_few(found)
        if not found and len({one.metrics.get(metric) for one in (base, new)} - {None}) > 1:
            yield Cause(describe(metric).label.removesuffix("s"), f"{_moved(base, new, metric)}.")


def changes(base: Outcome, new: Outcome, log: str = "") -> Iterator[Cause]:
    """What has no noise in it comes first: it is also what moves the figures."""
    if new.status is not base.status:
        now = causes.failure(new, log)
        yield replace(now, text=f"{now.text.rstrip('.')}. In the base it was {base.status}.")
    if base.workload_hash and new.workload_hash and base.workload_hash != new.workload_hash:
        yield Cause("workload", "The workload itself changed: its code, or its shapes.")
    yield from _counts(base, new)
    if settings := changed_settings(base, new):
        yield Cause("setting", f"Compiler settings changed: {listed(settings)}.", "Set each back, and measure again.")
    if (known := recorded(base).cache_misses) is not None:
        misses = recorded(new).cache_misses or {}
        yield from (causes.cache_miss(what, count) for what, count in misses.items() if what not in known)
    moves = {metric: ratio for metric in ("latency_ms", "compile_s") if (ratio := _move(base, new, metric))}
    if "latency_ms" in moves:
        yield _latency(base, new, moves["latency_ms"])
    code = code_change(base, new)
    if code and not code.is_same:
        yield Cause("code", str(code))
    if "compile_s" in moves:
        yield _compile_time(base, new, moves["compile_s"])
    for metric in ("warm_compile_s", "peak_memory_bytes"):
        if _move(base, new, metric):
            yield Cause(describe(metric).label, f"{_moved(base, new, metric)}.")
    if not moves and base.ran and new.ran:
        yield Cause("no change", "Neither latency nor compile time moved by more than two runs can differ.")
    if code and code.is_same:
        yield Cause("code", str(code))
