"""Two weeks of cron on a plain machine, with real compiles and one slowdown planted among the commits.

    python benchmarks/two_weeks.py [FOLDER]

Only the clock and GitHub are stood in for. It needs the test extra and chromium, and exits 1 unless the weeks end in
one finding, one notification, the right culprit and two weekly dots.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from dashboard_helpers import chromium, visiting
from github_server import FakeGitHub
from projects import Project, git, speedtrap_at

from speedtrap import Store
from speedtrap.analysis.findings.review import review

MONDAY, PLANTED_ON_DAY, COMMITS_A_DAY = date(2026, 3, 2), 9, 4
SETTINGS = """
[plans.nightly]
suites = ["models.py"]
configs = ["default"]
device = "cpu"
threads = 1
schedule = "0 7 * * 1-6"
owners = ["acme/compiler"]

[plans.weekly]
extends = "nightly"
extra_configs = ["max_autotune"]
schedule = "0 7 * * 0"

[cycle]
update = "git pull --quiet --ff-only"
history = "git:speedtrap-history"
issue = 1
dashboard = "site"
bisect_minutes = 4
"""
MODELS = """
import layers, speedtrap, torch

@speedtrap.workload
def activation():
    return speedtrap.Workload(layers.activation, torch.randn(256, 1024))

@speedtrap.workload
def norm():
    return speedtrap.Workload(layers.norm, torch.randn(256, 1024))
"""
LAYERS = """
import torch

def activation(x):
    return torch.tanh(x) * x

def norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
"""
# The same answer, from much more work.
SLOW_LAYERS = LAYERS.replace("torch.tanh(x) * x", "sum(torch.tanh(x + n * 1e-9) for n in range(8)) / 8 * x")


class NotifyingGitHub(FakeGitHub):
    """As on GitHub, a mention notifies when its comment is made, whatever later edits say."""

    notifications = 0

    def add_comment(self, number: int, body: str) -> dict[str, object]:
        self.notifications += "@acme/compiler" in body
        return super().add_comment(number, body)


def live_two_weeks(folder: Path, github: FakeGitHub) -> tuple[Path, str]:
    """Returns the machine's checkout, and the commit that is to blame."""
    project, machine, planted = Project(folder), folder / "machine", ""
    project.commit("Start", {"speedtrap.toml": SETTINGS, "models.py": MODELS, "layers.py": LAYERS})
    git(folder, "clone", project.remote, machine)
    variables = os.environ | github.env | {"SPEEDTRAP_STORE": str(machine / ".speedtrap")}
    # It is set up on the Sunday before, so that Monday is an ordinary night.
    for day in range(-1, 13):
        for number in range(COMMITS_A_DAY):
            if (day, number) == (PLANTED_ON_DAY, 1):
                planted = project.commit("Smooth the activation", {"layers.py": SLOW_LAYERS})
            else:
                project.commit(f"Edit the notes, {day}.{number}", {"NOTES": f"{day}.{number}"})
        today, start = MONDAY + timedelta(day), time.perf_counter()
        for tick in ("07:00", "23:50"):
            command = speedtrap_at(f"{today}T{tick}", "cycle")
            with (folder / "cycle.log").open("a") as log:
                code = subprocess.run(command, cwd=machine, env=variables, stdout=log, stderr=log).returncode
            print(f"{today:%a %d} {tick}: exit {code}, after {time.perf_counter() - start:.0f} s", flush=True)
    return machine, planted


def main(folder: Path) -> int:
    github = NotifyingGitHub()
    machine, planted = live_two_weeks(folder, github)
    store = Store(machine / ".speedtrap")
    findings = review(store).findings
    for finding in findings:
        print(f"{finding.state}, since {finding.first_run}: {finding.title}")
    with chromium() as browser, visiting(browser, (machine / "site/index.html").as_uri()) as visit:
        chart = visit.open("trends?suite=models&config=default").locator("svg.chart").first
        dots = chart.locator(".dots.weekly circle").count()
    bisected = [each.last("bisected") for each in findings if each.last("bisected")]
    got = {
        "runs": len(store.names()),
        "findings": len(findings),
        "notifications": github.notifications,
        "culprits": [culprit for each in bisected for culprit in each.details["culprits"]],
        "weekly dots": dots,
    }
    print(json.dumps(got, indent=2), f"\nplanted: {planted}")
    return int(got != {"runs": 14, "findings": 1, "notifications": 1, "culprits": [planted], "weekly dots": 2})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute()))
