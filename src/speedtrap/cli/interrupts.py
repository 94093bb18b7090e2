"""Ends a run in order when the user or a scheduler asks."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

import click

from speedtrap.report.progress import ProgressView


@contextlib.contextmanager
def interruptible(progress: ProgressView) -> Iterator[None]:
    """Ctrl-C and SIGTERM both exit with the shell's code for the signal, and say how to go on."""
    received = [signal.SIGINT.value]

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        advice = f" Finished cells are kept. For the rest: speedtrap run --resume --name {progress.run_name}"
        click.echo("\nInterrupted." + advice * bool(progress.run_name), err=True)
        raise SystemExit(128 + received[-1]) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
