"""Runs the failing cell, its cuts and the finished script, each in a process of its own."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from speedtrap.core import jobs
from speedtrap.core.cell import Cell, Outcome
from speedtrap.core.config import Config
from speedtrap.core.graphs import MOST_CALLS, Cut, CutSource, Graph
from speedtrap.core.groups import grouped
from speedtrap.core.run import Plan
from speedtrap.core.suite import Entry
from speedtrap.envs.commands import Finished, execute
from speedtrap.reproduce.symptoms import Symptom, Wrongness
from speedtrap.runner.rerun import Rerunner
from speedtrap.runner.resources import usable_memory


@dataclass(frozen=True)
class Trial:
    cut: Cut
    outcome: Outcome
    source: CutSource | None
    """None if it ended before the cut was written."""


class ReductionTrials:
    def __init__(self, rerunner: Rerunner, stored: Outcome, folder: Path) -> None:
        self._rerunner, self._stored, self._folder = rerunner, stored, folder
        options = rerunner.plan.options
        cap = options.memory_cap_bytes or usable_memory()
        self._plan = replace(rerunner.plan, options=replace(options, memory_cap_bytes=cap))
        self._config = self._plan.configs[stored.cell.config]
        # Shared, since kernels are keyed by their source and most cuts share most of them.
        self._cache = folder / "cache"

    def record(self) -> tuple[Outcome, list[Graph]]:
        """Runs the cell again. Returns how it ended, and the distinct graphs that it compiled."""
        (graphs := self._folder / "graphs").mkdir()
        workers, preparation = self._rerunner.workers, self._rerunner.preparation
        outcome = workers.check(self._plan, self._stored.cell, preparation, self._cache, graphs)
        recorded: list[Graph] = [pickle.loads(path.read_bytes()) for path in sorted(graphs.glob("*.graph"))]
        return outcome, [
            replace(same[0], calls=[call for graph in same for call in graph.calls][:MOST_CALLS], compiles=len(same))
            for same in grouped(recorded, lambda graph: repr(replace(graph, calls=[]))).values()
        ]

    def _planned(self, cut: Cut) -> tuple[Plan, Cell, Path]:
        folder, stored = Path(tempfile.mkdtemp(dir=self._folder)), self._stored
        (folder / "cut").write_bytes(pickle.dumps(cut, jobs.PICKLE_PROTOCOL))
        tolerance = str(stored.evidence.get("tolerance", "")).partition(":")[0]
        arguments = {
            "folder": str(folder),
            "device": stored.cell.device,
            "tolerance": float(tolerance) if tolerance else None,
            "absent_gradients_matter": Symptom.of(stored).wrongness is Wrongness.ABSENT_GRADIENT,
        }
        entry = Entry(stored.cell.workload, "speedtrap.worker.reproduce.trial:build", arguments)
        # The cut holds its own arguments and settings, and under this name they stand.
        own = self._config
        config = Config(
            "default", "", cut.graph.backend, own.mode, environment=own.environment, cuda_graphs=own.cuda_graphs
        )
        dtype = "amp" if cut.graph.autocast else stored.cell.dtype.replace("amp", "float32")
        cell = replace(stored.cell, config=config.name, mode="training" if cut.gradients else "inference", dtype=dtype)
        plan = Plan([cell], configs={config.name: config}, entries={cell.suite: {entry.name: entry}})
        return replace(plan, options=replace(self._plan.options, batch_size=None)), cell, folder

    def run(self, cut: Cut) -> Trial:
        plan, cell, folder = self._planned(cut)
        cache = folder / "cache" if cut.cached else self._cache
        outcome = self._rerunner.workers.check(plan, cell, self._rerunner.preparation, cache)
        source = folder / "source"
        return Trial(cut, outcome, pickle.loads(source.read_bytes()) if source.exists() else None)

    def find_fault(self, cut: Cut | None) -> jobs.CompilerFault:
        """By torch's compiler bisector: in the cut, or else in the whole cell."""
        if cut and cut.cached:
            # The bisector turns the cache off, and the graph was seen to pass without it.
            return jobs.CompilerFault(cut.graph.backend, "fx_graph_cache", detail="fx_graph_cache")
        plan, cell = self._planned(cut)[:2] if cut else (self._plan, self._stored.cell)
        return self._rerunner.workers.bisect_compiler(plan, cell, self._rerunner.preparation)[0]

    def shell_variables(self) -> dict[str, str]:
        """Those that change what torch does, and that a script could set on another machine too."""
        known = self._rerunner.description.environment.variables if self._rerunner.description else {}
        own = {name: value for name, value in known.items() if os.environ.get(name) == value}
        return {name: value for name, value in own.items() if "/" not in value and name != "LD_PRELOAD"}

    def run_script(self, text: str) -> Finished:
        """As its reader would: in an empty folder, with no graph in the cache, and without those variables."""
        python, folder = self._rerunner.workers.python, Path(tempfile.mkdtemp(dir=self._folder))
        (folder / "reproduction.py").write_text(text, "utf-8")
        variables = python.variables() | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
        variables = {name: variables[name] for name in variables.keys() - self.shell_variables().keys()}
        # Inductor's probes of the C++ compiler would take longer than the script.
        for probes in Path(variables["SPEEDTRAP_TOOLCHAIN_DIR"]).glob("[0-9]*"):
            shutil.copytree(probes, folder / "cache", dirs_exist_ok=True)
        command = [python.path, "reproduction.py"]
        return execute(command, folder, variables, folder / "log", self._plan.options.timeout_s)
