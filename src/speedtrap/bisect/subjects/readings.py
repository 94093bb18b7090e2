"""What one run said: its verdict, its figure, or its error."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass
from typing import Literal

from speedtrap.core.metrics import describe, format_bytes
from speedtrap.envs.commands import ALARMING, LONGEST_LINE

Ending = Literal["passed", "failed", "skipped", "timed out", "unbuildable"]

_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_FIGURE = re.compile(rf"(?:(?P<label>[^:=]+)[:=]\s*)?(?P<number>{_NUMBER})\s*(?P<unit>(?:[^\W\d]|[%×/])+)?")
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "usec": 1e-3, "ms": 1, "msec": 1, "min": 6e4}
_MILLISECONDS |= dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1e3)
_BYTES = {"b": 1, "bytes": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_PER_STEP = re.compile(r"/(it|iter|iteration|step|op|call|run|token|batch)$")
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
# Paths, addresses, hashes and counts differ between two occurrences of one error.
_INCIDENTAL = re.compile(r"\S*/\S*|\w*\d\w*")
_EXCEPTION_NAME = re.compile(r"(?:\w+\.)*(\w+)(?::|$)")
_LARGEST = 1e200


@dataclass(frozen=True)
class Quantity:
    value: float
    unit: str = ""
    """Times are in `ms` and sizes in `B`, however they were written."""
    worse: int = 0
    """1 if higher is worse, -1 if lower is, 0 if the unit does not say."""
    metric: str = ""
    """For a cell's figure, which is in the metric's own unit."""
    is_exact: bool = False
    """Whether every run of the revision would give it again."""

    def __str__(self) -> str:
        if self.metric:
            return describe(self.metric).format(self.value)
        if self.unit == "B":
            return format_bytes(self.value)
        value, unit = (self.value / 1e3, "s") if self.unit == "ms" and self.value >= 1e3 else (self.value, self.unit)
        number = f"{value:,.0f}" if abs(value) >= 1e3 else f"{value:.4g}"
        return number + unit if unit in ("", "x") else f"{number} {unit}"


@dataclass(frozen=True)
class TrialResult:
    ending: Ending
    figure: Quantity | None = None
    kind: str = ""
    """How it failed: an exit code, a signal, or a cell's status."""
    line: str = ""
    """The error if it failed, else the last line of output."""
    code_hash: str = ""

    def __str__(self) -> str:
        if self.ending == "passed":
            return str(self.figure or "passed")
        how = f"{self.kind}: {self.line}" if self.line else self.kind
        return f"{self.ending} ({how})" if self.kind else self.ending

    def is_same_failure(self, other: TrialResult) -> bool:
        ours, theirs = (re.findall(r"\w+", _INCIDENTAL.sub("", result.line)) for result in (self, other))
        return self.kind == other.kind and difflib.SequenceMatcher(None, ours, theirs).ratio() > 0.75

    def is_same_exception(self, other: TrialResult) -> bool:
        """Whatever its message, and whichever module it is in."""
        ours, theirs = (_EXCEPTION_NAME.match(result.line) for result in (self, other))
        return self.kind == other.kind and bool(ours and theirs and ours[1] == theirs[1])


def read_figure(line: str) -> Quantity | None:
    """A number, with or without a unit after it and a label before it."""
    if len(line) >= LONGEST_LINE or not (found := _FIGURE.fullmatch(line)):
        return None
    value, unit, label = float(found["number"].replace(",", "")), found["unit"] or "", found["label"] or ""
    # "12:30" is not 30, and "error: 7" is not a measurement.
    if abs(value) > _LARGEST or (label and not label[0].isalpha()) or ALARMING.fullmatch(label.strip()):
        return None
    for name, factors in (("ms", _MILLISECONDS), ("B", _BYTES)):
        if (cost := _PER_STEP.sub("", unit).lower()) in factors:
            return Quantity(value * factors[cost], name, 1)
    if unit in ("x", "X", "×"):
        return Quantity(value, "x", -1)
    if unit.endswith(("/s", "/sec")):
        is_scaled = unit[0] in _PREFIXES and unit[1:].upper().startswith(("B/", "FLOP"))
        return Quantity(value * _PREFIXES[unit[0]], unit[1:], -1) if is_scaled else Quantity(value, unit, -1)
    return Quantity(value, unit)
