"""Small turns of phrase, and users' text made safe to print."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FIELD_NAME = re.compile(r"[a-z]+\d{0,2}(_[a-z]+\d{0,2})*")


def printable(text: str) -> str:
    """Without the control characters by which a log could command the terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


def ends_of(text: str, length: int) -> str:
    """Of a long log, this much of its start and of its end."""
    return text if len(text) <= 2 * length else f"{text[:length]}\n[... cut ...]\n{text[-length:]}"


def map_text(content: _T, change: Callable[[str], str], fields: Collection[str] | None = None) -> _T:
    """A copy of any nesting of lists, dictionaries and dataclasses, with all its texts changed or those in `fields`."""

    def mapped_key(key: Any, is_chosen: bool) -> Any:
        """One that is not spelt as our fields are is a user's text, such as the reason for a graph break."""
        return mapped(key, is_chosen and not _FIELD_NAME.fullmatch(str(key)))

    def mapped(item: Any, is_chosen: bool) -> Any:
        if type(item) is str:
            return change(item) if is_chosen else item
        if type(item) in (list, tuple):
            return type(item)(mapped(inner, is_chosen) for inner in item)
        if isinstance(item, tuple) and hasattr(item, "_asdict"):
            return type(item)(*mapped(item._asdict(), is_chosen).values())
        if isinstance(item, dict):
            return {
                mapped_key(key, is_chosen): mapped(value, is_chosen or key in (fields or ()))
                for key, value in item.items()
            }
        if dataclasses.is_dataclass(item):
            vars(item := copy.copy(item)).update(mapped(vars(item), is_chosen))
        return item

    result: _T = mapped(content, fields is None)
    return result


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s" if minutes else f"{rest} s"


def format_ratio(ratio: float, precise: bool = False) -> str:
    """New over old: a percentage while that is easy to read, then a factor.

    `precise` keeps one more digit, for a ratio that was measured with an interval.
    """
    if ratio >= 2 or 0 < ratio <= 0.5:
        factor = max(ratio, 1 / ratio)
        decimals = 2 if precise else 1 if factor < 10 else 0
        return f"{factor:,.{decimals}f}x {'higher' if ratio > 1 else 'lower'}"
    if precise or abs(ratio - 1) < 0.1:
        # Adding zero turns -0.0 into 0.0.
        return f"{round(ratio - 1, 3) + 0:+.1%}"
    return f"{ratio - 1:+.0%}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 or noun.endswith('series') else 's'}"


def tally(counts: Mapping[Any, int]) -> str:
    """`3 pass, 1 crash`, without what has none."""
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def commas(parts: Iterable[str]) -> str:
    """Of those that are not empty."""
    return ", ".join(filter(None, parts))


def listed(words: Sequence[str], most: int = 3) -> str:
    """`a, b and c`, or `a, b and 5 more`."""
    shown = list(words) if len(words) <= most else [*words[: most - 1], f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
