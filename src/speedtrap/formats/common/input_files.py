"""The files under the paths that a user names, those in archives included. Nothing is ever unpacked to disk."""

from __future__ import annotations

import contextlib
import functools
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from speedtrap.core.errors import UserError

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
LARGEST_FILE = 256 << 20
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_DEEPEST = 3
_MOST_MEMBERS = 500_000
# Results shrink up to about a hundredfold, and a file of zeros a thousandfold.
_MOST_GROWTH = 300
_ALWAYS_ALLOWED = 16 << 20
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)


@dataclass(frozen=True)
class InputFile:
    shown: str
    """Its path as the user would know it."""
    folders: tuple[str, ...]
    """The folders that lead to it. An archive counts as one, without its suffix."""
    name: str
    read: Callable[[], bytes]
    beside: Callable[[str], bytes | None]
    """Reads another file of the same folder, if there is one."""
    named: bool = False
    """The user gave this very file."""


class _SizeBudget:
    """What one archive, with all those inside it, may expand to."""

    def __init__(self, packed: int) -> None:
        self._bytes, self._members = _ALWAYS_ALLOWED + _MOST_GROWTH * packed, _MOST_MEMBERS

    def spend(self, size: int) -> None:
        self._bytes, self._members = self._bytes - size, self._members - 1
        if self._bytes < 0 or self._members < 0:
            raise UserError(
                f"it would expand over {_MOST_GROWTH}-fold or to over {_MOST_MEMBERS:,} files, as results never do. "
                "If you trust it, unpack it and import the folder."
            )


def _archive_stem(name: str) -> str | None:
    return next((name[: -len(suffix)] for suffix in _ARCHIVES if name.lower().endswith(suffix)), None)


def _hidden(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name in ("__MACOSX", "node_modules", "site-packages")


def _read(open_file: Callable[[], IO[bytes] | None], size: int) -> bytes:
    if size <= LARGEST_FILE:
        try:
            with open_file() or io.BytesIO() as file:
                # A size can lie, so the read is bounded too.
                if len(content := file.read(LARGEST_FILE + 1 if not size else size + 1)) <= LARGEST_FILE:
                    return content
        except _DAMAGE as error:
            raise UserError(f"it cannot be read ({getattr(error, 'strerror', None) or error}).") from None
    raise UserError(f"it is larger than {LARGEST_FILE >> 20} MiB. Split it, for example by run.")


def read_file(path: Path) -> bytes:
    return _read(lambda: path.open("rb"), path.stat().st_size if path.exists() else 0)


def _refusal(shown: str, problem: str) -> InputFile:
    def read() -> bytes:
        raise UserError(problem)

    return InputFile(shown, (), "", read, lambda _: None, named=True)


def _wanted(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or _archive_stem(name) is not None


def _members(file: IO[bytes], is_zip: bool, budget: _SizeBudget) -> dict[str, Callable[[], bytes]]:
    """All sizes are counted before any member is read, so a bomb is refused whole and at once."""
    members: dict[str, Callable[[], bytes]] = {}
    if is_zip:
        archive = zipfile.ZipFile(file)
        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            budget.spend(info.file_size if _wanted(info.filename) else 0)
            # Python bounds the output of no other method.
            if _wanted(info.filename) and info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UserError("it is compressed by another method than deflate. Unpack it and import the folder.")
            if not info.is_dir():
                # Shards' files share their names, and a zip may hold one name twice.
                name = info.filename.replace("\\", "/")
                while name in members:
                    name = f"./{name}"
                members[name] = functools.partial(_read, functools.partial(archive.open, info), info.file_size)
        return members
    tar = tarfile.open(fileobj=file)  # noqa: SIM115 (closed with `file`)
    for entry in tar:
        budget.spend(entry.size)
        if entry.isfile():
            members[entry.name] = functools.partial(_read, functools.partial(tar.extractfile, entry), entry.size)
    return members


def _beside(members: Mapping[str, Callable[[], bytes]], folder: str, name: str) -> bytes | None:
    read = members.get(folder + name)
    return read() if read else None


def _in_archive(
    archive: Path | Callable[[], bytes], shown: str, folders: tuple[str, ...], budget: _SizeBudget, depth: int
) -> Iterator[InputFile]:
    with contextlib.ExitStack() as stack:
        try:
            if depth > _DEEPEST:
                raise UserError(f"it lies inside over {_DEEPEST} archives. Unpack it and import the folder.")
            file = stack.enter_context(archive.open("rb")) if isinstance(archive, Path) else io.BytesIO(archive())
            members = _members(file, shown.lower().endswith(".zip"), budget)
        except UserError as error:
            yield _refusal(shown, str(error))
            return
        except _DAMAGE as error:
            yield _refusal(shown, f"this is not a whole archive ({str(error).splitlines()[0]}). Download it again.")
            return
        for member, read in members.items():
            *inner, name = PurePosixPath(member).parts or ("",)
            if any(map(_hidden, (*inner, name))):
                continue
            place = (*folders, *(folder for folder in inner if folder not in ("/", "..")))
            if (stem := _archive_stem(name)) is None:
                beside = functools.partial(_beside, members, member.removesuffix(name))
                yield InputFile(f"{shown}/{member}", place, name, read, beside)
            else:
                yield from _in_archive(read, f"{shown}/{member}", (*place, stem), budget, depth + 1)


def _on_disk(path: Path, named: bool) -> Iterator[InputFile]:
    def beside(name: str) -> bytes | None:
        return read_file(other) if (other := path.with_name(name)).is_file() else None

    folders = Path(os.path.abspath(path)).parent.parts[1:]  # noqa: PTH100 (a link keeps the name that the user gave it)
    if (stem := _archive_stem(path.name)) is None:
        yield InputFile(str(path), folders, path.name, functools.partial(read_file, path), beside, named)
    else:
        yield from _in_archive(path, str(path), (*folders, stem), _SizeBudget(path.stat().st_size), 1)


def find(path: Path, skip: Path | None = None) -> Iterator[InputFile]:
    """`skip` is the store, which may lie inside the folder."""
    if not path.exists():
        yield _refusal(str(path), "there is no such file or folder.")
    elif not path.is_dir():
        yield from _on_disk(path, named=True)
    else:
        errors: list[OSError] = []
        seen = {skip.resolve()} if skip else set()
        for folder, subfolders, names in os.walk(path, onerror=errors.append, followlinks=True):
            if (real := Path(folder).resolve()) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not _hidden(name))
            for name in sorted(names):
                if not _hidden(name) and Path(folder, name).is_file():
                    yield from _on_disk(Path(folder, name), named=False)
        for error in errors:
            yield _refusal(str(error.filename), f"it cannot be read ({error.strerror}).")
