"""Ten causes come in with one commit, and the first lines of each explanation must name its own."""

import json
import re
import shutil

import pytest
from conftest import WORKLOADS
from history_files import Tool
from repositories import git

pytestmark = [pytest.mark.compiles, pytest.mark.slow]

SOURCE = WORKLOADS / "planted_causes.py"
LINE = {
    found[1]: number
    for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
    if (found := re.search(r"# The private (\w+)", line))
}
EXPECTED = {
    "graph_break": [rf"^A new graph break at planted_causes.py:{LINE['break']} in _logs: .*print"],
    "guard": [r"^1 new recompile at planted_causes.py:\d+ in _labelled, .*label'?\]? == 'private label'$"],
    "slow_lowering": [r"^Latency .*: cpp_fused_relu went from", "code changed: cpp_fused_relu changed"],
    "lost_fusion": ["code changed: 2 kernels where there was 1; .* cpp_fused_add_mul_relu went"],
    "flipped_default": ["^Compiler settings changed: inductor.cpp.simdlen went from its default to 1"],
    "slow_dynamo_pass": ["Compile time .*: Dynamo went from"],
    "slow_inductor_pass": ["Compile time .*: Inductor went from"],
    "slow_library": ["^Latency .* planted::library went from"],
    "bypassed_cache": ["^In the warm compile, .* cache was bypassed: [A-Z]"],
    "busy_machine": ["^Latency .*[Tt]he machine was busy"],
}


@pytest.fixture(scope="module")
def tool(module_cli):
    folder = module_cli.folder
    shutil.copy(SOURCE, folder)
    git(folder, "init", "--quiet", "--initial-branch=main")
    for name in ("before", "after"):
        git(folder, "add", "--", ":!.speedtrap")
        git(folder, "commit", "--quiet", "-m", name)
        module_cli.measure(SOURCE.name, "--threads", 1, "--warm-compile", "--name", name)
        (folder / "planted").touch()
    return Tool(module_cli.store)


def explained(tool, workload, *options):
    [found] = json.loads(tool("explain", "after", workload, *options, "--format", "json").stdout)
    return found


@pytest.mark.parametrize("workload", EXPECTED)
def test_the_first_lines_name_the_cause(tool, workload):
    first = "\n".join(cause["text"] for cause in explained(tool, workload, "--base", "before")["causes"][:2])
    assert [pattern for pattern in EXPECTED[workload] if not re.search(pattern, first, re.MULTILINE)] == [], first


def test_the_code_hash_changes_with_the_code_alone(tool):
    before, after = (
        {record["workload"]: record["code_hash"] for record in tool.records("--run", run)}
        for run in ("before", "after")
    )
    changed = {"graph_break", "guard", "slow_lowering", "lost_fusion", "flipped_default"}
    assert {name for name in before if before[name] != after[name]} == changed
    assert after["slow_dynamo_pass"] == after["slow_inductor_pass"] != after["busy_machine"]


def test_a_slow_kernel_is_set_against_eager_and_its_changed_lines_are_shown(tool):
    answer = explained(tool, "slow_lowering")["causes"][0]["text"]
    assert re.match("It is slower than eager .*: the kernel cpp_fused_relu takes .* eager's aten::relu took", answer)
    shown = tool("explain", "after", "slow_lowering", "--base", "before").stdout
    assert re.search(r"^  \+auto tmp\d+ = .*exp", shown, re.MULTILINE)


def test_nothing_private_is_published(tool, module_cli, tmp_path):
    tool("dashboard", "--out", tmp_path)
    published = "".join(path.read_text(errors="replace") for path in tmp_path.rglob("*") if path.is_file())
    published += tool("report", "after", "--base", "before", "--format", "markdown").stdout
    private = ("private label", "The private", str(module_cli.folder), "auto tmp")
    assert [text for text in private if text in published] == []


def test_diagnostics_at_most_double_what_is_stored(tool):
    [journal] = (tool.path / "runs/after").glob("journal-*")
    outcomes = list(map(json.loads, journal.read_text().splitlines()))
    added = sum(len(json.dumps([one.pop("diagnostics"), one.pop("code_hash")])) for one in outcomes)
    assert added <= len(json.dumps(outcomes))
