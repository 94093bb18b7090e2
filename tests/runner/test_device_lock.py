"""Real processes that wait for one device."""

import contextlib
import multiprocessing
import os
import sys

import pytest

from speedtrap.core.cell import Cell
from speedtrap.core.environment import Environment
from speedtrap.core.errors import UserError
from speedtrap.core.jobs import Description
from speedtrap.core.run import Plan, Run
from speedtrap.plan.settings import Settings
from speedtrap.runner import launch, session
from speedtrap.runner.device_lock import turn
from speedtrap.runner.execute import RunObserver
from speedtrap.store import Store

fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _own_locks(monkeypatch, tmp_path):
    monkeypatch.setenv("SPEEDTRAP_TURNS_DIR", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)


class User:
    """A process that asks for GPUs, says what it is told, and holds them until it is told to go."""

    def __init__(self, name, indices, variables):
        def work():
            sys.argv = ["speedtrap", "run", name]
            os.environ.update(variables)
            with turn("cuda", indices, theirs.send):
                theirs.send("mine")
                theirs.recv()

        self._pipe, theirs = fork.Pipe()
        self.process = fork.Process(target=work)
        self.process.start()
        self.first_words = self.words()

    def words(self):
        assert self._pipe.poll(30)
        return self._pipe.recv()

    def leave_after_its_turn(self):
        while self.first_words != "mine" and self.words() != "mine":
            pass
        self._pipe.send("go")
        self.process.join()


@pytest.fixture
def user():
    with contextlib.ExitStack() as stack:

        def start(name, indices, **variables):
            stack.callback((started := User(name, indices, variables)).process.kill)
            return started

        yield start


@pytest.mark.parametrize(
    ("variables", "index", "waits"),
    [
        ({}, 1, True),
        ({}, 0, False),
        ({"CUDA_VISIBLE_DEVICES": "1"}, 0, True),
        ({"CUDA_VISIBLE_DEVICES": "3,2"}, 1, False),
        ({"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, 0, True),
        ({"ROCR_VISIBLE_DEVICES": "1"}, 0, True),
        ({"ROCR_VISIBLE_DEVICES": "4,5,1", "HIP_VISIBLE_DEVICES": "2"}, 0, True),
        ({"ROCR_VISIBLE_DEVICES": "4,5", "HIP_VISIBLE_DEVICES": "1"}, 0, False),
        ({"SLURM_JOB_ID": "7"}, 1, False),
    ],
)
def test_only_the_same_device_is_waited_for(user, variables, index, waits):
    user("holder", [1])
    assert (user("other", [index], **variables).first_words != "mine") == waits


def test_whoever_holds_a_device_may_take_it_again():
    with turn("cuda", [1], pytest.fail), turn("cuda", [1], pytest.fail, most_wait_s=0):
        assert os.environ["SPEEDTRAP_TURNS_HELD"] == "cuda"


def test_turns_go_in_order_of_arrival_and_the_holder_is_named(user, tmp_path):
    (tmp_path / "speedtrap-turn-cuda").write_bytes(b"left over\xff")
    holder = user("nightly", [0])
    wide, killed = user("wide", [0, 1]), user("killed", [1])
    # GPU 1 is free, but it is promised to a run that came earlier.
    late = user("late", [1])
    assert "`speedtrap run nightly`" in wide.first_words and f"process {holder.process.pid} " in wide.first_words
    assert "`speedtrap run wide`" in late.first_words and "and 1 more" in late.first_words
    assert user("elsewhere", [2]).first_words == "mine"
    killed.process.kill()
    assert "more in the queue" not in late.words()
    holder.leave_after_its_turn()
    again = user("nightly", [0, 1])
    for next_in_line in (wide, late, again):
        next_in_line.leave_after_its_turn()


def test_a_lock_file_that_is_a_link_is_never_written_to(tmp_path):
    (mine := tmp_path / "mine").write_text("mine")
    os.link(mine, tmp_path / "speedtrap-turn-cuda")
    with pytest.raises(UserError, match="is a link"), turn("cuda", [], print):
        pass
    assert mine.read_text() == "mine"


def test_a_bare_resume_waits_for_every_gpu_of_the_run(user, tmp_path, monkeypatch):
    environment, store = Environment(threads={"workers": 4}), Store(tmp_path / "store")
    store.create(Run("four", "2026-01-01", Plan([Cell("s", "a", "default", "inference", "amp", "cuda")]), environment))
    # There are no GPUs here to describe.
    monkeypatch.setattr(session.Session, "description", Description(environment, "cuda", 4, True, True))

    class Impatient(RunObserver):
        def note(self, text):
            raise TimeoutError(text)

    user("on-the-last-gpu", [3])
    with pytest.raises(TimeoutError, match="on-the-last-gpu"):
        launch.resume(store, launch.RunRequest(Settings(), name="four"), Impatient())
