"""The dashboard in real Chromium. Every visit also checks the console, and that no request leaves the page's home."""

import contextlib
import itertools
import re
import shlex
from datetime import datetime, timedelta

import pytest
import showcase
from conftest import SHARED
from dashboard_helpers import NARROW, WIDE, serving, visiting
from history_files import Tool

from speedtrap.analysis.findings.review import review
from speedtrap.cli.measure.bisect import command as bisect_command
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.environment import Environment, Machine, Project
from speedtrap.core.text import format_ratio
from speedtrap.dashboard.export import export_site
from speedtrap.formats.importer import Given, Importer
from speedtrap.report.model import make_report
from speedtrap.store import Store
from speedtrap.store.decision import BISECTED

pytestmark = pytest.mark.slow
ARCHIVE = SHARED / "data/upstream/runner-archive-2023-a100-amp"
CULPRIT = "First bad commit: 0123abc Pad every matrix product"


def finding_of(store, night):
    return next(each for each in review(store).findings if each.first_run == f"nightly-{night}")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    built = showcase.build(tmp_path_factory.mktemp("store"))
    built.decide(finding_of(built, showcase.SLOWDOWN).decision(BISECTED, CULPRIT, built.resolve("latest")))
    return built


@pytest.fixture(scope="module")
def addresses(browser, store, tmp_path_factory):
    with serving(store) as served:
        yield {"served": served, "disk": export_site(store, tmp_path_factory.mktemp("site")).as_uri()}


@pytest.fixture
def visit(browser, addresses):
    with visiting(browser, addresses["served"], permissions=["clipboard-read", "clipboard-write"]) as opened:
        yield opened


@pytest.mark.parametrize(
    ("form", "viewport", "scheme"), [("served", WIDE, "light"), ("disk", NARROW, "dark")], ids=["served", "disk"]
)
def test_every_view(browser, store, addresses, form, viewport, scheme):
    expected = {
        "": ["No new regression", "43/43", "yolov3", "recovered", "weekly"],
        "trends": ["huggingface", "max_autotune", "machine or packages changed"],
        "trends?suite=torchbench": ["Pass rate", "Compile time", "Memory compression", "resnet50"],
        "compare?base=nightly-10": ["Dropped out", "illegal memory access", "What moved", "triton: 3.5.0 → 3.5.1"],
        "configs": ["max_autotune", "calls", "after "],
        "findings": [CULPRIT, "resolved", "confirmed"],
        f"findings?id={finding_of(store, showcase.SLOWDOWN).id}": [CULPRIT, "project commit", "nightly-45", "T5Small"],
        "grid": ["yolov3", "crash"],
        "micro": ["gemv", "missed", "met", "1,400 GB/s"],
        "workload?workload=resnet50": [
            "eager baseline",
            "20 samples",
            "Tensor.item()",
            "speedtrap run torchbench:resnet50",
        ],
        "workload?workload=nothing": ["No workload is named"],
        "overview?from=2001-01-01&to=2001-01-02": ["Nothing matches"],
        "compare?base=nothing&new=constructor": ["No run, branch or date matches"],
        "__proto__?days=-&from=x&pick=,,&suites.sort=nothing&suites.rows=-1": ["43/43"],
    }
    with visiting(browser, addresses[form], viewport, color_scheme=scheme) as visit:
        for view, phrases in expected.items():
            page = visit.open(view)
            text = visit.text()
            assert [phrase for phrase in phrases if phrase not in text] == [], view
            assert not re.search(r"\b(NaN|undefined|null|Infinity|false)\b", text), view
            assert not page.locator(".chart:not(:has(.series))").count(), view
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view
        assert "gone silent" not in text


def test_each_kind_of_run_has_its_own_mark(visit):
    def count(config, mark):
        return visit.page.locator(f"#metric-0 [data-label={config}] {mark}").count()

    visit.open("workload?workload=yolov3")
    assert (count("max_autotune", ".dots.weekly circle"), count("max_autotune", "path.line")) == (7, 0)
    assert (count("default", "path.line"), count("default", ".dots.manual *"), count("default", ".dots.branch *")) == (
        1,
        1,
        0,
    )
    assert count("default", ".band") == count("cudagraphs", ".change.worse") == 1
    # The line stops at the last night that worked, and each failure is a cross of two strokes.
    line, failures = (
        visit.page.get_attribute(f"#metric-0 [data-label=default] {mark}", "d") for mark in (".line", ".failure")
    )
    assert (line.count("L") + 1, failures.count("M")) == (showcase.BREAKAGE, showcase.NIGHTS - showcase.BREAKAGE)
    assert "illegal memory access" in visit.text()
    visit.page.get_by_text("Compiled 3 graphs").wait_for()

    visit.after(lambda: visit.page.select_option("#filter-branch", "fuse-norms"))
    assert count("default", ".dots.branch *") == 1
    visit.click("Overview")
    assert re.search(r"against nightly-40 Branch run", visit.text())


def test_hover_zoom_and_pick_with_a_mouse(visit, store):
    page = visit.open("workload?workload=resnet50")
    box = page.locator("#metric-1").bounding_box()

    def place(share):
        return box["x"] + share * box["width"], box["y"] + 90

    page.mouse.move(*place(0.97))
    assert f"nightly-55 torch 2.9.1 · main {showcase.commit_of(55)[:10]}" in visit.text("#tooltip")
    page.mouse.move(*place(0.4))
    page.mouse.down()
    page.mouse.move(*place(0.7))
    visit.after(page.mouse.up)
    assert 10 < page.get_attribute("#metric-1 [data-label=default] .line", "d").count("L") < 30

    box = page.locator("#metric-1").bounding_box()
    for share in (0.98, 0.2):
        visit.after(lambda share=share: page.mouse.click(*place(share)))
    bad, good = map(int, re.search(r"pick=nightly-(\d+)%2Cnightly-(\d+)", page.url).groups())
    assert re.search("--metric latency_ms .* --workload torchbench:resnet50", visit.copied_command())

    visit.after(page.locator("#to-picks").click)
    assert [page.input_value(f"#{side}-run") for side in ("base", "new")] == [f"nightly-{good}", f"nightly-{bad}"]


def point_at(page, selector):
    page.locator(selector).first.scroll_into_view_if_needed()
    box = page.locator(selector).first.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_bisect_command_is_of_the_cell_and_metric_that_were_picked(visit, store):
    page = visit.open("workload?workload=resnet50")
    for dot in ("circle:nth-child(3)", "circle:nth-child(5)"):
        # Each is six hours from a nightly run, and the pointer is nearer to that in time.
        x, y = point_at(page, f"#metric-2 [data-label=max_autotune] .dots.weekly {dot}")
        visit.after(lambda x=x, y=y: page.mouse.click(x + 2, y))
    assert "Bisect compile time of resnet50 max_autotune" in visit.text(".picks")
    command = visit.copied_command()
    given = bisect_command.make_context("bisect", shlex.split(command)[2:]).params
    wanted = {"repo": ".", "good": showcase.commit_of(17), "bad": showcase.commit_of(31), "store_path": store.path}
    wanted |= {"workload": "torchbench:resnet50", "config": "max_autotune", "mode": "training", "metric": "compile_s"}
    assert wanted.items() <= given.items() and command in visit.text(".picks")

    visit.open("compare?base=nightly-23&new=nightly-53&suite=torchbench")
    visit.after(page.locator("#lost .why").first.click)
    assert re.search("--metric status .* --workload torchbench:yolov3", visit.copied_command())
    visit.open("compare?base=nightly-27&new=nightly-28&moved.search=vgg16+latency")
    visit.after(page.locator("#moved .why").first.click)
    assert f"--good {showcase.commit_of(28)} --bad {showcase.commit_of(27)}" in visit.copied_command()


def test_a_date_is_typed_and_stepped_key_by_key(visit, store):
    day = datetime.fromisoformat(store.read("nightly-24").started).date()
    for view, field in (("overview?from=2001-01-01&to", "filter-to"), ("compare?new", "new-date")):
        page = visit.open(f"{view}=2001-{day.month % 12 + 1:02}-15")
        page.focus(f"#{field}")
        month, *rest = day.strftime("%m %d %Y").split()
        # A slow typist: the page is drawn for the date so far, and the typing goes on.
        visit.after(lambda page=page, month=month: page.keyboard.type(month))
        page.keyboard.type("".join(rest))
        page.wait_for_url(f"**={day}*")
        visit.settle()
        assert "nightly-24" in visit.text() and page.input_value(f"#{field}") == str(day)
        page.keyboard.press("ArrowLeft")
        step = 1 if day.day < 15 else -1
        for _ in range(2):
            visit.after(lambda page=page, step=step: page.keyboard.press("ArrowUp" if step > 0 else "ArrowDown"))
        assert f"={day + timedelta(2 * step)}" in page.url


def test_an_end_date_shows_what_was_known_then(visit, store):
    collapse, day = finding_of(store, showcase.COLLAPSE), store.read("nightly-24").started[:10]
    page = visit.open(f"overview?to={day}")
    assert "Regressed" in visit.text(".verdict") and "confirmed" in visit.text("ul.findings li")
    [row] = [row for row in make_report(store, day).summaries if row.scope.config == "cudagraphs"][-1:]
    assert page.text_content("#speedup-2 .callout").endswith(f"→ {row.figures['speedup'].value:.2f}×")
    visit.open(f"findings?to={day}&id={collapse.id[:5].upper()}")
    assert visit.text("h1") == collapse.title and "it was confirmed" in visit.text(".banner.plain")


@pytest.mark.parametrize("form", ["served", "disk"])
def test_two_picks_are_explained(browser, addresses, store, form):
    explained = Tool(store.path)("explain", "nightly-46", "T5Small", "--base", "nightly-45", "--config", "default")
    with visiting(browser, addresses[form]) as visit:
        page = visit.open("workload?workload=T5Small&pick=nightly-45,nightly-46")
        causes = page.locator("#between .causes").first.locator("li").all_inner_texts()
        assert len(causes) > 1 and all(cause in " ".join(explained.stdout.split()) for cause in causes)
        assert visit.download("between-kernels")[0]["name"] == "triton_fused_mm"
        assert "models/common.py:41 in forward" in visit.text("#own-breaks")
        assert page.get_attribute("#metric-1 [data-label=default] .code", "d").count("M") == 1
        assert page.get_attribute("#phases [data-label=Dynamo] .bars", "d").count("M") == showcase.NIGHTS + 1
        assert [word in visit.text() for word in ("mask=padding", showcase.GUARD)] == [form == "served"] * 2
        visit.open("workload?workload=T5Small&pick=nightly-02,nightly-50")
        assert ("mask=padding" if form == "served" else "speedtrap explain nightly-50 T5Small --base") in visit.text()
        visit.open("workload?workload=dlrm")
        assert [row["shape"] for row in visit.download("shapes")] == ["[32, 13]", "[64, 13]"]


def test_a_search_finds_the_words_on_screen_and_clearing_filters_keeps_the_workload(visit):
    visit.open("compare?show=all&moved.search=compile+time+vgg16")
    assert [row["metric"] for row in visit.download("moved")] == ["compile_s"] * 2
    visit.open("workload?suite=torchbench&workload=vgg16&to=2001-01-01")
    visit.click("Clear them and show all time")
    assert visit.text("h1") == "vgg16"


def test_two_taps_pick_two_runs_and_holding_picks_none(browser, addresses):
    with visiting(browser, addresses["disk"], NARROW, has_touch=True, is_mobile=True) as visit:
        page = visit.open("trends")
        for x in (90, 200):
            visit.after(lambda x=x: page.locator(".chart").first.tap(position={"x": x, "y": 80}))
        picked, finger = page.url, page.context.new_cdp_session(page)
        x, y = point_at(page, ".chart")
        for kind, points, time in (("touchStart", [{"x": x, "y": y}], 0), ("touchEnd", [], 1)):
            event = {"type": kind, "touchPoints": points, "timestamp": page.evaluate("Date.now()") / 1000 + time}
            finger.send("Input.dispatchTouchEvent", event)
        assert page.evaluate("location.href") == picked
        visit.after(page.locator("#to-picks").tap)
        assert "What moved" in visit.text()


def test_by_keyboard_alone(visit):
    page = visit.open()
    page.keyboard.press("/")
    page.keyboard.type("vgg")
    visit.after(lambda: page.keyboard.press("Enter"))
    assert visit.text("h1") == "vgg16"
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == "metric-0":
            break
    page.keyboard.press("ArrowLeft")
    assert "nightly-54" in visit.text("#tooltip")
    visit.after(lambda: page.keyboard.press("Enter"))
    page.keyboard.press("Home")
    visit.after(lambda: page.keyboard.press("Enter"))
    assert "pick=nightly-54%2Cnightly-00" in page.url
    page.keyboard.press("Tab")
    visit.after(lambda: page.keyboard.press("Enter"))
    assert "Only vgg16" in visit.text() and "latency" in visit.text("#moved")

    visit.open("workload?workload=vgg16")
    page.focus("#metric-0")
    for key in ["Home", *["ArrowRight"] * 20]:
        page.keyboard.press(key)
    chosen = visit.text("#tooltip")
    visit.after(lambda: page.keyboard.press("+"))
    assert "from=" in page.url and visit.text("#tooltip") == chosen


def test_the_address_holds_the_whole_view(browser, visit):
    page = visit.open("compare?base=nightly-23&new=nightly-24")
    visit.after(lambda: page.select_option("#filter-suite", "torchbench"))
    page.fill("#moved-search", "resnet latency_ms")
    visit.click("Everything")
    page.click("#moved-by-new")
    shown = [float(row["new"]) for row in visit.download("moved")]
    assert shown == sorted(shown, reverse=True) and len(shown) == 2 * 2 * 2
    with visiting(browser, visit.address) as other:
        other.open(page.url.partition("#/")[2])
        assert other.text() == visit.text()


def test_the_theme_follows_the_system_until_it_is_chosen(visit):
    def is_dark():
        return (
            int(re.search(r"\d+", page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))[0]) < 50
        )

    page = visit.open()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    page.reload()
    assert not is_dark()


def test_the_page_shows_the_reports_figures(visit, store):
    visit.open()
    shown = {(row["suite"], row["config"]): row for row in visit.download("suites")}
    for row, metric in itertools.product(make_report(store).summaries, ["pass_rate", "speedup", "compile_s"]):
        text = shown[row.scope.suite, row.scope.config][metric]
        assert float(text or 0) == pytest.approx(row.figures[metric].value or 0, rel=1e-4)


def test_two_runs_differ_as_the_analysis_says(visit, store):
    names = "nightly-10", "nightly-55"
    judged = make_report(store, names[1], names[0]).difference
    visit.open(f"compare?base={store.runs()[0].started[:10]}&new=main")
    assert [visit.page.input_value(f"#{side}-run") for side in ("base", "new")] == ["nightly-00", "main"]
    visit.open("compare?base={}&new={}".format(*names))
    rows = visit.download("moved")
    shown = {(row["workload"], row["config"], row["metric"], row["verdict"]): float(row["ratio"]) for row in rows}
    expected = {
        (each.cell.workload, each.cell.config, each.metric, verdict): each.after / each.before
        for verdict in ("worse", "better")
        for each in getattr(judged, verdict)
    }
    assert judged.worse and judged.better and shown == pytest.approx(expected, rel=1e-3)
    assert all(float(row["ratio_low"]) < float(row["ratio"]) < float(row["ratio_high"]) for row in rows)
    assert {row["workload"] for row in visit.download("lost")} == {each.cell.workload for each in judged.newly_failing}


def test_the_page_writes_a_ratio_as_reports_do(visit):
    ratios = [0, 0.04, 0.5, 0.877, 1, 1.034, 1.5, 2.5, 1234]
    shown = visit.open().evaluate("(ratios) => ratios.map(format.change)", ratios)
    assert shown == [format_ratio(ratio).replace("-", "−").replace("x", "×") for ratio in ratios]


def test_ticks_have_the_decimals_that_the_finest_needs(visit):
    page = visit.open()
    assert page.evaluate("format.ticks('speedup', [0, 1, 1.25, 0.1 + 0.2])") == ["0×", "1.00×", "1.25×", "0.30×"]
    assert page.evaluate("format.ticks('peak_memory_bytes', [5e8, 1.5e9])") == ["500\u00a0MB", "1.5\u00a0GB"]


@pytest.mark.parametrize(
    ("second", "why"), [(("H100", "v1"), "another machine: A100, then H100"), (("A100", "v2"), "the workload changed")]
)
def test_unlike_cells_are_compared_only_if_asked(browser, tmp_path, second, why):
    store, cell = Store(tmp_path), Cell("suite", "model", "default", "inference", "amp", "cuda")
    for day, (machine, version, latency) in enumerate([("A100", "v1", 20), (*second, 10)], 1):
        outcome = Outcome(
            cell,
            Status.PASS,
            metrics={"latency_ms": latency},
            intervals={"latency_ms": (0.99 * latency, 1.01 * latency)},
            workload_hash=version,
        )
        showcase.add_run(
            store, f"day{day}", f"2025-01-0{day}", [outcome], environment=Environment(Machine(accelerator=machine))
        )
    with visiting(browser, export_site(store, tmp_path / "site").as_uri()) as visit:
        visit.open("compare")
        assert f"1 cell: {why}" in visit.text() and "2.0× lower" not in visit.text()
        visit.click("Compare them anyway")
        assert "Not comparable" in visit.text() and "2.0× lower to −49%" in visit.text()


def test_the_page_and_the_report_agree_at_the_edge_of_the_limit(browser, tmp_path):
    store, latencies = Store(tmp_path), {"edge": (10, 11), "back": (11, 10), "beyond": (10, 11.01)}
    for day, run in enumerate(["base", "new"]):
        outcomes = [
            Outcome(
                Cell("suite", name, "default", "inference", "amp", "cuda"), Status.PASS, "", {"latency_ms": ms[day]}
            )
            for name, ms in latencies.items()
        ]
        showcase.add_run(store, run, f"2025-01-0{day + 1}", outcomes)
    difference = make_report(store, "new", "base").difference
    assert [change.cell.workload for change in (*difference.worse, *difference.better)] == ["beyond"]
    with visiting(browser, export_site(store, tmp_path / "site").as_uri()) as visit:
        visit.open("compare")
        assert [row["workload"] for row in visit.download("moved")] == ["beyond"]


def test_an_exported_page_notices_a_silent_schedule(browser, addresses):
    with visiting(browser, addresses["disk"]) as visit:
        visit.page.clock.set_fixed_time(showcase.first_day().timestamp() + (showcase.NIGHTS + 1.5) * 86400)
        visit.open()
        assert visit.text("main > :first-child").startswith("The nightly schedule has gone silent")
        assert "weekly schedule" not in visit.text()


def test_an_empty_store_says_what_to_do_and_then_shows_its_first_run(browser, tmp_path):
    store = Store(tmp_path)
    with serving(store) as address, visiting(browser, address) as visit:
        page = visit.open()
        assert "speedtrap run smoke" in visit.text()
        showcase.add_night(store, 0, showcase.first_day())
        visit.after(lambda: page.evaluate("dispatchEvent(new Event('focus'))"))
        assert "nightly-00" in visit.text()
        for view in ("trends", "compare", "configs", "findings", "grid", "micro", "workload?workload=dlrm"):
            visit.open(view)
        showcase.add_night(store, 1, showcase.first_day())
        page.evaluate("dispatchEvent(new Event('focus'))")
        visit.click("Show new results", "button")
        assert "in nightly-01" in visit.text()


def test_a_page_that_cannot_follow_its_store_says_why(browser, tmp_path):
    def banner():
        visit.page.evaluate("dispatchEvent(new Event('focus'))")
        return visit.page.locator("#stale")

    showcase.add_night(store := Store(tmp_path), 0, showcase.first_day())
    with contextlib.ExitStack() as server, visiting(browser, server.enter_context(serving(store))) as visit:
        visit.open()
        marker = (tmp_path / "store.json").read_text()
        (tmp_path / "store.json").write_text("{")
        banner().get_by_text("store.json").wait_for()
        (tmp_path / "store.json").write_text(marker)
        banner().wait_for(state="hidden")
        server.close()
        banner().get_by_text("The server does not answer").wait_for()
        visit.problems[:] = [problem for problem in visit.problems if "ERR_CONNECTION" not in problem]


@pytest.mark.parametrize("form", ["served", "disk"])
def test_markup_stays_text_and_a_formula_stays_text(browser, tmp_path, form):
    markup = "</script><img src=x onerror=alert(1)>\u2028'\"&amp;"
    store, name = Store(tmp_path / "store"), f"=1+1{markup}"
    facts = {
        "environment": Environment(Machine(accelerator=markup), torch_version=markup),
        "project": Project(markup, markup),
    }
    for night in range(3):
        passing = Outcome(Cell(markup, name, markup, "inference", "amp", "cuda"), Status.PASS, log="logs/cell.log")
        passing.metrics, passing.graph_break_reasons = {"speedup": 3 / 2**night, "__proto__": 1, markup: 2}, {markup: 1}
        failing = Outcome(
            Cell(markup, "@b", "default", "inference", "amp", "cuda"),
            Status.CRASH if night else Status.PASS,
            f"-{markup}",
        )
        showcase.add_run(store, f"night-{night}", f"2025-01-0{night + 1}", [passing, failing], **facts)
        (store.folder(f"night-{night}") / "logs/cell.log").write_text(f"log {markup}")
    with serving(store) as served:
        address = served if form == "served" else export_site(store, tmp_path / "site", logs=True).as_uri()
        with visiting(browser, address) as visit:
            findings = [f"findings?id={each.id}" for each in review(store).findings]
            for view in ["", "trends", "configs", *findings, "grid?show=all", "compare?base=night-0"]:
                page = visit.open(view)
                assert markup in page.text_content("body") and not page.locator("img").count(), view
            assert [(row["workload"], row["reason"]) for row in visit.download("lost")] == [("'@b", f"'-{markup}")]
            assert [row["workload"] for row in visit.download("moved")] == [f"'{name}"]
            visit.after(lambda: page.click("#moved a"))
            page.click("summary:text('Log')")
            page.wait_for_selector("pre:has-text('log ')")
            assert (page.text_content("h1"), page.text_content("pre")) == (name, f"log {markup}")


@pytest.mark.skipif(not ARCHIVE.exists(), reason="needs PyTorch's 2023 archive")
def test_two_clicks_lead_from_the_collapse_of_2023_to_resnet50(browser, tmp_path):
    store = Store(tmp_path)
    Importer(store, Given()).run([ARCHIVE])
    with serving(store) as address, visiting(browser, address) as visit:
        page = visit.open("overview?from=2023-03-13&to=2023-04-06")
        assert re.fullmatch(r"1\.5\d× → 0\.0\d×", page.text_content("#speedup-2 .callout"))
        visit.after(page.locator("ul.findings li", has_text="30 Mar to").locator("a").first.click)
        visit.click("resnet50")
        assert re.search(r"30 Mar 2023 cudagraphs latency 22\.\d ms 841 ms", visit.text("#changes"))
        assert re.fullmatch(r"22\.\d\sms → 841\sms", page.text_content("#metric-1 .callout"))


def test_a_later_plans_green_run_does_not_hide_a_night_that_lost_cells(browser, tmp_path):
    store, lost = (
        Store(tmp_path / "store"),
        Outcome(Cell("s", "b", "default", "training", "amp", "cpu"), Status.MISSING),
    )
    for day, (plan, hour) in itertools.product((1, 2), (("nightly", 7), ("micro", 8))):
        outcomes = [Outcome(Cell(plan, "a", "default", "training", "amp", "cpu"), Status.PASS, metrics={"speedup": 2})]
        outcomes += [lost] * (plan == "nightly")
        started = f"2025-01-0{day}T0{hour}:00:00+00:00"
        showcase.add_run(store, f"{plan}-{day}", started, outcomes, plan, "0 7 * * *", trigger="schedule")
    with visiting(browser, export_site(store, tmp_path / "site").as_uri()) as visit:
        visit.open()
        assert "No new regression" in visit.text(".verdict")
        assert "nightly-2 has reported 1 of its 2 cells" in visit.text("main .banner.bad")
        visit.open("overview?to=2025-01-02T07:30:00")
        assert "Incomplete" in visit.text(".verdict")
