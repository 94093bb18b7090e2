"""Installed outside the checkout, without torch."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from conftest import PYTHON_UNDER_TEST
from projects import git
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]


def installed(folder, source):
    """The command, in a new environment. `source` is `wheel` or `git`."""
    copy = folder / "copy"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=copy, check=True)
        (requirement,) = copy.glob("dist/*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
            git(copy, *arguments)
        requirement = f"git+{copy.as_uri()}"
    subprocess.run([find_uv_bin(), "venv", "--python", sys.executable, folder / "env"], check=True)
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            folder / "env/bin/python",
            "install",
            "-q",
            "--no-compile",
            requirement,
        ],
        check=True,
    )
    shutil.rmtree(copy)
    return folder / "env/bin/speedtrap"


@pytest.mark.compiles
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_measures_in_another_environment_and_serves_the_dashboard(tmp_path, source):
    program = installed(tmp_path, source)

    def speedtrap(*arguments, code=0):
        result = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result.stdout + result.stderr

    assert "pip install torch" in speedtrap("run", code=2)
    speedtrap("run", "smoke:mlp_mixer", "--config", "eager", "--device", "cpu", "--python", PYTHON_UNDER_TEST)
    for command in (["report"], ["findings"], ["export"], ["init"], ["workflows"], ["dashboard", "--out", "site"]):
        speedtrap(*command)
    with subprocess.Popen(
        [program, "dashboard"], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            address = next(found[0] for line in server.stdout if (found := re.search(r"http://[\w.:]+", line)))
            assert "<title>" in httpx.get(address, trust_env=False, timeout=30).text
        finally:
            server.terminate()
