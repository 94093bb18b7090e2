"""The tables of the settings: named plans and scripts, `report`, `cycle` and `workflows`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from speedtrap.core.cell import MODES
from speedtrap.core.errors import UserError, require_known
from speedtrap.core.scripts import is_python
from speedtrap.plan.runners import MOST_SHARDS
from speedtrap.plan.schedule import check_cron
from speedtrap.plan.selection import Selection


def _require_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UserError(f"{name} must be from {least:g} to {most:g}, and is {value}.")


@dataclass(frozen=True)
class Slurm:
    """What each shard's job asks for. An empty field is left to the cluster."""

    partition: str = ""
    gpus: int | None = None
    cpus: int | None = None
    memory_gb: float | None = None
    options: dict[str, str | int | bool] = field(default_factory=dict)
    """Other options of sbatch, by their long names."""

    def __post_init__(self) -> None:
        _require_range("gpus", self.gpus, 0, 1024)
        _require_range("cpus", self.cpus, 1, 65536)
        _require_range("memory_gb", self.memory_gb, 0.1, 1e6)


@dataclass(frozen=True)
class NamedPlan(Selection):
    """A selection, with when and where it is measured."""

    python: str = ""
    schedule: str = ""
    runner: str | tuple[str, ...] = "self-hosted"
    """The labels of a GitHub runner."""
    shards: int = 1
    owners: tuple[str, ...] = ()
    tag: str = ""
    """Pushing a git tag that matches this pattern starts it on GitHub."""
    slurm: Slurm | None = None
    extends: str = ""
    """The plan that gives every key that this one leaves out, except `schedule` and `tag`."""
    extra_configs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_range("shards", self.shards, 1, MOST_SHARDS)
        if self.schedule:
            check_cron(self.schedule)
            object.__setattr__(self, "schedule", " ".join(self.schedule.split()))
        if not self.labels or not all(map(str.strip, self.labels)):
            raise UserError('a runner needs a label, such as "self-hosted".')

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.runner,) if isinstance(self.runner, str) else self.runner

    def covers(self, other: NamedPlan) -> bool:
        """Whether it measures all that the other does, and in the same way."""
        alike = [known.name for known in fields(Selection) if known.name not in ("configs", "time_limit_minutes")]
        has_configs = set(self.configs) >= set(other.configs) if other.configs else not self.configs
        return has_configs and all(getattr(self, name) == getattr(other, name) for name in [*alike, "python"])


@dataclass(frozen=True)
class NamedScript:
    command: str | tuple[str, ...] = ""
    """A line that is split as a shell would, or its words."""
    folder: str = "."
    """Where it runs, from the settings' own folder."""
    mode: str = ""

    def __post_init__(self) -> None:
        require_known("mode", [self.mode] if self.mode else [], MODES)
        if self.words and is_python(self.words[0]) and "/" in self.words[0]:
            raise UserError("begin the command with plain `python`. A plan's `python` chooses the environment.")
        if operator := next((word for word in self.words if word in ("&&", "||", "|", ";", ">", ">>", "<")), None):
            raise UserError(f"no shell runs the command, so {operator} has no meaning. Put it in a shell script.")

    @property
    def words(self) -> Sequence[str]:
        return shlex.split(self.command) if isinstance(self.command, str) else self.command


@dataclass(frozen=True)
class WarningLimits:
    """The fixed lines past which a figure gets a warning in a report."""

    least_speedup: float = 0.95
    most_compile_s: float = 120
    least_compression: float = 0.9
    configs: tuple[str, ...] = ()
    """Those that warnings apply to. Empty for all that have a compiler behind them."""

    def apply_to(self, config: str) -> bool:
        return config in self.configs if self.configs else config not in ("eager", "aot_eager")


@dataclass(frozen=True)
class CycleSettings:
    history: str = ""
    """The shared store: a directory, a bucket or a git branch."""
    issue: int | None = None
    """The GitHub issue that gets each report as a comment."""
    dashboard: str = ""
    """The folder that the static site is written to; by default `dashboard` in the store."""
    confirm_minutes: float = 30
    bisect_minutes: float = 0
    update: str = ""
    """The shell command that fetches the day's code or packages on a plain machine."""
    build: str = ""
    """The shell command that builds a checkout of the project."""

    def __post_init__(self) -> None:
        _require_range("issue", self.issue, 1, 1e12)
        _require_range("confirm_minutes", self.confirm_minutes, 0, 600)
        _require_range("bisect_minutes", self.bisect_minutes, 0, 720)


@dataclass(frozen=True)
class WorkflowSettings:
    install: str = ""
    """What pip installs speedtrap from."""
    pull_request: str = ""
    """The plan that pull requests are compared on."""
    shared_folder: str = ""
    """Where a Slurm plan's job works, which the nodes must see; by default the runner's home."""

    def __post_init__(self) -> None:
        if self.shared_folder and not self.shared_folder.startswith("/"):
            raise UserError('shared_folder must be an absolute path, such as "/scratch/compilers".')
