"""Each guide, followed as written: its files are saved, and its commands run in order."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import SHARED
from packaging.version import Version
from projects import Project

GUIDES = Path(__file__).parents[2] / "docs/tutorial"
ARCHIVE = SHARED / "data/upstream/runner-archive-2023-a100-amp"


def save_files(guide, folder):
    for name, content in re.findall(r"`([\w./]+)`:\n\n```\w+\n(.*?)```", (GUIDES / guide).read_text(), re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def follow(guide, folder, worst_code=0, **variables):
    """Each command's output, in order."""
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    outputs = []
    for command in "".join(re.findall(r"```sh\n(.*?)```", (GUIDES / guide).read_text(), re.DOTALL)).splitlines():
        environment = os.environ | {"PATH": path, "SPEEDTRAP_STORE": ""} | variables
        result = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
        print(f"$ {command}\n{result.stderr}{result.stdout}", file=sys.stderr)
        assert result.returncode <= worst_code
        assert "Traceback" not in result.stderr
        outputs.append(result.stdout)
    return outputs


def write_stand_in_archive(folder):
    """Made-up figures, with the real archive's two events on the real nights."""
    names = {83: "day_083_24_03_23_performance_amp_938", 89: "day_089_30_03_23_performance_amp_667"}
    for day in range(72, 97):
        (night := folder / names.get(day, f"day_{day:03}_01_01_23_performance_amp_1")).mkdir(parents=True)
        for compiler in ("inductor", "inductor_no_cudagraphs"):
            latency = 841 if compiler == "inductor" and 89 <= day <= 92 else 22
            rows = [f"cuda,{name},8,{33 / latency},{latency},{5 + 2 * (day >= 83)}" for name in ("resnet50", "a", "b")]
            text = "\n".join(["dev,name,batch_size,speedup,abs_latency,graph_breaks", *rows])
            (night / f"{compiler}_torchbench_amp_training_cuda_performance.csv").write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_real",
    [False, pytest.param(True, marks=pytest.mark.skipif(not ARCHIVE.exists(), reason="needs the shared archive"))],
)
def test_on_call(tmp_path, is_real):
    (tmp_path / "archive").symlink_to(ARCHIVE) if is_real else write_stand_in_archive(tmp_path / "archive")
    _, report, finding, history, draft, accepted, month, _ = follow("on-call.md", tmp_path)
    assert re.search(r"Regressed.*confirmed 1fa68306.*The config default did not move", report, re.DOTALL)
    assert "resolved 1fa68306" in finding
    assert re.search(r"2023-03-30 .* 841 ms", history)
    assert re.search(r"\*\*confirmed\*\*.*speedtrap run \w+:.*\| resnet50 \|", draft, re.DOTALL)
    assert accepted.startswith("Accepted 80ce8398: Graph breaks +2")
    assert re.search(r"80ce8398 +accepted.*1fa68306 +resolved", month, re.DOTALL)
    assert (tmp_path / "site/index.html").exists()


@pytest.mark.compiles
def test_vendor(tmp_path):
    save_files("vendor.md", tmp_path)
    packages = str(tmp_path / "packages")
    offline = {"PIP_NO_INDEX": "1", "PIP_TARGET": packages, "PYTHONPATH": packages, "HF_HUB_OFFLINE": "1"}
    *_, report, _ = follow("vendor.md", tmp_path, **offline)
    assert "3 of 3 planned cells reported. 3 pass." in report
    site = "".join(path.read_text() for path in (tmp_path / "site").rglob("*.js"))
    assert "Acme One" in site
    assert str(tmp_path) not in site


def assert_searched_between(result, printed, good, bad):
    """Whether these releases differ depends on the machine. Either way both were timed, and the search decided."""
    timed = {Version(tried["revision"]).public for tried in result["tried"] if re.search(r"\d ms", tried["result"])}
    assert {good, bad} <= timed
    assert (result["verdict"], bool(result["culprits"])) in [("found", True), ("range", True), ("no_change", False)]
    assert all(Version(good) < Version(Version(culprit).public) <= Version(bad) for culprit in result["culprits"])
    assert f"{result['builds']} builds and {result['runs']} runs" in printed


@pytest.mark.long
def test_upgrade(tmp_path):
    project = Project(tmp_path)
    save_files("upgrade.md", project.folder)
    project.commit("Add the workloads")
    models, training, bisection, gate, _ = follow("upgrade.md", project.folder, worst_code=1)
    for name, text in (("distilgpt2", models), ("whisper", models), ("classifier", training)):
        assert re.search(rf"{name} +latency +(better|same|worse|inconclusive) +\d", text)
    [record] = project.folder.glob(".speedtrap/bisect/*/result.json")
    assert_searched_between(json.loads(record.read_text()), bisection, "2.9.1", "2.14.1")
    assert re.search(r"classifier +latency +(same|inconclusive)", gate)
    assert "--plan training" in (project.folder / ".github/workflows/speedtrap-pull-request.yml").read_text()
