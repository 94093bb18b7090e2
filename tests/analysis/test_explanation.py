"""Explanations of made-up outcomes. test_planted_causes.py has real ones."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from history_files import Tool, add_run, outcome, write

from speedtrap.analysis.explanation.causes import causes, recompile
from speedtrap.analysis.explanation.changes import changes, new_graph_breaks
from speedtrap.analysis.explanation.hangs import where_it_hung
from speedtrap.analysis.findings.review import remember, review
from speedtrap.core.diagnostics import OTHER_KERNELS, Diagnostics, GraphBreak, KernelCode, Place, Recompile, pack_code

TORCH = "/venv/lib/python3.11/site-packages/torch"


def measured(latency=10.0, eager=10.0, source="a", compile_s=10.0, workload="net", **found):
    code = pack_code({"cpp_fused_tanh": KernelCode(source, 1, f"load\n{source}\nstore")})
    figures = {"latency_ms": latency, "eager_latency_ms": eager, "speedup": eager / latency, "compile_s": compile_s}
    return replace(outcome(workload, **figures), code_hash=source, diagnostics=Diagnostics(packed_code=code, **found))


@pytest.mark.parametrize(
    ("latency", "eager", "kernel", "answer"),
    [
        (10, 5, 9, "the kernel cpp_fused_tanh takes 9.00 ms, where eager's aten::tanh took 5.00 ms"),
        (10, 5, 5.5, "4.50 ms of a step is outside kernels, in guards and wrappers"),
        # The profiler's own cost is most of so short a kernel.
        (0.012, 0.004, 0.02, "it pays for guards and wrappers"),
        (2, 5, 1.5, "faster than eager (2.50x, 2.00 ms against 5.00 ms). 75% of a step is in cpp_fused_tanh"),
    ],
)
def test_the_answer_names_where_the_time_went(latency, eager, kernel, answer):
    found = measured(latency, eager, kernels_ms={"cpp_fused_tanh": kernel}, eager_kernels_ms={"aten::tanh": eager})
    assert answer in next(causes(found)).text


@pytest.mark.parametrize(
    ("addmm", "tanh", "answer"),
    [
        (8, 3, "the kernel cpp_fused_tanh takes 3.00 ms"),
        (8, 1, "outside kernels"),
        (10, 1, "the kernel aten::addmm takes 10.0 ms, where eager's aten::linear took 8.00 ms"),
    ],
)
def test_a_kernel_is_not_blamed_for_having_another_name_in_eager(addmm, tanh, answer):
    own, eager = {"aten::addmm": addmm, "cpp_fused_tanh": tanh}, {"aten::linear": 8, "aten::tanh": 1}
    assert answer in next(causes(measured(11, 9, kernels_ms=own, eager_kernels_ms=eager))).text


def test_kernels_that_are_slower_only_together_are_blamed_and_not_the_guards():
    own, eager = (
        {"cpp_fused_add_tanh": 3, "cpp_fused_add_relu": 3},
        {"aten::add": 3, "aten::tanh": 0.5, "aten::relu": 0.5},
    )
    cause = next(causes(measured(6.1, 4, kernels_ms=own, eager_kernels_ms=eager)))
    assert "the kernels cpp_fused_add_tanh and cpp_fused_add_relu take 6.00 ms" in cause.text


@pytest.mark.parametrize(("latency", "eager", "profiles"), [(0.45, 0.2, (0.4, 0.4)), (0.085, 0.014, (0.35, 0.15))])
def test_an_operator_that_the_profiler_inflates_on_both_sides_is_not_blamed(latency, eager, profiles):
    found = measured(latency, eager, kernels_ms={"aten::add": profiles[0]}, eager_kernels_ms={"aten::add": profiles[1]})
    assert next(causes(found)).kind == "overhead"


@pytest.mark.parametrize(
    ("guard", "advice"),
    [
        ("tensor 'x' size mismatch at index 0. expected 14, actual 15", "mark_dynamic"),
        ("tensor 'x' size mismatch at index 0. expected 4, actual 1", "Sizes of 0 and 1"),
        ("2 <= x.size()[0]", "Sizes of 0 and 1"),
        ("tensor 'self._parameters['weight']' size mismatch at index 0. expected 4, actual 8", "Parameters' shapes"),
    ],
)
def test_marking_a_size_dynamic_is_advised_only_where_it_helps(guard, advice):
    assert advice in recompile(Recompile(Place("net.py", 1, "f"), guard)).advice


def test_a_kernel_is_not_blamed_for_a_stall_of_the_profiled_step():
    found = measured(0.09, 0.015, kernels_ms={"aten::sum": 16.2}, eager_kernels_ms={"aten::sum": 0.04})
    assert "aten::sum" not in next(causes(found)).text


def test_a_phase_that_hardly_moved_is_not_blamed():
    base, new = measured(phases_s={"Dynamo": 2}), measured(compile_s=30, phases_s={"Dynamo": 2.1})
    assert "Dynamo" not in next(changes(base, new)).text


def test_a_graph_break_is_not_new_for_being_reworded_or_unrecorded():
    old, added = (GraphBreak(Place("net.py", line, "f"), f"reason {line}") for line in (1, 2))
    new = measured(graph_breaks=[replace(old, reason="reworded"), added])
    assert new_graph_breaks(measured(graph_breaks=[old]), new) == [added]
    above, shifted = replace(added, place=old.place), replace(old, place=added.place)
    assert new_graph_breaks(measured(graph_breaks=[old]), measured(graph_breaks=[above, shifted])) == [above]
    assert new_graph_breaks(measured(not_measured={"graph breaks": "moved"}), new) == []


def test_the_machine_is_blamed_only_if_it_became_busy_and_eager_moved_too_and_the_code_is_unchanged():
    def kinds(new, *busy):
        sides = [measured(), new]
        for side in busy:
            sides[side].evidence["quiet_while_timing"] = False
        return [cause.kind for cause in changes(*sides)]

    assert kinds(measured(20, 20), 1) == ["machine", "code"]
    assert kinds(measured(20, 20)) == kinds(measured(20, 20), 0, 1) == ["library", "code"]
    assert kinds(measured(20, 20, "b"), 1) == kinds(measured(20, 10), 1) == ["kernel", "code"]


@pytest.mark.parametrize(("before", "code"), [({"recompiles": 0}, 1), ({"recompiles": 1}, 0), ({}, 0)])
def test_a_gate_fails_on_a_new_recompile(cli, before, code):
    tool = Tool(cli.store)
    add_run(tool.store, "old", [outcome("net", speedup=2, **before)])
    add_run(tool.store, "new", [outcome("net", speedup=2, recompiles=1)])
    assert ("recompiles" in tool("check", "new", "--base", "old", code=code).stdout) == bool(code)


def test_a_kernel_that_only_just_came_among_the_longest_is_not_blamed():
    base = measured(10, kernels_ms={"a": 3, "b": 2, OTHER_KERNELS: 5})
    new = measured(11.5, kernels_ms={"a": 4.5, "c": 1.9, OTHER_KERNELS: 5.1})
    assert "a went from 3.00 ms to 4.50 ms" in next(changes(base, new)).text


@pytest.mark.parametrize(
    ("frames", "place"),
    [
        (["/home/me/net.py", f"{TORCH}/_dynamo/eval_frame.py"], "at net.py:7 in f"),
        (
            ["/usr/lib/python3.11/subprocess.py", f"{TORCH}/_inductor/cpp_builder.py", "/home/me/net.py"],
            "in the C++ or Triton compiler, at subprocess.py:7 in f, under net.py:7 in f",
        ),
        (["/home/me/passes.py", f"{TORCH}/_inductor/fx_passes/post_grad.py"], "in Inductor, at passes.py:7 in f"),
        ([], ""),
    ],
)
def test_where_it_hung(frames, place):
    idle = 'Thread 0x1 (most recent call first):\n  File "/home/me/loader.py", line 1 in wait\n\n'
    stack = "".join(f'  File "{file}", line 7 in f\n' for file in frames)
    assert where_it_hung(f"{idle}Current thread 0x2 (most recent call first):\n{stack}") == place


def test_the_changed_lines_are_shown_and_a_cell_that_the_base_lacks_is_explained_alone(cli):
    tool = Tool(cli.store)
    add_run(tool.store, "old", [measured()])
    add_run(tool.store, "new", [measured(20, source="b"), measured(workload="other")])
    assert "  -a\n  +b\n" in tool("explain", "new", "net", "--base", "old").stdout
    assert "old does not have this cell" in tool("explain", "new", "other", "--base", "old").stdout
    assert "net" in tool("explain", "new", "nett", code=2).stderr


def test_a_secret_that_the_writer_did_not_know_is_taken_out_of_generated_code(cli, monkeypatch):
    tool, secret = Tool(cli.store), "opens-the-registry"
    add_run(tool.store, "old", [measured()])
    add_run(tool.store, "new", [replace(measured(20, source=secret), code_hash="b")])
    monkeypatch.setenv("REGISTRY_TOKEN", secret)
    for output_format in ("text", "json"):
        shown = tool("explain", "new", "net", "--base", "old", "--format", output_format).stdout
        assert "+[REGISTRY_TOKEN]" in shown and secret not in shown
    [shown] = json.loads(tool("show", "new", "--format", "json").stdout)["outcomes"]
    assert "[REGISTRY_TOKEN]" in Diagnostics(**shown["diagnostics"]).code["cpp_fused_tanh"].source


@pytest.mark.parametrize("link", ["", "explain", "explain/net", "explain/net/kernels.json"])
def test_generated_code_is_not_read_through_a_link_out_of_the_run(cli, tmp_path, link):
    tool = Tool(cli.store)
    add_run(tool.store, "old", [measured()])
    add_run(tool.store, "new", [replace(measured(20, source="b"), log="logs/net.log")])
    folder = tool.store.folder("new")
    write(folder, {"explain/net/kernels.json": '{"cpp_fused_tanh": "from the file"}'})
    if link:
        (folder / link).symlink_to((folder / link).rename(tmp_path / "outside"))
    assert ("from the file" in tool("explain", "new", "net", "--base", "old").stdout) == (not link)


def test_a_run_of_format_1_reads_not_measured(cli):
    shutil.copytree(Path(__file__).parents[1] / "stores/format-1", cli.store)
    assert "not measured: an older speedtrap measured it" in Tool(cli.store)("explain", "measured", "a").stdout


@pytest.mark.parametrize(
    ("after", "note"),
    [
        ({"latency": 30}, "The generated code is unchanged."),
        ({"latency": 30, "source": "b"}, "The generated code changed: cpp_fused_tanh changed."),
        ({"compile_s": 30, "phases_s": {"Dynamo": 22, "Inductor": 8}}, "In net, Dynamo went from 2.00 s to 22.0 s."),
    ],
)
def test_a_finding_says_what_the_diagnostics_show(cli, after, note):
    store = Tool(cli.store).store
    for day in range(1, 14):
        given = {"phases_s": {"Dynamo": 2, "Inductor": 8}} | (after if day > 9 else {})
        add_run(store, f"night{day}", [measured(**given), measured(workload="bert")], started=f"2025-01-{day:02}")
    [finding] = review(store).findings
    assert note in finding.notes


def with_kernel(workload, latency, name, ms, lines):
    source = "\n".join(f"auto tmp{place + 1} = tmp{place}{line};" for place, line in enumerate(lines))
    code = pack_code({name: KernelCode(str(lines), 1, source)})
    found = Diagnostics(packed_code=code, kernels_ms={name: ms, "aten::mm": latency - ms})
    return replace(measured(latency, workload=workload), code_hash=source, diagnostics=found)


@pytest.mark.parametrize(
    ("line", "ms", "findings"),
    [
        (".tanh()", 2, [["bert", "net"]]),
        (".erf()", 2, [["bert"], ["net"]]),
        # The same lines changed, and the time went elsewhere.
        (".tanh()", 1, [["bert"], ["net"]]),
    ],
)
def test_cells_slowed_by_the_same_change_of_code_share_a_finding_that_keeps_its_id(cli, line, ms, findings):
    store, ids = Tool(cli.store).store, []
    steady = [measured(workload=f"steady{number}") for number in range(12)]
    for day in range(1, 17):
        net = (60, "cpp_fused_tanh", 59, [".tanh()"] * 2) if day > 9 else (10, "cpp_fused_tanh", 9, [".exp() - 1"] * 2)
        bert = (
            (11, "cpp_fused_add", ms, [" + 3", line]) if day > 9 else (10, "cpp_fused_add", 1, [" + 3", ".exp() - 1"])
        )
        outcomes = [with_kernel("net", *net), with_kernel("bert", *bert), *steady]
        add_run(store, f"night{day}", outcomes, started=f"2025-01-{day:02}")
        if day in (10, 16):
            remember(store, shown := review(store))
            ids += [finding.id for finding in shown.findings if "net" in finding.workloads]
    assert sorted(sorted(finding.workloads) for finding in shown.findings) == findings
    assert ids[0] == ids[1]
