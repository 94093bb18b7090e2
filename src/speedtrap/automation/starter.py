"""The first settings of a project. Its nightly plan measures the workloads that it has, or else PyTorch's suites."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import string
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path

from speedtrap.plan.workload_file import WorkloadFile

_DEEPEST = 3
_NOT_THE_PROJECTS = ("build", "dist", "node_modules", "site-packages", "test", "tests", "third_party", "vendor")
# What a folder holds if it is an environment, or another project's checkout.
_SIGNS_OF_ANOTHER = ("pyvenv.cfg", "conda-meta", ".git")
_COMPILES = re.compile(rb"torch\.compile\b|torch_compile\b|(?<!\bre)\.compile\(")
# A main guard, or a loop at the top level.
_RUNS = re.compile(rb"^(if __name__ ==|for |while |try:\s+(for|while) )", re.MULTILINE)
_SCRIPTS = """
# Scripts that call torch.compile. They really run, so first give each its arguments and a scratch output folder.
# Then add "scripts", or one such as "scripts:{first}", to a plan's suites.
"""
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


def _is_a_compiling_script(path: Path) -> bool:
    with contextlib.suppress(OSError):
        source = path.read_bytes() if path.is_file() else b""
        return bool(_COMPILES.search(source) and _RUNS.search(source)) and not _holds_a_workload(path)
    return False


def find_workload_files() -> Iterator[Path]:
    return filter(_holds_a_workload, _python_files())


def find_scripts() -> dict[str, Path]:
    """By a name for each."""
    found = filter(_is_a_compiling_script, _python_files())
    return {re.sub(r"[^A-Za-z0-9_-]+", "_", str(path.with_suffix(""))): path for path in found}


def _python_files() -> Iterator[Path]:
    """In and below the current folder. None is run."""
    for folder, subfolders, names in os.walk("."):
        go_deeper = len(Path(folder).parts) < _DEEPEST
        subfolders[:] = sorted(name for name in subfolders if go_deeper and _is_the_projects(Path(folder, name)))
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (path for path in paths if str(path).isprintable())


def _script_tables(scripts: Mapping[str, Path], folder: Path) -> str:
    place = os.path.relpath(".", folder)
    where = "" if place == "." else f"folder = {json.dumps(place, ensure_ascii=False)}\n"
    commands = {
        name: json.dumps(shlex.join(["python", str(path)]), ensure_ascii=False) for name, path in scripts.items()
    }
    tables = "\n".join(f"[scripts.{name}]\ncommand = {command}\n{where}" for name, command in commands.items())
    return _SCRIPTS.format(first=next(iter(scripts))) + tables if scripts else ""


def starter_settings(files: Sequence[Path], scripts: Mapping[str, Path], folder: Path) -> str:
    """For a file in `folder`."""
    listed = json.dumps([os.path.relpath(file, folder) for file in files], ensure_ascii=False)
    template = string.Template(resources.files("speedtrap.automation").joinpath("starter.toml").read_text("utf-8"))
    cells, shards = (_OWN_CELLS.format(files=listed), 1) if files else (_PYTORCHS_CELLS, 6)
    return template.substitute(cells=cells, shards=shards) + _script_tables(scripts, folder)
