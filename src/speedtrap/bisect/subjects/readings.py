"""What one run said: its verdict, its figure, or its error."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass
from typing import Literal

from speedtrap.core.metrics import METRICS

Ending = Literal["passed", "failed", "skipped", "timed out"]

_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_FIGURE = re.compile(rf"(?:(?P<label>[^:=]+)[:=]\s*)?(?P<number>{_NUMBER})\s*(?P<unit>(?:[^\W\d]|[%×/])+)?")
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "usec": 1e-3, "ms": 1, "msec": 1, "min": 6e4}
_MILLISECONDS |= dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1e3)
_BYTES = {"b": 1, "bytes": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_PER_STEP = re.compile(r"/(it|iter|iteration|step|op|call|run|token|batch)$")
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_EXCEPTION = re.compile(r"(?:E\s+)?([A-Za-z_][\w.]*(?:Error|Exception|Failed|Unsupported)\b(?::.*)?)")
_ALARMING = re.compile(r"error|fail|fatal|exception|abort|panic", re.IGNORECASE)
# Paths, addresses, hashes and counts differ between two occurrences of one error.
_INCIDENTAL = re.compile(r"\S*/\S*|\w*\d\w*")
_LONGEST_LINE = 300
_LARGEST = 1e200


@dataclass(frozen=True)
class Quantity:
    value: float
    unit: str = ""
    """Times are in `ms` and sizes in `B`, however they were written."""
    worse: int = 0
    """1 if higher is worse, -1 if lower is, 0 if the unit does not say."""

    def __str__(self) -> str:
        if self.unit == "B":
            return METRICS["peak_memory_bytes"].format(self.value)
        value, unit = (self.value / 1e3, "s") if self.unit == "ms" and self.value >= 1e3 else (self.value, self.unit)
        return (
            f"{value:,.0f} {unit}".strip() if abs(value) >= 1e3 else f"{value:.4g}{' ' * (unit != 'x')}{unit}".strip()
        )


@dataclass(frozen=True)
class TrialResult:
    ending: Ending
    figure: Quantity | None = None
    kind: str = ""
    """How it failed: an exit code, a signal, or a cell's status."""
    line: str = ""
    """The error if it failed, else the last line of output."""

    def __str__(self) -> str:
        if self.ending == "passed":
            return str(self.figure or "passed")
        return self.ending + (f" ({self.kind}{': ' * bool(self.line)}{self.line})" if self.kind else "")

    def is_same_failure(self, other: TrialResult) -> bool:
        ours, theirs = (re.findall(r"\w+", _INCIDENTAL.sub("", each.line)) for each in (self, other))
        return self.kind == other.kind and difflib.SequenceMatcher(None, ours, theirs).ratio() > 0.75


def _lines(output: str) -> list[str]:
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", output)
    return [line.strip()[:_LONGEST_LINE] for line in plain.splitlines() if line.strip()]


def last_line(output: str) -> str:
    return "".join(_lines(output)[-1:])


def read_figure(line: str) -> Quantity | None:
    """A number, with or without a unit after it and a label before it."""
    if len(line) >= _LONGEST_LINE or not (found := _FIGURE.fullmatch(line)):
        return None
    value, unit, label = float(found["number"].replace(",", "")), found["unit"] or "", found["label"] or ""
    # "12:30" is not 30, and "error: 7" is not a measurement.
    if abs(value) > _LARGEST or (label and not label[0].isalpha()) or _ALARMING.fullmatch(label.strip()):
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


def read_error(output: str, errors: str) -> str:
    """The line that best tells this failure from another."""
    for lines in (_lines(errors), _lines(output)):
        if exception := next(filter(None, map(_EXCEPTION.fullmatch, reversed(lines))), None):
            return exception[1]
    complaints = [line for line in _lines(errors) if "warn" not in line.lower()]
    alarms = [line for line in (*_lines(output), *complaints) if _ALARMING.search(line)]
    return "".join((alarms or complaints)[-1:])
