"""Whether two sides that draw other random numbers at least draw them alike."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from speedtrap.worker import tensors
from speedtrap.worker.accuracy.rules import Tolerances
from speedtrap.worker.workload import randomness
from speedtrap.worker.workload.observation import OUTPUT, Observation
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Side

# With fewer calls, even two sets that do not meet could be chance. More see a coin that always falls one way.
_FEWEST_CALLS, _MOST_CALLS, _BUDGET_S = 16, 96, 2.0
_FALSE_ALARMS = 1e-5
_MOST_ELEMENTS = 1 << 16


def _statistics(tensor: Tensor) -> list[float]:
    """Its size, its mean, and two fixed projections, which also see where each value lies."""
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    values = flat[:: flat.numel() // _MOST_ELEMENTS | 1].double().nan_to_num(0, 0, 0)
    directions = torch.randn(2, len(values), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    projections = (directions @ values / math.sqrt(len(values))).tolist()
    return [float(values.square().mean().sqrt()), float(values.mean()), *projections]


def chance_of_lying_apart(first: Sequence[float], second: Sequence[float], slack: float) -> float:
    """That, of two samples from one distribution, so many of either lie beyond all of the other (Rosenbaum, 1954)."""
    chances = []
    for own, other in ((first, second), (second, first)):
        above = sum(value > max(other) + slack for value in own)
        below = sum(value < min(other) - slack for value in own)
        # Each end alone: both at once is rarer still, but that is not needed.
        count = max(above, below)
        chances.append(math.comb(len(own), count) / math.comb(len(own) + len(other), count))
    return min(4 * min(chances), 1)


def _sample(sides: Sequence[Side], case: Case, restores: bool) -> list[dict[str, list[list[float]]]]:
    """For each side and output, the statistics of many calls on the same inputs."""
    prepared, start = sides[0].prepared, time.perf_counter()
    samples: list[dict[str, list[list[float]]]] = [{} for _ in sides]
    prepared.restore(case)
    randomness.seed(prepared.device, case.seed)
    for call in range(_MOST_CALLS):
        if call >= _FEWEST_CALLS and time.perf_counter() - start > _BUDGET_S:
            break
        for side, found in zip(sides, samples, strict=True):
            if restores:
                prepared.state.restore(generators=False)
            for name, value in tensors.keep_leaves(side.output_for(case.inputs), OUTPUT).items():
                if isinstance(value, Tensor) and value.numel():
                    found.setdefault(name, []).append(_statistics(value))
    return samples


def difference(eager: Side, compiled: Side, case: Case, first: Observation, tolerances: Tolerances) -> tuple[str, str]:
    """An output that is distributed otherwise than in eager, and how. Empty if there is none."""
    expected, actual = _sample([eager, compiled], case, first.changes_state)
    for name in (name for name in expected if name in actual):
        columns = list(zip(zip(*expected[name], strict=True), zip(*actual[name], strict=True), strict=True))
        value = first.values.get(name)
        # The sides round differently, and a statistic that randomness does not touch would show that.
        share = tolerances.most_rounding(name, value) if isinstance(value, Tensor) else 0.01
        slack = share * max(columns[0][0])
        chance = min(chance_of_lying_apart(then, now, slack) for then, now in columns)
        if chance * len(columns) * len(expected) > _FALSE_ALARMS:
            continue
        calls = len(actual[name])
        is_fixed = [all(row == side[name][0] for row in side[name]) for side in (actual, expected)]
        if is_fixed == [True, False]:
            return name, f"is the same in {calls} calls, where eager's is random"
        return name, f"is distributed differently from eager's, over {calls} calls"
    return "", ""
