"""A pass means that a caller could not tell compiled from eager. Each kind of difference has a planted fault."""

import pytest
from conftest import SHARED, WORKLOADS

pytestmark = pytest.mark.compiles

OFF = "times the tolerance"
PLANTED = {
    "compiled_module": OFF,
    "compiled_blocks": OFF,
    "decorated_function": OFF,
    "CompilesOnFirstUse": OFF,
    "patched_by_its_driver": OFF,
    "sliced_input": OFF,
    "expanded_input": OFF,
    "inputs_share_memory": OFF,
    "input_is_a_buffer": OFF,
    "another_length": "on input set",
    "another_scalar": "on input set",
    "returns_its_input": "shares memory with input[0]",
    "copies_a_view": "does not share memory with input[0]",
    "merges_two_outputs": "shares memory with output[",
    "returns_its_weight": "shares memory with",
    "reuses_its_output": "overwritten by the next call",
    "output_requires_grad": "requires_grad is True",
    "wrong_on_the_next_call": "consecutive call",
    "frozen_noise": "where eager's is random",
    "numpy_noise_and_an_offset": "distributed differently",
    "owns_generators": OFF,
    "wrong_while_building": "the very first call",
    "mostly_masked": OFF,
    "drops_a_small_update": "set by eager's step alone",
    "returns_a_view_of_a_dict": OFF,
}


def by_workload(outcomes):
    return {name: outcome for (name, _), outcome in outcomes.items()}


def assert_verdicts(outcomes, expected):
    """`expected` gives each workload's status, and words of its reason."""
    assert {name: outcome["status"] for name, outcome in outcomes.items()} == {
        name: status for name, (status, _) in expected.items()
    }
    reasons = {name: outcome.get("reason", "") for name, outcome in outcomes.items()}
    assert {name: reason for name, reason in reasons.items() if expected[name][1] not in reason} == {}


def test_each_planted_fault_is_wrong_for_its_own_reason(cli):
    outcomes = by_workload(cli.measure(WORKLOADS / "planted.py", code=1))
    assert_verdicts(outcomes, {name: ("wrong", words) for name, words in PLANTED.items()})
    assert outcomes["compiled_blocks"]["evidence"]["own_compiles"] == "as written"


def test_another_config_replaces_the_workloads_own_compile_arguments(cli):
    outcomes = by_workload(cli.measure(WORKLOADS / "planted.py", "--config", "aot_eager"))
    expected = dict.fromkeys(PLANTED, ("pass", ""))
    assert_verdicts(outcomes, expected | {"numpy_noise_and_an_offset": ("unchecked", "distributions look alike")})
    assert {outcome["evidence"]["compiled_graphs_in_eager"] for outcome in outcomes.values()} == {0}


def test_python_side_effects(cli):
    outcomes = by_workload(cli.measure(WORKLOADS / "side_effects.py", "--config", "aot_eager", code=1))
    wrong = {
        "loses_a_global": "CALLS",
        "loses_a_closure": "history[0]",
        "LosesAnOrder": "recent.keys()",
        "loses_a_change_to_its_input": "['calls']",
        "returns_a_list_for_a_tuple": "is list, and tuple in eager",
        "leaves_grad_mode_on": "grad mode",
        "frozen_shuffle": "where eager's is random",
    }
    sound = ("Alternates", "NotesTheTime", "keeps_state_in_a_closure", "pythons_random", "uses_cond")
    expected = dict.fromkeys((*sound, "returns_chunks_and_a_weights_view"), ("pass", ""))
    assert_verdicts(outcomes, expected | {name: ("wrong", words) for name, words in wrong.items()})


def test_gradients_that_are_absent_or_belong_to_an_input(cli):
    outcomes = by_workload(cli.measure(WORKLOADS / "hard_to_judge.py", "-k", "train_", "--mode", "training", code=1))
    expected = {
        "train_unused_head_with_adamw": ("wrong", "is zeros, and None in eager"),
        "train_unused_head_with_sgd": ("pass", ""),
        "train_own_dropout": ("unchecked", "distributions look alike"),
        "train_backward_draws_again": ("wrong", "does not fit the compiled forward pass"),
        "train_behind_a_layer_scale": ("wrong", "gradient of <inner>"),
        "train_unlucky_on_one_set_of_weights": ("pass", ""),
        "train_a_little_off_on_all_weights": ("wrong", "gradient of linear"),
        "train_detached_output": ("wrong", "output[1].requires_grad is False"),
        "train_input_requires_grad": ("wrong", "gradient of input[0]"),
    }
    assert_verdicts(outcomes, expected)
    assert any("None in eager" in note for note in outcomes["train_unused_head_with_sgd"]["notes"])


def test_what_needs_more_than_a_comparison_of_values(cli):
    outcomes = by_workload(cli.measure(WORKLOADS / "hard_to_judge.py", "-x", "train_", "--memory-cap", "3", code=1))
    sound = ("other_layout", "nondeterministic_kernel", "tf32", "large_and_exact", "page_faults")
    expected = dict.fromkeys((*sound, "static_address", "gathers_its_outputs"), ("pass", "")) | {
        "returns_a_generator": ("unchecked", "is an iterator"),
        "float64_is_unrelated": ("unchecked", "nothing like float64's"),
        "no_float64_and_off_in_16_bits": ("unchecked", "Rounding could explain that"),
        "dropped_cast": ("wrong", "emulate_precision_casts"),
        "nondeterministic_kernel_hides_no_fault": ("wrong", OFF),
        "tf32_hides_no_fault": ("wrong", OFF),
        "large_and_wrong_at_its_batch": ("wrong", OFF),
        "no_float64_and_far_off": ("wrong", OFF),
        "no_float64_and_a_little_off": ("unchecked", "does not run in float64"),
        "compiled_behind_our_back": ("unchecked", "its eager side runs compiled code"),
        "recompile_limit": ("not_compiled", "index"),
    }
    assert_verdicts(outcomes, expected)
    assert "at a batch size of 8" in outcomes["large_and_exact"]["evidence"]["accuracy_pass"]
    assert outcomes["recompile_limit"]["metrics"]["speedup"] > 0
    assert "speedup" not in outcomes["compiled_behind_our_back"]["metrics"]

    gathering = outcomes["gathers_its_outputs"]["metrics"]
    assert gathering["peak_memory_bytes"] < 1.5 * gathering["eager_peak_memory_bytes"]

    faulting = outcomes["page_faults"]
    assert faulting["evidence"]["default_malloc_latency_ms"] > faulting["metrics"]["latency_ms"]
    table = cli("show", "latest", env={"COLUMNS": "200"}).stdout
    assert "default malloc" in table and "MALLOC_TRIM_THRESHOLD_" in table
    assert next(line for line in table.splitlines() if line.startswith("other_layout")).endswith("differs")


def test_packed_weights_count_as_what_they_hold(cli):
    (cli.folder / "layers.py").write_text(
        "import speedtrap, torch\n"
        "@speedtrap.workload\n"
        "def layers():\n"
        "    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))\n"
        "    return speedtrap.Workload(model, torch.randn(64, 256))\n"
    )
    [outcome] = cli.measure("layers.py", "--config", "freezing").values()
    # MKL reserves about 8 MB for each, and touches little more than the weight's size.
    weights = 8 * 256 * 256 * 4
    assert weights < outcome["metrics"]["peak_memory_bytes"] < 5 * weights


@pytest.mark.skipif(not (SHARED / "cases").is_dir(), reason="needs the shared cases")
def test_drivers_and_models_that_compile_themselves(cli):
    configs = ("default", "eager", "compiles_itself:adds_one")
    source = f"{SHARED}/cases/compiles_itself.py:already_compiled"
    outcomes = cli.measure(source, *(f"--config={name}" for name in configs), code=1)
    assert [outcome["status"] for outcome in outcomes.values()] == ["wrong", "pass", "wrong"]
