"""Ends that agree may have run the same files. So the bad end runs once more with its files spoilt, and must notice."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from speedtrap.bisect.trials import Trials
from speedtrap.core.errors import UserError
from speedtrap.core.text import listed
from speedtrap.envs.builds import CheckoutBuilder

# No language can run this. Deleting would not do: Python would go on to import the installed copy.
_SPOILT = b") speedtrap spoilt this file, to see whether the command reads it\n"
# A figure that moves by less than this factor may be noise.
_NOTICED = 2


def _files_in(paths: Iterable[Path]) -> Iterator[Path]:
    """Links may lead to the user's files, and without its own folder git would turn to a repository further up."""
    for path in paths:
        if path.name != ".git" and not path.is_symlink():
            yield from _files_in(list(path.iterdir())) if path.is_dir() else filter(Path.is_file, [path])


def _spoil(file: Path) -> None:
    mode = file.stat().st_mode
    # It may be a hard link into an installer's cache.
    file.unlink()
    file.write_bytes(_SPOILT)
    file.chmod(mode)


def _notices(trials: Trials, builder: CheckoutBuilder, revision: str, files: Iterable[Path]) -> bool:
    for file in files:
        if os.access(file.parent, os.W_OK):
            _spoil(file)
    reading = trials.try_spoilt(builder, revision)
    usual = [ran.reading.figure.value for ran in trials.runs if ran.revision == revision and ran.reading.figure]
    if reading.ending != "passed" or not (usual and trials.needs_figure):
        return reading.ending != "passed"
    sizes = [*map(abs, usual)]
    return not (reading.figure and min(sizes) / _NOTICED <= abs(reading.figure.value) <= max(sizes) * _NOTICED)


def check_dependence(trials: Trials, builder: CheckoutBuilder, revision: str) -> None:
    """Raises unless the command reads the checkout, and none of the files whose edits it lacks. Ruins the build."""
    assert trials.files
    trials.give_up_build(builder, revision)
    tree, *installed = builder.products(revision)
    unedited = [tree / place for place in trials.files.not_taken if (tree / place).resolve() == tree.resolve() / place]
    if unedited and _notices(trials, builder, revision, _files_in(unedited)):
        raise UserError(
            f"the ends agree, but without your uncommitted edits of {listed([*map(str, trials.files.not_taken)])}, "
            "which the command reads. To take a file's edits along, name it in the command, as in "
            "-- sh -c 'sh run.sh # helper.sh'. To search without them, run `git stash` first."
        )
    if not (changed := trials.files.changed()):
        return
    # A script that is the same at both ends may itself lead to the wrong files, so it has to start.
    spared = {tree / place for place in trials.files.shared_scripts(changed)}
    if not _notices(trials, builder, revision, (file for file in _files_in([tree, *installed]) if file not in spared)):
        raise UserError(
            "the ends agree, but the command does the same when the files of the checkout are spoilt, so it measured "
            "something else, such as your working copy. It starts at the top of each checkout: use relative paths, "
            "in the scripts that it calls too, and have --build make any program."
        )
