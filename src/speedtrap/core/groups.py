"""Grouping and picking out distinct items, in the order in which they come."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)


def distinct(items: Iterable[_K]) -> list[_K]:
    return list(dict.fromkeys(items))


def numbered(items: Iterable[_K]) -> tuple[list[_K], list[int]]:
    """The distinct items, and each item's place among them."""
    numbers: dict[_K, int] = {}
    places = [numbers.setdefault(item, len(numbers)) for item in items]
    return list(numbers), places


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
