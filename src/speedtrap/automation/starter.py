"""The first settings of a project. Its nightly plan measures the workloads that it has, or else PyTorch's suites."""

from __future__ import annotations

import contextlib
import json
import os
import string
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from speedtrap.plan.workload_file import WorkloadFile

_DEEPEST = 3
_NOT_THE_PROJECTS = ("build", "dist", "node_modules", "site-packages", "test", "tests", "third_party", "vendor")
# What a folder holds if it is an environment, or another project's checkout.
_SIGNS_OF_ANOTHER = ("pyvenv.cfg", "conda-meta", ".git")
_OWN_CELLS = """\
suites = {files}
configs = ["default"]  # `speedtrap list` has the others, such as "cudagraphs"
modes = ["training", "inference"]
dtypes = ["float32"]  # or "amp", "bfloat16", "float16\""""
_PYTORCHS_CELLS = """\
suites = ["torchbench", "huggingface", "timm_models"]  # `speedtrap list` has the others; or your own "models.py"
configs = ["default", "dynamic", "cudagraphs", "aot_inductor", "freezing_cudagraphs"]
modes = ["training", "inference"]
dtypes = ["amp"]"""


def _is_the_projects(folder: Path) -> bool:
    is_another = any(os.path.lexists(folder / sign) for sign in _SIGNS_OF_ANOTHER)
    return not (is_another or folder.name.startswith(".") or folder.name in _NOT_THE_PROJECTS)


def _holds_a_workload(path: Path) -> bool:
    with contextlib.suppress(OSError):
        may = path.is_file() and any(word in path.read_bytes() for word in (b"get_example_inputs", b"speedtrap"))
        return may and bool(WorkloadFile(path).apparent_names())
    return False


def find_workload_files() -> Iterator[Path]:
    """In and below the current folder. None is run."""
    for folder, subfolders, names in os.walk("."):
        go_deeper = len(Path(folder).parts) < _DEEPEST
        subfolders[:] = sorted(name for name in subfolders if go_deeper and _is_the_projects(Path(folder, name)))
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (path for path in paths if str(path).isprintable() and _holds_a_workload(path))


def starter_settings(files: Sequence[Path], folder: Path) -> str:
    """For a file in `folder`."""
    listed = json.dumps([os.path.relpath(file, folder) for file in files], ensure_ascii=False)
    template = string.Template(resources.files("speedtrap.automation").joinpath("starter.toml").read_text("utf-8"))
    if files:
        return template.substitute(cells=_OWN_CELLS.format(files=listed), shards=1)
    return template.substitute(cells=_PYTORCHS_CELLS, shards=6)
