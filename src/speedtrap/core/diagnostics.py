"""What a cell records so that it can be explained later. Its places hold no source, and no absolute path."""

from __future__ import annotations

import base64
import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

DYNAMO, AOT_AUTOGRAD, INDUCTOR, AUTOTUNING = "Dynamo", "AOTAutograd", "Inductor", "autotuning"
KERNEL_COMPILER, BACKEND = "the C++ or Triton compiler", "the backend"
"""The phases of a compile. The last is what a backend does outside AOTAutograd and Inductor."""
OUTSIDE_KERNELS, OTHER_KERNELS = "(outside named kernels)", "(other kernels)"
WRAPPER = "(wrapper)"
"""The generated code that allocates buffers and calls the kernels."""
ALL_CODE_FILE = "kernels.json"
"""In a cell's folder under `explain/`: each kernel's source, by name."""
_MOST_UNPACKED_BYTES = 1 << 22


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def short_path(file: str) -> str:
    """Without the folders of this machine."""
    _, is_installed, inside = str(Path(file).absolute()).rpartition("-packages/")
    return inside if is_installed else from_here(file)


def from_here(file: str) -> str:
    """Relative to the current folder, unless it lies outside, or the way there could name somebody's home."""
    path, here = Path(file).absolute(), Path.cwd()
    is_above_homes = here.parent == here or here.name.lower() in ("home", "homes", "users")
    return str(path.relative_to(here)) if here in path.parents and not is_above_homes else path.name


def without_folders(message: str) -> str:
    return re.sub(r"(?<![\w:/.])/(?:[\w.+@-]+/)+", "", message)


def kernel_name(text: str) -> str:
    """Inductor numbers its kernels in order, so one new kernel would rename all that follow."""
    return re.sub(r"(_fused\w*?)_\d+\b", r"\1", text)


@dataclass(frozen=True)
class GraphBreak:
    place: Place
    reason: str
    hint: str = ""
    skips_function: bool = False
    """Dynamo could not resume after it, and left the whole function to eager."""


@dataclass(frozen=True)
class Recompile:
    place: Place
    """Where the guarded value is used if torch says, or else where the function starts."""
    guard: str
    """The first that failed, of those that differ only in their numbers."""
    count: int = 1


class KernelCode(NamedTuple):
    """All the generated kernels of one name."""

    digest: str
    copies: int
    source: str
    """Empty if there was no room for it."""


@dataclass
class Diagnostics:
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    phases_s: dict[str, float] = field(default_factory=dict)
    passes_s: dict[str, float] = field(default_factory=dict)
    """The longest parts of the phases, by torch's names for them, each without the parts inside it."""
    cache_misses: dict[str, int] | None = None
    """In the warm compile, if there was one: how often each cache was missed or bypassed, and why."""
    kernels_ms: dict[str, float] = field(default_factory=dict)
    eager_kernels_ms: dict[str, float] = field(default_factory=dict)
    """Both of one profiled step, longest first."""
    settings: dict[str, str] = field(default_factory=dict)
    """The compiler's that were not at their defaults."""
    packed_code: str = ""
    modules: list[str] = field(default_factory=list)
    """The top-level ones that it loaded. Only in a live comparison, since they would double a run's size."""
    not_measured: dict[str, str] = field(default_factory=dict)
    """Why, by what is absent."""

    @property
    def code(self) -> dict[str, KernelCode]:
        """By name. Empty if it is damaged."""
        try:
            text = zlib.decompressobj().decompress(base64.b85decode(self.packed_code), _MOST_UNPACKED_BYTES)
            return {name: KernelCode(str(a), int(b), str(c)) for name, (a, b, c) in json.loads(text).items()}
        except (ValueError, TypeError, AttributeError, zlib.error):
            return {}


def pack_code(code: dict[str, KernelCode]) -> str:
    return base64.b85encode(zlib.compress(json.dumps(code, separators=(",", ":")).encode(), 9)).decode()
