"""Bisects one cell of a workload, between ends that the user names."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from speedtrap.bisect.bisection import BisectOptions, bisecting
from speedtrap.bisect.request import BisectRequest
from speedtrap.bisect.result import BisectResult
from speedtrap.bisect.subjects.cells import STATUS, CellSubject
from speedtrap.bisect.workspace import digest
from speedtrap.core.errors import UserError, require_known
from speedtrap.core.metrics import METRICS
from speedtrap.core.text import listed
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.torch_requirements import name_of
from speedtrap.plan.selection import Selection
from speedtrap.plan.settings import load_settings
from speedtrap.runner.session import Session


def bisect_workload(
    selection: Selection,
    metric: str | None,
    python_path: str | None,
    settings_path: Path | None,
    request: BisectRequest,
    options: BisectOptions,
) -> BisectResult:
    python, settings = Interpreter.find(python_path), load_settings(settings_path)
    metric = metric or (STATUS if options.kind == "functional" else "latency_ms")
    name = digest(selection, python, metric, request, options.threshold_percent, options.timeout_s, Path.cwd())
    options = replace(options, kind="functional" if metric == STATUS else "performance")
    with bisecting(name, options) as bisection:
        request.check()
        require_known("metric", [metric], [*METRICS, STATUS])
        if request.command or request.recipe or (request.repo and request.requirements):
            raise UserError("--workload takes the place of a command, of --recipe, and of --with on a repository.")
        chain = request.chain(bisection.workspace, python, selection.device_name)
        if name_of(request.package or "") == "torch" and "torch" not in python.installation().packages:
            # Listing a file's workloads needs some torch.
            python = bisection.workspace.enter_context(chain.builder.use(chain.revisions[0])).python
        with Session(replace(selection, warm_compile=metric == "warm_compile_s"), settings, python) as session:
            plan = session.plan()
        if len(plan.cells) != 1:
            raise UserError(
                f"a search follows one cell, and these were chosen: {listed([*map(str, plan.cells)])}. "
                "Name a workload after a colon, and give --config, --mode or --dtype."
            )
        subject = CellSubject(plan, plan.cells[0], metric)
        # The plan holds the workload's version and the config, so runs of an edited one are not resumed.
        with subject.searched_in(bisection, digest(name, chain.revisions[0], chain.revisions[-1], plan)):
            bisection.search(chain)
            subject.name_compiler_pass(bisection, chain)
    return bisection.result
