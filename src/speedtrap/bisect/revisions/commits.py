"""The commits of a git repository, as a chain.

It follows first parents, and enters a merged branch only once the merge is to blame. So a commit is always compared
with its own parent, and what else an old branch lacks cannot mislead.
"""

from __future__ import annotations

from dataclasses import dataclass

from speedtrap.bisect.revisions.chain import Chain
from speedtrap.core.errors import UserError
from speedtrap.core.secrets import without_secrets
from speedtrap.envs.builds import Builder
from speedtrap.envs.checkouts import Repository, short
from speedtrap.system.git import GitError

_TITLE = "--format=%s (%an, %cs)"


@dataclass
class Commits(Chain):
    repository: Repository

    noun = "commit"

    @classmethod
    def between(cls, repository: Repository, builder: Builder, good: str, bad: str) -> Commits:
        """If neither end descends from the other, the chain goes back from the good one to where they forked."""
        good, bad = repository.resolve(good), repository.resolve(bad)
        if good == bad:
            raise UserError(f"the good and the bad end are the same commit, {short(good)}.")
        if not (fork := _fork(repository, good, bad)):
            advice = " This clone is shallow: run `git fetch --unshallow` there." if repository.shallow else ""
            raise UserError(f"{short(good)} and {short(bad)} have no history in common.{advice}")
        back, forward = _path(repository, fork, good), _path(repository, fork, bad)
        return cls(builder, [*back, fork, *reversed(forward)], len(back), repository)

    def suspects(self, good: int, bad: int) -> list[str]:
        ends = f"{self.revisions[good]}...{self.revisions[bad]}"
        return self.repository.git("rev-list", "--reverse", "--topo-order", ends, "--").split()

    def inside(self, good: int, bad: int) -> list[Chain]:
        if bad - good > 1:
            return []
        older, newer = self.in_order(good, bad)
        branches: list[Chain] = []
        for tip in self.repository.git("rev-parse", f"{newer}^@").split():
            if tip != older and (fork := _fork(self.repository, older, tip)) not in ("", tip):
                ends = (tip, fork) if bad <= self.oldest else (fork, tip)
                branches.append(Commits.between(self.repository, self.builder, *ends))
        return branches

    def title(self, revision: str) -> str:
        return without_secrets(self.repository.git("log", "-1", "--no-show-signature", _TITLE, revision, "--"))


def _fork(repository: Repository, one: str, other: str) -> str:
    try:
        return repository.git("merge-base", one, other)
    except GitError:
        return ""


def _path(repository: Repository, ancestor: str, commit: str) -> list[str]:
    """From the commit back to just after its ancestor, by the first parent wherever that leads there."""
    if commit == ancestor:
        return []
    listed = repository.git("rev-list", "--ancestry-path", "--parents", f"{ancestor}..{commit}", "--")
    parents = {child: rest for child, *rest in map(str.split, listed.splitlines())}
    path = []
    while commit != ancestor:
        path.append(commit)
        commit = next(parent for parent in parents[commit] if parent == ancestor or parent in parents)
    return path
