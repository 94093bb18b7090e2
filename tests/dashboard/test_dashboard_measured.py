"""From `init` and `cycle` to a bisection, with real runs: what the page shows of them, and what an export tells."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import PYTHON_UNDER_TEST
from dashboard_helpers import serving, visiting
from history_files import Tool
from projects import Project, speedtrap_at

from speedtrap.dashboard.export import export_site
from speedtrap.store import Store

pytestmark = pytest.mark.slow
LAYERS = """
def step(unpublished_input):
    unpublished_sum = unpublished_input + 1
    {line}
    return unpublished_sum * 2
"""
MODEL = """
import layers, torch, speedtrap

@speedtrap.workload
def net():
    return speedtrap.Workload(layers.step, torch.ones(3))
"""
QUICKLY = f'device = "cpu"\nthreads = 1\npython = "{PYTHON_UNDER_TEST}"\n'
# The plans and schedules stay. Only what takes minutes is exchanged.
EDITS = {
    'configs = ["default"]': f'{QUICKLY}configs = ["eager"]',
    '["training", "inference"]': '["inference"]',
    '["max_autotune"]': '["aot_eager"]',
    'suites = ["micro", "generate"]': f'{QUICKLY}suites = ["kernels.py"]\nconfigs = ["eager"]',
    "[cycle]": "[cycle]\nconfirm_minutes = 0",
}


def test_two_dates_of_the_starters_plans_lead_to_the_culprit(browser, tmp_path, monkeypatch):
    project = Project(tmp_path)
    store, settings = Store(tmp_path / "some store"), project.folder / "speedtrap.toml"

    def cycle(day):
        command = speedtrap_at(f"{day}T07:01", "cycle", "--store", store.path)
        ended = subprocess.run(command, capture_output=True, text=True)
        assert ended.returncode < 2, ended.stderr

    (project.folder / "models.py").write_text(MODEL)
    monkeypatch.chdir(project.folder)
    Tool(store.path)("init")
    text = settings.read_text()
    for old, new in EDITS.items():
        text = text.replace(old, new)
    files = {"speedtrap.toml": text, "kernels.py": MODEL, "layers.py": LAYERS.format(line=""), ".gitignore": "*.pyc"}
    project.commit("Start", files)
    cycle("2026-03-01")
    culprit = project.commit("Print", {"layers.py": LAYERS.format(line="print(end='', file=None); 'unpublished'")})
    cycle("2026-03-02")
    assert sorted(run.plan for run in store.runs()) == ["micro", "micro", "nightly", "weekly"]

    permissions = ["clipboard-read", "clipboard-write"]
    with serving(store) as address, visiting(browser, address, permissions=permissions) as visit:
        page = visit.open("compare?base=2026-03-01&new=2026-03-02&metric=graph_breaks")
        moved = sorted((row["suite"], row["base"], row["new"]) for row in visit.download("moved"))
        assert moved == [("kernels", "0", "1"), ("models", "0", "1")]
        visit.after(page.locator("#moved tr", has_text="models").locator(".why").click)
        assert "A new graph break at layers.py:4 in step" in visit.text("#between")
        command = visit.copied_command()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ended = subprocess.run(
        f"{command} --format json", shell=True, env=os.environ | {"PATH": path}, stdout=subprocess.PIPE
    )
    result = json.loads(ended.stdout)
    assert result["culprits"] == [culprit] and Path(result["logs"]).is_relative_to(store.path)

    secrets = {str(tmp_path), PYTHON_UNDER_TEST, "unpublished", platform.node(), *store.hosts()}
    for logs in (False, True):
        out = export_site(store, tmp_path / f"site-{logs}", logs=logs).parent
        published = "".join(path.read_text() for path in out.glob("data/*"))
        # As whole words, since a host's name may be a few letters.
        found = {word for word in secrets if re.search(rf"(?<!\w){re.escape(word)}(?![a-z0-9])", published)}
        assert culprit in published and "layers.py:4 in step" in published
        assert found >= {str(tmp_path), PYTHON_UNDER_TEST} if logs else not found
