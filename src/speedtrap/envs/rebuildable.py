"""What differed between two runs and can be built again: what `bisect --finding` searches, and when it is advised."""

from __future__ import annotations

import re
from collections.abc import Sequence

from speedtrap.core.environment import TORCH_COMMIT, Environment, EnvironmentChange, diff
from speedtrap.core.run import Run
from speedtrap.envs.torch_requirements import name_of

_COMES_WITH_TORCH = re.compile(r"torchvision|torchaudio|(pytorch-)?triton.*|nvidia-.*|cuda(-.*)?|hip")


def rebuildable_changes(base: Run, new: Run, has_torch_source: bool = False) -> list[EnvironmentChange]:
    """The project's commit, torch and other packages. torch comes once: as two versions if it can, else as commits."""
    if base.imported or new.imported:
        return []
    changes = [change for change in new.changes_since(base) if change.can_bisect]
    found = [change for change in changes if change.kind == "project"] + release_changes(
        base.environment, new.environment
    )
    if has_torch_source and not any(change.kind == "torch" for change in found):
        found += [change for change in changes if change.name == TORCH_COMMIT]
    return found


def release_changes(before: Environment, after: Environment) -> list[EnvironmentChange]:
    """torch first. Not builds from source, which no index has, nor two variants of one release."""
    # An index knows torch by its package's version, which may lack the variant that torch itself reports.
    return [
        change
        for change in diff(Environment(packages=before.packages), Environment(packages=after.packages))
        if change.can_bisect and "" != _release(change.before) != _release(change.after) != ""
    ]


def _release(version: str) -> str:
    return "" if "+git" in version else version.partition("+")[0]


def revisions_of(run: Run) -> dict[tuple[str, str], str]:
    """One run's side of `rebuildable_changes`, by the option of `bisect` that searches each. The cheapest first."""
    packages = sorted(run.environment.packages.items(), key=lambda package: package[0] != "torch")
    found = {("--repo", "."): run.project.commit} | {("--package", name): _release(each) for name, each in packages}
    return {} if run.imported else {option: revision for option, revision in found.items() if revision}


def comes_with_torch(change: EnvironmentChange, among: Sequence[EnvironmentChange]) -> bool:
    """Whether it follows from a change of torch among these, so that installing that torch brings it along."""
    follows = change.name == TORCH_COMMIT or _COMES_WITH_TORCH.fullmatch(name_of(change.name))
    return bool(follows) and any(other.kind == "torch" and other != change for other in among)
