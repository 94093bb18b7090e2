"""Writes made-up nights into a store, as measured runs."""

import random
from datetime import date, timedelta

import msgspec

from speedtrap import Cell, Status, Store
from speedtrap.analysis.findings.review import review
from speedtrap.core.cell import Outcome
from speedtrap.core.environment import Environment, Machine, Project
from speedtrap.core.run import Options, Plan, Run

MODELS = ("resnet18", "resnet50", "bert", "gpt", "vit", "unet", "dlrm", "whisper", "yolo", "mixer", "t5", "llama")


class Nights:
    def __init__(self, path, models=MODELS, configs=("default", "cudagraphs"), noise=0.01):
        self.store = Store(path, may_be_absent=True)
        self.count, self.noise, self._draw = 0, noise, random.Random(1)
        self.cells = [Cell("zoo", model, config, "inference", "amp", "cuda") for config in configs for model in models]

    def _outcome(self, cell, change, workload_hash):
        if isinstance(change, tuple):
            return Outcome(cell, *change)
        factors = change if isinstance(change, dict) else {"latency_ms": change}
        usual = {"latency_ms": 10 + len(cell.workload), "eager_latency_ms": 30, "compile_s": 40}
        metrics = {name: value * self._draw.gauss(1, self.noise) for name, value in usual.items()}
        metrics |= {"peak_memory_bytes": 1e9, "eager_peak_memory_bytes": 1.1e9, "graph_breaks": 2}
        metrics = {name: value * factors.get(name, 1) for name, value in metrics.items()}
        metrics["speedup"] = metrics["eager_latency_ms"] / metrics["latency_ms"]
        evidence = {"quiet_while_compiling": "busy" not in factors}
        return Outcome(cell, Status.PASS, metrics=metrics, workload_hash=workload_hash, evidence=evidence)

    def add(self, count=1, changes=None, *, machine="A100", workload_hash="v1", plan="nightly", cells=None, **facts):
        """`changes` are by workload, config or both: a latency factor, factors by metric, or (status, reason)."""
        for _ in range(count):
            self.count += 1
            name, started = f"night{self.count:03}", f"{date(2026, 1, 1) + timedelta(self.count)}T07:00:00+00:00"
            torch_commit = facts.get("torch_commit", f"{self.count:012x}" + "0" * 28)
            environment = Environment(Machine(accelerator=machine), torch_commit=torch_commit)
            environment.packages = facts.get("packages", {"triton": "3.0"})
            project = facts.get("project", Project("main", f"{self.count:040x}"))
            options = Options(compile_cores=facts.get("compile_cores"))
            planned = Plan(cells or self.cells, plan, options=options, owners=("ada",))
            self.store.create(Run(name, started, planned, environment, project, facts.get("trigger", "schedule")))
            outcomes = []
            for cell in planned.cells:
                keys = (f"{cell.workload} {cell.config}", cell.workload, cell.config)
                change = next(((changes or {})[key] for key in keys if key in (changes or {})), 1)
                outcomes.append(self._outcome(cell, change, workload_hash))
            reported = [each for each in outcomes if each.status is not Status.MISSING]
            (self.store.folder(name) / "journal-0.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(reported))
        return name

    def findings(self):
        return review(self.store).findings

    def open(self):
        return [each for each in self.findings() if each.is_open]
