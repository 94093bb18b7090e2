"""Listens to the one compile of a cell, and keeps what explains it: breaks, guards, phases, caches and code."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from speedtrap.core import diagnostics as words
from speedtrap.core import jobs
from speedtrap.core.cell import Outcome
from speedtrap.core.diagnostics import Diagnostics, GraphBreak, Place, Recompile, short_path
from speedtrap.core.secrets import without_secrets
from speedtrap.worker import environment, internals, pauses
from speedtrap.worker.compiler import generated_code
from speedtrap.worker.phases import describe_error

_MOST_PLACES, _MOST_KERNELS, _MOST_PASSES, _MOST_SETTINGS = 20, 6, 3, 20
_LONGEST_TEXT, _LONGEST_KERNEL_NAME = 300, 160
# By the names of torch's events. One that is not here belongs to the phase of the event around it.
_PHASES = {
    words.AUTOTUNING: r"CachingAutotuner\..*|.*_template_(autotuning|precompiling)|.*[Bb]enchmark.*",
    words.KERNEL_COMPILER: r"code_gen|compile_file|async_compile\..*|PyCodeCache\..*|AotCodeCompiler\.compile",
    words.INDUCTOR: r"inductor_\w+|compile_fx.*|_recursive_\w+_passes|Scheduler\..*|GraphLowering\..*|.*\.generate",
    words.AOT_AUTOGRAD: r"create_aot_dispatcher_function|entire_backward_compile|min_cut_\w+|AOTAutogradCache\..*",
    words.BACKEND: r"backend_compile",
    words.DYNAMO: r"dynamo|entire_frame_compile",
}
_CACHES = {"fx_graph": "Inductor's FX graph cache", "autograd": "AOTAutograd's cache"}
# Hints that torch gives for whole classes of breaks, and that name nothing to try.
_GENERAL_HINT = re.compile(r"This graph break (is|may)|It may be possible to write Dynamo")
_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")


def of(outcome: Outcome) -> Diagnostics:
    outcome.diagnostics = outcome.diagnostics or Diagnostics()
    return outcome.diagnostics


@contextlib.contextmanager
def unless_unavailable(outcome: Outcome, what: str) -> Iterator[None]:
    """An explanation is never worth a cell, whatever a release of torch has changed."""
    try:
        yield
    except Exception as error:
        is_moved = isinstance(error, NotImplementedError)
        of(outcome).not_measured[what] = str(error) if is_moved else describe_error(error)


def _longest(seconds: Mapping[str, float], most: int, unit: float = 1) -> dict[str, float]:
    ranked = sorted(seconds.items(), key=lambda item: -item[1])[:most]
    return {name: float(f"{value * unit:.3g}") for name, value in ranked}


def longest_kernels(kernels_s: Mapping[str, float]) -> dict[str, float]:
    """In milliseconds, with the rest as one."""
    short: collections.defaultdict[str, float] = collections.defaultdict(float)
    for name, seconds in kernels_s.items():
        short[name[:_LONGEST_KERNEL_NAME]] += seconds
    kept = _longest(short, _MOST_KERNELS, 1e3)
    rest = sum(seconds for name, seconds in short.items() if name not in kept)
    return kept | (_longest({words.OTHER_KERNELS: rest}, 1, 1e3) if rest else {})


def _text(message: str) -> str:
    """On one line, and without the addresses and folders of this machine."""
    message = words.without_folders(without_secrets(message))
    return textwrap.shorten(re.sub(r"0x[0-9a-f]+|\b\d{12,}\b", "0x...", message), _LONGEST_TEXT, placeholder=" ...")


def _place(stack: Sequence[traceback.FrameSummary]) -> Place:
    """The innermost frame that is not torch's, which is the line that the user can change."""
    frame = next((one for one in reversed(stack) if not one.filename.startswith(f"{torch.__path__[0]}/")), stack[-1])
    return Place(short_path(frame.filename), frame.lineno or 0, _RESUMED.sub(r"\1", frame.name))


def _graph_break(raw: internals.RawBreak) -> GraphBreak:
    hints = [hint for hint in re.findall(r"Hint: (.+)", raw.message) if not _GENERAL_HINT.match(hint)]
    reason = _text(internals.break_reason(raw.message))
    return GraphBreak(_place(raw.stack), reason, _text(hints[0]) if hints else "", raw.skips_function)


def _whole_path(file: str, function: traceback.FrameSummary) -> str:
    """torch leaves out what a path shares with its own, and if that is only the root, a letter more."""
    if Path(file).is_absolute():
        return file
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    paths = itertools.chain([function.filename], (path for path in loaded if isinstance(path, str)))
    return next((path for path in paths if file in (path, path[2:]) or path.endswith(f"/{file}")), file)


def _recompile(function: traceback.FrameSummary, failure: str) -> Recompile:
    """torch writes `0/1: guard  # source  # file:line in function`, and then perhaps a stack."""
    guard, _, comments = re.sub(r"^\S*\d/\d+\S*: ", "", failure.partition("\n")[0]).partition(" # ")
    used = re.findall(r'File "(.+)", line (\d+), in (\S+)', failure) or re.findall(r"(\S+):(\d+) in (\S+)", comments)
    stack = [
        traceback.FrameSummary(_whole_path(file, function), int(line), name, lookup_line=False)
        for file, line, name in used
    ]
    return Recompile(_place([function, *stack]), _text(guard) or "torch does not say")


def _own_seconds(events: Sequence[internals.CompileEvent]) -> dict[tuple[str, str], float]:
    """By phase and event, each without the events inside it."""
    seconds: collections.defaultdict[tuple[str, str], float] = collections.defaultdict(float)
    stacks: collections.defaultdict[int, list[tuple[str, str]]] = collections.defaultdict(list)
    last: dict[int, float] = {}
    phase_of = {
        name: next((phase for phase, names in _PHASES.items() if re.fullmatch(names, name)), "")
        for name in {event.name for event in events}
    }
    for event in events:
        stack = stacks[event.thread]
        if stack:
            seconds[stack[-1]] += event.seconds - last[event.thread]
        last[event.thread] = event.seconds
        outer = stack[-1][0] if stack else ""
        if event.kind == "start":
            phase = outer if outer == words.AUTOTUNING else phase_of[event.name] or outer
            # A pool's thread compiles kernels while another waits for them, and the wait is what counts.
            stack.append((phase if stack or event.name != "compile_file" else "", event.name))
        elif event.kind == "end" and event.name in (names := [name for _, name in stack]):
            del stack[len(names) - 1 - names[::-1].index(event.name) :]
    return {key: value for key, value in seconds.items() if key[0]}


class Recorder:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._errors: list[dict[str, Any]] = []
        self._failures: list[tuple[traceback.FrameSummary, str]] = []
        self._events: Callable[[], list[internals.CompileEvent]] = list
        self._breaks: list[internals.RawBreak] = []
        self._recompiles: list[tuple[traceback.FrameSummary, str]] = []
        self._earlier_modules: list[Any] = []
        self._programs: list[str] = []
        self._sources: dict[str, list[str]] = {}
        self._explain_dir: Path | None = None
        self._lists_modules = False

    def _unless_unavailable(self, what: str) -> contextlib.AbstractContextManager[None]:
        return unless_unavailable(self._outcome, what)

    def begin_compile(self, job: jobs.Measure) -> None:
        with self._unless_unavailable("graph breaks"):
            self._errors = internals.watch_graph_breaks()
        with self._unless_unavailable("guards"):
            self._failures = internals.watch_recompiles()
        with self._unless_unavailable("compile phases"):
            self._events = internals.watch_compile_events()
        with self._unless_unavailable("generated code"):
            self._earlier_modules = internals.generated_modules()
            if job.config.method == "aot_inductor":
                self._programs = internals.watch_ahead_of_time_code()
        self._lists_modules = bool(job.turns_dir)
        if job.options.explain and not job.warm_after:
            self._explain_dir = Path(job.explain_dir)
            with self._unless_unavailable("trace"):
                internals.keep_structured_trace(Path(job.temporary_dir, jobs.TRACE))
                self._outcome.notes.append("its compile time includes writing the trace that --explain keeps")

    def begin_step(self) -> None:
        """What came since the last step's end was the optimizer's, which has graph breaks of its own."""
        self._errors.clear()
        self._failures.clear()

    def end_step(self) -> None:
        with self._unless_unavailable("graph breaks"):
            self._breaks += internals.graph_breaks_among(self._errors)
        self._recompiles += self._failures
        self.begin_step()

    def record_compile(self) -> None:
        """Once the steady state is reached, and before anything else is compiled."""
        found = of(self._outcome)
        with self._unless_unavailable("graph breaks"):
            at_place: dict[Place, GraphBreak] = {}
            for one in map(_graph_break, [*self._breaks, *internals.branches_on_data()]):
                first = at_place.setdefault(one.place, one)
                at_place[one.place] = replace(first, skips_function=first.skips_function or one.skips_function)
            found.graph_breaks = list(at_place.values())[:_MOST_PLACES]
        with self._unless_unavailable("guards"):
            alike: dict[tuple[Place, str], list[Recompile]] = {}
            for again in (_recompile(*failure) for failure in self._recompiles):
                alike.setdefault((again.place, re.sub(r"[\d.]+", "", again.guard)), []).append(again)
            commonest = sorted(alike.values(), key=len, reverse=True)[:_MOST_PLACES]
            found.recompiles = [replace(group[0], count=len(group)) for group in commonest]
        with self._unless_unavailable("compile phases"):
            self._record_phases(found)
        with self._unless_unavailable("settings"):
            found.settings = dict(sorted(environment.changed_settings().items())[:_MOST_SETTINGS])
        with self._unless_unavailable("generated code"):
            self._record_code()
        if self._lists_modules:
            found.modules = environment.loaded_modules()

    def _record_phases(self, found: Diagnostics) -> None:
        phases: collections.defaultdict[str, float] = collections.defaultdict(float)
        passes: collections.defaultdict[str, float] = collections.defaultdict(float)
        events = [event._replace(seconds=pauses.without_pauses(event.seconds)) for event in self._events()]
        for (phase, name), seconds in _own_seconds(events).items():
            phases[phase] += seconds
            # What an event that opens a phase has left over is no pass, and the wait for kernels is its whole phase.
            if phase != words.KERNEL_COMPILER and name not in ("dynamo", "entire_frame_compile", "backend_compile"):
                passes[f"{phase}: {name}"] += seconds
        found.phases_s, found.passes_s = _longest(phases, len(phases)), _longest(passes, _MOST_PASSES)

    def _record_code(self) -> None:
        modules = [module for module in internals.generated_modules() if module not in self._earlier_modules]
        texts = self._programs or filter(None, map(internals.graph_source, modules))
        self._sources = generated_code.sources_by_name(texts)
        if not self._sources:
            return
        self._outcome.code_hash = generated_code.digest(self._sources)
        of(self._outcome).packed_code = generated_code.packed(self._sources, {})
        if self._explain_dir:
            self._explain_dir.mkdir(parents=True, exist_ok=True)
            whole = {name: generated_code.whole_text(sources) for name, sources in self._sources.items()}
            (self._explain_dir / words.ALL_CODE_FILE).write_text(json.dumps(whole), "utf-8")

    def record_kernels(self, kernels_s: Mapping[str, float]) -> None:
        found = of(self._outcome)
        found.kernels_ms = longest_kernels(kernels_s)
        if self._sources and kernels_s:
            found.packed_code = generated_code.packed(self._sources, kernels_s)

    def record_caches(self) -> None:
        """After a warm compile, in which every miss is one too many."""
        if "compile phases" in of(self._outcome).not_measured:
            return
        misses: collections.Counter[str] = collections.Counter()
        for event in self._events():
            if found := re.fullmatch(r"(fx_graph|autograd)_cache_(miss|guard_miss|bypass|disabled)", event.name):
                what = {"bypass": "was bypassed", "disabled": "is switched off"}.get(found[2], "missed")
                misses[f"{_CACHES[found[1]]} {what}: {_text(event.bypass_reason)}".removesuffix(": ")] += 1
        of(self._outcome).cache_misses = dict(misses.most_common(_MOST_PASSES))
