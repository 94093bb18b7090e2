"""The releases or nightlies of a package, as a chain, and the way from them down to commits."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from speedtrap.bisect.revisions.chain import Chain
from speedtrap.bisect.revisions.commits import Commits
from speedtrap.core.errors import UserError
from speedtrap.envs.checkouts import Repository
from speedtrap.envs.installs import ReleaseBuilder, WheelBuilder

_GIT_VERSION = re.compile(r"""^_*git_(?:version|revision)_*\s*(?::[^=]+)?=\s*["']([0-9a-f]{7,64})["']""", re.MULTILINE)
# A PyTorch nightly is built from a commit that is not on main, and whose subject names the one that is.
_NIGHTLY_SUBJECT = re.compile(r"nightly release \(([0-9a-f]{40})\)")
_KEPT = " PyTorch's keeps only about the last 60."


@dataclass
class Versions(Chain):
    builder: ReleaseBuilder
    nightlies: list[Version]
    """Those that a step can be narrowed to."""
    source: WheelBuilder | None

    noun = "version"

    @classmethod
    def between(
        cls, builder: ReleaseBuilder, good: str, bad: str, nightlies: bool, source: WheelBuilder | None
    ) -> Versions:
        """Pre-releases are in the chain only if an end is one, and yanked versions only as ends."""
        first, last = (_on_offer(builder, end) for end in (good, bad))
        if first == last:
            raise UserError(f"the good and the bad end are the same version, {first}.")
        inner = builder.environments.versions(builder.package, *sorted((first, last)))
        if first.is_devrelease and last.is_devrelease:
            # Releases come from branches of their own.
            chosen = [version for version in inner if version.is_devrelease]
        else:
            has_candidate = any(end.pre for end in (first, last))
            chosen = [version for version in inner if not version.is_devrelease and (has_candidate or not version.pre)]
        finer = [version for version in inner if version.is_devrelease and version not in chosen]
        narrows = nightlies or first.is_devrelease or last.is_devrelease
        return cls(builder, [], 0, finer if narrows else [], source)._through(first, chosen, last)

    def _through(self, good: Version, inner: list[Version], bad: Version) -> Versions:
        revisions = [str(version) for version in sorted([good, *inner, bad], reverse=good > bad)]
        return replace(self, revisions=revisions, oldest=len(revisions) - 1 if good > bad else 0)

    def suspects(self, good: int, bad: int) -> list[str]:
        return sorted(self.revisions[good : bad + 1], key=Version)[1:]

    def inside(self, good: int, bad: int) -> list[Chain]:
        first, last = Version(self.revisions[good]), Version(self.revisions[bad])
        if nightlies := [version for version in self.nightlies if min(first, last) < version < max(first, last)]:
            skipped = [*map(Version, self.revisions[good + 1 : bad])]
            return [replace(self._through(first, nightlies + skipped, last), nightlies=[])]
        if not self.source:
            return []
        repository = self.source.repository()
        ends = [self._commit_of(str(version), repository) for version in (first, last)]
        return [Commits.between(repository, self.source, *ends)]

    def caveat(self, good: int, bad: int) -> str:
        older, newer = map(Version, self.in_order(good, bad))
        has_nightlies = any(older < version < newer for version in self.nightlies)
        has_nightlies |= any(Version(revision).is_devrelease for revision in self.revisions[good + 1 : bad])
        if has_nightlies or older.is_devrelease or not self.builder.environments.indexes.added:
            return ""
        missing = f"The index has no nightly between {older} and {newer}.{_KEPT}"
        return f"{missing} All the commits in between are searched, by building them." if self.source else missing

    def title(self, revision: str) -> str:
        if not (version := Version(revision)).is_devrelease:
            return f"{self.builder.package} release"
        is_first = not any(other.is_devrelease and other < version for other in map(Version, self.revisions))
        return f"{self.builder.package} nightly" + (
            ", the oldest on the index: the change may be older" if is_first else ""
        )

    def _commit_of(self, version: str, repository: Repository) -> str:
        """The commit that its version.py names, else its tag."""
        for file in self.builder.version_files(version):
            if named := _GIT_VERSION.search(file):
                assert self.source
                commit = self.source.fetch(named[1])
                on_main = _NIGHTLY_SUBJECT.search(repository.git("log", "-1", "--format=%s", commit, "--"))
                return self.source.fetch(on_main[1]) if on_main else commit
        if tags := repository.git("tag", "--list", version, f"v{version}").split():
            return tags[0]
        raise UserError(f"{self.builder.package} {version} names no commit: it has no git_version, and no tag.")


def _on_offer(builder: ReleaseBuilder, text: str) -> Version:
    try:
        wanted = Version(Version(text).public)
    except InvalidVersion:
        raise UserError(f"unknown revision {text!r}: that is not a version. For commits, use --repo.") from None
    package, newest = builder.package, builder.environments.newest
    if found := newest(f"{package}=={wanted}"):
        return Version(found.public)
    if not (nearest := newest(f"{package}<={wanted}") or newest(package)):
        raise UserError(
            f"there is no package {package!r} on the index. Check its name, and pip's or uv's settings and login."
        )
    hint = f" For a nightly, give its index with --nightlies.{_KEPT}" if wanted.is_devrelease else ""
    raise UserError(f"unknown version of {package} {text!r}. Did you mean {nearest.public!r}?{hint}")
