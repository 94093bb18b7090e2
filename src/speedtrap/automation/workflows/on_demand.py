"""The workflows that belong to no schedule: pull requests, and bisecting by hand."""

from __future__ import annotations

import os
import shlex
from typing import Any

from speedtrap.automation.workflows import steps
from speedtrap.automation.workflows.steps import as_text, script
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.groups import distinct
from speedtrap.core.scripts import SCRIPTS_SUITE
from speedtrap.plan.named import NamedPlan
from speedtrap.plan.selection import Source
from speedtrap.plan.settings import Settings

_FORK_RUNNER = "ubuntu-latest"
_COMPARE_MINUTES, _COMPARE_BUDGET_S = 360, 1800
# On GitHub's runners and on others. Each leaves half an hour of its job for the last trial and the upload.
_BISECT_MINUTES = 1440
_BISECT_BUDGET_S = "${{ runner.environment == 'github-hosted' && 19800 || 84600 }}"
_BISECT = """\
if [ -n "$PACKAGE" ]; then set -- --package "$PACKAGE"; else set -- --repo .{build}; fi
exec speedtrap bisect "$@" --type "$TYPE" --good "$GOOD" --bad "$BAD" --threshold "$THRESHOLD" \\
  --budget "$BUDGET" --logs "$RUNNER_TEMP/bisect_logs" --job-summary -- bash -c "$COMMAND"
"""


def _own_files(plan: NamedPlan) -> list[str]:
    """And its scripts."""
    own = (source for source in plan.sources if source.is_file or source.place == SCRIPTS_SUITE)
    return [str(Source(os.path.relpath(source.place), source.workload)) for source in own]


def _own_configs(plan: NamedPlan) -> list[str]:
    return [config for config in plan.configs if config not in BUILT_IN_CONFIGS]


def _main_plan(settings: Settings) -> str:
    """The one named for pull requests, or else the first that a change to the project is likeliest to affect."""
    plans = settings.plans
    likeliest = max(plans, key=lambda name: (bool(_own_files(plans[name])), bool(_own_configs(plans[name]))))
    return settings.workflows.pull_request or likeliest


def _compared(settings: Settings) -> str:
    """Unless a plan is named for it, the project's own workloads, or small ones: whole suites would take all night."""
    plan = settings.plans[name := _main_plan(settings)]
    if settings.workflows.pull_request:
        words = ["--plan", name]
    elif files := distinct(file for other in settings.plans.values() for file in _own_files(other)):
        # As one pattern, since one that was meant for a suite left out here would be refused for matching nothing.
        words = ["--plan", name, *files, *(["--select", "|".join(plan.select)] if plan.select else [])]
    else:
        options = {"--mode": plan.modes, "--dtype": plan.dtypes, "--config": _own_configs(plan)}
        words = ["smoke", *(word for flag, values in options.items() for value in values for word in (flag, value))]
    return as_text(settings, shlex.join(words), "plans")


def _compare_job(settings: Settings, from_fork: bool) -> dict[str, Any]:
    plan, build = settings.plans[_main_plan(settings)], steps.build_of(settings)
    labels = [_FORK_RUNNER] if from_fork else list(plan.labels)
    job = steps.job(f"Compare {'a fork ' if from_fork else ''}with the merge base", labels, _COMPARE_MINUTES)
    variables = {"BASE": "${{ github.event.pull_request.base.sha }}"}
    command = f'compare {_compared(settings)}{steps.settings_flag(settings)} --base "git:$merge_base"'
    if build:
        variables["BUILD"] = build
        command += ' --new git:HEAD --build "$BUILD"'
    command += f" --budget {_COMPARE_BUDGET_S} --job-summary"
    if from_fork:
        command += " --python python3 --device cpu"
    else:
        variables |= {"NUMBER": "${{ github.event.pull_request.number }}", **steps.GITHUB_TOKEN, **steps.HF_TOKEN}
        command += f' --python {shlex.quote(plan.python or "python3")} --comment "$NUMBER"'
        job["permissions"]["pull-requests"] = "write"
    return job | {
        "if": f"github.event.pull_request.head.repo.full_name {'!=' if from_fork else '=='} github.repository",
        "steps": [
            steps.checkout(0, ref="${{ github.event.pull_request.head.sha }}"),
            steps.install(settings),
            *steps.torch_if_hosted(labels),
            script("Compare", f'merge_base=$(git merge-base "$BASE" HEAD)\nexec speedtrap {command}\n', variables),
        ],
    }


def pull_request_workflow(settings: Settings) -> dict[str, Any]:
    return {
        "name": "speedtrap pull request",
        "on": {"pull_request": {}},
        "permissions": {},
        "concurrency": {"group": "speedtrap-pr-${{ github.event.pull_request.number }}", "cancel-in-progress": True},
        "jobs": {"compare": _compare_job(settings, from_fork=False), "fork": _compare_job(settings, from_fork=True)},
    }


def bisect_workflow(settings: Settings) -> dict[str, Any]:
    def text(description: str, **fields: Any) -> dict[str, Any]:
        return {"description": description, "type": "string", "required": True} | fields

    build = steps.build_of(settings)
    inputs = {
        "type": text("What to go by", type="choice", options=["performance", "functional"], default="performance"),
        "runner": text("The runner's label", default=settings.plans[_main_plan(settings)].labels[-1]),
        "command": text("The reproduction command: it exits 0 when good, or prints a figure on its last line"),
        "good": text("The good revision"),
        "bad": text("The bad revision"),
        "threshold": text("The least change that counts, in percent", type="number", default=10),
        "package": text("Search this package's versions, such as torch's, and not the commits here", required=False),
    }
    variables = {name.upper(): f"${{{{ inputs.{name} }}}}" for name in inputs if name != "runner"}
    variables |= {"BUDGET": _BISECT_BUDGET_S, **({"BUILD": build} if build else {}), **steps.HF_TOKEN}
    job = steps.job("Bisect", ["${{ inputs.runner }}"], _BISECT_MINUTES) | {
        "steps": [
            steps.checkout(0),
            steps.install(settings),
            script("Bisect", _BISECT.format(build=' --build "$BUILD"' if build else ""), variables),
            steps.upload("bisect-logs", "${{ runner.temp }}/bisect_logs"),
        ],
    }
    return {
        "name": "speedtrap bisect",
        "on": {"workflow_dispatch": {"inputs": inputs}},
        "permissions": {},
        "concurrency": {"group": "speedtrap-bisect-${{ github.run_id }}", "cancel-in-progress": False},
        "jobs": {"bisect": job},
    }
