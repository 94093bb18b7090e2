import contextlib
import math
import random
import shlex
import statistics
import subprocess
import sys

import click
import psutil
import pytest
from repositories import linear, snapshot

from speedtrap.cli.measure import bisect
from speedtrap.compare import differences, json_output, paired_timing
from speedtrap.compare.bisect_advice import bisect_command
from speedtrap.compare.results import CellPairs, LiveComparison, ProcessPair, Sample
from speedtrap.compare.sequential import CompareVerdict, SequentialTest, critical_t
from speedtrap.compare.sides import PreparedSide, SharedOptions, SideSpec, prepare_sides
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.diagnostics import Diagnostics, Place, Recompile
from speedtrap.core.errors import UserError
from speedtrap.core.jobs import Turn
from speedtrap.envs.interpreter import Interpreter
from speedtrap.plan.selection import Selection
from speedtrap.report.facts import remarks
from speedtrap.report.render.markdown import to_markdown
from speedtrap.report.render.plain import to_plain
from speedtrap.report.views import compare_view

CELL = Cell("models", "net", "default", "inference", "float32", "cpu")


@pytest.mark.parametrize(
    ("chance", "freedom", "tabled"), [(0.05, 1, 12.706), (0.01, 2, 9.925), (0.001, 5, 6.869), (0.05, 30, 2.042)]
)
def test_critical_values_agree_with_the_tables(chance, freedom, tabled):
    assert critical_t(chance, freedom) == pytest.approx(tabled, abs=1e-3)


def first_answer(rule, change, noise, draw):
    ratios = []
    while len(ratios) < 30:
        ratios.append(change * math.exp(draw.gauss(0, noise)))
        if (estimate := rule.judge(ratios)).verdict is not CompareVerdict.INCONCLUSIVE:
            break
    return estimate


def test_looking_after_every_pair_at_many_figures_keeps_the_false_alarm_rate():
    rule, draw = SequentialTest(0.05, questions=4), random.Random(1)
    comparisons = [[first_answer(rule, 1, 0.15, draw).verdict for _ in range(4)] for _ in range(400)]
    assert sum(CompareVerdict.WORSE in verdicts or CompareVerdict.BETTER in verdicts for verdicts in comparisons) <= 4


@pytest.mark.parametrize(
    ("change", "verdict"), [(1.1, CompareVerdict.WORSE), (1 / 1.1, CompareVerdict.BETTER), (1.01, CompareVerdict.SAME)]
)
def test_a_change_is_found_and_its_interval_holds_it_wherever_the_test_stops(change, verdict):
    draw = random.Random(2)
    answers = [first_answer(SequentialTest(0.05, 3), change, 0.03, draw) for _ in range(200)]
    assert sum(each.verdict is verdict for each in answers) >= 196
    assert sum(each.interval[0] <= change <= each.interval[1] for each in answers) >= 190


def test_a_few_pairs_that_agree_by_luck_raise_no_alarm():
    assert SequentialTest(0.05, 3).judge([1.1] * 4).verdict is CompareVerdict.INCONCLUSIVE
    assert SequentialTest(0.05, 3).judge([5.0] * 2).interval is None
    assert SequentialTest(0.05, 3).judge([2.3] * 3).verdict is CompareVerdict.WORSE


def reading(status="pass", samples=(1.0,), undisturbed=None, **fields):
    outcome = Outcome(CELL, Status(status), "why" * (status != "pass"), **fields)
    if status != "pass":
        return Sample(outcome)
    outcome.metrics["latency_ms"] = statistics.median(samples)
    return Sample(outcome, turns={"latency_ms": list(map(Turn, samples, undisturbed or [None] * len(samples)))})


def comparison_of(*pairs):
    match = CellPairs(
        dict.fromkeys(pairs[0], CELL), [ProcessPair(each, paired_timing.ratios(each, cold=True), 1) for each in pairs]
    )
    sides = {side: PreparedSide(SideSpec(side), Interpreter.find(None)) for side in ("base", "new")}
    return LiveComparison(sides, [match], tolerance=0.05, budget_s=60)


def test_turns_side_by_side_cancel_a_machine_that_changes_speed():
    base, new = reading(samples=[1, 1, 1, 3, 3]), reading(samples=[1.1, 1.1, 3.3, 3.3, 3.3])
    assert paired_timing.ratios({"base": base, "new": new}, cold=False) == {"latency_ms": pytest.approx(1.1)}


@pytest.mark.parametrize(("undisturbed", "ratio"), [(6, 1.1), (5, 5.1 / 5)])
def test_steps_that_waited_for_a_core_are_left_out_if_enough_others_remain(undisturbed, ratio):
    base, new = (
        reading(samples=[step + 4] * 20, undisturbed=[step] * undisturbed + [None] * (20 - undisturbed))
        for step in (1, 1.1)
    )
    assert paired_timing.ratios({"base": base, "new": new}, cold=False) == {"latency_ms": pytest.approx(ratio)}


@pytest.mark.parametrize(
    ("base", "new", "verdict", "regression", "failed"),
    [
        ("pass pass", "wrong wrong", "wrong", True, True),
        ("pass pass", "crash timeout", "broken", True, True),
        ("pass", "compile_error", "broken", True, True),
        ("pass", "skipped", "broken", True, True),
        ("pass", "", "broken", True, True),
        ("", "crash crash", "broken", True, True),
        ("", "pass", "inconclusive", False, False),
        ("wrong wrong", "wrong wrong", "wrong", False, True),
        ("crash pass", "crash crash", "broken", True, True),
        ("compile_error compile_error", "wrong wrong", "wrong", True, True),
        ("wrong wrong", "pass pass", "better", False, False),
        ("wrong wrong", "unchecked unchecked", "inconclusive", False, False),
        ("pass pass", "unchecked unchecked", "inconclusive", False, False),
        ("eager_error eager_error", "pass pass", "inconclusive", False, False),
        ("pass pass pass pass", "crash pass pass pass", "same", False, False),
    ],
)
def test_statuses(base, new, verdict, regression, failed):
    sides = {side: text.split() for side, text in (("base", base), ("new", new)) if text}
    comparison = comparison_of(
        *(dict(zip(sides, map(reading, row), strict=True)) for row in zip(*sides.values(), strict=True))
    )
    [result] = comparison.results()
    assert (result.overall.verdict, result.overall.regression, comparison.failed) == (verdict, regression, failed)
    assert verdict in to_plain(compare_view.document(comparison))


def test_a_failure_that_does_not_come_again_is_still_told():
    pairs = [{"base": reading(), "new": reading(status)} for status in ("wrong", "pass", "pass", "pass")]
    text = to_plain(compare_view.document(comparison_of(*pairs)))
    assert "new: 1 of 4 processes failed, with wrong" in text
    assert "Undecided: " in text


@pytest.mark.parametrize(("new", "again"), [("pass pass wrong", True), ("wrong pass", False), ("wrong wrong", False)])
def test_a_first_failure_is_tried_again_however_late_it_comes(new, again):
    [match] = comparison_of(*({"base": reading(), "new": reading(status)} for status in new.split())).matches
    assert match.has_unconfirmed_failure == again


def test_the_report_shows_what_differs_and_keeps_users_text_as_text():
    base = reading(metrics={"graph_breaks": 0})
    new = reading(samples=[3], metrics={"graph_breaks": 2}, graph_break_reasons={"print | <b>@team": 2})
    base.kernel_shares, new.kernel_shares = {"aten::mm": 0.9, "fused": 0.1}, {"aten::mm": 0.3, "fused": 0.7}
    comparison = comparison_of(*[{"base": base, "new": new}] * 3)
    for side, version, setting in (("base", "2.6.0", "False"), ("new", "2.7.0", "True")):
        comparison.sides[side].environment.packages = {"torch": version, "numpy": "2.0"}
        comparison.sides[side].compiler_defaults = {"inductor.freezing": setting, "inductor.debug": "False"}
    text = to_markdown(compare_view.document(comparison))
    for shown in ("Regressed: net", "| fused | 0.100 ms | 2.10 ms |", "| torch | 2.6.0 | 2.7.0 |", "inductor.freezing"):
        assert shown in text
    assert r"| print \| &lt;b&gt;@" in text
    assert not [hidden for hidden in ("aten::mm", "numpy", "inductor.debug", "@team") if hidden in text]


@pytest.mark.parametrize(("before", "after", "failed"), [(0, 1, True), (2, 3, True), (2, 2, False), (2, 0, False)])
def test_a_new_graph_break_fails_and_heads_the_comparison(before, after, failed):
    base, new = (reading(metrics={"graph_breaks": count}) for count in (before, after))
    comparison = comparison_of(*[{"base": base, "new": new}] * 3)
    assert (comparison.failed, comparison.undecided) == (failed, False)
    assert (
        "Regressed: net. 1 new graph break in net." in click.unstyle(to_plain(compare_view.document(comparison)))
    ) == failed


def test_a_new_recompile_fails_and_is_placed_but_its_guard_is_not_posted():
    again = Recompile(Place("net.py", 7, "forward"), "prompt == 'private'", 2)
    base = reading(metrics={"recompiles": 0}, diagnostics=Diagnostics(), code_hash="a")
    new = reading(metrics={"recompiles": 2}, diagnostics=Diagnostics(recompiles=[again]), code_hash="a")
    comparison = comparison_of(*[{"base": base, "new": new}] * 3)
    text = to_plain(compare_view.document(comparison))
    assert comparison.failed
    for shown in ("2 new recompiles in net.", "at net.py:7 in forward", "The generated code is unchanged."):
        assert shown in text
    assert "private" not in text
    assert json_output.record(comparison)["cells"][0]["new_recompiles"] == [again]


def test_recompiles_that_differ_between_one_side_s_own_processes_raise_no_alarm():
    one, two = (reading(metrics={"recompiles": count}) for count in (1, 2))
    assert not comparison_of({"base": one, "new": two}, {"base": two, "new": two}, {"base": one, "new": one}).failed


def test_a_slower_compile_names_its_phase():
    base, new = (
        reading(metrics={"compile_s": 4 + dynamo}, diagnostics=Diagnostics(phases_s={"Inductor": 4, "Dynamo": dynamo}))
        for dynamo in (1, 9)
    )
    text = to_plain(compare_view.document(comparison_of(*[{"base": base, "new": new}] * 3)))
    assert "In the compile, Dynamo went from 1.00 s to 9.00 s." in text


@pytest.mark.parametrize(("loaded", "listed"), [(["PIL"], {"pillow", "mkl"}), ([], {"pillow", "mkl", "flask"})])
def test_only_packages_that_were_loaded_are_listed_and_unlike_builds_are_flagged(loaded, listed):
    sample = reading(diagnostics=Diagnostics(modules=loaded))
    comparison = comparison_of({"base": sample, "new": sample})
    for version, side in enumerate(comparison.sides.values()):
        side.environment.packages = dict.fromkeys(("pillow", "flask", "mkl"), str(version))
        side.modules_by_package = {"pillow": ["PIL"], "flask": ["flask"]}
    assert {change.name for change in differences.packages(comparison)} == listed
    assert "build of torch" not in to_plain(compare_view.document(comparison))
    comparison.sides["new"].environment.toolchain = {"cuda": "13.0"}
    assert "a CPU build of torch and the new side a CUDA build" in to_plain(compare_view.document(comparison))


def partly_compiled(latency):
    sample = reading(samples=[latency])
    sample.outcome.status = Status.NOT_COMPILED
    return sample


@pytest.mark.parametrize(
    ("base", "new", "verdict"),
    [
        (reading(), partly_compiled(1), "broken"),
        (partly_compiled(1), reading("crash"), "broken"),
        (partly_compiled(1), partly_compiled(1), "same"),
        (partly_compiled(1), partly_compiled(3), "worse"),
        (partly_compiled(1), reading(samples=[3]), "worse"),
        (partly_compiled(1), reading(), "better"),
    ],
)
def test_a_partly_compiled_cell_is_still_compared(base, new, verdict):
    comparison = comparison_of(*[{"base": base, "new": new}] * 3)
    assert (comparison.results()[0].overall.verdict, comparison.failed) == (verdict, verdict in ("broken", "worse"))


def next_command(comparison, base, new, **staged):
    specs = {"base": SideSpec.parse(base), "new": SideSpec.parse(new)}
    shared = SharedOptions(Selection(("models.py",)), **staged)
    with contextlib.ExitStack() as cleanup:
        if specs["base"].revision:
            comparison.sides = prepare_sides(specs, shared, cleanup, print)
        for name, spec in specs.items():
            comparison.sides[name].spec = spec
        comparison.next_command = bisect_command(comparison, shared)
    assert comparison.next_command in to_markdown(compare_view.document(comparison))
    if words := shlex.split(comparison.next_command):
        bisect.command.make_context("bisect", words[2:])
    return comparison.next_command


def test_a_regression_between_two_versions_ends_with_its_bisection():
    comparison = comparison_of(*[{"base": reading(), "new": reading(samples=[1.12])}] * 8)
    for side, version in (("base", "2.6.0+cpu"), ("new", "2.7.0")):
        comparison.sides[side].environment.packages = {"torch": version}
    assert next_command(comparison, [], ["torch==2.7"], extra_requirements=("timm",)).startswith(
        "speedtrap bisect --package torch --good 2.6.0 --bad 2.7.0 --with timm --workload models.py:net "
        "--metric latency_ms --threshold 6 --config default"
    )
    assert not next_command(comparison, ["config:eager"], ["torch==2.7"])


def test_a_failure_between_two_commits_ends_with_its_bisection(tmp_path, monkeypatch):
    good, bad = linear(tmp_path / "repo", ["", ""])
    monkeypatch.chdir(tmp_path / "repo")
    (tmp_path / "repo/models.py").touch()
    comparison = comparison_of(*[{"base": reading(), "new": reading("wrong")}] * 2)
    expected = f"--repo . --good {good[:10]} --bad {bad[:10]} --workload models.py:net --metric status"
    assert expected in next_command(comparison, ["git:main~1"], [])
    assert not next_command(comparison, ["git:main"], [])


@pytest.mark.parametrize(("before", "options"), [(0, "graph_breaks --config"), (20, "graph_breaks --threshold 2.5 ")])
def test_the_bisection_of_a_new_graph_break_has_a_threshold_that_finds_it(before, options):
    base, new = (reading(metrics={"graph_breaks": count}) for count in (before, before + 1))
    comparison = comparison_of(*[{"base": base, "new": new}] * 3)
    for side, version in (("base", "2.6.0"), ("new", "2.7.0")):
        comparison.sides[side].environment.packages = {"torch": version}
    assert f"--metric {options}" in next_command(comparison, [], ["torch==2.7"])


def test_a_side_combines_kinds(tmp_path):
    (tmp_path / "pins.txt").write_text("timm")
    side = SideSpec.parse(["torch >= 2.9", "git:HEAD~1", "config:my.module:backend", str(tmp_path / "pins.txt")])
    assert side.requirements == ("torch >= 2.9", f"-r {tmp_path / 'pins.txt'}")
    assert (side.revision, side.config, side.python) == ("HEAD~1", "my.module:backend", "")


@pytest.mark.slow
def test_what_a_build_installs_is_its_sides_alone(tmp_path, monkeypatch):
    linear(tmp_path / "repo", ["BUILT = True"])
    monkeypatch.chdir(tmp_path / "repo")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", own := tmp_path / "own"], check=True)
    install = """cp run "$(python -c 'import site; print(site.getsitepackages()[0])')/mine.py" """
    specs, before = {"base": SideSpec(revision="main"), "new": SideSpec()}, snapshot(own)
    with contextlib.ExitStack() as cleanup:
        sides = prepare_sides(specs, SharedOptions(Selection(), str(own), build=install), cleanup, print)
        assert [subprocess.call([side.python.path, "-c", "import mine"]) for side in sides.values()] == [0, 1]
        assert sides["base"].python.variables()["SPEEDTRAP_TOOLCHAIN_DIR"].startswith(sides["base"].python.path[:-10])
    assert snapshot(own) == before


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "said"), [("wait", "was stopped after 2 s"), ("exit 3", "exit code 3")])
def test_a_build_has_a_deadline_and_leaves_no_process(cli, ending, said):
    linear(cli.folder / "repo", [""])
    cli.folder, pid = cli.folder / "repo", cli.folder / "pid"
    build = f"echo compiling; sleep 60 & echo $! > {pid}; {ending}"
    errors = cli("compare", "smoke", "--base=git:main", "--build", build, "--build-timeout=2", code=2).stderr
    assert said in errors and "compiling" in errors
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(pid.read_text())).status() == psutil.STATUS_ZOMBIE


def test_a_sides_label_holds_no_password():
    assert "hunter22" not in SideSpec.parse(["torch @ https://me:hunter22@example.invalid/torch.whl"]).label


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["main"], "git:main"),
        (["2.9.1"], "torch==2.9.1"),
        ([""], "cannot tell"),
        (["git:"], "cannot tell"),
        (["git:a", "git:b"], "one git"),
        (["/no/such/python"], "no Python at"),
        (["absent.txt"], "no requirements file"),
    ],
)
def test_a_side_that_cannot_be_read_is_refused(texts, message):
    with pytest.raises(UserError, match=message):
        SideSpec.parse(texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --base, --new or both"),
        (["--new", "config:eager", "--tolerance", "nan"], "not a number above 0"),
        (["--new", "config:eager", "--with", "timm"], "neither has any"),
        (["--new", "config:eager", "--metric", "latency"], "Did you mean 'latency_ms'"),
        (["--base", "git:main"], "not a git repository"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    assert message in cli("compare", *arguments, code=2).stderr


def test_a_busy_machine_is_remarked_on_once_in_a_run_and_left_to_the_intervals_in_a_comparison():
    own, busy = "disturbed_weights has another layout", "other work on the machine disturbed the timing"
    outcome = Outcome(CELL, Status.PASS, notes=[own], evidence={"quiet_while_timing": False})
    match = CellPairs({"new": CELL}, [ProcessPair({"new": Sample(outcome)}, {}, 1)])
    assert differences.notes(match) == [f"new: {own}"]
    assert list(remarks(outcome)) == [own, busy]
    outcome.notes.append(busy)
    assert list(remarks(outcome)) == [own, busy]


def test_failures_at_one_moment_do_not_confirm_each_other():
    def crashed(started):
        return ProcessPair({"new": Sample(Outcome(CELL, Status.CRASH))}, {}, 1, started=started)

    assert CellPairs({"new": CELL}, [crashed(5.0), crashed(5.0)]).has_unconfirmed_failure
    assert not CellPairs({"new": CELL}, [crashed(5.0), crashed(9.0)]).has_unconfirmed_failure
