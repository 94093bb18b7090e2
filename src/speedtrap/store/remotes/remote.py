"""What every kind of remote offers: files, by their paths from a store's root."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from speedtrap.core.errors import UserError
from speedtrap.core.text import printable
from speedtrap.store.files import REMOVALS

SHARED_FOLDERS = ("runs", "originals", "decisions", REMOVALS)


@dataclass
class Transfer:
    target: str
    files: int
    bytes: int
    runs: set[str]
    conflicts: dict[str, str]
    """Names that stand for one run here and another there, with how those differ if there is more to say."""
    removed: int = 0
    """How many files the target deleted, because they had been removed."""
    kept: list[str] = field(default_factory=list)
    """What the source has removed and the target keeps, since its copy is whole or is another run."""

    def refuse_conflicts(self) -> None:
        if self.conflicts:
            details = "".join(f" In {name}, {how}." for name, how in self.conflicts.items() if how)
            raise UserError(
                printable(
                    f"not copied, since {self.target} has another run of the same name: {', '.join(self.conflicts)}."
                    f"{details} To keep both, rename its folder under runs/ in one store. "
                    "To drop one, use `speedtrap store remove RUN` where it is."
                )
            )


class Remote(ABC):
    key_variables: tuple[str, ...] = ()
    """The environment variables that let a process write to it."""

    def __init__(self, address: str, store_path: Path = Path(), endpoint: str = "") -> None:
        """`store_path` is the local store, in which a remote may keep a cache."""
        self.address = address

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of every file in the shared folders."""

    @abstractmethod
    def get(self, key: str) -> bytes | None: ...

    @abstractmethod
    def put(self, key: str, content: bytes, replace: bool = True) -> None:
        """Without `replace` it leaves alone a file that is there, even one that arrives in the same instant."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def exchange(self, copy: Callable[[], Transfer], writes: bool) -> Transfer:
        """Calls `copy`, with whatever this remote needs before and after. It may call it more than once."""
        return copy()
