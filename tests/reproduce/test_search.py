from hypothesis import given, settings
from hypothesis import strategies as st

from speedtrap.core.graphs import Cut, Graph, Statement
from speedtrap.reproduce.search import fewest


@settings(derandomize=True, max_examples=100)
@given(st.sets(st.integers(0, 68), min_size=1, max_size=5))
def test_exactly_what_the_fault_needs_is_left(needed):
    assert fewest(range(69), lambda kept: needed <= set(kept), tuple) == tuple(sorted(needed))


def test_one_operator_among_many_takes_few_trials():
    for culprit in range(69):
        trials = []
        fewest(range(69), lambda kept, culprit=culprit, trials=trials: trials.append(kept) or culprit in kept, tuple)
        assert len(trials) <= 14


def test_a_cut_takes_along_what_is_no_tensor():
    statements = [("a", ("x",)), ("parts", ("a",)), ("b", ("parts",)), ("c", ("b", "x"))]
    graph = Graph(["x"], [Statement(name, "", reads) for name, reads in statements], ["c"], dict.fromkeys("xabc", ()))
    cut = Cut(graph, graph.completed(["b"]), (0,), gradients=False)
    assert (cut.kept, cut.inputs, cut.outputs) == (("parts", "b"), ["a"], ["b"])
