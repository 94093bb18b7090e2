"""A suite lists workloads as plain data, so that planning needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from speedtrap.core.cell import MODES, Cell
from speedtrap.core.workload import Tolerance

SCRIPT = "<script>"


@dataclass(frozen=True)
class Skip:
    """Cells not to run, and why. An empty field matches everything."""

    reason: str
    devices: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    configs: tuple[str, ...] = ()

    def matches(self, cell: Cell) -> bool:
        pairs = (
            (cell.device, self.devices),
            (cell.mode, self.modes),
            (cell.dtype, self.dtypes),
            (cell.config, self.configs),
        )
        return all(not allowed or value in allowed for value, allowed in pairs)


@dataclass(frozen=True)
class Entry:
    """One workload of a suite."""

    name: str
    builder: str
    """`module:function` or `/path/file.py:name`, called as `function(context, **arguments)` to give a `Workload`.

    For a script, `/its/folder:<script>`.
    """
    arguments: dict[str, Any] = field(default_factory=dict)
    """Anything that JSON can hold."""
    version: str = "1"
    """Change it when the builder's work changes: that starts a new series."""
    batch_size: int | None = None
    cpu_batch_size: int | None = None
    batch_size_reason: str = ""
    tolerance: Tolerance | None = None
    skips: tuple[Skip, ...] = ()
    modes: tuple[str, ...] = MODES
    """Other modes are not planned."""
    dtypes: tuple[str, ...] = ()
    """If given, the workload is planned in each of these and in no other."""
    configs: tuple[str, ...] = ("default",)
    """The configs to run when none is asked for."""
    devices: tuple[str, ...] = ()
    """If given, it is planned on other devices only when asked for by name."""
    imports: tuple[str, ...] = ()
    """Slow imports, to pay once for the whole run."""
    setup_check: str = ""
    """`module:function` that raises `Unavailable` if a library or checkout is absent. That stops a run at its start."""

    @property
    def command(self) -> list[str]:
        """Empty unless it is a script."""
        return list(self.arguments["command"]) if self.builder.endswith(f":{SCRIPT}") else []

    @property
    def path(self) -> Path | None:
        """The user's file, or the folder that a script runs in."""
        place = self.builder.rpartition(":")[0]
        return Path(place) if self.command or place.endswith(".py") else None

    @property
    def folder(self) -> Path | None:
        return self.path.parent if self.path and not self.command else self.path

    def moved_to(self, path: Path) -> Entry:
        return replace(self, builder=f"{path}:{self.builder.rpartition(':')[2]}")

    def batch_size_on(self, device: str) -> int | None:
        return (self.cpu_batch_size if device == "cpu" else None) or self.batch_size


@dataclass(frozen=True)
class Suite:
    name: str
    description: str
    entries: Sequence[Entry]
    other: Callable[[str], Entry] | None = None
    """Makes an entry for a name that is not listed, such as any timm model."""
