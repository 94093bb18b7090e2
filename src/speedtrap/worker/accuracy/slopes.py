"""Whether a side's gradients belong to its own forward pass. With other random numbers, eager's cannot say."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from speedtrap.worker.workload.observation import GRADIENT
from speedtrap.worker.workload.prepared import Case
from speedtrap.worker.workload.side import Side

# The share by which the loss is moved: well above rounding, and still on a straight line.
_MOVE = 0.01
_STRAIGHT, _ASTRAY = 0.05, 0.2
_SEEDS = 3


def _loss(side: Side, case: Case) -> tuple[float, float]:
    """Of one forward pass; and its size, which is larger where its terms cancel each other."""
    terms = [term.detach() for term in side.prepared.loss_terms(side.output_for(case.inputs))]
    return sum(float(term.sum()) for term in terms), sum(float(term.abs().sum()) for term in terms)


def _slope(side: Side, case: Case) -> float:
    """How much the loss changes along the gradient, as a share of what the gradient promises. NaN if it cannot say."""
    prepared, values = side.prepared, side.observe(case).values
    found = {name: values.get(GRADIENT + name) for name in prepared.parameters}
    gradients = {name: value for name, value in found.items() if isinstance(value, Tensor)}
    squares = sum(float(torch.linalg.vector_norm(gradient)) ** 2 for gradient in gradients.values())
    prepared.restore(case)
    move = _MOVE * _loss(side, case)[1]
    if not 0 < squares * move < math.inf:
        return math.nan
    losses = []
    for sign in (1, -1):
        prepared.restore(case)
        with torch.no_grad():
            for name, gradient in gradients.items():
                parameter = prepared.parameters[name]
                parameter.add_(gradient.to(parameter.device), alpha=sign * move / squares)
        losses.append(_loss(side, case)[0])
    return (losses[0] - losses[1]) / (2 * move)


def mismatch(eager: Side, compiled: Side, case: Case) -> str:
    """How compiled's gradients miss, as when backward draws another dropout mask. Only if eager's never do."""
    for offset in range(_SEEDS):
        seeded = dataclasses.replace(case, seed=case.seed + offset)
        slope = _slope(compiled, seeded)
        if not (abs(slope - 1) > _ASTRAY and abs(_slope(eager, seeded) - 1) < _STRAIGHT):
            return ""
    return f"does not fit the compiled forward pass: along it the loss moves {slope:.2g} times as much as it should"
