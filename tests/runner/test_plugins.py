"""The example plug-in, built and installed as a package of its own."""

import json

import pytest
from conftest import PYTHON_UNDER_TEST


def test_it_is_listed_only_where_it_is_installed(cli, example_plugin):
    listed = json.loads(cli("list", "--format", "json", env=example_plugin).stdout)
    assert "abacus_models" in [suite["name"] for suite in listed["suites"]]
    assert "abacus_fused" in [config["name"] for config in listed["configs"]]
    assert "the abacus has no float16" in cli("list", "abacus_models", env=example_plugin).stdout
    assert "unknown suite" in cli("list", "abacus_models", code=2).stderr


def test_a_broken_plug_in_stops_only_those_who_ask_for_it(cli, example_plugin):
    (info := cli.folder / "site/broken-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[speedtrap.suites]\nbroken = no_such_module:SUITE\n")
    both = {"PYTHONPATH": f"{example_plugin['PYTHONPATH']}:{cli.folder / 'site'}"}
    assert "narrow" in cli("list", "abacus_models", env=both).stdout
    assert "no_such_module" in cli("list", "broken", code=2, env=both).stderr


@pytest.mark.compiles
def test_its_device_config_and_suite_run_together(cli, example_plugin):
    outcomes = cli.measure("abacus_models", "--config", "abacus_fused", device="abacus", env=example_plugin)
    assert [outcome["status"] for outcome in outcomes.values()] == ["pass", "pass"]
    for outcome in outcomes.values():
        assert outcome["cell"]["device"] == "abacus"
        assert "speedup" in outcome["metrics"]
        assert "peak_memory_bytes" not in outcome["metrics"]
    shown = cli("show", "latest").stdout
    assert "Abacus 3000" in shown
    assert "peak_memory_bytes not measured: abacus does not report memory" in shown
    assert "abacus" in cli("doctor", "--device", "abacus", "--python", PYTHON_UNDER_TEST, env=example_plugin).stdout
