"""The whole night. Each step saves its work before the next, and one that fails does not stop those after it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from speedtrap.analysis.findings.finding import Finding
from speedtrap.analysis.findings.review import Review, remember, review
from speedtrap.automation.due import Slot, due_slots
from speedtrap.bisect.of_cell import bisect_finding
from speedtrap.bisect.request import BisectRequest
from speedtrap.compare.confirm import confirm
from speedtrap.core.cell import Status
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.dashboard.export import export_site
from speedtrap.plan.named import NamedPlan
from speedtrap.plan.settings import Settings
from speedtrap.report.github.posting import Destination, post_report, send
from speedtrap.report.model import RunReport, make_report
from speedtrap.report.render import document as doc
from speedtrap.report.views.bisect_view import write_files
from speedtrap.report.views.graphs import write_full_report
from speedtrap.runner import provenance
from speedtrap.runner.device_lock import Busy, turn
from speedtrap.runner.execute import RunObserver
from speedtrap.runner.launch import RunRequest, launch, resume
from speedtrap.runner.slurm import launch_on_slurm
from speedtrap.store import Store, remotes
from speedtrap.store.decision import BISECTED
from speedtrap.store.files import MARKER
from speedtrap.store.remotes.copying import CopyOptions, NoStore
from speedtrap.store.remotes.git_branch import GitBranch
from speedtrap.system.variables import with_variables

_TESTING = "testing"
_JOB_SUMMARY = "GITHUB_STEP_SUMMARY"


def _job_summary_size() -> int:
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ[_JOB_SUMMARY]).stat().st_size
    return 0


@dataclasses.dataclass
class Cycle:
    store: Store
    settings: Settings
    observer: RunObserver
    python: str | None = None
    testing: bool = False
    """Nothing leaves this machine, and no slot of a schedule is used up."""
    problems: list[str] = dataclasses.field(default_factory=list)
    reports: list[RunReport] = dataclasses.field(default_factory=list)
    _built: bool = False
    _lacks_history: bool = False

    def _due(self) -> list[Slot]:
        return due_slots(self.store, self.settings, provenance.now())

    def run_due(self) -> None:
        if self._due():
            self._pull()
        # Looked up afresh after each, which takes hours. Once for each plan, so that the command ends.
        ran: set[str] = set()
        while slots := [slot for slot in self._due() if slot.plan not in ran]:
            ran.add(slots[0].plan)
            if self.testing:
                self.run_by_hand(slots[0].plan)
            else:
                self._run_slot(slots[0])

    def _run_slot(self, slot: Slot) -> None:
        slot.attempts += 1
        slot.save(self.store)
        if slot.is_given_up:
            self.problems.append(f"The cycle of {slot.run_name} was killed {slot.attempts - 1} times, and is given up.")
        elif not slot.measured:
            self._measure(slot.plan, slot.run_name, "schedule")
            slot.measured = True
            slot.save(self.store)
        self._conclude(slot.run_name, may_measure=not slot.is_given_up)
        slot.done = True
        slot.save(self.store)

    def run_by_hand(self, plan_name: str, name: str | None = None) -> None:
        self.settings.plan(plan_name)
        if name:
            self.store.check_new_name(name)
        self._pull()
        name = name or self.store.free_name(Slot(plan_name, provenance.now()).run_name)
        self._measure(plan_name, name, _TESTING if self.testing else provenance.find_trigger())
        self._conclude(name)

    def merge(self, folder: Path, name: str) -> None:
        """For a run that other jobs measured, and whose stores are `folder` or directly in it."""
        self._lacks_history = not self._pull()
        for marker in sorted([*folder.glob(MARKER), *folder.glob(f"*/{MARKER}")]):
            with self._step(f"Merging {marker.parent.name}"):
                remotes.pull(self.store.path, str(marker.parent), CopyOptions()).refuse_conflicts()
        if not self.store.has(name):
            self.problems.append(f"No shard of {name} stored anything. See the logs of their jobs.")
        self._conclude(name)

    @contextlib.contextmanager
    def _step(self, title: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, UserError | OSError) else traceback.format_exc()
            self.problems.append(without_secrets(f"{title} failed: {cause}"))
            self.observer.note(self.problems[-1])

    @contextlib.contextmanager
    def _measuring(self, title: str) -> Iterator[None]:
        """Builds, workloads and the packages that a bisection tries are not to have a key that can post or push."""
        keys = ["GITHUB_TOKEN", "GH_TOKEN"]
        # A wrong address is reported where the history is pulled, and must not cost the night's measurements.
        with contextlib.suppress(UserError):
            keys += remotes.kind_of(self.settings.cycle.history).key_variables
        with self._step(title), with_variables(dict.fromkeys(keys)):
            yield

    def _shell(self, key: str, command: str) -> None:
        if command:
            self.observer.note(f"Running the {key} command")
            # What it prints is progress, and goes to standard error.
            ended = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, stdout=2)
            if ended.returncode:
                raise UserError(f"the {key} command of [cycle] exited with code {ended.returncode}.")

    def _build(self) -> None:
        if not self._built:
            self._shell("build", self.settings.cycle.build)
            self._built = True

    def _pull(self) -> bool:
        """Whether all went well."""
        known = len(self.problems)
        if history := self.settings.cycle.history:
            with self._step("Pulling the history"), contextlib.suppress(NoStore):
                self.store.prepare()
                remotes.pull(self.store.path, history, CopyOptions(logs=False)).refuse_conflicts()
        return len(self.problems) == known

    def _save(self) -> None:
        if (history := self.settings.cycle.history) and not self.testing:
            with self._step("Saving the history"):
                # Git never forgets a file, and a night has thousands of logs.
                logs = remotes.kind_of(history) is not GitBranch
                remotes.push(self.store.path, history, CopyOptions(logs)).refuse_conflicts()

    def _measure(self, plan_name: str, name: str, trigger: str) -> None:
        request = RunRequest(self.settings, plan_name, python=self.python, name=name, trigger=trigger)
        with self._measuring(f"Measuring {plan_name}"):
            if not (begun := self.store.has(name)):
                self._shell("update", self.settings.cycle.update)
                self._built = False
                self._build()
            self._built = True
            start = launch_on_slurm if request.named_plan.slurm else resume if begun else launch
            start(self.store, request, self.observer)

    def _conclude(self, name: str, may_measure: bool = True) -> None:
        if not self.store.has(name):
            with self._step("Posting"):
                notice = (doc.Heading(f"{name}: nothing was measured"), doc.Code("\n".join(self.problems)))
                self._tell(send(notice, f"lost {name}", self._destination()))
            return
        self._save()
        if may_measure:
            with self._measuring("Confirming suspects"):
                self._confirm(name)
        summary_start = _job_summary_size()
        report, is_bisected = self._publish(name), False
        if may_measure:
            with self._measuring("Bisecting"):
                is_bisected = self._bisect(name)
        if is_bisected:
            # A report with a culprit replaces the one without.
            if _job_summary_size() > summary_start:
                os.truncate(os.environ[_JOB_SUMMARY], summary_start)
            report = self._publish(name) or report
        if report:
            self.reports.append(report)

    def _tell(self, sentences: Iterator[str]) -> None:
        for sentence in sentences:
            self.observer.note(sentence)

    def _destination(self) -> Destination:
        in_job = bool(os.environ.get(_JOB_SUMMARY))
        return Destination() if self.testing else Destination(self.settings.cycle.issue, job_summary=in_job)

    def _review(self, name: str) -> Review:
        """The runs up to this one, but every decision: another plan's run may have started while this one lasted."""
        whole = review(self.store)
        return Review(whole.as_of(name).everything, whole.decisions, whole.read_outcomes)

    def _publish(self, name: str) -> RunReport | None:
        report = None
        with self._step("Reporting"):
            report = make_report(self.store, name, limits=self.settings.report, reviewed=(shown := self._review(name)))
            if report.in_history and not self.testing:
                remember(self.store, shown)
            (path := self.store.path / "reports" / f"{name}.md").parent.mkdir(exist_ok=True)
            write_full_report(report, path)
            self.observer.note(f"Wrote {path}")
        if report:
            with self._step("Posting"):
                self._tell(post_report(self.store, report, self._destination()))
        self._save()
        with self._step("Publishing the dashboard"):
            # A job's store starts empty, and one night's page must not replace that of all the nights.
            chosen = "" if self.testing or self._lacks_history else self.settings.cycle.dashboard
            folder = Path(chosen).expanduser() if chosen else self.store.path / "dashboard"
            self.observer.note(f"Wrote {export_site(self.store, folder)}")
        return report

    def _named_plan(self, name: str) -> NamedPlan:
        return self.settings.plans.get(self.store.heading(name).plan.name, NamedPlan())

    def _to_measure_again(self, name: str, state: str) -> list[Finding]:
        """Most serious first. Only this run's cells, since another plan's may need another machine."""
        reviewed, cells = self._review(name), set(self.store.heading(name).plan.cells)
        if self._named_plan(name).slurm or name not in (run.name for run in reviewed.history.runs):
            return []
        worst = ((finding, finding.regressions[0]) for finding in reviewed.findings if finding.state == state)
        return [finding for finding, first in worst if first.cell in cells and first.after != Status.MISSING]

    def _confirm(self, name: str) -> None:
        budget_s = self.settings.cycle.confirm_minutes * 60
        if not budget_s or not (suspects := self._to_measure_again(name, "suspected")):
            return
        self._build()
        plan, deadline = self.store.heading(name).plan, time.monotonic() + budget_s
        try:
            # The report waits for this, and another plan may hold the device for longer than our job lasts.
            with turn(plan.cells[0].device, plan.options.device_indices[:1], self.observer.note, budget_s):
                self._confirm_each(name, suspects, deadline)
        except Busy:
            self.observer.note("The suspects were not measured again, since another speedtrap kept the device.")

    def _confirm_each(self, name: str, suspects: list[Finding], deadline: float) -> None:
        reviewed, python = self._review(name), self.python or self._named_plan(name).python
        for finding in suspects:
            if (left_s := deadline - time.monotonic()) <= 0:
                return
            self.observer.note(f"Measuring again: {finding.title}")
            try:
                self.observer.note(confirm(self.store, reviewed, finding, left_s, python, self.settings.cycle.build))
            except UserError as error:
                self.observer.note(f"It stays suspected: {error}")

    def _bisect(self, name: str) -> bool:
        """Whether a finding has gained a result."""
        budget_s = self.settings.cycle.bisect_minutes * 60
        if not budget_s:
            return False
        findings = [finding for finding in self._to_measure_again(name, "confirmed") if not finding.last(BISECTED)]
        if not findings:
            return False
        top, build = findings[0], self.settings.cycle.build or None
        self.observer.note(f"Bisecting: {top.title}")
        try:
            request = BisectRequest(self.store.path, self.observer.note, write_files, budget_s, build=build)
            message = bisect_finding(self.store, top, request, as_of=name).message
        except UserError as error:
            # Recorded, or it would take every later night's budget from the findings below it.
            message = f"It could not be bisected: {error}"
            self.store.decide(top.decision(BISECTED, message, name, verdict="inconclusive", culprits=[]))
        self.observer.note(message)
        return True

    @property
    def exit_code(self) -> int:
        """Failures that earlier nights had too are no news."""

        def is_bad(report: RunReport) -> bool:
            failed = any(status.failed for status in report.coverage)
            return report.verdict in ("regressed", "incomplete") or (report.verdict == "not compared" and failed)

        return 2 if self.problems else int(any(map(is_bad, self.reports)))
