"""Decides which cells of a pool run when: compiles side by side on cores of their own, and each timing alone.

A cell that has compiled waits for its workload's other configs, and the next cell takes its cores, while memory lasts.
Then everything else is suspended, and they are timed in turns with each other.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from speedtrap.core import jobs
from speedtrap.runner import resources
from speedtrap.runner.job_watch import Host, Pause, Stopped

Cores = tuple[int, ...]

_POLL_S = 0.2
# Beyond those that have cores: enough for the configs of two workloads.
_MOST_WAITING_TO_BE_TIMED = 12
# What a running cell may yet take, until a larger one has been seen.
_LEAST_RESERVE_BYTES = 1 << 30
# For a config that is slow to compile, or hangs.
_PATIENCE_S = 120
_TOGETHER = jobs.WantMachine(shares_eager=True)


@dataclass(eq=False)
class Task:
    run: Callable[[Ticket], None]
    needs_machine: bool = False
    """From start to end."""
    after: Task | None = None
    """The first config of its workload, which computes the references."""
    is_ahead: bool = False
    """It has its references, or has ended."""

    @property
    def workload(self) -> Task:
        return self.after or self


@dataclass(eq=False)
class Ticket(Host):
    """A live cell's place. Its own thread asks, and the scheduler's answers."""

    scheduler: Scheduler
    task: Task
    slots: list[Cores]
    first_cores: Cores
    last_slot: Cores = ()
    wants: jobs.Ask | Pause | None = None
    asked: float = 0
    answer: Future[object] = field(default_factory=Future)
    gathered: object = None
    """What it is told once its turn comes again."""
    holds_device: bool = False
    has_been_timed: bool = False
    memory_bytes: int = 0
    waited_s: float = 0
    machine_s: float = 0
    """Its share of the wall time so far."""
    had_company: bool = False
    was_crowded_out: bool = False
    on_expect: Callable[[float], None] = lambda _: None

    def serve(self, ask: jobs.Ask | Pause) -> object:
        start = time.monotonic()
        answer = self.scheduler.post(self, ask).result()
        self.waited_s += time.monotonic() - start
        return () if isinstance(ask, jobs.WantCores) and not self.first_cores else answer

    def expect(self, seconds: float) -> None:
        self.on_expect(self.machine_s + seconds)

    def must_pause(self) -> bool:
        """Not while its kernels may be on their way to the accelerator."""
        timed = self.scheduler.timed
        return bool(timed) and self not in timed and not self.holds_device

    def room_for(self, memory_bytes: int) -> int | None:
        self.memory_bytes = memory_bytes
        others = sum(other.memory_bytes for other in self.scheduler.tickets if other is not self)
        return self.scheduler.memory_bytes - others if others else None

    def crowded_out(self) -> None:
        self.was_crowded_out = True


class Scheduler:
    def __init__(self, slots: Sequence[Cores], memory_bytes: int, stop: threading.Event, overlaps: bool = True) -> None:
        """Without slots, cells have all cores. With fewer than two, they run one at a time."""
        self._slots, self.memory_bytes, self._stop = list(slots) or [()], memory_bytes, stop
        self._most_cells = len(slots) + _MOST_WAITING_TO_BE_TIMED if len(slots) > 1 and overlaps else 1
        self._most_cells_ever = self._most_cells
        # Other threads read these two without the lock, so they are replaced and never changed.
        self.tickets: list[Ticket] = []
        self.timed: list[Ticket] = []
        """Those that have the machine, or will once the rest are suspended. They take turns on it."""
        self._waiting: list[Task] = []
        self._last: list[Task] = []
        self._counted = time.monotonic()
        self._device_free_bytes = self._most_device_free_bytes = 0
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def run(self, workloads: Iterator[list[Task]]) -> None:
        """Takes a workload's tasks only when it can start one, since other pools draw on the same."""
        self._workloads = workloads
        with ThreadPoolExecutor(self._most_cells) as self._threads, self._changed:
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

    def post(self, ticket: Ticket, ask: jobs.Ask | Pause) -> Future[object]:
        with self._changed:
            if self._stop.is_set():
                raise Stopped
            self.count_time()
            ticket.asked = self._counted
            ticket.wants, ticket.answer, ticket.holds_device = ask, Future(), False
            if isinstance(ask, jobs.WantDevice):
                self._device_free_bytes = ask.free_bytes
                self._most_device_free_bytes = max(self._most_device_free_bytes, ask.free_bytes)
            elif isinstance(ask, jobs.WantCores | jobs.WantMachine):
                ticket.slots = ticket.slots[:1] if isinstance(ask, jobs.WantCores) else []
                ticket.task.is_ahead |= ask != jobs.WantCores(to_compile=False)
                self.timed = [other for other in self.timed if other is not ticket]
            self._changed.notify()
            return ticket.answer

    def count_time(self) -> None:
        """Shares the time since the last call among those that ran."""
        with self._changed:
            running, now = [ticket for ticket in self.tickets if not ticket.wants], time.monotonic()
            for ticket in running:
                ticket.machine_s += (now - self._counted) / len(running)
            self._counted = now

    def run_again_alone(self, ticket: Ticket, was_short_of_memory: bool = False) -> None:
        """Its failure may have been the others' doing. It goes last, so that they need not stop for it."""
        with self._changed:
            if was_short_of_memory:
                self._most_cells = max(min(self._most_cells, len(self.tickets)) * 2 // 3, 1)
            self._last.append(Task(ticket.task.run, needs_machine=True))

    def _run_task(self, ticket: Ticket) -> None:
        try:
            ticket.task.run(ticket)
        except Stopped:
            pass
        except BaseException as error:
            self._error = error
        with self._changed:
            ticket.task.is_ahead = True
            self._most_cells = min(self._most_cells + ticket.has_been_timed, self._most_cells_ever)
            self.tickets = [other for other in self.tickets if other is not ticket]
            self.timed = [other for other in self.timed if other is not ticket]
            self._changed.notify()

    @staticmethod
    def _answer(ticket: Ticket, answer: object = None) -> None:
        ticket.wants = None
        ticket.answer.set_result(answer)

    def _wanting(self, kind: type) -> list[Ticket]:
        return [ticket for ticket in self.tickets if isinstance(ticket.wants, kind)]

    def _dispatch(self) -> None:
        self.count_time()
        self.timed = self.timed or self._next_to_time(is_stuck=False)
        if not self.timed:
            self._share_out()
            # Memory may keep a workload's other configs from starting.
            self.timed = self._next_to_time(is_stuck=all(ticket.wants for ticket in self.tickets))
        if self.timed and all(ticket.wants for ticket in self.tickets):
            self._pass_the_turn()

    def _next_to_time(self, is_stuck: bool) -> list[Ticket]:
        for ticket in self._wanting(jobs.WantMachine):
            if ticket.wants != _TOGETHER:
                return [ticket]
            workload = ticket.task.workload
            configs = [one for one in self.tickets if one.task.workload is workload and not one.has_been_timed]
            ready = [one for one in configs if one.wants == _TOGETHER]
            is_whole = ready == configs and not any(task.workload is workload for task in self._waiting)
            if is_whole or is_stuck or time.monotonic() - ticket.asked > _PATIENCE_S:
                for one in ready:
                    one.has_been_timed = True
                return ready
        return []

    def _pass_the_turn(self) -> None:
        if not any(ticket.gathered or isinstance(ticket.wants, jobs.WantMachine) for ticket in self.timed):
            values = [ticket.wants.value for ticket in self.timed if isinstance(ticket.wants, jobs.Gather)]
            for place, ticket in enumerate(self.timed):
                ticket.gathered = place, values
        ticket = next(one for one in self.timed if one.gathered or isinstance(one.wants, jobs.WantMachine))
        answer, ticket.gathered = ticket.gathered, None
        self._answer(ticket, answer)

    def _free_slots(self) -> list[Cores]:
        taken = {slot for ticket in self.tickets for slot in ticket.slots}
        return [slot for slot in self._slots if slot not in taken]

    def _share_out(self) -> None:
        for ticket in self._wanting(Pause):
            self._answer(ticket)
        for ticket in self._wanting(jobs.WantDevice):
            holds = isinstance(ticket.wants, jobs.WantDevice) and ticket.wants.holds
            if not (holds and any(other.holds_device for other in self.tickets)):
                ticket.holds_device = holds
                self._answer(ticket)
        for ticket in self._wanting(jobs.WantCores):
            if not ticket.slots and (free := self._free_slots()):
                # So that a compile goes on where it was, after autotuning.
                ticket.slots = [ticket.last_slot if ticket.last_slot in free else resources.idlest(free)]
        while (free := self._free_slots()) and (task := self._next_task()):
            self._start(task, resources.idlest(free))
        for ticket in self._wanting(jobs.WantCores):
            if ticket.slots:
                is_only_one = len(free := self._free_slots()) == len(self._slots) - 1
                takes_all = is_only_one and ticket.wants == jobs.WantCores(to_compile=False)
                ticket.last_slot = ticket.slots[0]
                ticket.slots += free if takes_all else []
                self._answer(ticket, () if takes_all else ticket.slots[0])

    def _has_room(self) -> bool:
        if not self.tickets:
            return True
        if len(self.tickets) >= self._most_cells or any(ticket.task.needs_machine for ticket in self.tickets):
            return False
        sizes = [ticket.memory_bytes for ticket in self.tickets]
        reserve, growing = max(_LEAST_RESERVE_BYTES, *sizes), 1 + sum(bool(ticket.slots) for ticket in self.tickets)
        has_device_room = 2 * self._device_free_bytes >= self._most_device_free_bytes
        return has_device_room and sum(sizes) + growing * reserve <= self.memory_bytes

    def _next_task(self) -> Task | None:
        while self._has_room():
            for task in self._waiting:
                if task.needs_machine and self.tickets:
                    return None
                if not task.after or task.after.is_ahead:
                    self._waiting.remove(task)
                    return task
            if not (tasks := next(self._workloads, None)):
                return self._last.pop(0) if self._last and not self.tickets else None
            self._waiting += tasks
        return None

    def _start(self, task: Task, slot: Cores) -> None:
        if not self.tickets:
            self._device_free_bytes = self._most_device_free_bytes
        self.tickets = [*self.tickets, Ticket(self, task, [slot], slot)]
        for ticket in self.tickets:
            ticket.had_company |= len(self.tickets) > 1
        self._threads.submit(self._run_task, self.tickets[-1])
