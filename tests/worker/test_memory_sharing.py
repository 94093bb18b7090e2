import random

import pytest

torch = pytest.importorskip("torch")

from speedtrap.core.workload import Inputs  # noqa: E402
from speedtrap.worker import memory_sharing  # noqa: E402
from speedtrap.worker.accuracy.distribution import chance_of_lying_apart  # noqa: E402
from speedtrap.worker.workload import inputs  # noqa: E402


def some_view(whole, draw):
    view = whole[draw.randrange(4) :: draw.randint(1, 3), draw.randrange(5) :: draw.randint(1, 3)]
    return draw.choice([view, view.t(), view[0], view[:1].expand(3, -1)])


@pytest.mark.parametrize("seed", range(5))
def test_copies_keep_values_strides_and_exactly_what_is_shared(seed):
    draw = random.Random(seed)
    for _ in range(40):
        whole = torch.arange(48.0).reshape(6, 8)
        first, second = some_view(whole, draw), some_view(whole, draw)
        # Each element's value is its address.
        is_shared = bool(set(first.flatten().tolist()) & set(second.flatten().tolist()))
        assert memory_sharing.overlap(first, second) == is_shared

        copies = inputs.converted(Inputs(first, second), dtype=draw.choice([None, torch.float64])).args
        assert memory_sharing.overlap(*copies) == is_shared
        for copy, original in zip(copies, (first, second), strict=True):
            assert (copy.tolist(), copy.stride()) == (original.tolist(), original.stride())
            assert not memory_sharing.overlap(copy, whole)


def test_samples_of_one_distribution_lie_apart_no_more_often_than_is_claimed():
    draw = random.Random(0)

    def chance(shift):
        first, second = ([draw.gauss(mean, 1) for _ in range(16)] for mean in (0, shift))
        return chance_of_lying_apart(first, second, slack=0)

    assert sum(chance(0) < 0.05 for _ in range(1000)) <= 50
    assert chance(10) < 1e-8
