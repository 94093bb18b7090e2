"""The packages that workloads need, so that a side given as `torch==2.9.1` can run them."""

from __future__ import annotations

import re
from pathlib import Path

from speedtrap.envs.interpreter import Installation
from speedtrap.plan.selection import Selection
from speedtrap.plan.workload_file import WorkloadFile
from speedtrap.suites import BUILT_IN_SUITES

# Installed under these names even if they are not here. Any other name is never guessed from an import.
_WELL_KNOWN = {"torch", "torchvision", "torchaudio", "timm", "transformers", "numpy"}
_TOP_LEVEL_MODULE = re.compile(r"^(\w+)(?:/__init__)?\.py,", re.MULTILINE)


def _imports(file: Path, seen: set[Path]) -> set[str]:
    """Top-level modules, with those that the file's own neighbours import in their turn."""
    seen.add(file)
    modules = WorkloadFile(file).imported
    neighbours = {module: path for module in modules if (path := file.with_name(f"{module}.py")).is_file()}
    return (modules - neighbours.keys()).union(*(_imports(path, seen) for path in {*neighbours.values()} - seen))


def needed_by(selection: Selection, installed: Installation) -> set[str]:
    modules = {"torch"}
    for source in selection.sources:
        if source.is_file:
            modules |= _imports(Path(source.place), set())
        elif suite := BUILT_IN_SUITES.get(source.place):
            modules |= {name.partition(".")[0] for entry in suite.entries for name in entry.imports}
    # The worker brings speedtrap itself.
    others = modules - _WELL_KNOWN - {"speedtrap"}
    providers = {
        name
        for name, package in installed.from_index.items()
        if others.intersection(_TOP_LEVEL_MODULE.findall(package.read_text("RECORD") or ""))
    }
    return providers | (modules & _WELL_KNOWN)
