"""What a user asks to have measured, on the command line or as a named plan."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from speedtrap.core.cell import DTYPES, MODES
from speedtrap.core.errors import UserError, require_known

BUILT_IN_DEVICES = ("cpu", "cuda")
_Self = TypeVar("_Self", bound="Selection")


@dataclass(frozen=True)
class Source:
    """`SUITE`, `FILE.py`, or either followed by `:NAME`."""

    place: str
    workload: str

    @classmethod
    def parse(cls, text: str) -> Source:
        file = re.fullmatch(r"(.*\.py)(?::(\w+))?", text, re.DOTALL)
        place, _, workload = (file[1], "", file[2] or "") if file else text.partition(":")
        return cls(place, workload)

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py")

    def __str__(self) -> str:
        return f"{self.place}:{self.workload}" if self.workload else self.place


@dataclass(frozen=True)
class Selection:
    """An empty field takes its default."""

    suites: tuple[str, ...] = ()
    """Suites and files, each as a `Source`."""
    command: tuple[str, ...] = ()
    """A script that is given on the command line."""
    select: tuple[str, ...] = ()
    """Regular expressions; a workload is kept if its name holds any."""
    exclude: tuple[str, ...] = ()
    configs: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    dashboard_tag: str = ""
    device: str = ""
    """A device's name, and after a colon which of them to use: `cuda:0,1`."""
    batch_size: int | None = None
    threads: int | None = None
    workers: int | None = None
    compile_cores: int | None = None
    timeout: float | None = None
    memory_cap_gb: float | None = None
    warm_compile: bool = False
    no_skip: bool = False
    time_limit_minutes: float | None = None
    """For the whole run, or for each shard."""

    def __post_init__(self) -> None:
        for name in ("modes", "dtypes"):
            object.__setattr__(self, name, tuple(word.strip().lower() for word in getattr(self, name)))
        if self.device_name.lower() in BUILT_IN_DEVICES:
            object.__setattr__(self, "device", self.device.lower())
        require_known("mode", self.modes, MODES)
        require_known("dtype", self.dtypes, (*DTYPES, "int8"))
        for name in (
            "batch_size",
            "threads",
            "workers",
            "compile_cores",
            "timeout",
            "memory_cap_gb",
            "time_limit_minutes",
        ):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e9:
                raise UserError(f"{name.replace('_', ' ')} must be above 0 and below 1e9, and is {value}.")
        for pattern in (*self.select, *self.exclude):
            try:
                re.compile(pattern)
            except re.error as error:
                raise UserError(f"{pattern!r} is not a regular expression ({error}). Write .* for any text.") from None
        if self.command and (self.dtypes or self.batch_size or len(self.modes) > 1):
            raise UserError("a script chooses its own dtype and batch size, and has one mode. Use its own options.")
        if not re.fullmatch(r"([^:]+(:\d+(,\d+)*)?)?", self.device):
            raise UserError(f"cannot read the device {self.device!r}. Write it like cpu, cuda, cuda:1 or cuda:0,1.")

    @property
    def sources(self) -> list[Source]:
        return [Source.parse(text) for text in self.suites]

    @property
    def device_name(self) -> str:
        return self.device.partition(":")[0]

    @property
    def device_indices(self) -> list[int]:
        return list(dict.fromkeys(map(int, re.findall(r"\d+", self.device.partition(":")[2]))))

    def keeps(self, workload: str) -> bool:
        def matches(patterns: tuple[str, ...]) -> bool:
            return any(re.search(pattern, workload, re.IGNORECASE) for pattern in patterns)

        return (not self.select or matches(self.select)) and not matches(self.exclude)

    def overridden_by(self: _Self, other: Selection) -> _Self:
        given = {name: value for name, value in vars(other).items() if value}
        of_suites: dict[str, Any] = (
            {"suites": (), "modes": (), "dtypes": (), "batch_size": None} if other.command else {}
        )
        return dataclasses.replace(self, **of_suites | given)

    def relative_to(self: _Self, folder: Path) -> _Self:
        placed = (folder / text if Source.parse(text).is_file else text for text in self.suites)
        return dataclasses.replace(self, suites=tuple(map(str, placed)))
