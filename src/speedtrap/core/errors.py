"""Mistakes that the user can fix, as opposed to bugs."""

from __future__ import annotations

from collections.abc import Collection, Iterable


class UserError(Exception):
    """Bad input or set-up. The message names the cause and what to try."""


def unknown(kind: str, name: str, known: Iterable[str], hint: str = "") -> UserError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    import difflib

    by_lower = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(name.lower(), by_lower, n=1):
        advice = f"Did you mean {by_lower[close[0]]!r}?"
    elif by_lower:
        choices = sorted(by_lower.values())
        advice = f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else '.'}"
    else:
        advice = "There are none."
    return UserError(f"unknown {kind} {name!r}. {advice} {hint}".strip())


def require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, known)
