"""Plans on a real Slurm."""

import contextlib
import json
import shutil
import signal
import subprocess

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS, Cli
from history_files import add_run, outcome
from slurm_cluster import slurm_cluster, wait_until

from speedtrap import Store

pytestmark = pytest.mark.slow

SETTINGS = f"""
[plans.nightly]
suites = ["gated.py"]
configs = ["eager"]
device = "cpu"
threads = 1
compile_cores = 999 # One cell at a time, so that it is known which ones a kill interrupts.
python = "{PYTHON_UNDER_TEST}"
shards = 2
time_limit_minutes = 20

[plans.nightly.slurm]
partition = "short"
gpus = 1
cpus = 1
"""


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@contextlib.contextmanager
def submit(cli, slurm, settings=SETTINGS, **defaults):
    shutil.copy(WORKLOADS / "gated.py", cli.folder)
    (cli.folder / "speedtrap.toml").write_text(settings)
    command = cli.command("run", "--plan", "nightly", "--name", "night")
    variables = cli.variables(slurm.env | defaults)
    with subprocess.Popen(command, cwd=cli.folder, env=variables, stderr=subprocess.PIPE, text=True) as run:
        try:
            yield run
        finally:
            run.terminate()


def jobs_that_built(cli, workload):
    lines = (cli.folder / "built").read_text().splitlines() if (cli.folder / "built").exists() else []
    return [job for name, _, job in map(str.split, lines) if name == workload]


@pytest.mark.compiles
def test_killed_and_requeued_shards_give_each_cell_exactly_once(cli, slurm):
    # The shards are a, c and b, d. Each is stopped in its second cell: one pre-empted, the other killed outright.
    for name in "cd":
        (cli.folder / f"hold-{name}").touch()
    with submit(cli, slurm) as run:
        (first,), (second,) = (wait_until(lambda name=name: jobs_that_built(cli, name)) for name in "cd")
        job = slurm("scontrol", "show", "job", first).split()
        assert {"Partition=short", "TimeLimit=00:20:00", "TresPerNode=gres:gpu:1", "ArrayTaskId=0"} <= set(job)
        array = next(field for field in job if field.startswith("ArrayJobId=")).partition("=")[2]
        slurm("scontrol", "requeue", f"{array}_0")
        slurm("scancel", "--signal=KILL", "--batch", "--full", f"{array}_1")
        wait_until(lambda: not {first, second} & set(slurm("squeue", "-h", "-t", "R,CG", "-o", "%A").split()))
        for name in "cd":
            (cli.folder / f"hold-{name}").unlink()
        progress = run.communicate()[1]
    assert run.returncode == 0, progress
    assert "[4/4]" in progress
    assert "Shard 2/2 was killed, and is queued again" in progress
    assert jobs_that_built(cli, "c") == [first, first]
    assert [len(jobs_that_built(cli, name)) for name in "abd"] == [1, 1, 2]
    lines = [
        json.loads(line) for path in cli.store.glob("runs/night/*.jsonl") for line in path.read_text().splitlines()
    ]
    assert sorted((line["cell"]["workload"], line["status"]) for line in lines) == [(name, "pass") for name in "abcd"]


def test_a_name_that_is_taken_is_refused(cli, slurm):
    add_run(Store(cli.store), "night", [outcome("a")])
    with submit(cli, slurm) as run:
        assert "exists" in run.communicate()[1]


def test_ctrl_c_cancels_its_own_jobs_and_not_another_projects_of_the_same_name(cli, slurm):
    def queued():
        return len(slurm("squeue", "--noheader", "--array").splitlines())

    settings = SETTINGS + 'options = { begin = "now+1hour" }'
    (cli.folder / "other").mkdir()
    with submit(Cli(cli.folder / "other"), slurm, settings) as other:
        assert "Submitted 2 shards" in other.stderr.readline()
        with submit(cli, slurm, settings, SQUEUE_STATES="RUNNING", SCANCEL_PARTITION="none") as run:
            assert "Submitted 2 shards" in run.stderr.readline()
            assert "pending" in run.stderr.readline()
            assert queued() == 4
            run.send_signal(signal.SIGINT)
            run.communicate()
        assert (run.returncode, queued()) == (130, 2)
        other.terminate()
        other.communicate()
    assert queued() == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("minutes = 20", "minutes = 31", "line 10, in [plans.nightly]: the time limit of 31 minutes is more than"),
        ('"short"', '"gpu"', "line 13, in [plans.nightly.slurm]: this cluster has no partition 'gpu'"),
        ("gpus = 1", "gpus = 3", "Slurm refused the job"),
        (PYTHON_UNDER_TEST, "/no/python", "no shard could start. The first to end was shard"),
    ],
    ids=["time", "partition", "gpus", "python"],
)
def test_what_the_cluster_cannot_give_is_refused(cli, slurm, old, new, message):
    with submit(cli, slurm, SETTINGS.replace(old, new)) as run:
        assert message in run.communicate()[1]
    assert run.returncode == 2
    assert slurm("squeue", "--noheader") == ""
