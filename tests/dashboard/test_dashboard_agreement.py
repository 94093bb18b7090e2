"""Each view's counts, states and order against the command line's, on drawn stores, filters and dates."""

import contextlib
import json
import random
import re
from datetime import date, timedelta
from urllib.parse import urlencode

import pytest
import showcase
from dashboard_helpers import serving, visiting
from history_files import Tool, write

from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.environment import Environment, Machine, Project
from speedtrap.core.text import plural
from speedtrap.dashboard import moments
from speedtrap.dashboard.export import export_site

pytestmark = pytest.mark.slow
DAYS = [date(2026, 3, 1) + timedelta(day) for day in range(12)]
MODELS = [("vision", "resnet"), ("vision", "vit"), ("vision", "unet"), ("text", "bert"), ("text", "gpt")]
CONFIGS = ["default", "cudagraphs", "dynamic"]
FAULTS = [status for status in Status if status is not Status.PASS]
FIELDS = ("suite", "workload", "config")


class Fates:
    """From some day on, and for a while, a workload or one of its configs is slower, faster, broken or edited."""

    def __init__(self, draw):
        self._draw, self._spells = draw, []
        for fate in [0.7, 1.08, 1.5, 2, "compile", "edited", Status.NOT_COMPILED, *draw.sample(FAULTS, 6)]:
            first, config = draw.randrange(1, len(DAYS)), draw.choice([None, *CONFIGS])
            self._spells.append((draw.choice(MODELS)[1], config, DAYS[first : first + draw.choice([1, 3, 9])], fate))

    def outcome(self, cell, day):
        own = [spell for spell in self._spells if spell[0] == cell.workload and spell[1] in (None, cell.config)]
        fates = [fate for *_, days, fate in own if day in days]
        status = next((fate for fate in fates if isinstance(fate, Status)), Status.PASS)
        slower = next((fate for fate in fates if isinstance(fate, int | float)), 1)
        latency, eager, compile_s = (round(usual * self._draw.gauss(1, 0.01), 2) for usual in (20 * slower, 30, 40))
        metrics = {"latency_ms": latency, "eager_latency_ms": eager, "speedup": round(eager / latency, 4)}
        metrics["compile_s"] = compile_s * (2 if "compile" in fates else 1)
        reason = "" if status.worked else f"{status} on {day}"
        version = "v2" if "edited" in fates else "v1"
        return Outcome(cell, status, reason, metrics if status.has_figures(metrics) else {}, workload_hash=version)


def measured(tool, draw):
    """Returns its runs of the main line as (name, day, plan and machine), oldest first."""
    fates, runs = Fates(draw), []
    narrower_from, raised_on, branched_on = (draw.choice(DAYS[3:]) for _ in range(3))

    def models(day, configs):
        cells = (Cell(*model, config, "inference", "amp", "cuda") for model in MODELS for config in configs)
        return [fates.outcome(cell, day) for cell in cells]

    def add(day, hour, plan, machine, outcomes, branch="main"):
        project = Project(branch, showcase.commit_of(day), default_branch="main")
        facts = {"environment": Environment(Machine(accelerator=machine)), "project": project}
        name, trigger = f"{plan or branch}-{machine}-{day}", "schedule" if plan else "pull_request"
        showcase.add_run(tool.store, name, f"{day}T{hour:02}:00:00+00:00", outcomes, plan, trigger=trigger, **facts)
        runs.extend([(name, day, (plan, machine))] * bool(plan))

    for day in DAYS:
        configs = CONFIGS[:2] if day >= narrower_from else CONFIGS
        if day.isoweekday() == 3:
            add(day, 1, "weekly", "A100", models(day, [*configs, "max_autotune"]))
        else:
            add(day, 1, "nightly", "A100", models(day, configs))
        if day == DAYS[0] or draw.random() < 0.4:
            add(day, 5, "nightly", "H100", models(day, CONFIGS[:1]))
        if day == branched_on:
            add(day, 6, "", "A100", models(draw.choice(DAYS), CONFIGS[:1]), "topic")
        kernel = showcase.kernel_outcome("gemv", draw)
        kernel.targets = {"bandwidth_gb_s": 990 if day >= raised_on else 850}
        add(day, 9, "micro", "A100", [kernel])
    return runs


def ask(tool, *arguments):
    return json.loads(tool(*arguments, "--format", "json").stdout)


def key_of(cell):
    return tuple(cell[name] for name in FIELDS)


def rows_of(visit, table):
    return visit.download(table) if visit.page.locator(f"#{table}-csv").count() else []


def tiles_of(visit):
    texts = (" ".join(text.split()) for text in visit.page.locator(".tile").all_inner_texts())
    return dict(re.match(r"(\D+) ([\d/]+)", text).groups() for text in texts)


class Question:
    """One filter and one date, and what the command line says of them."""

    def __init__(self, tool, visit, runs, day, filters):
        self.tool, self.visit, self.runs, self.day, self.filters = tool, visit, runs, day, filters

    def open(self, view, **parameters):
        return self.visit.open(f"{view}?{urlencode(self.filters | parameters)}")

    def is_chosen(self, cell):
        return all(cell[name] == value for name, value in self.filters.items())

    def standing(self, day):
        """By cell and machine: the last run of each plan that has it."""
        last = {plan: name for name, on, plan in self.runs if on <= day}
        found = {}
        for name, _, (_, machine) in (run for run in self.runs if run[0] in last.values()):
            report = ask(self.tool, "report", name)
            found |= {(key_of(row["cell"]), machine): (name, row) for row in report["workloads"]}
        return {key: (name, row) for key, (name, row) in found.items() if self.is_chosen(row["cell"])}

    def check_findings(self, since, **more):
        def wanted(*options):
            for finding in ask(self.tool, "findings", "--as-of", self.day, *options):
                is_over = finding["state"] == "resolved"
                current = [change for change in finding["regressions"] if is_over or not change["resolved_run"]]
                if not self.filters or any(self.is_chosen(change["cell"]) for change in current):
                    yield finding["id"], finding["state"], finding["title"]

        for options, parameters in (((), more), (("--since", since), {"from": since, "began": "here"})):
            self.open("findings", to=self.day, **parameters)
            shown = [(row["id"], row["state"], row["finding"]) for row in rows_of(self.visit, "findings")]
            assert shown == list(wanted(*options))
        return sum(state in ("suspected", "confirmed") for _, state, _ in wanted())

    def check_overview_and_status(self, open_count):
        report, standing = ask(self.tool, "report", self.day), self.standing(self.day)
        statuses = [row["status"] for row in report["workloads"] if self.is_chosen(row["cell"])]
        failing = {key: row["status"] for key, (_, row) in standing.items() if Status(row["status"]).failed}
        self.open("overview", to=self.day)
        assert self.visit.text("h1").lower().partition(":")[0] == report["verdict"]
        coverage = f"{len(statuses) - statuses.count('missing')}/{len(statuses)}"
        assert tiles_of(self.visit) == {"Coverage": coverage, "Failing": str(len(failing)), "Open": str(open_count)}
        self.visit.after(self.visit.page.locator(".tile a").first.click)
        rows = rows_of(self.visit, "status")
        assert {(key_of(row), row["machine"]): row["now"] for row in rows} == failing and len(rows) == len(failing)
        names, broke = [name for name, *_ in self.runs], []
        for row in rows:
            own = [name for name in names if row.get(name)]
            well = [name for name in own if not Status(row[name]).failed]
            assert row["since"] == own[own.index(well[-1]) + 1 if well else 0]
            assert row["reason"].endswith(own[-1][-10:]) or row["now"] == "missing"
            broke.append(names.index(row["since"]) if well else -1)
        assert broke == sorted(broke, reverse=True)
        return len(rows)

    def check_dates(self, earlier):
        before, after = self.standing(earlier), self.standing(self.day)
        ends = {key: (before[key][0], name) for key, (name, _) in after.items() if key in before}
        expected = {"newly_failing": set(), "worse": set(), "better": set()}
        for base, new in {pair for pair in ends.values() if len(set(pair)) > 1}:
            difference = ask(self.tool, "report", new, "--base", base)["difference"]
            for kind, found in expected.items():
                keys = (((key_of(each["cell"]), each["machine"]), each["metric"]) for each in difference[kind])
                found.update((*key, metric) for key, metric in keys if ends.get(key) == (base, new))
        self.open("compare", base=earlier, new=self.day)
        shown = {"newly_failing": {(key_of(row), row["machine"], "status") for row in rows_of(self.visit, "lost")}}
        moved = rows_of(self.visit, "moved")
        for kind in ("worse", "better"):
            shown[kind] = {(key_of(row), row["machine"], row["metric"]) for row in moved if row["verdict"] == kind}
        assert shown == expected
        return len(moved)

    def check_runs(self, base, new):
        difference = ask(self.tool, "report", new, "--base", base)["difference"]
        self.visit.open(f"compare?base={base}&new={new}")
        shown = [(key_of(row), row["metric"]) for row in rows_of(self.visit, "moved")]
        assert shown == [(key_of(each["cell"]), each["metric"]) for each in difference["worse"] + difference["better"]]
        tiles, unpaired = tiles_of(self.visit), rows_of(self.visit, "unpaired")
        counts = [difference["compared"], len(difference["newly_failing"]), difference["fixed"]]
        assert [int(tiles[name]) for name in ("Compared", "Dropped out", "Fixed")] == counts
        assert sum(row["new"] == "not run" for row in unpaired) == difference["dropped"]
        notices = [f"{plural(count, 'cell')}: {why}" for why, count in difference["unlike"].items()]
        assert [notice for notice in notices if notice not in self.visit.text()] == []

    def check_target(self):
        [target] = ask(self.tool, "report", self.day)["targets"]
        self.visit.open(f"micro?to={self.day}")
        [row] = self.visit.download("micro-0")
        verdict = "missed" if target["value"] < target["limit"] else "met"
        assert (float(row["target"]), row["verdict"]) == (target["limit"], verdict)


@pytest.mark.parametrize(("seed", "form"), [(1, "served"), (2, "disk")])
def test_every_view_agrees_with_the_command_line(browser, tmp_path, seed, form):
    draw, tool = random.Random(seed), Tool(tmp_path / "store")
    runs = measured(tool, draw)
    accepted = next(finding for finding in ask(tool, "findings") if finding["state"] == "confirmed")
    tool("findings", "accept", accepted["id"], "--note", "a fair price")
    exported = form == "disk" and contextlib.nullcontext(export_site(tool.store, tmp_path / "site").as_uri())
    with exported or serving(tool.store) as address, visiting(browser, address) as visit:
        for view in ("overview", "findings"):
            assert re.search(r"Accepted: a fair price (since \d+ Mar )?accepted", visit.open(view) and visit.text())
        seen = []
        filters = [{}, {"suite": draw.choice(MODELS)[0]}, {"config": draw.choice(CONFIGS[:2])}]
        for chosen, day in zip(draw.sample(filters, 3), [*draw.sample(DAYS[4:-1], 2), DAYS[-1]], strict=True):
            asked, earlier = Question(tool, visit, runs, day, chosen), draw.choice(DAYS[: DAYS.index(day)])
            open_count = asked.check_findings(earlier, branch=draw.choice(["", "topic"]))
            seen.append((open_count, asked.check_overview_and_status(open_count), asked.check_dates(earlier)))
            asked.check_runs(*draw.sample([name for name in tool.store.names() if "micro" not in name], 2))
            asked.check_target()
        assert all(map(any, zip(*seen, strict=True))), "the draw has too little in it to disagree about"


def test_a_config_that_an_import_lacks_was_not_run(browser, tmp_path):
    tool, rows = Tool(tmp_path / "store"), "dev,name,batch_size,speedup\ncuda,a,4,1.5\ncuda,b,4,1.2\n"
    nights = [["inductor", "inductor_no_cudagraphs"]] * 2 + [["inductor", "inductor_no_cudagraphs", "aot_eager"]]
    for day, compilers in zip(DAYS, [*nights, ["inductor"]], strict=False):
        files = {f"{compiler}_torchbench_amp_training_cuda_performance.csv": rows for compiler in compilers}
        tool("import", write(tmp_path / day.strftime("day_%j_%d_%m_%y_performance_amp_1"), files))
    report = ask(tool, "report")
    with visiting(browser, export_site(tool.store, tmp_path / "site").as_uri()) as visit:
        page = visit.open()
        assert tiles_of(visit)["Failing"] == str(report["coverage"]["missing"]) == "2"
        assert re.search(r"default (\d+ Mar )?not run", visit.text("#suites"))
        page.focus("#speedup-0")
        page.keyboard.press("End")
        assert visit.text("#tooltip").count("not run") == 1 and "failed" not in visit.text("#tooltip")
        visit.open("compare")
        unpaired = [(row["config"], row["new"]) for row in visit.download("unpaired")]
        assert unpaired == [("aot_eager", "not run")] * report["difference"]["dropped"] != []


def test_an_export_says_when_it_has_no_room_for_a_date(browser, tmp_path, monkeypatch):
    measured(tool := Tool(tmp_path / "store"), random.Random(3))
    for budget in ("_FINDINGS_BUDGET", "_LIMITS_BUDGET"):
        monkeypatch.setattr(moments, budget, (1, 1))
    with visiting(browser, export_site(tool.store, tmp_path / "site").as_uri()) as visit:
        visit.open(f"overview?to={DAYS[5]}")
        assert visit.text("h1") == "No verdict in this export"
        assert "as of 12 Mar 2026" in visit.text() and f"findings --as-of micro-A100-{DAYS[5]}" in visit.text()
        visit.open(f"compare?base={DAYS[1]}&new={DAYS[5]}")
        assert "noise only as of 12 Mar 2026" in visit.text()
