"""Decides which cells of a pool run when: compiles side by side on cores of their own, and each timing alone.

Cells go in waves. One that has compiled waits, and the next takes its cores, while memory lasts. Once none is left
running, those that wait are timed, a workload's configs in turns with each other. Then the next wave starts.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from speedtrap.core import jobs
from speedtrap.runner import resources
from speedtrap.runner.process import Host, Stopped

Cores = tuple[int, ...]

_POLL_S = 0.2
# A wave ends with cores idle, so it should be long; but nothing of it is stored before its end.
_CELLS_FOR_EACH_SLOT, _FEWEST_IN_A_WAVE = 3, 12
# What a running cell may yet take, until a larger one has been seen.
_LEAST_RESERVE_BYTES = 1 << 30


@dataclass(eq=False)
class Task:
    run: Callable[[Ticket], None]
    needs_machine: bool = False
    """From start to end."""
    after: Task | None = None
    """The first config of its workload, which computes the references."""
    is_ahead: bool = False
    """It has its references, or has ended."""


@dataclass(eq=False)
class Ticket(Host):
    """A live cell's place. Its own thread asks, and the scheduler's answers."""

    scheduler: Scheduler
    task: Task
    slots: list[Cores]
    first_cores: Cores
    wants: jobs.Ask | None = None
    answer: Future[object] = field(default_factory=Future)
    gathered: object = None
    """What it is told once its turn comes again."""
    holds_device: bool = False
    memory_bytes: int = 0
    waited_s: float = 0
    had_company: bool = False
    was_crowded_out: bool = False
    on_expect: Callable[[float], None] = lambda _: None

    @property
    def workload(self) -> Task:
        return self.task.after or self.task

    def serve(self, ask: jobs.Ask, suspend: Callable[[], None]) -> object:
        if isinstance(ask, jobs.Expect):
            self.on_expect(ask.seconds)
            return None
        start = time.monotonic()
        suspend()
        answer = self.scheduler.post(self, ask).result()
        self.waited_s += time.monotonic() - start
        return answer

    def room_for(self, memory_bytes: int) -> int | None:
        self.memory_bytes = memory_bytes
        others = sum(other.memory_bytes for other in self.scheduler.tickets if other is not self)
        return self.scheduler.memory_bytes - others if others else None

    def crowded_out(self) -> None:
        self.was_crowded_out = True


class Scheduler:
    def __init__(self, slots: Sequence[Cores], memory_bytes: int, stop: threading.Event) -> None:
        """Without slots, cells run one at a time on all cores."""
        self._slots, self.memory_bytes, self._stop = list(slots) or [()], memory_bytes, stop
        self.most_cells = max(_CELLS_FOR_EACH_SLOT * len(slots), _FEWEST_IN_A_WAVE) if slots else 1
        self.tickets: list[Ticket] = []
        self._waiting: list[Task] = []
        self._timed: list[Ticket] = []
        """Those that have the machine, and take turns on it."""
        self._is_timing = False
        self._wave_started = time.monotonic()
        self._device_free_bytes = self._most_device_free_bytes = 0
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def run(self, workloads: Iterator[list[Task]], deadline: float | None) -> None:
        """Takes a workload's tasks only when it can start one, since other pools draw on the same."""
        self._workloads, self._deadline = workloads, deadline
        with ThreadPoolExecutor(self.most_cells) as self._threads, self._changed:
            try:
                while not self._stop.is_set():
                    self._dispatch()
                    if not self.tickets:
                        return
                    self._changed.wait(_POLL_S)
                    if self._error:
                        raise self._error
            except BaseException:
                self._stop.set()
                raise
            finally:
                for ticket in self.tickets:
                    if ticket.wants:
                        ticket.answer.set_exception(Stopped())

    def post(self, ticket: Ticket, ask: jobs.Ask) -> Future[object]:
        with self._changed:
            if self._stop.is_set():
                raise Stopped
            ticket.wants, ticket.answer, ticket.holds_device = ask, Future(), False
            if isinstance(ask, jobs.WantDevice):
                self._device_free_bytes = ask.free_bytes
                self._most_device_free_bytes = max(self._most_device_free_bytes, ask.free_bytes)
            elif not isinstance(ask, jobs.Gather):
                # It has first call on the cores that it had, unless it is done with them.
                ticket.slots = ticket.slots[:1] if isinstance(ask, jobs.WantCores) else []
                ticket.task.is_ahead |= ask != jobs.WantCores(to_compile=False)
                self._timed = [other for other in self._timed if other is not ticket]
            self._changed.notify()
            return ticket.answer

    def run_again_alone(self, ticket: Ticket) -> None:
        """Its failure may have been the others' doing. Fewer are let in from now on."""
        with self._changed:
            self.most_cells = max(min(self.most_cells, len(self.tickets)) * 2 // 3, 1)
            self._waiting.insert(0, Task(ticket.task.run, needs_machine=True, after=ticket.workload))

    def _run_task(self, ticket: Ticket) -> None:
        try:
            ticket.task.run(ticket)
        except Stopped:
            pass
        except BaseException as error:
            self._error = error
        with self._changed:
            ticket.task.is_ahead = True
            self.tickets = [other for other in self.tickets if other is not ticket]
            self._timed = [other for other in self._timed if other is not ticket]
            self._changed.notify()

    @staticmethod
    def _answer(ticket: Ticket, answer: object) -> None:
        ticket.wants = None
        ticket.answer.set_result(answer)

    def _wanting(self, kind: type) -> list[Ticket]:
        return [ticket for ticket in self.tickets if isinstance(ticket.wants, kind)]

    def _dispatch(self) -> None:
        if self._timed:
            self._pass_the_turn()
            return
        if not (self._is_timing and self._wanting(jobs.WantMachine)):
            if self._is_timing:
                self._is_timing, self._wave_started = False, time.monotonic()
            self._share_out()
        if self.tickets and len(waiting := self._wanting(jobs.WantMachine)) + self._resting() == len(self.tickets):
            self._is_timing, together = True, jobs.WantMachine(shares_eager=True)
            first, *others = waiting
            alike = [other for other in others if other.workload is first.workload and other.wants == together]
            self._timed = [first, *(alike if first.wants == together else ())]
            self._pass_the_turn()

    def _resting(self) -> int:
        """Those that have been timed, and go on once the rest of their wave has."""
        return len(self._wanting(jobs.WantCores)) if self._is_timing else 0

    def _pass_the_turn(self) -> None:
        if any(not ticket.wants for ticket in self._timed):
            return
        if not any(ticket.gathered or isinstance(ticket.wants, jobs.WantMachine) for ticket in self._timed):
            values = [ticket.wants.value for ticket in self._timed if isinstance(ticket.wants, jobs.Gather)]
            for place, ticket in enumerate(self._timed):
                ticket.gathered = place, values
        ticket = next(one for one in self._timed if one.gathered or isinstance(one.wants, jobs.WantMachine))
        answer, ticket.gathered = ticket.gathered, None
        self._answer(ticket, answer)

    def _free_slots(self) -> list[Cores]:
        taken = {slot for ticket in self.tickets for slot in ticket.slots}
        return [slot for slot in self._slots if slot not in taken]

    def _share_out(self) -> None:
        for ticket in self._wanting(jobs.WantDevice):
            holds = isinstance(ticket.wants, jobs.WantDevice) and ticket.wants.holds
            if not (holds and any(other.holds_device for other in self.tickets)):
                ticket.holds_device = holds
                self._answer(ticket, None)
        for ticket in self._wanting(jobs.WantCores):
            if not ticket.slots and (free := self._free_slots()):
                ticket.slots = [resources.idlest(free)]
        while (free := self._free_slots()) and (task := self._next_task()):
            self._start(task, resources.idlest(free))
        for ticket in self._wanting(jobs.WantCores):
            if ticket.slots:
                is_only_one = len(free := self._free_slots()) == len(self._slots) - 1
                takes_all = is_only_one and ticket.wants == jobs.WantCores(to_compile=False)
                ticket.slots += free if takes_all else []
                self._answer(ticket, () if takes_all else ticket.slots[0])

    def _has_room(self) -> bool:
        if not self.tickets:
            return True
        if len(self.tickets) >= self.most_cells or any(ticket.task.needs_machine for ticket in self.tickets):
            return False
        sizes = [ticket.memory_bytes for ticket in self.tickets]
        reserve, growing = max(_LEAST_RESERVE_BYTES, *sizes), 1 + sum(bool(ticket.slots) for ticket in self.tickets)
        has_device_room = 2 * self._device_free_bytes >= self._most_device_free_bytes
        return has_device_room and sum(sizes) + growing * reserve <= self.memory_bytes

    def _may_take_on_more(self) -> bool:
        """Not if the time limit might come before those that wait are timed, or the next must wait for them all."""
        now = time.monotonic()
        is_late = self._deadline is not None and self._deadline - now < 2 * (now - self._wave_started)
        is_full = len(self.tickets) + len(self._waiting) >= self.most_cells
        return not self.tickets or not (is_late or is_full or any(task.needs_machine for task in self._waiting))

    def _next_task(self) -> Task | None:
        while self._has_room():
            for task in self._waiting:
                if (not task.after or task.after.is_ahead) and not (task.needs_machine and self.tickets):
                    self._waiting.remove(task)
                    return task
            if not (self._may_take_on_more() and (tasks := next(self._workloads, None))):
                break
            self._waiting += tasks
        return None

    def _start(self, task: Task, slot: Cores) -> None:
        if not self.tickets:
            self._wave_started, self._device_free_bytes = time.monotonic(), self._most_device_free_bytes
        self.tickets = [*self.tickets, Ticket(self, task, [slot], slot)]
        for ticket in self.tickets:
            ticket.had_company |= len(self.tickets) > 1
        self._threads.submit(self._run_task, self.tickets[-1])
