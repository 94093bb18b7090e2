"""Why one cell failed, runs as fast as it does, and compiles for as long."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from speedtrap.analysis.explanation.hangs import where_it_hung
from speedtrap.core import diagnostics as words
from speedtrap.core.cell import OUTSIDE_COMPILED, WALL_CLOCK, Outcome, Status
from speedtrap.core.diagnostics import OTHER_KERNELS, OUTSIDE_KERNELS, Diagnostics, GraphBreak, Recompile
from speedtrap.core.metrics import describe
from speedtrap.core.text import commas, listed, plural

milliseconds, seconds = describe("latency_ms").format, describe("compile_s").format
QUIET_MACHINE = "Measure it again on a quiet machine."
MOST_NAMED = 3
# The profiler itself adds microseconds to each kernel, so it cannot blame one for less.
_PROFILER_RESOLUTION_MS = 0.03
_MOST_INFLATION, _SHORTEST_STALL_MS = 5, 1
# Smaller shares of a compile are not worth naming.
_NOTABLE_SHARE = 0.05
_LONG_COMPILE_S = 10
_ADVICE_FOR_PHASE = {
    words.DYNAMO: "Dynamo traces every turn of every Python loop. Compile the repeated block, and not the whole model.",
    words.AUTOTUNING: "Autotuning is paid once for each cache, so keep TORCHINDUCTOR_CACHE_DIR between runs.",
}
_KEEP_THE_CACHE = "Keep TORCHINDUCTOR_CACHE_DIR between runs; --warm-compile measures what that leaves of the compile."


@dataclass(frozen=True)
class Cause:
    kind: str
    text: str
    advice: str = ""


def recorded(outcome: Outcome) -> Diagnostics:
    return outcome.diagnostics or Diagnostics()


def _as_parts_of(latency: float | None, profiled: Mapping[str, float]) -> dict[str, float]:
    """The profiler slows a step, mostly between its kernels, so what lies outside them comes from the latency."""
    if not latency or not (total := sum(profiled.values())):
        return {}
    if total > _MOST_INFLATION * latency + _SHORTEST_STALL_MS:
        # That step was stalled, in whichever kernel it happened to be.
        return {}
    scale = min(latency / total, 1)
    return {name: value * scale for name, value in profiled.items()} | {OUTSIDE_KERNELS: max(latency - total, 0)}


def kernels_ms(outcome: Outcome) -> dict[str, float]:
    """They add up to its latency."""
    return _as_parts_of(outcome.metrics.get("latency_ms"), recorded(outcome).kernels_ms)


def eager_kernels_ms(outcome: Outcome) -> dict[str, float]:
    return _as_parts_of(outcome.metrics.get("eager_latency_ms"), recorded(outcome).eager_kernels_ms)


def counterparts(kernel: str, eager: Mapping[str, float]) -> list[str]:
    """The same operator in eager, or those that a fused kernel is named after."""
    fused = f"{kernel.partition('_fused')[2]}_"
    return [name for name in eager if name == kernel or f"_{name.partition('::')[2].strip('_') or '?'}_" in fused]


def _matched(own: Mapping[str, float], eager: Mapping[str, float]) -> list[tuple[list[str], list[str]]]:
    """Kernels, and what they replaced. Names can differ, as `addmm` and `linear` do, so the rest go together."""
    found = {name: others for name in own if name != OTHER_KERNELS and (others := counterparts(name, eager))}
    claimed = {other for others in found.values() for other in others}
    rest = [name for name in own if name not in found], [name for name in eager if name not in claimed]
    return [*(([name], others) for name, others in found.items()), rest]


def _total(kernels: Mapping[str, float], names: list[str]) -> float:
    return sum(kernels[name] for name in names)


def graph_break(one: GraphBreak, opening: str = "A graph break") -> Cause:
    skipped = " It leaves the whole function to eager." if one.skips_function else ""
    advice = one.hint or "Move that line out of the compiled code, or rewrite it with tensor operations."
    return Cause(
        "graph break", f"{opening} at {one.place}: {one.reason.rstrip('.')}.{skipped}", f"{one.place}: {advice}"
    )


def recompile(one: Recompile, noun: str = "recompile") -> Cause:
    is_size = "size mismatch" in one.guard or ".size()" in one.guard
    if is_size and re.search(r"^2 <= |expected [01],|actual [01]\b", one.guard):
        advice = "Sizes of 0 and 1 always get a graph of their own. Pad that dimension, or let it compile once more."
    elif is_size and "_parameters[" in one.guard:
        advice = "Parameters' shapes are static unless torch._dynamo.config.force_parameter_static_shapes is False."
    elif is_size:
        advice = "Mark that dimension with torch._dynamo.mark_dynamic, or pad the inputs to a few sizes."
    else:
        advice = "Keep what the guard reads the same in every call, or pass it as a tensor."
    text = f"{plural(one.count, noun)} at {one.place}, because this guard failed: {one.guard}"
    return Cause("recompile", text, f"{one.place}: {advice}")


def first_few(causes: list[Cause]) -> list[Cause]:
    rest = [Cause(causes[0].kind, f"And {len(causes) - MOST_NAMED} more, below.")] if causes[MOST_NAMED:] else []
    return causes[:MOST_NAMED] + rest


def failure(outcome: Outcome, log: str) -> Cause:
    if outcome.status is Status.TIMEOUT and (place := where_it_hung(log)):
        advice = "If that place is only slow, raise --timeout. The log has the whole stack."
        return Cause("hang", f"It hung {place} ({outcome.reason}).", advice)
    return Cause("status", f"Its status is {outcome.status}: {outcome.reason}".removesuffix(": "))


def _overhead(outcome: Outcome, opening: str, outside: float) -> Cause:
    where = f"{milliseconds(outside)} of a step is outside kernels, in"
    text = f"{opening}: {where if outside > _PROFILER_RESOLUTION_MS else 'it pays for'}"
    if recorded(outcome).graph_breaks or outcome.metrics.get("graph_breaks"):
        graphs = plural(int(outcome.evidence.get("graphs", 0)), "graph")
        return Cause("overhead", f"{text} the guards and wrappers of {graphs}, and the Python between graph breaks.")
    advice = "Its kernels are too small to repay that. Compile a larger part of the program, or use a larger batch"
    could_replay = outcome.cell.device == "cuda" and "cudagraphs" not in outcome.cell.config
    advice += ", or CUDA graphs (--config cudagraphs)." if could_replay else "."
    if share := outcome.evidence.get(OUTSIDE_COMPILED):
        return Cause("overhead", f"{text} guards, wrappers and the script; {share:.0%} is not compiled.", advice)
    return Cause("overhead", f"{text} guards and wrappers.", advice)


def _speed(outcome: Outcome) -> Cause:
    metrics, own, eager = outcome.metrics, kernels_ms(outcome), eager_kernels_ms(outcome)
    low, high = outcome.intervals.get("speedup", (metrics["speedup"], metrics["speedup"]))
    how = "faster than" if low > 1 else "slower than" if high < 1 else "about as fast as"
    figures = [describe("speedup").format(metrics["speedup"])]
    if metrics.keys() >= {"latency_ms", "eager_latency_ms"}:
        figures.append(f"{milliseconds(metrics['latency_ms'])} against {milliseconds(metrics['eager_latency_ms'])}")
    opening = f"It is {how} eager ({commas(figures)})"
    if not own:
        return Cause("speed", f"{opening}.")
    if high < 1 and metrics["latency_ms"] - metrics["eager_latency_ms"] < _PROFILER_RESOLUTION_MS:
        return _overhead(outcome, opening, 0)
    if high >= 1 or not eager:
        name = max(sorted(own.keys() - {OTHER_KERNELS}), key=own.__getitem__)
        where = "outside kernels" if name == OUTSIDE_KERNELS else f"in {name}"
        return Cause("speed", f"{opening}. {own[name] / metrics['latency_ms']:.0%} of a step is {where}.")
    return _slower(outcome, opening)


def _slower(outcome: Outcome, opening: str) -> Cause:
    """By what adds most to eager's time: one kernel, what lies outside kernels, or all kernels together."""
    own, eager, profiled = kernels_ms(outcome), eager_kernels_ms(outcome), recorded(outcome)
    outside, eager_outside = own.pop(OUTSIDE_KERNELS), eager.pop(OUTSIDE_KERNELS)
    # The profiler inflates an operator alike on both sides, and the shorter step has had more of that taken off.
    inflated = {
        name: max(own[name] - eager[name] - max(profiled.kernels_ms[name] - profiled.eager_kernels_ms[name], 0), 0)
        for name in own.keys() & eager.keys()
    }

    def added(match: tuple[list[str], list[str]]) -> float:
        return _total(own, match[0]) - _total(eager, match[1]) - sum(inflated.get(name, 0) for name in match[0])

    least = max(outside - eager_outside + sum(inflated.values()), _PROFILER_RESOLUTION_MS)
    profiler_cost = max(sum(profiled.eager_kernels_ms.values()) - outcome.metrics["eager_latency_ms"], 0)

    def is_to_blame(match: tuple[list[str], list[str]]) -> bool:
        """Two profiles of eager's own operators differ by as much as the profiler adds to them."""
        are_eagers = all("::" in name or name == OTHER_KERNELS for name in match[0])
        return added(match) >= max(least, profiler_cost * are_eagers)

    candidates = (max(_matched(own, eager), key=added), ([*own], [*eager]))
    if not (match := next(filter(is_to_blame, candidates), None)):
        return _overhead(outcome, opening, outside)
    kernels, replaced = match
    named = f"the kernels {listed(kernels)} take" if kernels[1:] else f"the kernel {kernels[0]} takes"
    text = f"{opening}: {named} {milliseconds(_total(own, kernels))}"
    if replaced:
        text += f", where eager's {listed(replaced)} took {milliseconds(_total(eager, replaced))}"
    # Only Inductor's code has a hash, and only that is tuned.
    tune = (
        "Try --config max_autotune, or leave"
        if outcome.code_hash and "autotune" not in outcome.cell.config
        else "Leave"
    )
    return Cause("kernel", f"{text}.", f"{tune} those operators to eager with torch.compiler.disable.")


def _compile_time(outcome: Outcome) -> Cause:
    phases, text = recorded(outcome).phases_s, f"It compiles in {seconds(outcome.metrics['compile_s'])}"
    if not (total := max(sum(phases.values()), outcome.metrics["compile_s"]) if phases else 0):
        return Cause("compile time", f"{text}.")
    shares = [f"{value / total:.0%} in {phase}" for phase, value in phases.items() if value >= _NOTABLE_SHARE * total]
    may_be_cached = words.INDUCTOR in phases and "warm_compile_s" not in outcome.metrics
    advice = _ADVICE_FOR_PHASE.get(next(iter(phases)), _KEEP_THE_CACHE if may_be_cached else "")
    text += f": {commas(shares) or 'little of it in the compiler'}."
    return Cause("compile time", text, advice if total > _LONG_COMPILE_S else "")


def cache_miss(what: str, count: int) -> Cause:
    advice = "Remove what keeps it from being cached." if "bypassed" in what else ""
    return Cause("cache", f"In the warm compile, for {plural(count, 'graph')}, {what.rstrip('.')}.", advice)


def causes(outcome: Outcome, log: str = "") -> Iterator[Cause]:
    """The answer first."""
    found, metrics = recorded(outcome), outcome.metrics
    if outcome.status is not Status.PASS:
        yield failure(outcome, log)
    if "speedup" in metrics:
        yield _speed(outcome)
    yield from first_few([graph_break(one) for one in found.graph_breaks])
    if not found.graph_breaks and metrics.get("graph_breaks"):
        yield Cause("graph break", f"It has {plural(int(metrics['graph_breaks']), 'graph break')}, at unknown places.")
    yield from first_few([recompile(one) for one in found.recompiles])
    if not found.recompiles and metrics.get("recompiles"):
        yield Cause("recompile", f"It has {plural(int(metrics['recompiles']), 'recompile')}, with no guard recorded.")
    if "compile_s" in metrics:
        yield _compile_time(outcome)
    yield from (cache_miss(*miss) for miss in (found.cache_misses or {}).items())
    if busy := list(dict.fromkeys(WALL_CLOCK[name].replace("_", " ") for name in outcome.disturbed_metrics)):
        yield Cause("machine", f"Other work on the machine disturbed the {listed(busy)}.", QUIET_MACHINE)
