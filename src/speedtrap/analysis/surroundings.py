"""What differed between two runs, apart from their results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from speedtrap.core.run import Run

_TORCH_REPOSITORY = "https://github.com/pytorch/pytorch"


@dataclass(frozen=True)
class Altered:
    what: str
    before: str
    after: str
    url: str = ""


def _facts(run: Run) -> dict[str, str]:
    environment, machine = run.environment, run.environment.machine
    return {
        "torch": environment.torch_version,
        "torch commit": environment.torch_commit[:12],
        "project commit": run.project.commit[:12] + " with uncommitted changes" * run.project.dirty,
        "accelerator": machine.accelerator,
        "processor": machine.cpu,
        "host": machine.host,
        "system": machine.system,
        "Python": environment.python_version,
        **environment.toolchain,
        **{f"{name} threads": str(count) for name, count in environment.threads.items()},
    }


def _lists(run: Run) -> Mapping[str, str]:
    packages = {name: version for name, version in run.environment.packages.items() if name != "torch"}
    return packages | {f"${name}": value for name, value in run.environment.variables.items()}


def altered(base: Run, new: Run) -> list[Altered]:
    """Only what both runs record. torch and the project come first."""
    before, after = _facts(base), _facts(new)
    link = f"{_TORCH_REPOSITORY}/compare/{base.environment.torch_commit}...{new.environment.torch_commit}"
    found = [
        Altered(what, value, after[what], link * (what == "torch commit"))
        for what, value in before.items()
        if value and after.get(what) not in ("", None, value)
    ]
    if (old := _lists(base)) and (now := _lists(new)):
        changed = sorted(name for name in {*old, *now} if old.get(name) != now.get(name))
        found += [Altered(name, old.get(name, "none"), now.get(name, "none")) for name in changed]
    return found
