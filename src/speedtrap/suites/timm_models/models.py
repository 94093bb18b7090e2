"""Builds a timm model with random weights, and its images."""

from __future__ import annotations

import torch

from speedtrap.core.errors import unknown
from speedtrap.core.workload import Context, Unavailable, Workload
from speedtrap.suites.common import building, weights
from speedtrap.suites.common.allowances import tolerance_for
from speedtrap.suites.timm_models.catalog import ALLOWANCES, SUITE


def check_setup() -> None:
    building.require_library("timm", SUITE.name)


def build(context: Context, name: str, architecture: str, sgd: bool) -> Workload:
    import timm
    from timm.data import resolve_data_config

    # A colon marks a source, such as hf-hub:, whose configuration names the architecture.
    if ":" not in architecture and not timm.is_model(architecture):
        if any(entry.name == name for entry in SUITE.entries):
            raise Unavailable(f"timm {timm.__version__} has no {architecture}; a newer timm does")
        raise unknown("timm model", architecture, timm.list_models())
    training = context.mode == "training"
    with building.made_on(context.device):
        model = timm.create_model(architecture, pretrained=False)
    # Many models are tested on larger images than they were trained on.
    shape = resolve_data_config({}, model=model, use_test_size=not training)["input_size"]
    building.turn_off_dropout(model)
    weights.vary_constants(model)
    if not training:
        weights.fit_normalisations(model, lambda: model(torch.randn(1, *shape, device=context.device)))
    return Workload(
        model,
        lambda: torch.randn(context.batch_size or 1, *shape, device=context.device),
        optimizer=building.optimizer(context, sgd),
        tolerance=tolerance_for(ALLOWANCES, name, context),
    )
