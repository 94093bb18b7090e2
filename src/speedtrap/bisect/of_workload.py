"""Bisects one cell of a workload, between ends that the user names."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass, replace
from pathlib import Path

from speedtrap.bisect.bisection import BisectOptions, bisecting
from speedtrap.bisect.of_command import BisectRequest, check
from speedtrap.bisect.result import BisectObserver, BisectResult
from speedtrap.bisect.revisions.builds import CheckoutBuilder
from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.bisect.revisions.installs import name_of
from speedtrap.bisect.subjects.cells import STATUS, CellSubject, name_guilty_pass
from speedtrap.bisect.workspace import Workspace, default_logs, digest
from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError, require_known
from speedtrap.core.metrics import METRICS
from speedtrap.core.run import Plan
from speedtrap.core.text import listed
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.interpreter import Interpreter
from speedtrap.envs.layers import Installation
from speedtrap.envs.torch_requirements import has_accelerator
from speedtrap.plan.selection import Selection, Source
from speedtrap.plan.settings import load_settings
from speedtrap.runner.device_lock import WAITING, turn
from speedtrap.runner.session import Session


@dataclass(frozen=True)
class Chosen:
    """The options of `speedtrap bisect` that name a cell and its metric."""

    workload: str
    metric: str | None = None
    config: str | None = None
    mode: str | None = None
    dtype: str | None = None
    device: str | None = None
    batch_size: int | None = None
    threads: int | None = None
    python: str | None = None
    settings_path: Path | None = None

    def plan(self, python: Interpreter) -> Plan:
        configs, modes, dtypes = ((each,) if each else () for each in (self.config, self.mode, self.dtype))
        selection = Selection(
            (self.workload,),
            configs=configs,
            modes=modes,
            dtypes=dtypes,
            device=self.device or "",
            batch_size=self.batch_size,
            threads=self.threads,
            warm_compile=self.metric == "warm_compile_s",
        )
        with Session(selection, load_settings(self.settings_path), python) as session:
            plan = session.plan()
        if len(plan.cells) != 1:
            raise UserError(
                f"a search follows one cell, and these were chosen: {listed([*map(str, plan.cells)])}. "
                "Name a workload after a colon, and give --config, --mode or --dtype."
            )
        return plan

    def fingerprint(self) -> str:
        file = Path(Source.parse(self.workload).place)
        return digest(file.read_bytes() if file.is_file() else None)


def bisect_workload(
    chosen: Chosen, request: BisectRequest, options: BisectOptions, store: Path, observer: BisectObserver
) -> BisectResult:
    metric = chosen.metric or (STATUS if options.kind == "functional" else "latency_ms")
    name = digest(chosen, metric, request, options.threshold_percent, options.timeout_s, Path.cwd())
    options = replace(options, kind="functional" if metric == STATUS else "performance")
    with bisecting(options.logs or default_logs(store, name), options, observer) as bisection:
        check(request)
        require_known("metric", [metric], [*METRICS, STATUS])
        if request.command or request.recipe or (request.repo and request.requirements):
            raise UserError("--workload takes the place of a command, of --recipe, and of --with on a repository.")
        python, workspace = Interpreter.find(chosen.python), bisection.workspace
        repository = Repository.find(Path(request.repo).expanduser()) if request.repo else None
        if repository:
            trees = CheckoutBuilder(repository, workspace, request.build, python.path)
            chain: Chain = Commits.between(repository, trees, request.good, request.bad)
            plan = chosen.plan(python)
        else:
            chain, plan = _versions(chosen, request, python, workspace)
        (cell,) = plan.cells
        subject = CellSubject(plan, cell, metric, python, repository.root if repository else None, workspace)
        bisection.start(subject, digest(name, chain.revisions[0], chain.revisions[-1], chosen.fingerprint()))
        with turn(cell.device, plan.options.device_indices[:1], lambda: observer.say(WAITING)):
            bisection.search(chain)
            errors = " ".join(change.error for change in bisection.result.changes if not change.is_fix)
            if f"({Status.WRONG}" in errors or f"({Status.COMPILE_ERROR}" in errors:
                name_guilty_pass(bisection, chain, subject, observer)
    return bisection.result


def _versions(chosen: Chosen, request: BisectRequest, python: Interpreter, workspace: Workspace) -> tuple[Chain, Plan]:
    installation = Installation.of(python.path)
    folders = [*map(str, installation.package_folders)] if installation else []
    installed = {each.name: each.version for each in importlib.metadata.distributions(path=folders) if each.name}
    cpu = chosen.device.lower() == "cpu" if chosen.device else not has_accelerator()
    chain = request.versions(request.packages(workspace, cpu, python.path, installed), workspace)
    if "torch" in installed or name_of(request.package or "") != "torch":
        return chain, chosen.plan(python)
    # Listing a file's workloads needs some torch.
    with chain.builder.site(chain.revisions[0]) as site:
        return chain, chosen.plan(Interpreter(site.python))
