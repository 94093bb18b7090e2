"""The packages that workloads need, so that a side given as `torch==2.9.1` can run them."""

from __future__ import annotations

import ast
import contextlib
import importlib.metadata
import json
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.selection import Selection
from speedtrap.suites import BUILT_IN_SUITES

# Installed under these names even if they are not here. Any other name is never guessed from an import.
_WELL_KNOWN = {"torch", "torchvision", "torchaudio", "timm", "transformers", "numpy"}


@dataclass
class Installed:
    """Only what came from an index: a project of the user's own may have a stranger's name there."""

    versions: dict[str, str] = field(default_factory=dict)
    package_of_module: dict[str, str] = field(default_factory=dict)


def installed_in(python: Interpreter) -> Installed:
    command = [python.path, "-I", "-B", "-c", "import json, sys; print(json.dumps(sys.path))"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode or not result.stdout.strip().endswith("]"):
        raise python.does_not_start(result.stderr)
    found = Installed()
    for package in importlib.metadata.distributions(path=json.loads(result.stdout.splitlines()[-1])):
        if (name := package.metadata["Name"]) and not package.read_text("direct_url.json"):
            name = canonicalize_name(name)
            found.versions.setdefault(name, package.version.partition("+")[0])
            for module in set(
                re.findall(r"^(\w+)(?:/__init__)?\.py,", package.read_text("RECORD") or "", re.MULTILINE)
            ):
                found.package_of_module.setdefault(module, name)
    return found


def _imports(file: Path, seen: set[Path]) -> set[str]:
    """Top-level modules, with those that the file's own neighbours import in their turn."""
    seen.add(file)
    modules: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.add(node.module.partition(".")[0])
    neighbours = {module: path for module in modules if (path := file.with_name(f"{module}.py")).is_file()}
    return (modules - neighbours.keys()).union(*(_imports(path, seen) for path in {*neighbours.values()} - seen))


def needed_by(selection: Selection, installed: Installed) -> set[str]:
    modules = {"torch"}
    for source in selection.sources:
        if source.is_file:
            modules |= _imports(Path(source.place), set())
        elif suite := BUILT_IN_SUITES.get(source.place):
            modules |= {name.partition(".")[0] for entry in suite.entries for name in entry.imports}
    # The worker brings speedtrap itself.
    found = {installed.package_of_module.get(module) for module in modules - _WELL_KNOWN - {"speedtrap"}}
    return set(filter(None, found)) | (modules & _WELL_KNOWN)
