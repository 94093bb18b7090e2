"""The workflow of a plan, and of those that only add configs to it: divide, measure in shards, merge."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Any

from speedtrap.automation.workflows import steps
from speedtrap.automation.workflows.steps import action, as_text, expression, script
from speedtrap.core.errors import UserError
from speedtrap.plan.named import NamedPlan
from speedtrap.plan.runners import most_minutes
from speedtrap.plan.schedule import next_slot
from speedtrap.plan.settings import Settings
from speedtrap.plan.tags import expand_tag
from speedtrap.store.remotes import kind_of
from speedtrap.store.remotes.git_branch import GitBranch

_DEFAULT_HISTORY = "git:speedtrap-history"
_MOST_INPUTS = 25
_LEAST_INTERVAL = timedelta(minutes=5)
# A job's token lasts a day, and the merge job needs it to the end.
_MOST_MERGE_MINUTES = 1440
_SCHEDULED = "github.event_name == 'schedule'"
_NOT_A_FORKS_SCHEDULE = "(github.event_name != 'schedule' || !github.event.repository.fork)"
_TEMP = "${{ runner.temp }}"
_BUCKET_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "${{ secrets.AWS_ACCESS_KEY_ID }}",
    "AWS_SECRET_ACCESS_KEY": "${{ secrets.AWS_SECRET_ACCESS_KEY }}",
    "AWS_REGION": "${{ vars.AWS_REGION }}",
    "AWS_ENDPOINT_URL": "${{ vars.AWS_ENDPOINT_URL }}",
}


def families(settings: Settings) -> list[list[str]]:
    """In each, a plan has all the configs of the one before and more, so that switches can tell which is meant."""
    found: list[list[str]] = []
    for name, plan in sorted(settings.plans.items(), key=lambda each: len(each[1].configs)):
        _check(settings, name, plan)
        for family in found:
            last = settings.plans[family[-1]]
            if (
                plan.covers(last)
                and set(plan.configs) > set(last.configs)
                and plan.slurm == last.slurm
                and not plan.tag
            ):
                family.append(name)
                break
        else:
            found.append([name])
    return sorted(found, key=lambda family: list(settings.plans).index(family[0]))


def _check(settings: Settings, name: str, plan: NamedPlan) -> None:
    with settings.blaming("plans", name):
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            raise UserError("a plan's name goes into file and run names. Keep to letters, digits and . _ -")
    for key in ("runner", "tag", "python", "configs"):
        as_text(settings, str(getattr(plan, key)), "plans", name, key=key)
    if plan.schedule:
        with settings.blaming("plans", name, key="schedule"):
            slots = [datetime(2000, 1, 1, tzinfo=timezone.utc)]
            for _ in range(30):
                slots.append(next_slot(plan.schedule, slots[-1]))
            if any(later - earlier < _LEAST_INTERVAL for earlier, later in itertools.pairwise(slots[1:])):
                raise UserError("GitHub starts a schedule every 5 minutes at most.")
            if re.search(r"(?<!/)7", plan.schedule.split()[4]):
                raise UserError("GitHub's weekdays are 0 to 6. Write Sunday as 0.")


def _switchable(plan: NamedPlan) -> list[str]:
    """Its modes, then its configs."""
    if not plan.dashboard_tag:
        return [*plan.modes, *plan.configs]
    modes, _, configs = zip(*expand_tag(plan.dashboard_tag, plan.device_name), strict=True)
    return list(dict.fromkeys([*modes, *configs]))


def _input_of(switch: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", switch)


def _literal(value: str | int) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


class _Family:
    def __init__(self, settings: Settings, names: list[str]) -> None:
        self._settings, self._names = settings, names
        self._plans = [settings.plans[name] for name in names]
        self._first, self._switches = self._plans[0], _switchable(self._plans[-1])
        self._history = as_text(settings, settings.cycle.history, "cycle", key="history") or _DEFAULT_HISTORY
        self._in_bucket = self._history.startswith("s3://")
        self._divides = any(plan.shards > 1 for plan in self._plans)
        if len({_input_of(each).lower() for each in self._switches[:_MOST_INPUTS]}) < len(self._switches):
            with settings.blaming("plans", names[-1], key="configs"):
                raise UserError(f"GitHub allows {_MOST_INPUTS} switches, of distinct names. Split the plan.")

    def _choice(self, values: list[str]) -> str:
        """An expression for the value of the plan that this trigger means."""
        choice = values[0]
        for before, plan, value in zip(self._plans, self._plans[1:], values[1:], strict=False):
            reasons = [f"github.event.schedule == {_literal(plan.schedule)}"] * bool(plan.schedule)
            reasons += [f"inputs.{_input_of(config)}" for config in plan.configs if config not in before.configs]
            choice = f"({' || '.join(reasons)}) && {value} || {choice}"
        return choice

    def _of_plan(self, get: Callable[[NamedPlan], Any]) -> Any:
        values = [get(plan) for plan in self._plans]
        if all(value == values[0] for value in values):
            return values[0]
        if isinstance(values[0], list):
            return expression(f"fromJSON({self._choice([_literal(json.dumps(value)) for value in values])})")
        return expression(self._choice(list(map(_literal, values))))

    def _triggers(self) -> dict[str, Any]:
        triggers: dict[str, Any] = {}
        if crons := dict.fromkeys(plan.schedule for plan in self._plans if plan.schedule):
            triggers["schedule"] = [{"cron": cron} for cron in crons]
        if self._first.tag:
            triggers["push"] = {"tags": [self._first.tag]}
        inputs = {
            _input_of(each): {"description": each, "type": "boolean", "default": each in _switchable(self._first)}
            for each in self._switches
        }
        return triggers | {"workflow_dispatch": {"inputs": inputs} if inputs else {}}

    def _job(self, name: str, minutes: Any, permissions: dict[str, str], **fields: Any) -> dict[str, Any]:
        labels = self._of_plan(lambda plan: list(plan.labels))
        runner = labels[0] if len(labels) == 1 else labels
        return {"name": name, **fields, "runs-on": runner, "timeout-minutes": minutes, "permissions": permissions}

    def _history_variables(self) -> dict[str, str]:
        return {"HISTORY": self._history, **steps.GITHUB_TOKEN, **(_BUCKET_VARIABLES if self._in_bucket else {})}

    def _install(self) -> steps.Step:
        return steps.install(
            self._settings, *["obstore", "boto3"] * self._in_bucket, *["submitit"] * bool(self._first.slurm)
        )

    def _divide(self) -> dict[str, Any]:
        """Shards start hours apart, and must all be balanced by the same history."""
        text = (
            'speedtrap store pull "$HISTORY" --no-logs || echo "Without history, shards get equal numbers of cells."\n'
            'speedtrap store durations > "$RUNNER_TEMP/durations.jsonl"\n'
        )
        minutes = min(60, *(most_minutes(plan.labels) for plan in self._plans))
        return self._job("Divide", minutes, {"contents": "read"}, **{"if": _NOT_A_FORKS_SCHEDULE[1:-1]}) | {
            "steps": [
                steps.checkout(1),
                self._install(),
                script("Read past durations", text, self._history_variables()),
                steps.upload("durations", f"{_TEMP}/durations.jsonl"),
            ]
        }

    def _measuring(self) -> steps.Step:
        variables = dict(steps.HF_TOKEN)
        command = 'speedtrap run --plan "$PLAN" --name "$RUN" --python "$PYTHON_UNDER_TEST"'
        command += steps.settings_flag(self._settings)
        if not self._first.slurm:
            variables["SHARD"] = "${{ matrix.shard }}/${{ strategy.job-total }}"
            command += ' --shard "$SHARD"'
            if not all(plan.time_limit_minutes for plan in self._plans):
                variables["MINUTES"] = self._of_plan(_job_minutes)
                command += ' --time-limit "$MINUTES"'
        if self._divides:
            command += ' --durations "$RUNNER_TEMP/durations.jsonl"'
        if self._switches:
            variables["SWITCHES"] = "".join(f"{each}=${{{{ inputs.{_input_of(each)} }}}}\n" for each in self._switches)
            command += ' --switches "$SWITCHES"'
        return script(
            "Measure", f"# Failed cells exit 1, and are the merge job's to judge.\n{command} || [ $? = 1 ]\n", variables
        )

    def _measure(self) -> dict[str, Any]:
        build = steps.build_of(self._settings)
        matrix = {"shard": self._of_plan(lambda plan: [1] if plan.slurm else list(range(1, plan.shards + 1)))}
        order = {"needs": "divide"} if self._divides else {"if": _NOT_A_FORKS_SCHEDULE[1:-1]}
        return self._job("Measure", self._of_plan(_job_minutes), {"contents": "read"}, **order) | {
            "strategy": {"fail-fast": False, "matrix": matrix},
            "steps": [
                # A branch needs its past, to find its merge base.
                steps.checkout(expression(f"{_SCHEDULED} && 1 || 0")),
                self._install(),
                *steps.torch_if_hosted(self._first.labels),
                *[script("Build", build)] * bool(build),
                *[action("download", {"name": "durations", "path": _TEMP})] * self._divides,
                self._measuring(),
                steps.upload("shard-${{ matrix.shard }}", f"{_TEMP}/store"),
            ],
        }

    def _merge(self) -> dict[str, Any]:
        cycle = self._settings.cycle
        wanted = math.ceil(60 + cycle.confirm_minutes + cycle.bisect_minutes + 240 * bool(cycle.build))
        minutes = min(wanted, _MOST_MERGE_MINUTES, *(most_minutes(plan.labels) for plan in self._plans))
        permissions = {"contents": "write" if kind_of(self._history) is GitBranch else "read"}
        # A superseded run is dropped. A scheduled one keeps what it has, even if someone cancels it.
        condition = f"always() && (!cancelled() || {_SCHEDULED}) && {_NOT_A_FORKS_SCHEDULE}"
        command = 'speedtrap cycle --merge "$RUNNER_TEMP/shards" --name "$RUN" --history "$HISTORY"'
        command += ' --python "$PYTHON_UNDER_TEST"'
        dashboard = [] if cycle.dashboard else [f"{_TEMP}/store/dashboard"]
        return self._job(
            "Merge and report",
            minutes,
            permissions | ({"issues": "write"} if cycle.issue else {}),
            **{"needs": "measure", "if": condition},
        ) | {
            "steps": [
                steps.checkout(0),
                self._install(),
                *steps.torch_if_hosted(self._first.labels),
                action("download", {"pattern": "shard-*", "path": f"{_TEMP}/shards"}),
                script(
                    "Merge and report",
                    command + steps.settings_flag(self._settings),
                    self._history_variables() | steps.HF_TOKEN,
                ),
                steps.upload("report", f"{_TEMP}/store/reports", f"{_TEMP}/store/bisect", *dashboard),
            ]
        }

    def workflow(self) -> dict[str, Any]:
        names = list(map(_literal, self._names))
        plan = expression(self._choice(names)) if len(names) > 1 else self._names[0]
        # GitHub keeps one waiting run in a group and cancels the rest, so each scheduled run has a group of its own.
        group = f"speedtrap-{plan}-" + expression(f"{_SCHEDULED} && github.run_id || github.ref")
        return {
            "name": f"speedtrap {' and '.join(self._names)}",
            "on": self._triggers(),
            "permissions": {},
            "concurrency": {"group": group, "cancel-in-progress": "${{ github.event_name != 'schedule' }}"},
            "env": {
                "PLAN": plan,
                "RUN": plan + "-${{ github.run_id }}",
                "PYTHON_UNDER_TEST": self._first.python or "python3",
            },
            "jobs": {
                **({"divide": self._divide()} if self._divides else {}),
                "measure": self._measure(),
                "merge": self._merge(),
            },
        }


def _job_minutes(plan: NamedPlan) -> int:
    """A job that hands its shards to Slurm also waits in that queue."""
    return (
        math.ceil(plan.time_limit_minutes) if plan.time_limit_minutes and not plan.slurm else most_minutes(plan.labels)
    )


def plans_workflow(settings: Settings, family: list[str]) -> dict[str, Any]:
    return _Family(settings, family).workflow()
