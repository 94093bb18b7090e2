"""The generated workflows: what they say, what the linters say of them, and what their steps do when run."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from actions_runner import Actions, cancel, evaluate, fill, load
from conftest import PYTHON_UNDER_TEST, Cli
from github_server import TOKEN
from history_files import Tool, write
from projects import Project, git
from slurm_cluster import slurm_cluster, wait_until

from speedtrap import Store

MONDAY, SUNDAY = ({"github.event.schedule": cron} for cron in ("0 7 * * 1-6", "0 7 * * 0"))
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
OF_THE_JOB = {"RUNNER_TEMP", "GITHUB_ENV", "GITHUB_PATH", "HOME", "SPEEDTRAP_JOB_FOLDER", "SPEEDTRAP_STORE"}
EVERYTHING = """
[configs."my.backend:fn"]
backend = "eager"

[plans.gpu]
suites = ["my models.py", "smoke"]
configs = ["default", "my.backend:fn"]
schedule = "17 3 * * mon-fri"
runner = ["self-hosted", "linux"]
python = "/opt/my env"

[plans.more]
extends = "gpu"
extra_configs = ["freezing"]
runner = ["self-hosted", "x64"]
shards = 3

[plans.hosted]
dashboard_tag = "inference-true-default-true-aotinductor-true"
runner = "ubuntu-latest"
time_limit_minutes = 360

[plans.cluster]
shards = 4
slurm = { gpus = 1 }
owners = ["acme/compilers"]

[cycle]
history = "s3://bucket/history"
build = '''
pip install -e .
echo "it's built"
'''
issue = 7
dashboard = "/srv/site"

[workflows]
install = "git+https://git.example.org/tools/speedtrap@v1"
"""


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tool := Tool(tmp_path / "store"))("init")
    return tool


@pytest.fixture(params=["starter", "everything"])
def files(request, tool, tmp_path):
    if request.param == "everything":
        (tmp_path / "speedtrap.toml").write_text(EVERYTHING)
    tool("workflows")
    return sorted((tmp_path / ".github/workflows").iterdir())


@pytest.mark.parametrize("linter", [["actionlint"], ["zizmor", "--offline", "--strict-collection"]], ids=lambda c: c[0])
def test_the_linters_find_nothing(files, linter):
    if not shutil.which(linter[0], path=PATH):
        pytest.skip(f"needs {linter[0]}")
    result = subprocess.run([*linter, *files], env=os.environ | {"PATH": PATH}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_inputs_are_declared_used_and_reach_commands_only_as_variables(files):
    for file in files:
        workflow = load(file)
        declared = workflow["on"].get("workflow_dispatch", {}).get("inputs", {})
        assert set(re.findall(r"\binputs\.([\w-]+)", file.read_text())) == declared.keys()
        scripts = [(job, step) for job in workflow["jobs"].values() for step in job["steps"] if "run" in step]
        for job, step in scripts:
            assert "${{" not in step["run"]
            given = step.get("env", {})
            assert all(f'"${name}"' in step["run"] for name in given if "inputs." in str(given[name]))
            used = set(re.findall(r"\$([A-Z_]+)", step["run"])) - OF_THE_JOB
            assert used <= {*given, *job.get("env", {})}


def test_a_cancel_reaches_speedtrap_in_every_step_that_measures(files):
    scripts = [step.get("run", "") for file in files for job in load(file)["jobs"].values() for step in job["steps"]]
    commands = [line for text in scripts for line in text.replace("\\\n", "").splitlines()]
    measuring = [line for line in commands if re.search(r"speedtrap (run|cycle|compare|bisect) ", line)]
    assert len(measuring) >= 9
    assert [line for line in measuring if not line.startswith("exec ") or "||" in line] == []


def test_permissions_and_concurrency(tool, tmp_path):
    tool("workflows", "--out", "out")
    workflows = {file.stem.removeprefix("speedtrap-"): load(file) for file in (tmp_path / "out").iterdir()}
    assert all(workflow["permissions"] == {} for workflow in workflows.values())
    jobs = {f"{name}/{key}": job for name, workflow in workflows.items() for key, job in workflow["jobs"].items()}
    assert {
        (name, right) for name, job in jobs.items() for right, how in job["permissions"].items() if how != "read"
    } == {
        ("nightly/merge", "contents"),
        ("nightly/merge-2", "contents"),
        ("micro/merge", "contents"),
        ("pull-request/compare", "pull-requests"),
    }

    def concurrency(event, number, facts):
        context = {"github.event_name": event, "github.run_id": number, "github.ref": "refs/heads/main", **facts}
        return tuple(fill(workflows["nightly"]["concurrency"], context).values())

    scheduled = [concurrency("schedule", number, facts) for number, facts in enumerate([MONDAY, MONDAY, SUNDAY], 1)]
    by_hand = [concurrency("workflow_dispatch", number, {"inputs.max_autotune": number == 6}) for number in (4, 5, 6)]
    assert [cancels for _, cancels in scheduled + by_hand] == [False] * 3 + [True] * 3
    assert by_hand[0] == by_hand[1]
    assert len({group for group, _ in scheduled + by_hand}) == 5


@pytest.mark.parametrize(
    ("facts", "plan"),
    [
        ({"github.event.schedule": "0 1 * * *"}, "small"),
        ({"github.event.schedule": "0 3 * * *"}, "large"),
        ({"inputs.default": True}, "small"),
        ({"inputs.dynamic": True}, "medium"),
        ({"inputs.freezing": True}, "large"),
        ({"inputs.dynamic": True, "inputs.freezing": True}, "large"),
    ],
)
def test_one_plan_of_a_file_runs_and_on_its_own_runner(tool, tmp_path, facts, plan):
    (tmp_path / "speedtrap.toml").write_text(
        '[plans.small]\nconfigs = ["default"]\nschedule = "0 1 * * *"\n'
        '[plans.medium]\nextends = "small"\nextra_configs = ["dynamic"]\n'
        '[plans.large]\nextends = "medium"\nextra_configs = ["freezing"]\nschedule = "0 3 * * *"\n'
        'runner = "ubuntu-latest"'
    )
    tool("workflows")
    jobs = load(tmp_path / ".github/workflows/speedtrap-small.yml")["jobs"].values()
    measure, merge = (job for job in jobs if evaluate(job["if"], facts))
    assert (measure["env"]["PLAN"], merge["env"]["PLAN"]) == (plan, plan)
    assert any(step.get("name") == "Install torch" for step in measure["steps"]) == (plan == "large")


def test_check_tells_what_is_out_of_date_and_only_our_files_are_changed(tool, tmp_path):
    folder, settings = tmp_path / ".github/workflows", tmp_path / "speedtrap.toml"
    assert "speedtrap-micro.yml is missing" in tool("workflows", "--check", code=1).stdout
    assert not folder.exists()
    tool("workflows")
    (folder / "speedtrap-mine.yml").write_text("name: mine")
    tool("workflows", "--check")
    settings.write_text(settings.read_text().replace("= 1440", "= 1500").replace("[plans.micro]", "[plans.small]"))
    assert tool("workflows", "--check", code=1).stdout.splitlines()[:3] == [
        ".github/workflows/speedtrap-nightly.yml is out of date.",
        ".github/workflows/speedtrap-small.yml is missing.",
        ".github/workflows/speedtrap-micro.yml is no longer wanted.",
    ]
    tool("workflows")
    tool("workflows", "--check")
    settings.write_text("[plans.mine]")
    assert "not written by speedtrap" in tool("workflows", code=2).stderr
    assert (folder / "speedtrap-mine.yml").read_text() == "name: mine"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[plans.x]\nschedule = "*/2 * * * *"', "line 2, in [plans.x]: GitHub starts a schedule every 5 minutes"),
        ('[plans.x]\nschedule = "0 7 * * 7"', "Sunday as 0"),
        ('[plans."../x"]', "Keep to letters"),
        ("[plans.bisect]", "two workflows would be called"),
        (f"[plans.x]\nconfigs = {[f'c{number}' for number in range(26)]}", "25 switches"),
        ('[plans.x]\n[cycle]\nbuild = "echo ${{ github.head_ref }}"', "line 3, in [cycle]: GitHub would read"),
        ('[plans.x]\n[workflows]\ninstall = "speedtrap[s3]>=0.1"', "not on PyPI"),
        ('[plans.x]\n[workflows]\ninstall = "git+https://me:pass@git.example.org/x"', "password"),
        ('[plans.x]\n[workflows]\nshared_folder = "~/jobs"', "line 3, in [workflows]: shared_folder must be"),
        ("", "speedtrap init"),
    ],
    ids=lambda text: text[-20:],
)
def test_what_github_cannot_do_is_refused(tool, tmp_path, text, message):
    (tmp_path / "speedtrap.toml").write_text(text)
    assert message in tool("workflows", code=2).stderr
    assert not (tmp_path / ".github").exists()


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "https://me:pass@git.example.org/st", "vcs_info": {"commit_id": "abc"}},
            "git+https://git.example.org/st@abc",
        ),
        (
            {"url": "ssh://git@git.example.org:2222/st", "vcs_info": {"commit_id": "abc"}},
            "git+https://git.example.org/st@abc",
        ),
        ({"url": "git@git.example.org:st", "vcs_info": {"commit_id": "abc"}}, "git+https://git.example.org/st@abc"),
        ({"url": "https://example.org:8443/st.whl", "archive_info": {}}, "https://example.org:8443/st.whl"),
        ({"url": "file:///nowhere/st.whl", "archive_info": {}}, None),
    ],
)
def test_by_default_runners_install_speedtrap_from_where_this_one_came(tool, tmp_path, monkeypatch, origin, source):
    (facts := tmp_path / "site/speedtrap-1.dist-info").mkdir(parents=True)
    (facts / "METADATA").write_text("Name: speedtrap")
    (facts / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(facts.parent)
    assert ("`install`" in tool("workflows").stderr) == (source is None)
    text = (tmp_path / ".github/workflows/speedtrap-bisect.yml").read_text()
    assert re.findall(r"install --quiet (.*)", text) == [source] * bool(source)


SETTINGS = f"""
[plans.nightly]
suites = ["models.py"]
configs = ["eager"]
modes = ["inference", "training"]
device = "cpu"
threads = 1
python = "{PYTHON_UNDER_TEST}"
schedule = "0 7 * * 1-6"
time_limit_minutes = 720
shards = 2

[plans.weekly]
extends = "nightly"
extra_configs = ["max_autotune"]
schedule = "0 7 * * 0"
time_limit_minutes = 1440
shards = 1

[plans.micro]
suites = ["models.py:Scale"]
configs = ["eager"]
device = "cpu"
threads = 1
python = "{PYTHON_UNDER_TEST}"
tag = "ciflow/micro/*"

[cycle]
issue = 1
build = "touch built"
confirm_minutes = 0

[workflows]
pull_request = "micro"
"""
MODELS = """
import torch

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * self.weight

    def get_example_inputs(self):
        return (torch.ones(8),)
"""


def set_up(project, settings):
    project.commit("Start", {"speedtrap.toml": settings, "models.py": MODELS})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        # A runner that has speedtrap already, wherever this copy came from.
        patch.setattr("speedtrap.automation.workflows.steps._own_source", str)
        Tool(project.folder.parent / "unused")("workflows")
    project.commit("Add the workflows")
    return project


@pytest.fixture
def project(tmp_path):
    return set_up(Project(tmp_path), SETTINGS)


@pytest.fixture
def actions(tmp_path, project, github):
    return Actions(tmp_path, project, github, {"PATH": PATH})


def history(project):
    (cli := Cli(project.folder))("store", "pull", "git:speedtrap-history")
    return Store(cli.store)


def columns(run):
    return sorted((each.cell.config, each.cell.mode, str(each.status)) for each in run.outcomes)


def assert_passed(jobs, *names):
    assert [name for name, job in jobs.items() if job.passed] == list(names), [job.log for job in jobs.values()]


@pytest.mark.compiles
def test_monday_sunday_and_dispatch(actions, project, github):
    monday = actions.start("nightly", "schedule", MONDAY)
    assert_passed(monday, "divide", "measure.1", "measure.2", "merge")
    run = history(project).read("nightly-1")
    assert columns(run) == [("eager", "inference", "pass"), ("eager", "training", "pass")]
    assert (run.plan.name, run.trigger, monday["measure.1"].minutes) == ("nightly", "schedule", 720)
    assert (monday["measure.1"].folder / "work/built").exists()
    assert monday["measure.1"].variables["HF_TOKEN"].startswith("hf_")
    assert "GITHUB_TOKEN" not in monday["measure.1"].variables
    assert "nightly-1" in monday["merge"].summary
    assert "nightly-1" in github.comments[1][-1]["body"]
    assert (actions.artifacts / "report/dashboard/index.html").exists()

    sunday = actions.start("nightly", "schedule", SUNDAY)
    run = history(project).read("weekly-2")
    assert columns(run) == [
        (each, mode, "pass") for each in ("eager", "max_autotune") for mode in ("inference", "training")
    ]
    assert (run.plan.name, run.trigger, sunday["measure-2.1"].minutes) == ("weekly", "schedule", 1440)

    # Its only shard with any cell is lost, and the merge job still tells of it.
    by_hand = actions.start("nightly", "workflow_dispatch", inputs={"training": False}, lost=["measure.1"])
    assert_passed(by_hand, "divide", "measure.2")
    run = history(project).read("nightly-3")
    assert (columns(run), run.trigger) == ([("eager", "inference", "missing")], "manual")
    assert "missing" in by_hand["merge"].summary

    inputs = {"inference": False, "eager": False, "max_autotune": True}
    assert_passed(actions.start("nightly", "workflow_dispatch", inputs=inputs), "measure-2.1", "merge-2")
    assert columns(history(project).read("weekly-4")) == [("max_autotune", "training", "pass")]
    stored = [path for path in project.folder.parent.rglob("*") if path.is_file()]
    assert not [path for path in stored if TOKEN.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_fork_runs_no_schedule_and_a_night_without_shards_is_told(actions, github):
    assert actions.start("nightly", "schedule", MONDAY | {"github.event.repository.fork": True}) == {}
    jobs = actions.start("nightly", "schedule", MONDAY, lost=["divide"])
    assert [(name, job.passed) for name, job in jobs.items()] == [("divide", False), ("merge", False)]
    assert "nothing was measured" in github.comments[1][0]["body"]


def on_a_branch(project, files):
    """Returns the merge base and the branch's tip. Main has moved on since."""
    base = git(project.folder, "rev-parse", "HEAD")
    project.commit("Move on")
    git(project.folder, "switch", "--create", "change", base)
    return base, project.commit("Change", files)


@pytest.mark.compiles
def test_a_pushed_tag_runs_the_micro_plan_as_a_branch(actions, project):
    base, _ = on_a_branch(project, {})
    git(project.folder, "push", "origin", "HEAD:refs/tags/ciflow/micro/12")
    assert_passed(actions.start("micro", "push", {"github.ref": "refs/tags/ciflow/micro/12"}), "measure.1", "merge")
    run = history(project).read("micro-1")
    assert (run.failed, run.trigger, run.project.merge_base) == (False, "push", base)


@pytest.mark.compiles
@pytest.mark.parametrize("fork", [False, True], ids=["own", "fork"])
def test_a_pull_request_is_compared_with_its_merge_base(actions, project, github, fork):
    base, head = on_a_branch(project, {"models.py": MODELS.replace("x * self.weight", "x * self.wieght")})
    facts = {"head.sha": head, "base.sha": git(project.folder, "rev-parse", "main"), "number": 5}
    facts["head.repo.full_name"] = "someone/compiler" if fork else "acme/compiler"
    jobs = actions.start(
        "pull-request", "pull_request", {f"github.event.pull_request.{k}": v for k, v in facts.items()}
    )
    (job,) = jobs.values()
    assert not job.passed
    assert "broken" in job.summary, job.log
    assert base[:7] in job.summary
    assert job.runner == ("ubuntu-latest" if fork else "self-hosted")
    assert {"GITHUB_TOKEN", "HF_TOKEN"} & job.variables.keys() == (set() if fork else {"GITHUB_TOKEN", "HF_TOKEN"})
    assert [number for number, thread in github.comments.items() if "broken" in thread[0]["body"]] == [5] * (not fork)


@pytest.mark.slow
def test_bisect_names_the_commit_and_always_keeps_its_logs(actions, project):
    commits = [project.commit(f"Step {step}", {"time": f"{10 if step < 2 else 12} ms"}) for step in range(4)]
    inputs = {"command": 'test -e built && cat "time" # it\'s text', "good": commits[0], "bad": commits[-1]}
    (job,) = actions.start("bisect", "workflow_dispatch", inputs=inputs | {"runner": "big"}).values()
    assert (job.passed, job.runner) == (True, "big"), job.log
    assert commits[2][:7] in job.summary
    (job,) = actions.start("bisect", "workflow_dispatch", inputs=inputs | {"good": "$(touch ../ran)"}).values()
    assert not job.passed
    assert not (job.folder / "ran").exists()
    assert (actions.artifacts / "bisect-logs/summary.md").exists()
    steps = load(project.folder / ".github/workflows/speedtrap-bisect.yml")["jobs"]["bisect"]["steps"]
    assert steps[-1]["with"]["retention-days"] == 30


@pytest.mark.slow
def test_a_team_is_mentioned_with_a_token_that_can_notify_it(actions, project, github):
    set_up(project, SETTINGS.replace("shards = 2", 'shards = 2\nowners = ["someone", "acme/compilers"]'))
    advice = "::error::Add the secret SPEEDTRAP_GITHUB_TOKEN"
    assert advice in actions.start("nightly", "schedule", MONDAY, lost=["divide"])["merge"].log
    github.comments.clear()
    # The stand-in accepts only TOKEN.
    tokens = {"github.token": "ghs_cannot_see_teams", "secrets.SPEEDTRAP_GITHUB_TOKEN": TOKEN}
    assert advice not in actions.start("nightly", "schedule", MONDAY | tokens, lost=["divide"])["merge"].log
    assert len(github.comments[1]) == 1


def compared_cells(tool, tmp_path):
    """What the pull request's job would compare. `run` chooses cells by the same options."""
    tool("workflows")
    job = load(tmp_path / ".github/workflows/speedtrap-pull-request.yml")["jobs"]["compare"]
    chosen = shlex.split(re.search(r"speedtrap compare (.*?) --base", job["steps"][-1]["run"])[1])
    cells = json.loads(tool("run", *chosen, "--device", "cpu", "--dry-run", "--format", "json").stdout)
    return job["runs-on"], {(cell["suite"], cell["config"], cell["mode"], cell["dtype"]) for cell in cells}


@pytest.mark.slow
def test_init_starts_from_the_projects_own_workloads(tool, tmp_path):
    marked = "import speedtrap\n@speedtrap.workload\ndef marked(): ...\n"
    files = {"bench/my models.py": MODELS, "marked.py": marked, "train.py": "import speedtrap  # get_example_inputs"}
    not_ours = [".hidden/a.py", "env/a.py", "third_party/a.py", "tests/a.py", "other/marked.py"]
    write(tmp_path, files | dict.fromkeys(not_ours, MODELS) | {"env/pyvenv.cfg": ""})
    (tmp_path / "speedtrap.toml").unlink()
    said = tool("init").stdout
    assert "marked.py and bench/my models.py" in said
    assert "Left out other/marked.py" in said
    modes = ("training", "inference")
    cells = {(suite, "default", mode, "float32") for suite in ("marked", "my models") for mode in modes}
    assert compared_cells(tool, tmp_path) == ("self-hosted", cells)


@pytest.mark.parametrize("naming", ["from speedtrap import workload as wl", "import speedtrap as s; wl = s.workload"])
def test_init_knows_the_decorator_by_any_name(tool, tmp_path, naming):
    write(
        tmp_path, {"renamed.py": f"{naming}\n@wl\ndef marked(): ...\n", "cached.py": f"{naming}\n@cache\ndef f(): ..."}
    )
    (settings := tmp_path / "speedtrap.toml").unlink()
    tool("init")
    assert 'suites = ["renamed.py"]' in settings.read_text()


def test_init_offers_scripts_and_pull_requests_compare_those_of_a_plan(tool, tmp_path):
    loop, library = "model = torch.compile(model)\nwhile True: ...", "def fast(f): return torch.compile(f)"
    write(tmp_path, {"tools/my train.py": loop, "library.py": library, "grep.py": "re.compile('')\nfor x in y: ..."})
    (settings := tmp_path / "speedtrap.toml").unlink()
    assert "names scripts:tools_my_train, which" in tool("init").stdout
    assert "scripts" not in {suite for suite, *_ in compared_cells(tool, tmp_path)[1]}
    text = settings.read_text()
    settings.write_text(text.replace('suites = ["', 'suites = ["scripts", "', 1))
    assert {suite for suite, *_ in compared_cells(tool, tmp_path)[1]} == {"scripts"}


@pytest.mark.slow
@pytest.mark.parametrize(("suites", "suite"), [('"timm_models", "models.py"', "models"), ('"timm_models"', "smoke")])
def test_a_pull_request_is_compared_as_the_plan_measures(tool, tmp_path, suites, suite):
    settings = f"""
        [configs.ours]
        backend = "a:b"
        [plans.first]
        suites = ["micro"]
        [plans.own]
        runner = "big"
        suites = [{suites}]
        select = ["nfnet", "Scale"]
        configs = ["ours"]
        modes = ["training"]
        dtypes = ["amp"]
    """
    write(tmp_path, {"speedtrap.toml": settings, "models.py": MODELS})
    assert compared_cells(tool, tmp_path) == ("big", {(suite, "ours", "training", "amp")})


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster_actions(tmp_path, project, github, slurm):
    """Its jobs wait until they are released."""
    set_up(project, SETTINGS.replace("shards = 2", "shards = 2\nslurm = { cpus = 1, options = { hold = true } }"))
    (tmp_path / "home").mkdir()
    return Actions(tmp_path, project, github, {"PATH": PATH, "HOME": str(tmp_path / "home"), **slurm.env})


def queued(slurm):
    return slurm("squeue", "--noheader", "--format=%A").split()


@pytest.mark.slow
def test_cancelling_a_workflow_cancels_its_slurm_jobs(cluster_actions, slurm, tmp_path):
    def cancel_once_queued(job, shell):
        wait_until(lambda: queued(slurm), 60)
        cancel(shell)

    jobs = cluster_actions.start("nightly", "schedule", MONDAY, lost=["merge"], during={"Measure": cancel_once_queued})
    assert queued(slurm) == [], jobs["measure.1"].log
    assert not list((tmp_path / "home").glob("speedtrap-job*"))


@pytest.mark.compiles
def test_slurm_nodes_need_no_folder_of_the_runner(cluster_actions, slurm, project, tmp_path):
    def run_without_the_runners_folders(job, shell):
        (array,) = wait_until(lambda: queued(slurm), 60)
        hidden = job.folder.rename(tmp_path / "hidden")
        slurm("scontrol", "release", array)
        shell.wait(300)
        hidden.rename(job.folder)

    jobs = cluster_actions.start("nightly", "schedule", MONDAY, during={"Measure": run_without_the_runners_folders})
    assert_passed(jobs, "divide", "measure.1", "merge")
    run = history(project).read("nightly-1")
    assert columns(run) == [("eager", "inference", "pass"), ("eager", "training", "pass")]
    assert not list((tmp_path / "home").glob("speedtrap-job*"))


@pytest.mark.compiles
def test_a_failed_cell_fails_the_merge_job_and_not_its_shard(actions, project):
    project.commit("Break it", {"models.py": MODELS.replace("x * self.weight", "x * self.wieght")})
    assert_passed(actions.start("micro", "workflow_dispatch"), "measure.1")
    assert columns(history(project).read("micro-1")) == [("eager", "inference", "eager_error")]
