"""Finds the user's checkout of TorchBench."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from speedtrap.core.workload import Unavailable

VARIABLE = "TORCHBENCH_DIR"
_FOLDER_NAMES = ("torchbenchmark", "torchbench", "benchmark")
_LEVELS_UP = 3
_ADVICE = (
    "Get one with `git clone https://github.com/pytorch/benchmark`, run `python install.py MODEL...` in it "
    f"for the models that need more than torch, and set {VARIABLE} to its folder."
)


def _is_checkout(folder: Path) -> bool:
    return os.path.isdir(folder / "torchbenchmark" / "models")  # noqa: PTH112 - Path's raises on a forbidden folder.


def find() -> Path:
    if given := os.environ.get(VARIABLE):
        if not _is_checkout(folder := Path(given).expanduser().resolve()):
            raise Unavailable(f"{VARIABLE} is {given}, which is not a checkout of TorchBench. {_ADVICE}")
        return folder
    here = Path.cwd()
    candidates = [here, *(above / name for above in [here, *here.parents[:_LEVELS_UP]] for name in _FOLDER_NAMES)]
    if (installed := importlib.util.find_spec("torchbenchmark")) and installed.origin:
        candidates.append(Path(installed.origin).parents[1])
    for folder in filter(_is_checkout, candidates):
        return folder
    raise Unavailable(f"the suite torchbench needs a checkout of TorchBench, and there is none nearby. {_ADVICE}")
