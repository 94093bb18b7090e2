"""The rules, on tensors with planted errors."""

import math

import pytest

torch = pytest.importorskip("torch")

from speedtrap.worker import tensors  # noqa: E402
from speedtrap.worker.accuracy.rules import Tolerances  # noqa: E402
from speedtrap.worker.workload.observation import GRADIENT  # noqa: E402


def passes(actual, eager, exact=None, name="output", others=()):
    rules = Tolerances({name: eager, **dict(others)}, eager.dtype if eager.is_floating_point() else None, None, "cpu")
    verdict = rules.against_eager(name, actual, eager)
    if verdict.passed or verdict.final:
        return verdict.passed
    if exact is None:
        return rules.without_reference(verdict, actual, eager).passed
    return rules.against_float64(verdict, actual, eager, exact, 0.0, False).passed


def normal(count, seed=0):
    return torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", ["output", GRADIENT + "weight"])
@pytest.mark.parametrize("size", [1e-20, 1e-6, 1.0, 1e8])
def test_the_verdict_does_not_depend_on_the_size_of_the_values(name, size):
    exact = normal(5000) * size
    assert passes((exact * (1 + 1e-6 * normal(5000, 1))).float(), exact.float(), exact, name)
    assert not passes((exact * 1.03).float(), exact.float(), exact, name)
    assert not passes(torch.zeros(5000), exact.float(), exact, name)


@pytest.mark.parametrize("count", [1, 4, 64, 5000])
def test_rounding_as_bad_as_eagers_is_no_alarm(count):
    for seed in range(0, 300 if count < 100 else 30, 3):
        exact = normal(count, seed)
        eager, compiled = ((exact * (1 + 0.004 * normal(count, seed + n))).bfloat16() for n in (1, 2))
        assert passes(compiled, eager, exact), seed
        assert not passes((exact * 1.25).bfloat16(), eager, exact), seed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_wild_element_among_a_million(dtype):
    exact = normal(1_000_000)
    compiled = exact.to(dtype).clone()
    compiled[-1] += 1
    assert not passes(compiled, exact.to(dtype), exact)


def test_a_mask_of_huge_values_hides_nothing():
    eager = normal(1000).float()
    eager[::2] = torch.finfo(torch.float32).min
    eager[0] = -math.inf
    assert passes(eager * (1 - 1e-7), eager)
    assert not passes(eager + 0.01, eager)
    assert not passes(eager.clamp(min=-1e4), eager)


def test_nan_must_be_where_eager_has_it():
    eager = torch.tensor([1.0, math.nan])
    assert passes(torch.tensor([1.0 + 1e-6, math.nan]), eager)
    assert not passes(torch.tensor([math.nan, math.nan]), eager)
    assert not passes(torch.tensor([1.0, 2.0]), eager)
    assert passes(torch.tensor([1.0, 2.0]).half(), torch.tensor([1.0, math.inf]).half())


def test_shape_dtype_integers_and_complex_numbers():
    eager = torch.ones(4)
    assert not passes(torch.ones(1, 4), eager)
    assert not passes(eager.double(), eager)
    assert not passes(torch.tensor([1, 2]), torch.tensor([1, 3]), torch.tensor([1, 3]))
    assert not passes(torch.tensor([1 + 1.1j]), torch.tensor([1 + 1j]))
    assert passes(torch.tensor([1 + 1.000001j]), torch.tensor([1 + 1j]))


def test_a_gradient_that_is_all_rounding_is_no_alarm():
    others = {f"{GRADIENT}{n}": normal(64, n).float() for n in range(3)}
    assert passes(1e-8 * normal(64, 5).float(), 1e-8 * normal(64, 6).float(), None, GRADIENT + "bias", others)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-7), (torch.bfloat16, 3e-3)])
def test_most_gradients_may_be_all_rounding(dtype, rounding):
    others = {f"{GRADIENT}{n}": (normal(64, n) * (rounding / 10 if n else 1)).to(dtype) for n in range(5)}
    eager, exact = (rounding / 10 * normal(64, 6)).to(dtype), 1e-17 * normal(64, 7)
    assert passes((rounding * normal(64, 8)).to(dtype), eager, exact, GRADIENT + "bias", others)
    assert not passes((0.1 * normal(64, 8)).to(dtype), eager, exact, GRADIENT + "bias", others)


def test_a_batch_norms_mean_is_judged_by_the_spread_of_what_it_sums():
    eager, others = 1e-9 * normal(64).float(), {"norm.running_var": torch.ones(64)}
    assert passes(eager + 3e-8, eager, eager.double(), "norm.running_mean", others)
    assert not passes(eager + 1e-3, eager, eager.double(), "norm.running_mean", others)


def test_outputs_are_found_in_any_container_even_one_that_holds_itself():
    class Cache:
        def __init__(self):
            self.keys, self.seen, self.owner = [torch.ones(1)], 3, self

    found = dict(tensors.leaves({"a": (1.5, None, torch.ones(1)), "cache": Cache()}, "output"))
    assert list(found) == ["output['a'][0]", "output['a'][2]", "output['cache'].keys[0]"]
    deep = []
    for _ in range(tensors.MAX_NESTING + 1):
        deep = [deep]
    with pytest.raises(ValueError, match="nested"):
        list(tensors.leaves(deep))
