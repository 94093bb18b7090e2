"""From nights in a store to findings, and what can be done with one."""

import json
import statistics
from dataclasses import replace

import pytest
from conftest import SHARED, Cli
from nights import MODELS, Nights

from speedtrap import Status, Store, compare_results
from speedtrap.analysis.findings.review import review
from speedtrap.analysis.summary import summarise
from speedtrap.core.environment import Project
from speedtrap.report.render.plain import to_plain
from speedtrap.report.views.findings_view import changes_table
from speedtrap.report.views.history_view import history_blocks

ARCHIVE = SHARED / "data/upstream/runner-archive-2023-a100-amp"


def states(nights):
    return [(each.first_run, each.state, each.workloads) for each in nights.findings()]


def test_quiet_nights_confirm_nothing_and_seldom_suspect(nights):
    nights.add(30)
    whole = review(nights.store)
    found = [each.state for run in whole.history.runs for each in whole.as_of(run.name).findings]
    assert "confirmed" not in found
    assert len(found) <= 2


def test_a_large_change_is_confirmed_on_its_first_night_and_resolved_when_it_is_undone(nights):
    nights.add(15)
    first = nights.add(1, {"bert default": 3})
    (finding,) = nights.findings()
    assert (finding.first_run, finding.base_run, finding.state, finding.serious) == (
        first,
        "night015",
        "confirmed",
        True,
    )
    assert finding.title.startswith("Latency 3.0x higher (14.")
    assert " ".join(finding.notes).endswith(
        "eager did not. Graph breaks did not rise. The config cudagraphs did not move."
    )
    nights.add(6, {"bert default": 3})
    assert [(each.id, each.state) for each in nights.findings()] == [(finding.id, "confirmed")]
    back = nights.add()
    assert [(each.id, each.state, each.resolved_run) for each in nights.findings()] == [(finding.id, "resolved", back)]


def test_a_small_change_is_suspected_until_it_persists_and_keeps_its_id(nights):
    nights.add(25)
    seen = []
    for _ in range(8):
        nights.add(1, {"gpt": 1.09})
        seen += [(each.id, each.state) for each in nights.open()]
    assert len({each for each, _ in seen}) == 1
    assert (seen[0][1], seen[1][1], seen[-1][1]) == ("suspected", "suspected", "confirmed")
    assert len(seen) >= 6


def test_a_spike_closes_itself(nights):
    nights.add(20)
    spike = nights.add(1, {"gpt default": 1.2})
    assert states(nights) == [(spike, "suspected", ["gpt"])]
    nights.add()
    assert nights.open() == []


def test_a_second_step_is_a_finding_of_its_own(nights):
    nights.add(20)
    nights.add(8, {"gpt": 1.2})
    nights.add(8, {"gpt": 1.5})
    assert sorted(states(nights)) == [("night021", "confirmed", ["gpt"]), ("night029", "confirmed", ["gpt"])]


@pytest.mark.parametrize(
    ("factors", "title", "note"),
    [
        ({"eager_latency_ms": 1.5}, "Eager latency +", "Eager latency moved"),
        ({"eager_latency_ms": 1.5, "latency_ms": 1.5}, "Latency +", "as the project's commit and torch changed"),
        ({"compile_s": 2.5}, "Compile time 2.5x", "cudagraphs did not move"),
        ({"peak_memory_bytes": 1.3}, "Memory +30%", "cudagraphs did not move"),
        ({"graph_breaks": 1.5}, "Graph breaks +1 (2 to 3)", "cudagraphs did not move"),
        ({"graph_breaks": 2, "latency_ms": 1.6}, "Latency +", "Graph breaks rose in 1 of 1"),
    ],
)
def test_every_metric_is_watched(nights, factors, title, note):
    nights.add(20)
    nights.add(6, {"vit default": factors})
    (finding,) = nights.findings()
    assert (finding.state, finding.title[: len(title)]) == ("confirmed", title)
    assert note in " ".join(finding.notes)


def test_the_machine_is_blamed_only_if_nothing_else_differed(nights):
    same = {"project": Project("main", "a" * 40), "torch_commit": "b" * 40}
    nights.add(12, **same)
    nights.add(3, {"default": {"eager_latency_ms": 1.4, "latency_ms": 1.4}}, **same)
    assert nights.findings()[0].notes[0].endswith("nothing that the runs record changed, which points to the machine.")


def test_unrelated_changes_of_one_night_are_apart_and_slight_ones_open_nothing(tmp_path):
    nights = Nights(tmp_path, [f"{letter}{letter}net" for letter in "abcdefghijklmnopqrst"], noise=0.001)
    nights.add(20)
    slight = {"aanet default": {"eager_latency_ms": 1.01}, "bbnet default": {"compile_s": 1.03}}
    nights.add(12, slight | {"ccnet default": 1.04, "ddnet default": {"peak_memory_bytes": 1.04}})
    assert sorted((each.aspect, *each.workloads) for each in nights.findings()) == [
        ("memory", "ddnet"),
        ("speed", "ccnet"),
    ]


def test_a_title_spans_the_sizes_of_its_members(tmp_path):
    nights = Nights(tmp_path, noise=0)
    nights.add(10)
    nights.add(3, {"resnet18 default": 1.5, "resnet50 default": 3})
    assert [each.title for each in nights.open()] == ["Latency +50% to 3.0x higher in resnet50 and resnet18 (default)"]


def test_even_a_flaky_model_is_confirmed_after_five_failures_in_a_row(nights):
    for _ in range(6):
        nights.add(2)
        nights.add(2, {"yolo default": (Status.CRASH, "SIGSEGV")})
    nights.add(3, {"yolo default": (Status.CRASH, "SIGSEGV")})
    assert [each.state for each in nights.open()] == ["confirmed"]


def test_a_wrong_answer_stays_open_through_other_failures_and_runs_without_a_check(nights):
    nights.add(8)
    for status in (Status.WRONG, Status.CRASH, Status.UNCHECKED, Status.SKIPPED):
        nights.add(1, {"gpt default": (status, "")})
        assert ("night009", "confirmed", ["gpt"]) in states(nights)
    nights.add()
    assert nights.open() == []


def test_no_change_is_shown_beside_a_larger_smallest_detectable_one(nights):
    nights.add(12)
    nights.add(1, {"gpt default": 1.5})
    change = nights.findings()[0].regressions[0]
    table = changes_table([replace(change, smallest_change=least) for least in (0.2, 0.65)])
    assert [row[-1] for row in table.rows] == ["20.0%", ""]


def test_a_time_taken_on_a_busy_machine_is_only_suspected(nights):
    nights.add(15)
    nights.add(1, {"default": {"compile_s": 6, "busy": True}})
    (finding,) = nights.findings()
    assert (finding.state, finding.notes[0]) == ("suspected", "The machine was busy when this was measured.")
    nights.add()
    assert nights.findings() == []


def test_an_improvement_is_no_finding(nights):
    nights.add(15)
    nights.add(8, {"default": 0.5})
    assert nights.findings() == []


def test_two_runs_fall_back_on_the_stated_thresholds(tmp_path):
    nights = Nights(tmp_path, noise=0)
    nights.add()
    second = nights.add(1, {"gpt": 1.12, "bert": 1.08, "vit": {"compile_s": 1.2}})
    assert states(nights) == [(second, "suspected", ["gpt"])]


def test_a_widespread_change_does_not_hide_a_larger_one_of_the_same_night(nights):
    nights.add(20)
    nights.add(8, {"default": 1.06, "dlrm default": 4})
    assert sorted(len(each.workloads) for each in nights.open()) == [1, len(MODELS) - 1]


def test_what_does_not_recover_with_the_rest_stays_open(nights):
    nights.add(15)
    nights.add(6, {"default": 5})
    nights.add(3, {"gpt default": 5})
    assert [(each.state, len(each.workloads)) for each in nights.findings()] == [("confirmed", 1), ("resolved", 11)]


def test_what_a_weekly_config_shows_days_later_joins_the_nightly_finding(tmp_path):
    nights = Nights(tmp_path, configs=["default", "max_autotune"])
    for night in range(1, 50):
        cells = nights.cells if night % 7 == 0 else nights.cells[: len(MODELS)]
        nights.add(1, {"gpt": 2} if night > 43 else {}, cells=cells)
    assert [(each.first_run, each.configs) for each in nights.open()] == [("night044", ["default", "max_autotune"])]


def test_a_loss_after_a_brief_gain_is_held_against_the_level_before(nights):
    nights.add(20)
    nights.add(4, {"gpt": 0.5, "bert": 0.5})
    nights.add(6, {"gpt": 1.3})
    (finding,) = nights.findings()
    assert (finding.workloads, finding.regressions[0].size) == (["gpt"], pytest.approx(0.26, abs=0.03))


def test_a_partial_recovery_leaves_a_finding_open(nights):
    nights.add(15)
    nights.add(6, {"default": 30})
    nights.add(2, {"default": 2.5})
    assert [each.title for each in nights.open()] == ["Latency 2.5x higher in 12 workloads (default)"]


def test_a_large_step_just_after_the_first_run_is_not_forgotten(nights):
    nights.add()
    nights.add(25, {"gpt": 3})
    assert [each.workloads for each in nights.open()] == [["gpt"]]


def test_a_cell_that_comes_back_wrong_is_a_new_finding(nights):
    nights.add(10)
    nights.add(2, {"gpt": (Status.MISSING,), "bert": (Status.CRASH, "SIGSEGV")})
    wrong = nights.add(1, dict.fromkeys(["gpt", "bert"], (Status.WRONG, "")))
    assert {(each.first_run, *sorted(each.workloads)) for each in nights.open()} == {
        ("night011", "bert"),
        (wrong, "bert", "gpt"),
    }


def test_a_slope_is_one_finding_and_its_acceptance_has_a_limit(nights):
    nights.add(15)
    seen = []
    for night in range(70):
        nights.add(1, {"unet": 1.005**night})
        if night >= 25 and night % 5 == 0:
            (finding,) = (each for each in nights.findings() if "unet" in each.workloads)
            seen.append((finding.id, finding.state))
        if night == 30:
            nights.store.decide(finding.decision("accepted", "known", f"night{nights.count:03}"))
    assert len({each for each, _ in seen}) == 1
    assert (seen[2][1], seen[-1][1]) == ("accepted", "confirmed")
    assert finding.regressions[0].size == pytest.approx(0.32, abs=0.06)


def test_drift_is_found_against_a_pinned_run(cli, nights):
    nights.add(10)
    cli("findings", "pin", "latest")
    for night in range(40):
        nights.add(1, {"unet": 1.003**night})
    (drift,) = (each for each in nights.open() if each.trait == "drift")
    assert (drift.base_run, drift.workloads, drift.state) == ("night010", ["unet"], "confirmed")


@pytest.mark.parametrize(
    "changes",
    [
        {model: (Status.CRASH if len(model) % 2 else Status.COMPILE_ERROR, f"{model} broke") for model in MODELS},
        dict.fromkeys(["resnet18", "resnet50"], (Status.MISSING,)),
        dict.fromkeys(["resnet18", "resnet50"], (Status.SKIPPED, "no timm")),
    ],
    ids=["all fail", "a shard is lost", "skipped"],
)
def test_losing_models_is_one_finding_and_improves_no_summary(tmp_path, changes):
    nights = Nights(tmp_path, noise=0)
    nights.add(10)
    nights.add(2, changes)
    assert [(each.state, sorted(each.workloads)) for each in nights.findings()] == [("confirmed", sorted(changes))]
    for each in summarise(review(nights.store).history):
        assert each.figures["pass_rate"][-1] < each.figures["pass_rate"][0]
        assert not each.figures["speedup"][-1] > each.figures["speedup"][0] + 1e-9
        assert not each.figures["latency_ms"][-1] < each.figures["latency_ms"][0] - 1e-9


def test_failures_are_grouped_by_their_error(tmp_path):
    nights = Nights(tmp_path, [f"model{number}" for number in range(40)])
    nights.add(8)
    shape = {f"model{number}": (Status.COMPILE_ERROR, f"size {number} is not 3") for number in (1, 2, 3)}
    nights.add(1, shape | {"model9": (Status.WRONG, "output differs")})
    assert [each.workloads for each in nights.findings()] == [["model1", "model2", "model3"], ["model9"]]


def test_a_model_that_often_fails_for_a_night_is_not_confirmed_each_time(nights):
    for _ in range(6):
        nights.add(3)
        nights.add(1, {"yolo default": (Status.WRONG, "output differs")})
    assert [each.title for each in nights.open()] == ["Intermittent: yolo (default), at times wrong"]
    assert len(nights.findings()) == 2


def test_other_cores_for_compiles_start_a_new_series_of_compile_time_alone(nights):
    base = nights.add(10)
    slower = {"default": {"compile_s": 1.8}, "cudagraphs": {"compile_s": 1.8}, "gpt default": {"latency_ms": 1.4}}
    run = nights.add(10, slower, compile_cores=2)
    assert [(each.aspect, each.workloads) for each in nights.findings()] == [("speed", ["gpt"])]
    pairs = compare_results(nights.store.results(base), nights.store.results(run)).pairs
    assert all("latency_ms" in pair.differences and "compile_s" not in pair.differences for pair in pairs)
    assert [len(each.runs) for each in nights.store.series("vit", metric="compile_s")] == [10] * 4
    assert [len(each.runs) for each in nights.store.series("vit", metric="latency_ms")] == [20] * 2
    shown = to_plain(list(history_blocks(nights.store.series("vit"), None, every_metric=False)))
    assert shown.count("night0") == 40
    assert "compiled on all, then 2 cores" in shown
    nights.add(10, slower | {"default": {"compile_s": 3}}, compile_cores=2)
    assert {each.aspect for each in nights.findings()} == {"speed", "compile"}


def test_an_edited_workload_starts_a_new_series_but_must_still_work(nights):
    nights.add(10)
    nights.add(1, {"default": 3, "gpt cudagraphs": (Status.WRONG, "")}, workload_hash="v2")
    assert [(each.aspect, each.workloads) for each in nights.findings()] == [("status", ["gpt"])]


@pytest.mark.parametrize(
    "facts",
    [
        {"machine": "H100"},
        {"trigger": "manual"},
        {"trigger": "pull_request", "project": Project("faster", "f" * 40, False, "main")},
        {"trigger": "push", "project": Project("faster", "f" * 40)},
    ],
)
def test_unlike_runs_stay_out_of_each_others_history(nights, facts):
    nights.add(10)
    nights.add(1, {"default": 3}, **facts)
    assert nights.findings() == []


def test_runs_by_hand_are_the_history_where_nothing_is_scheduled(nights):
    nights.add(10, trigger="manual")
    nights.add(1, {"default": 3}, trigger="manual")
    assert [each.state for each in nights.findings()] == ["confirmed"]


def test_an_accepted_finding_stays_quiet_and_a_later_step_does_not(cli, nights):
    nights.add(15)
    first = nights.add(1, {"bert": 2})
    (finding,) = json.loads(cli("findings", "--format", "json").stdout)
    assert (finding["first_run"], finding["state"], finding["workloads"]) == (first, "confirmed", ["bert"])
    assert "say why" in cli("findings", "accept", finding["id"], code=2).stderr
    nights.add(6, {"bert": 2})
    cli("findings", "accept", finding["id"][:6], "--note", "exact tanh")
    nights.add(1, {"bert": 6})
    assert [each.state for each in nights.findings()] == ["confirmed", "accepted"]
    assert "exact tanh" in cli("findings", "show", finding["id"]).stdout
    assert [each["state"] for each in json.loads(cli("findings", "--as-of", first, "--format", "json").stdout)] == [
        "confirmed"
    ]
    cli("findings", "--store", cli.store, "accept", finding["id"], "--undo", env={"SPEEDTRAP_STORE": "elsewhere"})
    assert len(nights.open()) == 2


def test_unknown_names_and_an_empty_store_are_explained(cli, nights):
    Store(cli.store).prepare()
    assert "no runs" in cli("findings", code=2).stderr
    assert cli("findings", "--format", "json").stdout == "[]\n"
    nights.add(2)
    assert "No findings in 2 runs" in cli("findings").stdout
    assert "unknown finding 'abc'" in cli("findings", "show", "abc", code=2).stderr
    assert "Did you mean 'night00" in cli("findings", "--as-of", "night9", code=2).stderr


def test_a_file_that_an_imported_night_lacks_is_a_finding(cli):
    for day in range(1, 6):
        folder = cli.folder / f"day_00{day}_0{day}_01_24_performance_amp_1"
        folder.mkdir()
        for suite in ("torchbench", "huggingface")[: 1 if day >= 4 else 2]:
            rows = "".join(f"cuda,{suite}{number},8,1.5\n" for number in range(4))
            (folder / f"inductor_{suite}_amp_training_cuda_performance.csv").write_text(
                f"dev,name,batch_size,speedup\n{rows}"
            )
    cli("import", *cli.folder.glob("day_*"))
    report = json.loads(cli("report", "--format", "json").stdout)
    assert (report["verdict"], report["coverage"]) == ("incomplete", {"unchecked": 4, "missing": 4})
    assert [each["title"] for each in report["findings"]] == ["No result for 4 workloads (cudagraphs)"]
    cli("check", "--base", "day_001_01_01_24_performance_amp_1", code=1)
    assert "imported" in cli("findings", "confirm", report["findings"][0]["id"], code=2).stderr


@pytest.mark.slow
@pytest.mark.skipif(not ARCHIVE.exists(), reason="needs the shared archive")
def test_the_collapse_of_march_2023(tmp_path):
    Cli(tmp_path)("import", ARCHIVE)
    whole = review(Store(tmp_path / ".speedtrap"))
    by_day = {int(run.name[4:7]): whole.as_of(run.name).findings for run in whole.history.runs}
    collapse = by_day[89][0]
    assert (collapse.first_run[:7], collapse.state, collapse.configs) == ("day_089", "confirmed", ["cudagraphs"])
    assert "resnet50" in collapse.workloads
    assert "The config default did not move." in collapse.notes
    for day in (89, 90, 91, 92):
        assert [each.id for each in by_day[day] if "resnet50" in each.workloads and each.aspect == "speed"] == [
            collapse.id
        ]
    assert {each.state for day in range(93, 97) for each in by_day[day] if each.id == collapse.id} == {"resolved"}
    new = [len({each.id for each in by_day[day]} - {each.id for each in by_day[day - 1]}) for day in range(73, 97)]
    assert statistics.median(new) <= 3


WORKLOAD = """
import os, pathlib, time, torch, speedtrap

@torch.library.custom_op("test::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    time.sleep(float(pathlib.Path(__file__).with_name("pause").read_text()))
    return x.clone()

pause.register_fake(torch.empty_like)

class Model(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.004) if not torch.compiler.is_compiling() else None
        return (pause(x) if torch.compiler.is_compiling() else x) + 1

    def get_example_inputs(self):
        return (torch.ones(4),)
"""


@pytest.mark.compiles
def test_a_rerun_closes_a_fluke_and_confirms_a_real_change(cli):
    (cli.folder / "models.py").write_text(WORKLOAD)
    for seconds in ("0.004", "0.02"):
        (cli.folder / "pause").write_text(seconds)
        cli.measure("models.py", "--config", "eager", "--threads", 1)
    finding = json.loads(cli("findings", "--format", "json").stdout)[0]
    assert (finding["state"], finding["aspect"]) == ("suspected", "speed")
    assert cli("findings", "confirm", finding["id"]).stdout.endswith(f"Finding {finding['id']} is confirmed.\n")
    for decision in (cli.store / "decisions").iterdir():
        decision.unlink()
    (cli.folder / "pause").write_text("0.004")
    assert "1 cell of 1 no longer showed it" in cli("findings", "confirm", finding["id"]).stdout
    after = json.loads(cli("findings", "--format", "json").stdout)
    assert [each for each in after if each["state"] != "resolved" and each["aspect"] == "speed"] == []
