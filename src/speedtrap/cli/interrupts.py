"""Ends a command in order when the user or a scheduler asks."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from speedtrap.report.views.progress import ProgressView
    from speedtrap.store import Store


@contextlib.contextmanager
def exiting_on_signals(last_words: Callable[[], object]) -> Iterator[None]:
    """Ctrl-C and SIGTERM both raise `KeyboardInterrupt`, and then exit with the shell's code for the signal."""
    received = [signal.SIGINT.value]

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        last_words()
        raise SystemExit(128 + received[-1]) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def showing_progress(store: Store) -> Iterator[ProgressView]:
    """Of a run. If it is interrupted, this says how to go on."""
    from speedtrap.report.views.progress import ProgressView

    def advise() -> None:
        advice = f" Finished cells are kept. For the rest: speedtrap run --resume --name {progress.run_name}"
        click.echo(f"\nInterrupted.{advice if progress.run_name else ''}", err=True)

    with ProgressView(store) as progress, exiting_on_signals(advise):
        yield progress
