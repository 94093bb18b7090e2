"""Runs a workflow as GitHub Actions would: jobs in order, and each shell step for real, in a fresh checkout.

The three actions that the workflows use are stood in for, with git and with folders.
"""

import contextlib
import fnmatch
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from projects import git

_TOKEN = re.compile(r"'(?:[^']|'')*'|[A-Za-z_][\w.-]*\(?|&&|\|\||!(?!=)")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}


def load(path):
    workflow = yaml.safe_load(path.read_text())
    # YAML 1.1 reads the key `on` as true.
    return {"on" if key is True else key: value for key, value in workflow.items()}


def evaluate(expression, context):
    """`context` is by dotted name. As on GitHub, what it lacks is null."""

    def as_python(match):
        token = match[0]
        if token.startswith("'"):
            return repr(token[1:-1].replace("''", "'"))
        return _OPERATORS.get(token) or (token if token.endswith("(") else repr(context.get(token)))

    functions = {"fromJSON": json.loads, "always": lambda: True, "cancelled": lambda: False}
    return eval(_TOKEN.sub(as_python, expression).strip(), functions)


def _text(value):
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def fill(value, context):
    if isinstance(value, dict):
        return {key: fill(each, context) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    if whole := re.fullmatch(r"\$\{\{([^}]*)\}\}", value):
        return evaluate(whole[1], context)
    return re.sub(r"\$\{\{(.*?)\}\}", lambda match: _text(evaluate(match[1], context)), value)


def _goes_ahead(item, context, all_well):
    condition = item.get("if")
    return (all_well or "always()" in (condition or "")) and (not condition or evaluate(condition, context))


def cancel(shell):
    """As GitHub's runner does: only the step's own process is signalled, and then killed."""
    for number, seconds in ((signal.SIGINT, 7.5), (signal.SIGTERM, 2.5), (signal.SIGKILL, None)):
        shell.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(seconds)


@dataclass
class Job:
    name: str
    runner: object
    minutes: int
    folder: Path
    passed: bool = True
    log: str = ""
    variables: dict = field(default_factory=dict)
    """All that any of its steps was given."""

    @property
    def summary(self):
        return (self.folder / "summary").read_text()


class Actions:
    def __init__(self, folder, project, github, variables):
        self._folder, self._project, self._numbers = folder, project, itertools.count(1)
        self._variables = variables | {name: value for name, value in github.env.items() if name != "GITHUB_TOKEN"}
        self._context = {
            "github.token": github.env["GITHUB_TOKEN"],
            "github.repository": github.env["GITHUB_REPOSITORY"],
            "github.ref": "refs/heads/main",
            "secrets.HF_TOKEN": "hf_a1b2c3d4e5f6g7h8",
        }

    def start(self, name, event, facts=None, inputs=None, lost=(), during=None):
        """Returns the jobs that ran, by name. Those named in `lost` have their runner die.

        `during` has, by a step's name, what to call with the job and the step's shell while that runs.
        """
        self._during = during or {}
        workflow = load(self._project.folder / f".github/workflows/speedtrap-{name}.yml")
        trigger, self.number = workflow["on"][event], next(self._numbers)
        self.artifacts = self._folder / f"{self.number}-artifacts"
        context = self._context | {"github.event_name": event, "github.run_id": self.number} | (facts or {})
        if event == "schedule":
            assert {"cron": context["github.event.schedule"]} in trigger
        elif event == "push":
            assert any(fnmatch.fnmatch(context["github.ref"], f"refs/tags/{tag}") for tag in trigger["tags"])
        elif event == "workflow_dispatch":
            defaults = {key: each.get("default") for key, each in trigger.get("inputs", {}).items()}
            assert (inputs or {}).keys() <= defaults.keys()
            context |= {f"inputs.{key}": value for key, value in (defaults | (inputs or {})).items()}
        jobs, passed = {}, {None: True}
        for key, job in workflow["jobs"].items():
            if _goes_ahead(job, context, passed.get(job.get("needs"))):
                shards = fill(job.get("strategy", {}).get("matrix", {}).get("shard", [""]), context)
                names = {shard: f"{key}.{shard}" if shard else key for shard in shards}
                for shard in shards:
                    own = context | {"matrix.shard": shard, "strategy.job-total": len(shards)}
                    jobs[names[shard]] = self._job(names[shard], job, job.get("env", {}), own, lost)
                passed[key] = all(jobs[names[shard]].passed for shard in shards)
        return jobs

    def _job(self, name, job, shared, context, lost):
        folder = self._folder / f"{self.number}-{name}"
        ran = Job(name, fill(job["runs-on"], context), fill(job["timeout-minutes"], context), folder, name not in lost)
        (folder / "temp").mkdir(parents=True)
        for file in ("env", "path", "summary"):
            (folder / file).touch()
        context = context | {"runner.temp": str(folder / "temp"), "runner.environment": "self-hosted"}
        for step in job["steps"] if ran.passed else ():
            remembered = dict(line.split("=", 1) for line in (folder / "env").read_text().splitlines())
            context |= {f"env.{key}": value for key, value in remembered.items()}
            if not _goes_ahead(step, context, ran.passed):
                continue
            if "run" in step:
                self._shell(ran, step, remembered | fill(shared | step.get("env", {}), context), context)
            else:
                self._action(ran, step["uses"].partition("@")[0], fill(step["with"], context), context)
        return ran

    def _shell(self, job, step, given, context):
        job.variables |= given
        variables = os.environ | self._variables | {name: _text(value) for name, value in given.items()}
        variables |= {
            "PATH": os.pathsep.join([*(job.folder / "path").read_text().splitlines(), variables["PATH"]]),
            "RUNNER_TEMP": context["runner.temp"],
            "GITHUB_ENV": str(job.folder / "env"),
            "GITHUB_PATH": str(job.folder / "path"),
            "GITHUB_STEP_SUMMARY": str(job.folder / "summary"),
            "GITHUB_EVENT_NAME": context["github.event_name"],
            "GITHUB_REF_NAME": context["github.ref"].split("/", 2)[2],
        }
        # From a file, as GitHub does: with -c, bash would hand its process over to the last command.
        (script := job.folder / "step.sh").write_text(step["run"])
        place = job.folder / "work" / fill(step.get("working-directory", "."), context)
        with (
            (job.folder / "log").open("w+") as log,
            subprocess.Popen(["bash", "-e", script], cwd=place, env=variables, stdout=log, stderr=log) as shell,
        ):
            if step["name"] in self._during:
                self._during[step["name"]](job, shell)
            job.passed &= shell.wait() == 0
            log.seek(0)
            job.log += log.read()

    def _action(self, job, action, inputs, context):
        if action == "actions/checkout":
            depth = [f"--depth={inputs['fetch-depth']}"] if inputs["fetch-depth"] else []
            git(job.folder, "clone", *depth, self._project.remote.as_uri(), "work")
            if (wanted := inputs.get("ref", context["github.ref"])) != "refs/heads/main":
                git(job.folder / "work", "checkout", "--detach", wanted)
        elif action == "actions/upload-artifact":
            target = self.artifacts / inputs["name"]
            for path in filter(Path.exists, paths := [*map(Path, inputs["path"].splitlines())]):
                target.mkdir(parents=True, exist_ok=True)
                if path.is_file():
                    shutil.copy(path, target)
                else:
                    inside = target / path.name if len(paths) > 1 else target
                    shutil.copytree(path, inside, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        else:
            assert action == "actions/download-artifact"
            found = list(self.artifacts.glob(inputs.get("name") or inputs["pattern"]))
            job.passed &= bool(found) or "pattern" in inputs
            for artifact in found:
                # A single one is not given a folder of its own.
                shutil.copytree(artifact, Path(inputs["path"], artifact.name * (len(found) > 1)), dirs_exist_ok=True)
