"""Lets code that wants to call a step work with a script, whose loop cannot be called."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")
_helper = threading.local()


@contextlib.contextmanager
def where_steps_run(manager: contextlib.AbstractContextManager[_T]) -> Iterator[_T]:
    """For a profiler, which sees only the thread that started it."""
    run = getattr(_helper, "run_there", lambda action: action())
    value = run(manager.__enter__)
    try:
        yield value
    finally:
        run(lambda: manager.__exit__(None, None, None))


class AroundAStep:
    """Runs `work(step)` in another thread, up to its one call of `step`. The caller then takes the step itself."""

    def __init__(self, work: Callable[[Callable[[], None]], Any]) -> None:
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._stepped = threading.Event()
        self._result: Future[Any] = Future()
        threading.Thread(target=self._work, args=[work], daemon=True).start()
        self._serve()

    def _work(self, work: Callable[[Callable[[], None]], Any]) -> None:
        _helper.run_there = self._run_there
        _settle(self._result, lambda: work(self._step))
        self._requests.put(None)

    def _run_there(self, action: Callable[[], Any]) -> Any:
        answer: Future[Any] = Future()
        self._requests.put((action, answer))
        return answer.result()

    def _step(self) -> None:
        if self._stepped.is_set():
            raise NotImplementedError("a script's step cannot be repeated")
        self._requests.put(None)
        self._stepped.wait()

    def _serve(self) -> None:
        while request := self._requests.get():
            _settle(request[1], request[0])

    def finish(self) -> Any:
        """Once the step is taken. Returns what the work returned, or raises what it raised."""
        if not self._result.done():
            self._stepped.set()
            self._serve()
        return self._result.result()


def _settle(future: Future[Any], action: Callable[[], Any]) -> None:
    try:
        future.set_result(action())
    except Exception as error:
        future.set_exception(error)
