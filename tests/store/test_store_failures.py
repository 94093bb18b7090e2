"""Real processes, real kills and a really full disk."""

import multiprocessing
import os
import random
import subprocess
import sys
import time

import pytest
from history_files import NIGHT_FILES, Tool, outcome, plan_run, write

from speedtrap.core.errors import UserError
from speedtrap.formats.importer import Given, Importer
from speedtrap.store import Store

pytestmark = pytest.mark.slow
fork = multiprocessing.get_context("fork")


def start(target, *arguments):
    process = fork.Process(target=target, args=arguments)
    process.start()
    return process


def nights(tmp_path, count):
    return [write(tmp_path / f"day_{day:03}_01_01_24_performance_amp_1", NIGHT_FILES) for day in range(1, count + 1)]


def test_eight_writers_at_once(tmp_path):
    path, gate, folders = tmp_path / "store", fork.Barrier(8), nights(tmp_path, 10)
    shared = [outcome(f"m{number}", speedup=number + 1) for number in range(160)]
    plan_run(Store(path), "shared", [each.cell for each in shared])

    def work(shard):
        store, mine = Store(path), shared[shard::8]
        gate.wait()
        plan_run(store, name := store.free_name("same-instant"), [each.cell for each in mine])
        with store.journal(name) as own, store.journal("shared", shard + 1) as common:
            for count, each in enumerate(mine, 1):
                own.append(each)
                common.append(each)
                assert sum(result.status == "pass" for result in store.results(name)) == count
        assert not Importer(store, Given()).run(random.Random(shard).sample(folders, 10)).refused

    writers = [start(work, shard) for shard in range(8)]
    for writer in writers:
        writer.join()
    store = Store(path)
    assert [writer.exitcode for writer in writers] == [0] * 8
    assert len(store.names()) == 1 + 8 + 10
    assert store.read("shared").outcomes == shared
    assert [len(store.parts(folder.name)) for folder in folders] == [2] * 10


def test_200_kills_lose_and_double_nothing(tmp_path):
    path, folders, draw = tmp_path / "store", nights(tmp_path, 60), random.Random(200)
    outcomes = [outcome(f"m{number}", speedup=number + 1) for number in range(6)]

    def work(acknowledgements):
        """Measure, import and index by turns without end, going on from wherever the last one was killed."""
        store = Store(path, may_be_absent=True)
        while True:
            runs = [run for run in store.runs() if not run.imported]
            if not (name := next((run.name for run in runs if "missing" in run.statuses), None)):
                plan_run(store, name := store.free_name(f"run{len(runs)}"), [each.cell for each in outcomes])
            with store.journal(name) as journal:
                for each, stored in zip(outcomes, store.read(name).outcomes, strict=True):
                    if stored.status == "missing":
                        journal.append(each)
                        os.write(acknowledgements, f"{name} {each.cell.workload}\n".encode())
            Importer(store, Given()).run([folders[len(runs) % len(folders)]])

    acknowledged = tmp_path / "acknowledged"
    with acknowledged.open("ab") as file:
        for kill in range(200):
            size, writer = acknowledged.stat().st_size, start(work, file.fileno())
            # Half of the kills wait for a first write, so that a slow machine still gets to the later steps.
            while kill % 2 and acknowledged.stat().st_size == size and writer.is_alive():
                time.sleep(0.0005)
            time.sleep(draw.uniform(0, 0.02))
            writer.kill()
            writer.join()
            assert writer.exitcode == -9

    store, finished = Store(path), acknowledged.read_text().splitlines()
    indexed = {run.name: store.results(run.name) for run in store.runs()}
    passed = {
        f"{name} {each.cell.workload}" for name, results in indexed.items() for each in results if each.status == "pass"
    }
    assert len(finished) == len(set(finished)) > 100
    assert set(finished) <= passed
    for run in store.runs():
        if not run.imported:
            lines = sum(path.read_bytes().count(b"\n") for path in store.folder(run.name).glob("journal-*"))
            assert lines == run.statuses.get("pass", 0)
    (path / "index.sqlite").unlink()
    assert {name: store.results(name) for name in store.names()} == indexed
    Importer(store, Given()).run(folders)
    assert [len(store.parts(folder.name)) for folder in folders] == [2] * len(folders)
    print(f"{len(finished)} results acknowledged")


def fill_a_disk(disk, scratch):
    """Runs where `disk` is a small file system of its own."""
    tool, ballast = Tool(disk / "store"), disk / "ballast"
    outcomes = [outcome(f"m{number}", speedup=number + 1) for number in range(300)]
    plan_run(tool.store, "run", [each.cell for each in outcomes])
    with tool.store.journal("run") as journal:
        journal.append(outcomes[0])
        ballast.write_bytes(bytes(os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize - 8192))
        done = 1
        with pytest.raises(UserError, match=r"No space left.*--resume"):
            for each in outcomes[1:]:
                journal.append(each)
                done += 1
        assert tool.store.runs()[0].statuses == {"pass": done, "missing": 300 - done}
        (night,) = nights(scratch, 1)
        assert "No space left" in tool("import", night, code=2).stderr
        ballast.unlink()
        for each in outcomes[done:]:
            journal.append(each)
    tool("import", night)
    assert tool.store.read("run").outcomes == outcomes
    assert len(tool.records()) == 305


def test_a_full_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', disk]
    if subprocess.run(["env", *mounted, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    script = "import sys, pathlib, test_store_failures as t; t.fill_a_disk(*map(pathlib.Path, sys.argv[1:]))"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*mounted, sys.executable, "-c", script, disk, tmp_path], env=variables, check=True)
