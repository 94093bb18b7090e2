"""The report, the gate on a base run, and the Markdown that they are written in."""

import json
import re
from xml.etree import ElementTree

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from nights import Nights

from speedtrap import Status
from speedtrap.core.cell import Outcome
from speedtrap.core.environment import Project
from speedtrap.report.model import make_report
from speedtrap.report.render import document as doc
from speedtrap.report.render.markdown import to_markdown

WRONG = (Status.WRONG, "output differs")


def test_the_verdict_and_findings_come_first_and_then_every_table(cli, nights):
    nights.add(12)
    nights.add(
        1, {"default": 30, "gpt cudagraphs": WRONG, "vit cudagraphs": {"compile_s": 4}}, packages={"triton": "3.1"}
    )
    text = cli("report").stdout
    parts = [
        "Regressed. Findings: 3 new confirmed.",
        "24 of 24 planned cells reported. 23 pass, 1 wrong.",
        "Latency 30x higher in 12 workloads (default)",
        "triton 3.0 → 3.1",
        "Next: speedtrap bisect --finding ",
        "92% (11/12)",
        "0.07x",
        "From night012 to night013",
        "Passed before and does not now (1)",
        "over 120 s",
        "Build",
        "Workloads of zoo (24)",
    ]
    assert re.search(".*".join(map(re.escape, parts)), text, re.DOTALL), text
    assert f"pytorch/compare/{12:012x}{'0' * 28}...{13:012x}" in text


def test_a_finding_is_new_once(nights):
    nights.add(12)
    verdicts = []
    for changes in ({"default": 2}, {"default": 2}, {}):
        nights.add(1, changes)
        report = make_report(nights.store)
        verdicts.append((report.verdict, len(report.new_findings), [each.state for each in report.findings]))
    assert verdicts == [
        ("regressed", 1, ["confirmed"]),
        ("no new regression", 0, ["confirmed"]),
        ("no new regression", 0, ["resolved"]),
    ]
    assert make_report(nights.store, "night013").verdict == "regressed"


def test_a_lost_shard_is_never_a_green_run(nights):
    nights.add(2, {"gpt": (Status.MISSING,)})
    assert make_report(nights.store).verdict == "incomplete"


def test_the_difference_is_over_the_workloads_that_both_measured(tmp_path):
    nights = Nights(tmp_path, ["a", "slow" * 10], ["default"], noise=0)
    nights.add()
    nights.add(1, {"slow" * 10: WRONG})
    (row,) = make_report(nights.store).summaries
    assert row.figures["speedup"].common == pytest.approx((30 / 11, 30 / 11, 1))
    assert (row.figures["speedup"].value, row.figures["speedup"].held) == pytest.approx(((30 / 11 * 30 / 50) ** 0.5, 1))
    assert row.figures["pass_rate"].common == (1, 0.5, 2)


def test_the_base_is_the_last_run_of_the_same_cells(nights):
    nights.add(2)
    nights.add(1, plan="micro", cells=Nights(nights.store.path, ["gemv"]).cells)
    nights.add(1, plan="weekly")
    report = make_report(nights.store)
    assert (report.kind, report.difference.base) == ("weekly", "night002")


def test_a_branch_is_compared_with_its_merge_base(cli, nights):
    nights.add(6)
    nights.add(6, {"gpt": 2})
    nights.add(1, {"bert": 1.5}, trigger="pull_request", project=Project("mine", "f" * 40, False, "main", f"{5:040x}"))
    report = make_report(nights.store)
    assert (report.difference.base, [each.workloads for each in report.findings]) == ("night005", [["bert"]])
    assert "compared with night005, its merge base" in cli("report").stdout


def test_another_machine_is_not_compared_and_says_so(cli, nights):
    nights.add(3)
    nights.add(1, {"default": 2}, machine="H100")
    assert "24 cells (another machine: A100, then H100)" in cli("report").stdout
    assert "too little was checked" in cli("check", "--base", "night003", code=2).stderr


def test_warnings_follow_the_settings(cli):
    Nights(cli.store, ["gpt"], ["default", "eager"]).add(1, {"gpt": 3})

    def warned():
        return [
            (each["cell"]["config"], each["metric"])
            for each in json.loads(cli("report", "--format", "json").stdout)["warnings"]
        ]

    assert warned() == [("default", "speedup")]
    (cli.folder / "speedtrap.toml").write_text(
        '[report]\nleast_speedup = 0.5\nmost_compile_s = 10\nconfigs = ["eager"]'
    )
    assert warned() == [("eager", "compile_s")]


@pytest.mark.parametrize(
    ("changes", "code"),
    [({}, 0), ({"default": 0.5}, 0), ({"gpt": 1.2}, 1), ({"gpt": WRONG}, 1), ({"gpt": (Status.MISSING,)}, 1)],
)
def test_the_gate(cli, nights, changes, code):
    nights.add()
    nights.add(1, changes)
    assert ("gpt" in cli("check", "--base", "night001", code=code).stdout) == bool(code)


def test_the_gate_fails_when_a_cell_loses_its_check(cli, nights):
    unchecked = {"gpt": (Status.UNCHECKED, "no float64")}
    nights.add()
    nights.add(2, unchecked)
    assert "now unchecked" in cli("check", "night002", "--base", "night001", code=1).stdout
    cli("check", "night003", "--base", "night002")


@pytest.mark.parametrize(
    ("factors", "code"),
    [
        ({"eager_latency_ms": 0.6}, 0),
        ({"eager_peak_memory_bytes": 0.6}, 0),
        ({"eager_latency_ms": 0.5, "latency_ms": 0.8}, 0),
        ({"eager_latency_ms": 0.6, "latency_ms": 1.2}, 1),
    ],
)
def test_the_gate_passes_when_only_eager_got_better(cli, nights, factors, code):
    nights.add()
    nights.add(1, {"gpt": factors})
    assert ("gpt" in cli("check", "--base", "night001", code=code).stdout) == bool(code)


@pytest.mark.parametrize(
    ("metric", "value", "missed"),
    [("latency_ms", 4, False), ("latency_ms", 6, True), ("tokens_s", 4, True), ("tokens_s", 6, False)],
)
def test_a_target_reads_alike_in_the_outcome_and_the_report(cli, nights, metric, value, missed):
    name = nights.add(cells=nights.cells[:1])
    outcome = Outcome(nights.cells[0], Status.PASS, metrics={metric: value}, targets={metric: 5})
    (nights.store.folder(name) / "journal-0.jsonl").write_bytes(msgspec.json.encode(outcome) + b"\n")
    assert outcome.failed == missed
    assert ("this device's target" in cli("show", name).stdout) == missed
    assert (": missed" if missed else ": met") in cli("report").stdout


def test_an_imported_target_has_its_metrics_direction(cli):
    (cli.folder / "gpt_fast_benchmark.csv").write_text(
        "name,metric,target,actual,dtype,device,arch,is_model\ngemv,memory_bandwidth(GB/s),9,8.5,int8,cuda,G,False\n"
    )
    cli("import", "gpt_fast_benchmark.csv")
    assert "9.00 GB/s: missed" in cli("report").stdout


def test_the_gate_allows_for_the_noise_of_many_series(tmp_path):
    nights = Nights(tmp_path, [f"model{number}" for number in range(100)], ["default"], noise=0.03)
    nights.add(25)
    verdicts = [make_report(nights.store, f"night0{night}", f"night0{night - 1}").verdict for night in range(20, 26)]
    assert verdicts == ["no new regression"] * 6
    nights.add(1, {"model7": 1.8})
    assert make_report(nights.store, "latest", "night025").findings[0].workloads == ["model7"]


def test_the_gate_needs_one_thing_to_check_against(cli, nights):
    nights.add()
    assert "either --base" in cli("check", code=2).stderr
    assert "with itself" in cli("check", "--base", "latest", code=2).stderr


def test_graphs_are_in_the_file_alone(cli):
    Nights(cli.store, configs=["<script>&"]).add(3)
    printed = cli("report", "--format", "markdown", "--out", "out/full report.md").stdout
    assert "](full%20report.md.svg)" in (cli.folder / "out/full report.md").read_text()
    assert ".svg" not in printed
    image = ElementTree.parse(cli.folder / "out/full report.md.svg")
    assert "zoo, <script>&" in [each.text for each in image.iter()]


def shown(markdown):
    """The kinds of element that a reader gets, and the text of each."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    inline = [child for token in tokens for child in token.children or ()]
    return [token.type for token in (*tokens, *inline) if token.type != "text"], [child.content for child in inline]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from([*"\\`*_[]()|~<>&#!@:-+=.1a \n", "```", "<b>", "&amp;", "http://", "<!--"]), max_size=8)
)
def test_any_text_stays_text(pieces):
    def document(text):
        table = doc.Table(["a", text], [[text, doc.Mono(text)]])
        return [
            doc.Heading(text),
            doc.Paragraph(text),
            doc.Bullets([text, ["x ", doc.Mono(text)]]),
            table,
            doc.Code(text),
        ]

    text = "".join(pieces) + "z"
    kinds, texts = shown(to_markdown(document(text)))
    assert kinds == shown(to_markdown(document("z")))[0]
    assert texts[1].replace("\N{ZERO WIDTH SPACE}", "") == " ".join(text.split())
    assert not re.search(r"@\w|#\d", texts[1])


@pytest.mark.parametrize("room", [300, 2000, 60_000])
def test_what_is_cut_to_fit_keeps_its_first_rows_and_its_total(room):
    rows = [[f"row{number}", "é" * 9] for number in range(5000)]
    text = to_markdown([doc.Table(["a", "b"], rows), doc.Details("more", [doc.Table(["a", "b"], rows)])], room)
    assert len(text.encode()) <= room
    assert "row0" in text
    assert "of 5,000." in text
    assert text.count("<details>") == text.count("</details>")
