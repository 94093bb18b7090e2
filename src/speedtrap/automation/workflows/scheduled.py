"""A plan's jobs: divide, measure in shards, merge. One that only adds configs to another shares its file."""

from __future__ import annotations

import itertools
import math
import re
from datetime import datetime, timedelta, timezone
from typing import Any

from speedtrap.automation.workflows import steps
from speedtrap.automation.workflows.steps import WorkflowStep, action, as_text, expression, script
from speedtrap.plan.named import NamedPlan
from speedtrap.plan.runners import most_minutes
from speedtrap.plan.schedule import next_slot
from speedtrap.plan.settings import Settings
from speedtrap.plan.tags import expand_tag
from speedtrap.store.remotes import kind_of
from speedtrap.store.remotes.bucket import Bucket
from speedtrap.store.remotes.git_branch import GitBranch

_DEFAULT_HISTORY = "git:speedtrap-history"
_MOST_INPUTS = 25
_LEAST_INTERVAL = timedelta(minutes=5)
# A job's token lasts a day, and the merge job needs it to the end.
_MOST_MERGE_MINUTES = 1440
_SCHEDULED = "github.event_name == 'schedule'"
_NOT_A_FORKS_SCHEDULE = "(github.event_name != 'schedule' || !github.event.repository.fork)"
_TEMP = "${{ runner.temp }}"
_READ_DURATIONS = """\
if speedtrap store pull "$HISTORY" --no-logs; then
  speedtrap store durations > "$RUNNER_TEMP/durations.jsonl"
else
  echo "Without history, shards get equal numbers of cells."
  touch "$RUNNER_TEMP/durations.jsonl"
fi
"""
_MERGE = 'exec speedtrap cycle --merge "$RUNNER_TEMP/shards" --name "$RUN" --history "$HISTORY"'
# Slurm's nodes see neither a runner's checkout nor its temporary folder, so the job moves to one that they do.
_JOB_FOLDER = "$SPEEDTRAP_JOB_FOLDER"
_MOVE_TO_SHARED = """\
folder=$(mktemp -d "${SHARED_FOLDER:-$HOME}/speedtrap-job.XXXXXX")
echo "SPEEDTRAP_JOB_FOLDER=$folder" >> "$GITHUB_ENV"
cp -a . "$folder/checkout"
"""
_MOVE_BACK = """\
if [ -d "$SPEEDTRAP_JOB_FOLDER/store" ]; then cp -a "$SPEEDTRAP_JOB_FOLDER/store" "$RUNNER_TEMP"; fi
rm -rf "$SPEEDTRAP_JOB_FOLDER"
"""
# A mention of a team notifies nobody if its author cannot read the organisation's members, as a job's token cannot.
TEAM_SECRET = "SPEEDTRAP_GITHUB_TOKEN"
_REQUIRE_TEAM_SECRET = f"""\
if [ "$LACKS_TOKEN" = true ]; then
  echo "::error::Add the secret {TEAM_SECRET}, or name users in owners. A job's own token cannot notify a team."
  exit 1
fi
"""
_BUCKET_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "${{ secrets.AWS_ACCESS_KEY_ID }}",
    "AWS_SECRET_ACCESS_KEY": "${{ secrets.AWS_SECRET_ACCESS_KEY }}",
    "AWS_REGION": "${{ vars.AWS_REGION }}",
    "AWS_ENDPOINT_URL": "${{ vars.AWS_ENDPOINT_URL }}",
}


def plans_by_file(settings: Settings) -> list[list[str]]:
    """In each, a plan has all the configs of the one before and more, so that switches can tell which is meant."""
    found: list[list[str]] = []
    for name, plan in sorted(settings.plans.items(), key=lambda item: len(item[1].configs)):
        _check(settings, name, plan)
        for names in found:
            last = settings.plans[names[-1]]
            adds_configs = plan.covers(last) and set(plan.configs) > set(last.configs)
            if adds_configs and plan.slurm == last.slurm and not plan.tag:
                names.append(name)
                break
        else:
            found.append([name])
    return sorted(found, key=lambda names: list(settings.plans).index(names[0]))


def _check(settings: Settings, name: str, plan: NamedPlan) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise settings.mistake("it names files and runs. Keep to letters, digits and . _ -", "plans", name)
    for key in ("runner", "tag", "python", "configs"):
        as_text(settings, str(getattr(plan, key)), "plans", name, key=key)
    if plan.schedule:
        slots = [datetime(2000, 1, 1, tzinfo=timezone.utc)]
        for _ in range(30):
            slots.append(next_slot(plan.schedule, slots[-1]))
        if any(later - earlier < _LEAST_INTERVAL for earlier, later in itertools.pairwise(slots[1:])):
            raise settings.mistake("GitHub starts a schedule every 5 minutes at most.", "plans", name, key="schedule")
        if re.search(r"(?<!/)7", plan.schedule.split()[4]):
            raise settings.mistake("GitHub's weekdays are 0 to 6. Write Sunday as 0.", "plans", name, key="schedule")


def mentions_a_team(settings: Settings, plan: NamedPlan) -> bool:
    return bool(settings.cycle.issue) and any("/" in owner for owner in plan.owners)


def _switchable(plan: NamedPlan) -> list[str]:
    """Its modes, then its configs."""
    if not plan.dashboard_tag:
        return [*plan.modes, *plan.configs]
    modes, _, configs = zip(*expand_tag(plan.dashboard_tag, plan.device_name), strict=True)
    return list(dict.fromkeys([*modes, *configs]))


def _input_of(switch: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", switch)


def _conditions(plans: list[NamedPlan]) -> list[list[str]]:
    """For each plan of a file, what must hold for it to run. Its cron, or a config that it adds, asks for a plan."""
    asked_for = []
    for smaller, plan in itertools.pairwise(plans):
        reasons = [f"github.event.schedule == '{plan.schedule}'"] if plan.schedule else []
        reasons += [f"inputs.{_input_of(config)}" for config in plan.configs if config not in smaller.configs]
        asked_for.append(f"({' || '.join(reasons)})")
    # The largest plan that is asked for runs, and otherwise the first.
    not_asked_for = [f"!{condition}" for condition in asked_for]
    return [not_asked_for, *([condition, *not_asked_for[number:]] for number, condition in enumerate(asked_for, 1))]


def _triggers(plans: list[NamedPlan], switches: list[str]) -> dict[str, Any]:
    triggers: dict[str, Any] = {}
    if crons := dict.fromkeys(plan.schedule for plan in plans if plan.schedule):
        triggers["schedule"] = [{"cron": cron} for cron in crons]
    if plans[0].tag:
        triggers["push"] = {"tags": [plans[0].tag]}
    inputs = {
        _input_of(switch): {"description": switch, "type": "boolean", "default": switch in _switchable(plans[0])}
        for switch in switches
    }
    return triggers | {"workflow_dispatch": {"inputs": inputs} if inputs else {}}


def _history_variables(history: str) -> dict[str, str]:
    return {"HISTORY": history, **steps.GITHUB_TOKEN, **(_BUCKET_VARIABLES if kind_of(history) is Bucket else {})}


def _divide_steps(history: str, install: WorkflowStep) -> list[WorkflowStep]:
    """Shards start hours apart, and must all be balanced by the same history."""
    read = script("Read past durations", _READ_DURATIONS, _history_variables(history))
    return [steps.checkout(1), install, read, steps.upload("durations", f"{_TEMP}/durations.jsonl")]


def _measure_step(settings: Settings, plan: NamedPlan, switches: list[str], folder: str) -> WorkflowStep:
    variables = dict(steps.HF_TOKEN)
    command = f'run --plan "$PLAN" --name "$RUN" --python "$PYTHON_UNDER_TEST"{steps.settings_flag(settings)}'
    if not plan.slurm:
        variables["SHARD"] = "${{ matrix.shard }}/${{ strategy.job-total }}"
        command += ' --shard "$SHARD"'
        if not plan.time_limit_minutes:
            command += f" --time-limit {most_minutes(plan.labels)}"
    if plan.shards > 1:
        command += f' --durations "{folder}/durations.jsonl"'
    if switches:
        variables["SWITCHES"] = "".join(f"{name}={expression(f'inputs.{_input_of(name)}')}\n" for name in switches)
        command += ' --switches "$SWITCHES"'
    text = f"# Failed cells are the merge job's to judge.\nexec speedtrap {command} --exit-zero\n"
    return script("Measure", text, variables)


def _in_shared_folder(settings: Settings, work: list[WorkflowStep]) -> list[WorkflowStep]:
    shared = as_text(settings, settings.workflows.shared_folder, "workflows", key="shared_folder")
    place = {"working-directory": "${{ env.SPEEDTRAP_JOB_FOLDER }}/checkout"}
    return [
        script("Move to a folder that the nodes see", _MOVE_TO_SHARED, {"SHARED_FOLDER": shared}),
        *(step | place if "run" in step else step for step in work),
        script("Bring the results back", _MOVE_BACK) | {"if": "always() && env.SPEEDTRAP_JOB_FOLDER"},
    ]


def _measure_steps(settings: Settings, plan: NamedPlan, switches: list[str], extras: list[str]) -> list[WorkflowStep]:
    folder = _JOB_FOLDER if plan.slurm else "$RUNNER_TEMP"
    work = [steps.install(settings, [*extras, "submitit"] if plan.slurm else extras, folder)]
    work += steps.torch_if_hosted(plan.labels)
    if build := steps.build_of(settings):
        work.append(script("Build", build))
    if plan.shards > 1:
        path = "${{ env.SPEEDTRAP_JOB_FOLDER }}" if plan.slurm else _TEMP
        work.append(action("download", {"name": "durations", "path": path}))
    work.append(_measure_step(settings, plan, switches, folder))
    return [
        # A branch needs its past, to find its merge base.
        steps.checkout(expression(f"{_SCHEDULED} && 1 || 0")),
        *(_in_shared_folder(settings, work) if plan.slurm else work),
        steps.upload("shard-${{ matrix.shard }}", f"{_TEMP}/store"),
    ]


def _merge_steps(settings: Settings, plan: NamedPlan, history: str, install: WorkflowStep) -> list[WorkflowStep]:
    command = f'{_MERGE} --python "$PYTHON_UNDER_TEST"{steps.settings_flag(settings)}'
    dashboard = [] if settings.cycle.dashboard else [f"{_TEMP}/store/dashboard"]
    variables, last = _history_variables(history) | steps.HF_TOKEN, []
    if mentions_a_team(settings, plan):
        variables["GITHUB_TOKEN"] = expression(f"secrets.{TEAM_SECRET} || github.token")
        lacks_token = {"LACKS_TOKEN": expression(f"!secrets.{TEAM_SECRET}")}
        last = [script("Check that teams can be notified", _REQUIRE_TEAM_SECRET, lacks_token) | {"if": "always()"}]
    return [
        steps.checkout(0),
        install,
        *steps.torch_if_hosted(plan.labels),
        action("download", {"pattern": "shard-*", "path": f"{_TEMP}/shards"}),
        script("Merge and report", command, variables),
        steps.upload("report", f"{_TEMP}/store/reports", f"{_TEMP}/store/bisect", *dashboard),
        *last,
    ]


def _jobs(settings: Settings, name: str, switches: list[str], condition: str, suffix: str) -> dict[str, Any]:
    plan, cycle = settings.plans[name], settings.cycle
    history = as_text(settings, cycle.history, "cycle", key="history") or _DEFAULT_HISTORY
    extras = ["obstore", "boto3"] if kind_of(history) is Bucket else []
    install = steps.install(settings, extras)
    variables = {"PLAN": name, "RUN": name + "-${{ github.run_id }}", "PYTHON_UNDER_TEST": plan.python or "python3"}

    def job(title: str, minutes: float, start: dict[str, Any], job_steps: list[WorkflowStep]) -> dict[str, Any]:
        return steps.job(f"{title} {name}", plan.labels, minutes) | start | {"env": variables, "steps": job_steps}

    jobs, start = {}, {"if": condition}
    if plan.shards > 1:
        jobs[f"divide{suffix}"] = job("Divide", 60, start, _divide_steps(history, install))
        start = {"needs": f"divide{suffix}"}
    # A job that hands its shards to Slurm also waits in that queue.
    shards, limit = (1, None) if plan.slurm else (plan.shards, plan.time_limit_minutes)
    strategy = {"strategy": {"fail-fast": False, "matrix": {"shard": list(range(1, shards + 1))}}}
    measuring = _measure_steps(settings, plan, switches, extras)
    jobs[f"measure{suffix}"] = job("Measure", limit or math.inf, start | strategy, measuring)

    minutes = min(60 + cycle.confirm_minutes + cycle.bisect_minutes + (240 if cycle.build else 0), _MOST_MERGE_MINUTES)
    # A superseded run is dropped. A scheduled one keeps what it has, even if someone cancels it.
    start = {"needs": f"measure{suffix}", "if": f"always() && (!cancelled() || {_SCHEDULED}) && {condition}"}
    jobs[f"merge{suffix}"] = merge = job("Merge", minutes, start, _merge_steps(settings, plan, history, install))
    if kind_of(history) is GitBranch:
        merge["permissions"]["contents"] = "write"
    if cycle.issue:
        merge["permissions"]["issues"] = "write"
    return jobs


def plans_workflow(settings: Settings, names: list[str]) -> dict[str, Any]:
    plans = [settings.plans[name] for name in names]
    switches, conditions = _switchable(plans[-1]), _conditions(plans)
    if len({_input_of(switch).lower() for switch in switches[:_MOST_INPUTS]}) < len(switches):
        problem = f"GitHub allows {_MOST_INPUTS} switches, of distinct names. Split the plan."
        raise settings.mistake(problem, "plans", names[-1], key="configs")
    jobs: dict[str, Any] = {}
    for number, (name, condition) in enumerate(zip(names, conditions, strict=True), 1):
        suffix = f"-{number}" if number > 1 else ""
        jobs |= _jobs(settings, name, switches, " && ".join([_NOT_A_FORKS_SCHEDULE, *condition]), suffix)
    which_plan = "".join(expression(" && ".join(condition)) + "-" for condition in conditions[1:])
    # GitHub keeps one waiting run in a group and cancels the rest, so each scheduled run has a group of its own.
    group = f"speedtrap-{names[0]}-{which_plan}" + expression(f"{_SCHEDULED} && github.run_id || github.ref")
    return {
        "name": f"speedtrap {' and '.join(names)}",
        "on": _triggers(plans, switches),
        "permissions": {},
        "concurrency": {"group": group, "cancel-in-progress": "${{ github.event_name != 'schedule' }}"},
        "jobs": jobs,
    }
