"""A real Slurm of one node on loopback, with its own munge, keys, ports and folders."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000 Gres=gpu:2
PartitionName=long Nodes=ALL Default=YES MaxTime=2-00:00:00
PartitionName=short Nodes=ALL MaxTime=30
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Cluster:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command):
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True).stdout


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return [each.getsockname()[1] for each in (one, other)]


@contextlib.contextmanager
def _daemon(folder, name, *arguments):
    variables = os.environ | Cluster(folder).env | {"PATH": _PATH}
    with (
        (folder / f"{name}.out").open("w") as log,
        subprocess.Popen([name, *arguments], env=variables, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def slurm_cluster():
    pytest.importorskip("submitit")
    if not all(shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        pytest.skip("needs Slurm and munge")
    # Not under pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as scratch, contextlib.ExitStack() as daemons:
        folder, host = Path(scratch), socket.gethostname().partition(".")[0]
        facts = {"host": host, "ports": _free_ports(), "user": getpass.getuser(), "folder": folder}
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(**facts))
        # Slurm only hands these out. Nothing opens them.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons.enter_context(_daemon(folder, "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files))
        wait_until((folder / "munge.socket").exists, 30)
        daemons.enter_context(_daemon(folder, "slurmctld", "-D"))
        daemons.enter_context(_daemon(folder, "slurmd", "-D"))
        cluster = Cluster(folder)
        wait_until(lambda: "idle" in cluster("sinfo", "--noheader", "--format=%T").split(), 60)
        try:
            yield cluster
        finally:
            cluster("scancel", f"--user={os.getuid()}")
            wait_until(lambda: not cluster("squeue", "--noheader"), 60)
