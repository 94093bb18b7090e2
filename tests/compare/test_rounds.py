"""Which pairs a comparison asks for, given what they show. `test_compare.py` has real ones."""

import collections
import itertools

import pytest

from speedtrap.compare import paired_timing, rounds
from speedtrap.compare.results import SIDES, CellPairs, LiveComparison, ProcessPair, Sample
from speedtrap.compare.sequential import SequentialTest
from speedtrap.core.cell import Cell, Outcome, Status
from speedtrap.core.config import BUILT_IN_CONFIGS
from speedtrap.core.run import Options, Plan
from speedtrap.core.suite import Entry
from speedtrap.envs.interpreter import Interpreter
from speedtrap.runner.rerun import Rerunner


@pytest.fixture
def asked(monkeypatch):
    """Each round's workloads, with `cold` and `timed`, on a machine for two pairs at once."""

    def run(changes, config="default", **fields):
        cells = [Cell("models", name, config, "inference", "float32", "cpu") for name in changes]
        entries = {"models": {name: Entry(name, f"models:{name}") for name in changes}}
        plan = Plan(cells, configs=BUILT_IN_CONFIGS, entries=entries, options=Options(memory_cap_bytes=1))
        seen, parents = [], []

        def add_pairs(requests):
            seen.append([(each.match.cell.workload, each.cold, each.timed) for each in requests])
            for request in requests:
                cell, samples = request.match.cell, {}
                for side, cache in request.caches.items():
                    own = changes[cell.workload] if side == "new" else {}
                    metrics = {"latency_ms": 1, "compile_s": 1, "compile_cpu_s": 1} | own
                    samples[side] = Sample(Outcome(cell, Status.PASS, metrics=metrics, code_hash=side))
                    cache.give_back(cache.take(request.cold), plan.configs[config], samples[side].outcome)
                    parents.append((cell, request.rerunners[side].workers))
                ratios = paired_timing.ratios(samples, request.cold, request.timed)
                request.match.pairs.append(ProcessPair(samples, ratios, 1, request.cold, not request.compiles_in_turn))

        monkeypatch.setattr(rounds, "add_pairs", add_pairs)
        monkeypatch.setattr(Rerunner, "compile_slots", lambda _: [(0,), (1,)])
        comparison = LiveComparison({}, [CellPairs(dict.fromkeys(SIDES, cell), **fields) for cell in cells], 0.05, 1e4)
        rounds.Rounds(comparison, {side: Rerunner(plan, Interpreter.find(None)) for side in SIDES}, print).run()
        assert not comparison.undecided
        assert len(set(parents)) == len(parents)
        return seen

    return run


def test_each_cell_gets_only_the_work_that_its_open_figures_need(asked):
    seen = asked({"same": {}, "slower": {"latency_ms": 1.1}, "slower_to_compile": {"compile_s": 1.1}})
    assert collections.Counter(itertools.chain(*seen)) == {
        **{(name, True, True): 3 for name in ("same", "slower", "slower_to_compile")},
        ("slower", False, True): 4,
        ("slower_to_compile", True, False): 1,
    }
    assert {len(requests) for requests in seen} == {2}


def test_a_cell_is_tried_once_before_it_gets_two_pairs_at_a_time(asked):
    assert asked({"same": {}}, only_metrics=("compile_s",)) == [[("same", True, False)] * count for count in (1, 2)]


def test_a_config_that_autotunes_has_the_machine_and_compiles_until_its_code_is_known(asked):
    seen = asked({"slower": {"latency_ms": 1.1}}, "max_autotune", only_metrics=("latency_ms",))
    assert [cold for [(_, cold, _)] in seen] == [False, True, True, False, False]


@pytest.mark.parametrize(("ratios", "is_pursued"), [((0.94, 1.006, 0.999), True), ((0.955, 0.95, 0.957), False)])
def test_a_compile_time_is_given_up_at_the_edge_of_the_tolerance_but_not_for_one_odd_pair(ratios, is_pursued):
    cell = Cell("models", "net", "default", "inference", "float32", "cpu")
    samples = dict.fromkeys(SIDES, Sample(Outcome(cell, Status.PASS)))
    pairs = [ProcessPair(samples, {"compile_s": ratio}, 1, same_cores=True) for ratio in ratios]
    match = CellPairs(dict.fromkeys(SIDES, cell), pairs)
    assert rounds._is_worth_pursuing(match, "compile_s", SequentialTest(0.05, 2), more_pairs=10) is is_pursued
