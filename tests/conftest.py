import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from github_server import FakeGitHub
from indexes import serving, use_only
from nights import Nights

SHARED = Path(__file__).parents[2] / "shared"
WORKLOADS = Path(__file__).parent / "workloads"
# The environment that real compiles happen in. It needs torch, and need not have speedtrap.
PYTHON_UNDER_TEST = os.environ.get("SPEEDTRAP_TEST_PYTHON", sys.executable)


class Cli:
    """Runs the real command in a folder of its own, with a store of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.store = folder / ".speedtrap"

    def command(self, *arguments):
        return [sys.executable, "-m", "speedtrap", *map(str, arguments)]

    def variables(self, extra=None):
        return {**os.environ, "SPEEDTRAP_STORE": str(self.store), **(extra or {})}

    def __call__(self, *arguments, code=0, env=None):
        result = subprocess.run(
            self.command(*arguments), cwd=self.folder, env=self.variables(env), capture_output=True, text=True
        )
        assert result.returncode == code, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def outcomes(self, run="latest"):
        """Whole outcomes, by workload and config."""
        stored = json.loads(self("show", run, "--format", "json").stdout)["outcomes"]
        return {(outcome["cell"]["workload"], outcome["cell"]["config"]): outcome for outcome in stored}

    def measure(self, *arguments, code=0, env=None, device="cpu"):
        self("run", *arguments, "--device", device, "--python", PYTHON_UNDER_TEST, code=code, env=env)
        return self.outcomes()

    def planned(self, *arguments):
        return json.loads(self("run", *arguments, "--dry-run", "--format", "json").stdout)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_machine(tmp_path_factory):
    """No test waits for a real run's device, or posts with the token of the CI job that runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPEEDTRAP_TURNS_DIR", str(tmp_path_factory.mktemp("turns")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in [name for name in os.environ if name == "CI" or name.startswith(("GITHUB_", "GH_"))]:
            patch.delenv(name)
        yield


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def github():
    server = FakeGitHub()
    yield server
    server.close()


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The folder of the only package index that uv sees."""
    with serving(tmp_path / "index") as url:
        use_only(monkeypatch, tmp_path, PIP_INDEX_URL=url)
        yield tmp_path / "index"


@pytest.fixture
def nights(cli):
    return Nights(cli.store)


@pytest.fixture(scope="module")
def module_cli(tmp_path_factory):
    """For a run that several tests of one file read."""
    return Cli(tmp_path_factory.mktemp("module"))


@pytest.fixture(scope="module")
def browser():
    from dashboard_helpers import chromium

    with chromium() as started:
        yield started


@pytest.fixture(scope="session")
def example_plugin(tmp_path_factory):
    """The variables that make it visible, once it is built and installed as a package of its own."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).parents[1] / "examples/plugin", folder / "source")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True)
    [wheel] = source.glob("dist/*.whl")
    shutil.unpack_archive(wheel, folder / "site", "zip")
    return {"PYTHONPATH": str(folder / "site")}


def pytest_collection_modifyitems(items):
    gpu_tests = [item for item in items if item.get_closest_marker("gpu")]
    if gpu_tests and not any(Path("/dev").glob("nvidia[0-9]*")):
        for item in gpu_tests:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
