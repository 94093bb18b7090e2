"""From a failing cell to a script that has been seen to fail in the same way."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from speedtrap.core.cell import Outcome, Status
from speedtrap.core.diagnostics import without_folders
from speedtrap.core.errors import UserError
from speedtrap.core.graphs import Cut, CutSource, Graph
from speedtrap.core.jobs import CompilerFault
from speedtrap.core.run import Plan, Run
from speedtrap.core.secrets import without_secrets
from speedtrap.core.text import listed, plural
from speedtrap.envs.commands import Finished, read_error
from speedtrap.envs.interpreter import Interpreter
from speedtrap.reproduce import search
from speedtrap.reproduce.python_code import SIMPLE_BACKENDS, python_script
from speedtrap.reproduce.script import paths_in, script_text, scrubbed, with_header, with_variables
from speedtrap.reproduce.symptoms import Symptom
from speedtrap.reproduce.trials import ReductionTrials, Trial
from speedtrap.runner.device_lock import turn
from speedtrap.runner.provenance import plan_here
from speedtrap.runner.rerun import Rerunner

REPRODUCIBLE = (Status.WRONG, Status.COMPILE_ERROR, Status.CRASH)
_WHAT = {Status.WRONG: "gives a wrong result", Status.COMPILE_ERROR: "raises", Status.CRASH: "crashes"}


class NotReproduced(Exception):
    """Says why there is no script."""


class InNoGraph(NotReproduced):
    def __init__(self, why: str, fault: CompilerFault, outcome: Outcome) -> None:
        super().__init__(why)
        self.fault, self.outcome = fault, outcome


@dataclass(frozen=True)
class Reproduction:
    script: str
    sentences: list[str]
    """What the script's first lines say."""


def reproduce(
    run: Run, stored: Outcome, python: str | None, time_limit_s: float, say: Callable[[str], None]
) -> Reproduction:
    """`stored` is one of the run's outcomes. Past the time limit, no more operators are cut away."""
    cell = stored.cell
    if run.imported:
        raise UserError(f"{run.name} was imported, so its cells cannot be run again. Measure the workload here first.")
    plan = replace(plan_here(run), cells=[cell])
    if plan.entry(cell).command:
        raise UserError(
            f"{cell.workload} is a script, and graphs are not recorded inside one. "
            "Make a workload of its model and inputs, run that, and reproduce it."
        )
    if (method := plan.configs[cell.config].method) != "compile":
        raise UserError(
            f"only what goes through torch.compile can be cut down, and {cell.config} uses {method}. "
            "See whether the workload also fails under the config default or freezing."
        )
    with (
        turn(cell.device, plan.options.device_indices[:1], say),
        Rerunner(plan, Interpreter.find(python or run.environment.python)) as rerunner,
        tempfile.TemporaryDirectory(prefix="speedtrap-") as folder,
    ):
        where = f"torch {rerunner.check_device().torch_version}, on {cell.device}"
        reducer = Reducer(ReductionTrials(rerunner, stored, Path(folder)), time.monotonic() + time_limit_s, say)
        file = rerunner.plan.entry(cell).path
        try:
            whole = reducer.failing_graph(stored, str(file) if file and file.stem.isidentifier() else "")
        except InNoGraph as missed:
            return reducer.from_python_code(missed, rerunner.plan, where)
        return reducer.proved(whole, reducer.cut_down(whole), where, plan.configs[cell.config].environment)


class Reducer:
    def __init__(self, trials: ReductionTrials, deadline: float, say: Callable[[str], None]) -> None:
        self._trials, self._deadline, self._say = trials, deadline, say
        self._ran_out_of_time = False

    def _is_late(self) -> bool:
        self._ran_out_of_time |= time.monotonic() > self._deadline
        return self._ran_out_of_time

    def failing_graph(self, stored: Outcome, workload_file: str) -> Trial:
        self._say(f"Running {stored.cell.workload} again, to record its graphs.")
        outcome, graphs = self._trials.record()
        if outcome.status is not stored.status:
            raise NotReproduced(
                f"It was {stored.status} in the run, and is {outcome.status} now"
                f"{outcome.reason and f' ({outcome.reason})'}. Either the code or the environment has changed, "
                "or the fault needs a warm cache or the many calls of timing."
            )
        if stored.reason and not Symptom.of(stored).shows_in(outcome):
            self._say(f"It fails in another way now: {outcome.reason}\nIn the run: {stored.reason}")
        wanted, troubles, other = Symptom.of(outcome), [graph.unwritable for graph in graphs], None
        for trial in self._whole_graphs(graphs, wanted, workload_file):
            if wanted.shows_in(trial.outcome):
                return trial
            # Memory that one graph wrongly shares may show as wrong values at the end of the step.
            if trial.outcome.status is wanted.status is Status.WRONG:
                other = other or trial
            elif trial.outcome.status.failed:
                troubles.append(f"by itself it is {trial.outcome.status}: {trial.outcome.reason}")
        if other:
            return other
        if self._ran_out_of_time:
            raise NotReproduced("The time ran out before a graph that fails was found. Give it a longer --time-limit.")
        self._say("No graph fails by itself. Asking torch's compiler bisector about the whole cell.")
        fault = self._trials.find_fault(None)
        raise InNoGraph(_why_no_graph(fault, bool(graphs), next(filter(None, troubles), "")), fault, outcome)

    def _whole_graphs(self, graphs: list[Graph], wanted: Symptom, workload_file: str) -> Iterator[Trial]:
        # An error ends the cell, so its graph is among the last.
        ordered = graphs if wanted.status is Status.WRONG else graphs[::-1]
        usable = [graph for graph in ordered if graph.statements and not graph.unwritable]
        for file in dict.fromkeys(["", workload_file]):
            for number, graph in enumerate(usable, 1):
                if number > 1 and self._is_late():
                    return
                self._say(f"Trying graph {number} of {len(usable)}{file and ', with the workload file imported'}.")
                kept, calls = tuple(statement.name for statement in graph.statements), tuple(range(len(graph.calls)))
                cut = Cut(graph, kept, calls, graph.grad_enabled, workload_file=file)
                yield (trial := self._trials.run(cut))
                # A later compile may have been served an earlier one's code.
                if graph.compiles > 1 and graph.backend == "inductor" and trial.outcome.status.worked:
                    yield self._trials.run(replace(cut, cached=True))

    def from_python_code(self, missed: InNoGraph, plan: Plan, where: str) -> Reproduction:
        outcome, backend = missed.outcome, missed.fault.backend
        entry, config = plan.entry(outcome.cell), plan.configs[outcome.cell.config]
        asked = {"fullgraph": config.fullgraph or None, "dynamic": config.dynamic}
        arguments = {"backend": backend} | {name: value for name, value in asked.items() if value is not None}
        name = entry.builder.rpartition(":")[2]
        if not (
            backend in SIMPLE_BACKENDS
            and entry.path
            and (script := python_script(entry.path, name, outcome.cell, arguments))
        ):
            raise NotReproduced(f"{missed} A report needs the workload's own Python code.")
        self._say("Running a script of the workload's own Python code.")
        which = f"{missed} A script of its Python code"
        text, needs = self._seen_to_fail({script.text: script.needs}, Symptom.of(outcome), config.environment, which)
        return _with_sentences(
            text,
            _opening(outcome, where),
            str(missed),
            f"IT HOLDS THE WORKLOAD'S PYTHON CODE, which the fault needs: all that {name} uses of {entry.path.name}.",
            *needs,
        )

    def _seen_to_fail(
        self, scripts: dict[str, list[str]], symptom: Symptom, variables: dict[str, str], which: str
    ) -> tuple[str, list[str]]:
        """The first that does, of these with the modules that they need, and sentences on what it needs."""
        shell = {name: value for name, value in self._trials.shell_variables().items() if name not in variables}
        for added in [{}, shell] if shell else [{}]:
            for script, modules in scripts.items():
                text = scrubbed(with_variables(script, added | variables))
                if _shows(symptom, finished := self._trials.run_script(text)):
                    return text, [
                        *_naming("Beside torch it needs {}.", modules),
                        *_naming("It sets variables of the shell, without which it did not fail so: {}.", [*added]),
                        *_naming("IT NAMES PATHS OF THIS MACHINE: {}.", paths_in(text)),
                    ]
        raise NotReproduced(f"{which} does not fail in that way: {_ending(finished)}.")

    def cut_down(self, whole: Trial) -> Trial:
        symptom, best = Symptom.of(whole.outcome), whole

        def fails(cut: Cut) -> bool:
            nonlocal best
            trial = self._trials.run(cut)
            if still_fails := bool(trial.source) and symptom.shows_in(trial.outcome):
                if cut.operators < best.cut.operators:
                    self._say(f"It still fails with {plural(cut.operators, 'operator')}.")
                best = trial
            return still_fails

        self._say(f"That graph fails, with {plural(whole.cut.operators, 'operator')}. Cutting it down.")
        cut = search.smallest(whole.cut, lambda cut: not self._is_late() and fails(cut))
        # However late it is: the user's data must not go into the script for want of time.
        self._say("Putting random values in place of the real ones.")
        cut = search.with_least_data(cut, fails)
        if cut.real and not fails(replace(cut, embedded=True)):
            raise NotReproduced("The graph failed, and did not when it was tried again: the fault comes and goes.")
        return best

    def proved(self, whole: Trial, best: Trial, where: str, variables: dict[str, str]) -> Reproduction:
        assert best.source
        symptom, cut = Symptom.of(best.outcome), best.cut
        self._say("Running the script.")
        # The workload's file may have been needed only for operators that are now cut away.
        scripts = {script_text(replace(cut, workload_file=""), best.source, symptom): best.source.needs}
        if cut.workload_file:
            scripts[script_text(cut, best.source, symptom)] = sorted({Path(cut.workload_file).stem, *best.source.needs})
        which = f"A graph of {plural(cut.operators, 'operator')} is {symptom.status} ({best.outcome.reason})"
        text, needs = self._seen_to_fail(scripts, symptom, variables, f"{which}, but a script of it")
        self._say("Looking for the faulty pass, with torch's compiler bisector.")
        late = ", when the time ran out" if self._ran_out_of_time else ""
        return _with_sentences(
            text,
            _opening(best.outcome, where),
            str(self._trials.find_fault(cut)),
            f"Cut down from {plural(whole.cut.operators, 'operator')} to {cut.operators}{late}.",
            _contents(best.source),
            *needs,
        )


def _with_sentences(text: str, *sentences: str) -> Reproduction:
    clean = [*map(without_secrets, sentences)]
    return Reproduction(with_header(text, clean), clean)


def _opening(outcome: Outcome, where: str) -> str:
    return f"torch.compile {_WHAT[outcome.status]} with {where}: {without_folders(outcome.reason)}"


def _why_no_graph(fault: CompilerFault, has_graphs: bool, trouble: str) -> str:
    if fault.backend == "eager":
        return "The fault lies in Dynamo or in Python state: it shows with the backend eager too, and in no graph."
    none = "No graph fails by itself." if has_graphs else "It compiled no graph."
    return f"{none} {fault}" + (f" A graph could not be tried: {trouble}." if trouble else "")


def _ending(finished: Finished) -> str:
    if finished.code is None:
        return "it ran out of time"
    return (read_error(finished.output, finished.errors) or finished.how) if finished.code else "it passes"


def _shows(symptom: Symptom, finished: Finished) -> bool:
    if symptom.code is not None:
        # Python ends with 1 after any exception.
        return finished.code == symptom.code and not (symptom.code == 1 and "Traceback (most" in finished.errors)
    wanted = symptom.errors or ("AssertionError",)
    if symptom.status is Status.WRONG:
        return finished.code == 1 and read_error("", finished.errors).startswith(wanted)
    is_named = all(name in finished.errors for name in wanted)
    return finished.code == 1 and is_named and symptom.is_worded_in(finished.errors)


def _contents(source: CutSource) -> str:
    if not source.real:
        return (
            "Its inputs are random, with none of the workload's weights or data. Constant arguments are as they were."
        )
    names = listed(source.real, len(source.real))
    return f"IT HOLDS REAL WEIGHTS OR DATA, in {names}: with random values the fault did not show."


def _naming(sentence: str, names: list[str]) -> list[str]:
    return [sentence.format(listed(names, len(names)))] if names else []
