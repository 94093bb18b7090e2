import json
import platform
import subprocess
import sys

import pytest
from conftest import PYTHON_UNDER_TEST, WORKLOADS

from speedtrap.core.cell import Cell, Status
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.errors import UserError
from speedtrap.core.run import Options, Plan
from speedtrap.envs.interpreter import Interpreter, Overlay
from speedtrap.plan.workload_file import WorkloadFile
from speedtrap.runner.rerun import Rerunner

PYTHON = Interpreter.find(PYTHON_UNDER_TEST)
WORKLOAD = """
import torch, speedtrap
from shop import WIDTH

@speedtrap.workload
def model():
    print("loaded")
    return speedtrap.Workload(torch.nn.Tanh(), torch.randn(WIDTH + {extra}))
"""


def plan_of(path, name, config):
    cell = Cell(path.stem, name, config, "inference", "float32", "cpu")
    entries = {path.stem: {name: WorkloadFile(path).entry(name)}}
    return Plan([cell], configs={config: BUILT_IN_CONFIGS[config]}, entries=entries, options=Options(threads=1))


def write_project(folder, width, extra):
    (folder / "src").mkdir(parents=True)
    (folder / "src/shop.py").write_text(f"WIDTH = {width}")
    (folder / "models.py").write_text(WORKLOAD.format(extra=extra))


@pytest.mark.compiles
def test_an_overlay_takes_the_workload_and_the_installed_project_from_the_copy(tmp_path, monkeypatch):
    write_project(tmp_path / "original", width=10, extra=1)
    write_project(tmp_path / "copy", width=20, extra=2)
    # What `pip install ./original` leaves behind.
    installed = tmp_path / "site/shop-1.dist-info"
    installed.mkdir(parents=True)
    (tmp_path / "site/shop.py").write_text("WIDTH = 10")
    (installed / "direct_url.json").write_text(json.dumps({"url": (tmp_path / "original").as_uri(), "dir_info": {}}))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    plan = plan_of(tmp_path / "original/models.py", "model", "eager")

    python = Interpreter(PYTHON.path, Overlay(tmp_path / "original", tmp_path / "copy"))
    with Rerunner(plan, python) as rerunner:
        rerunner.check_device()
        measured = rerunner.measure(plan.cells[0])
    outcome = measured.outcome

    assert (outcome.status, outcome.batch_size) == (Status.PASS, 22)
    assert outcome.metrics["latency_ms"] > 0
    assert "loaded" in measured.log


EDITABLE_BY_HOOK = """
import importlib.util, pathlib, sys
from speedtrap.worker.overlay import redirect_imports

original, copy = map(pathlib.Path, sys.argv[1:])

class Hook:
    def find_spec(self, name, *_):
        return importlib.util.spec_from_file_location(name, original / "src/shop.py") if name == "shop" else None

sys.meta_path.append(Hook())
redirect_imports(original, copy)
import shop
print(shop.WIDTH)
"""


def test_an_editable_install_with_an_import_hook_is_redirected_too(tmp_path):
    write_project(tmp_path / "original", width=10, extra=1)
    write_project(tmp_path / "copy", width=20, extra=2)
    command = [sys.executable, "-c", EDITABLE_BY_HOOK, tmp_path / "original", tmp_path / "copy"]
    assert int(subprocess.check_output(command)) == 20


def test_a_workload_file_that_is_gone_is_refused_by_name(tmp_path):
    write_project(tmp_path / "original", width=10, extra=1)
    plan = plan_of(tmp_path / "original/models.py", "model", "eager")
    (tmp_path / "original/models.py").unlink()
    with pytest.raises(UserError, match=r"copy/models\.py, which is not there"):
        Rerunner(plan, Interpreter(PYTHON.path, Overlay(tmp_path / "original", tmp_path / "copy")))


def fault_of(name):
    plan = plan_of(WORKLOADS / "bad_pass.py", name, "default")
    with Rerunner(plan, PYTHON) as rerunner:
        found, _ = rerunner.bisect_compiler(plan.cells[0])
    if "it came with 2.6" in found.reason:
        pytest.skip(found.reason)
    return found


@pytest.mark.compiles
def test_the_compiler_bisector_names_a_planted_pass():
    found = fault_of("miscompiled")
    assert (found.backend, found.subsystem) == ("inductor", "post_grad_passes")
    assert found.detail == "post_grad_custom_post_pass"
    assert found.detail in str(found)


FAULTS_IN_A_STEP = """
import resource
from speedtrap.worker.timing.allocator import keeping_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * (40 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with keeping_freed_memory():
    steady = [faults() for _ in range(3)][-1]
print(steady, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the thresholds are glibc's")
@pytest.mark.parametrize(("variables", "kept"), [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "131072"}, False)])
def test_timed_steps_take_no_page_faults_unless_the_user_tuned_the_allocator(monkeypatch, variables, kept):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    steady, afterwards = map(int, subprocess.check_output([sys.executable, "-c", FAULTS_IN_A_STEP]).split())
    assert (steady < 5) == kept
    assert afterwards >= 20
