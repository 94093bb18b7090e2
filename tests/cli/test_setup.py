"""What a newcomer meets when something is absent."""

import subprocess
import sys

import pytest
from conftest import PYTHON_UNDER_TEST


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "speedtrap", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "rich", "msgspec", "psutil"}


def test_settings_load_without_numpy():
    code = "import sys, speedtrap.plan.settings; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_an_environment_without_torch(cli):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", cli.folder / "bare"], check=True)
    assert "pip install torch" in cli("doctor", "--python", "bare", code=2).stdout
    assert "pip install torch" in cli("run", "--python", "bare", code=2).stderr
    assert not list(cli.store.glob("runs/*"))


def test_something_that_is_not_a_python(cli):
    assert "no Python at" in cli("run", "--python", "nowhere/python", code=2).stderr
    assert "did not start as a Python" in cli("run", "--python", "true", code=2).stderr


@pytest.mark.compiles
def test_doctor_compiles_for_real(cli):
    assert "ok  torch.compile" in cli("doctor", "--python", PYTHON_UNDER_TEST).stdout


@pytest.mark.compiles
@pytest.mark.parametrize("command", ["doctor", "run"])
def test_a_missing_compiler_or_device_is_a_set_up_error(cli, command):
    result = cli(command, "--python", PYTHON_UNDER_TEST, "--device", "cpu", code=2, env={"CXX": "no-such-compiler"})
    assert "apt install g++" in result.stdout + result.stderr
    result = cli(command, "--python", PYTHON_UNDER_TEST, "--device", "cuda", code=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "NO  cuda" in result.stdout or "finds no cuda device" in result.stderr


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "freezng"], "Did you mean 'freezing'?"),
        (["--device", "cdua"], "Did you mean 'cuda'?"),
        (["empty.py"], "holds no workload"),
    ],
)
def test_names_that_only_the_environment_can_refuse(cli, arguments, message):
    (cli.folder / "empty.py").touch()
    assert message in cli("run", *arguments, "--python", PYTHON_UNDER_TEST, code=2).stderr
