"""The starter settings, mistakes in them, and what is due when."""

import json
import random
from datetime import datetime, timedelta, timezone

import pytest
from history_files import Tool

from speedtrap.automation.due import due_slots
from speedtrap.core.errors import UserError
from speedtrap.core.run import Plan, Run
from speedtrap.plan.schedule import check_cron, latest_slot, next_slot
from speedtrap.plan.settings import load_settings

NIGHTLY = {"default", "dynamic", "cudagraphs", "aot_inductor", "freezing_cudagraphs"}


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tool := Tool(tmp_path / "store"))("init")
    return tool


def planned(tool, plan, *arguments):
    listed = tool("run", "--plan", plan, "--device", "cuda", "--dry-run", "--format", "json", *arguments).stdout
    return [tuple(cell[key] for key in ("suite", "workload", "dtype", "mode", "config")) for cell in json.loads(listed)]


def test_the_starter_plans(tool):
    plans = load_settings().plans
    assert {name: (plan.schedule, plan.time_limit_minutes, plan.runner) for name, plan in plans.items()} == {
        "nightly": ("0 7 * * 1-6", 720, "self-hosted"),
        "weekly": ("0 7 * * 0", 1440, "self-hosted"),
        "micro": ("0 7 * * *", 720, "self-hosted"),
    }
    nightly, weekly = planned(tool, "nightly"), planned(tool, "weekly")
    assert {cell[3:] for cell in nightly} == {(mode, each) for mode in ("training", "inference") for each in NIGHTLY}
    assert [cell for cell in weekly if cell[4] != "max_autotune"] == nightly != weekly
    assert {cell[0] for cell in planned(tool, "micro")} == {"micro", "generate"}


def test_init_never_overwrites(tool, tmp_path):
    (tmp_path / "speedtrap.toml").write_text("# mine")
    assert "exists" in tool("init", code=2).stderr
    assert (tmp_path / "speedtrap.toml").read_text() == "# mine"


def test_the_starters_commented_keys_are_all_real(tool, tmp_path):
    head, plans, rest = (tmp_path / "speedtrap.toml").read_text().partition("[plans.nightly]")
    lines = [line.removeprefix("# ") if " = " in line else line for line in rest.splitlines()]
    (tmp_path / "speedtrap.toml").write_text("\n".join([head, plans, *lines]))
    assert load_settings().plans["weekly"].slurm.gpus == 1
    assert load_settings().cycle.issue == 123


def test_switches(tool):
    cells = planned(tool, "weekly", "--switches", "training=false\ninference=true\ndefault=false\ndynamic=\n")
    assert {cell[3:] for cell in cells} == {("inference", each) for each in NIGHTLY - {"default"} | {"max_autotune"}}
    run = ("run", "--plan", "nightly", "--device", "cuda", "--dry-run", "--switches")
    assert "nothing to measure" in tool(*run, "training=false,inference=false", code=2).stderr
    assert "Did you mean 'training'" in tool(*run, "trianing=false", code=2).stderr
    assert "NAME=false" in tool(*run, "training=no", code=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "table", "message"),
    [
        ('"0 7 * * 0"', '"0 25 * * 0"', "plans.weekly", "not a cron line: bad hour"),
        ('"0 7 * * 0"', '"0 7 * *"', "plans.weekly", "it has 4 fields"),
        ('"0 7 * * *"', '"0 7 31 2 *"', "plans.micro", "not a cron line"),
        ('"0 7 * * *"', '"0 7 L * *"', "plans.micro", "cannot read 'L'"),
        ("shards = 1", "shard = 1", "plans.micro", "unknown key 'shard'. Did you mean 'shards'?"),
        ("shards = 6", "shards = 0", "plans.nightly", "from 1 to 256"),
        ("shards = 6", 'shards = "6"', "plans.nightly", "Expected `int`"),
        ('extends = "nightly"', 'extends = "nihgtly"', "plans.weekly", "unknown plan 'nihgtly'. Did you mean"),
        ('extends = "nightly"', 'extends = "weekly"', "plans.weekly", "extend itself"),
        ('# pull_request = "micro"', 'pull_request = "pr"', "workflows", "unknown plan 'pr'"),
        ("= 1440", "= 7201", "plans.weekly", "GitHub ends its jobs at 7200 minutes"),
        ("= 1440", '= 361\nrunner = "ubuntu-24.04"', "plans.weekly", "ends its jobs at 360 minutes"),
        ("= 1440", "= nan", "plans.weekly", "above 0"),
        ("# issue = 123", "isue = 123", "cycle", "Did you mean 'issue'?"),
        ('# slurm = { partition = "gpu", gpus', 'slurm = { partition = "gpu", gpu', "plans.nightly.slurm", "'gpus'?"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tool, tmp_path, old, new, table, message):
    text = (tmp_path / "speedtrap.toml").read_text()
    (tmp_path / "speedtrap.toml").write_text(text.replace(old, new))
    line = text[: text.index(old)].count("\n") + 1
    for command in (["workflows"], ["cycle"], ["run", "--plan", "micro", "--dry-run"]):
        error = tool(*command, code=2).stderr
        assert f"speedtrap.toml, line {line}, in [{table}]: " in error
        assert message in error
    assert [path.name for path in tmp_path.iterdir()] == ["speedtrap.toml"]


def test_lines_are_found_past_strings_comments_and_other_spellings(tmp_path):
    text = '[cycle]\nbuild = """\n[plans.x]\nschedule = 1\n"""\n# schedule = 2\n[plans]\n"x" . schedule = "often"\n'
    (path := tmp_path / "other.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    with pytest.raises(UserError, match=r"other.toml, line 8, in \[plans.x\]"):
        load_settings(path)


def test_any_text_is_a_cron_line_with_slots_around_now_or_is_refused():
    draw, now, accepted = random.Random(1), datetime(2026, 3, 4, 7, 0, 30, tzinfo=timezone.utc), 0
    fields = ["*"] * 12 + ["0", "7", "*/5", "1-6", "31", "2,4", "mon", "*/0", "5-1", "²", "-", "9" * 5000, "1#2"]
    for _ in range(500):
        try:
            check_cron(line := " ".join(draw.choices(fields, k=draw.choice([4, 5, 5, 5, 6]))))
        except UserError:
            continue
        accepted += 1
        assert latest_slot(line, now) <= now < next_slot(line, now) == next_slot(line, latest_slot(line, now))
    assert accepted > 20


def live(tool, start, hours):
    """Cron calls at these hours after the start. Returns what it starts."""
    settings, started = load_settings(), []
    for hour in hours:
        now = datetime.fromisoformat(f"{start}T00:00+00:00") + timedelta(hours=hour)
        while slots := due_slots(tool.store, settings, now):
            slot, slot.done = slots[0], True
            run = Run(slot.run_name, now.isoformat(timespec="microseconds"), Plan([], slot.plan), trigger="schedule")
            tool.store.create(run)
            slot.save(tool.store)
            started.append(slot.run_name.removesuffix("_0700").replace("-2026", ""))
    return sorted(started)


def test_each_slot_is_started_once_and_downtime_is_caught_up_once(tool):
    # Saturday. The first weekly run stands for this day's nightly too.
    assert live(tool, "2026-03-07", [8]) == ["micro-03-07", "weekly-03-01"]
    assert live(tool, "2026-03-08", [6.9]) == []
    assert live(tool, "2026-03-08", [7, 7, 8, 23, 31, 32]) == [
        *("micro-03-08", "micro-03-09", "nightly-03-09", "weekly-03-08")
    ]
    assert live(tool, "2026-03-13", [3, 4]) == ["micro-03-12", "nightly-03-12"]
    assert live(tool, "2026-04-01", [12, 13]) == ["micro-04-01", "weekly-03-29"]


def test_a_slot_that_another_machine_ran_is_not_due(tool):
    live(tool, "2026-03-07", [8])
    (other := Tool(tool.path.with_name("other")))("store", "pull", tool.path)
    assert live(other, "2026-03-07", [9]) == []


def test_a_killed_cycle_is_taken_up_again_but_not_for_ever(tool):
    now = datetime(2026, 3, 7, 8, tzinfo=timezone.utc)
    for attempt in range(4):
        (slot,) = (each for each in due_slots(tool.store, load_settings(), now) if each.plan == "micro")
        assert slot.attempts == attempt
        slot.attempts += 1
        slot.save(tool.store)
    assert "micro" not in [each.plan for each in due_slots(tool.store, load_settings(), now)]
