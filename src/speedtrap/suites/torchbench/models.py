"""Has the checkout build one of its models, and takes the module and its inputs from it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from speedtrap.core.errors import unknown
from speedtrap.core.workload import Context, Inputs, Unavailable, Workload
from speedtrap.suites.common import building, weights
from speedtrap.suites.common.allowances import tolerance_for
from speedtrap.suites.torchbench import checkout
from speedtrap.suites.torchbench.catalog import ALLOWANCES, FIXED_BATCH_SIZE, SUITE

_PACKAGES = ("models", "canary_models")


def build(context: Context, name: str, batch_sizes: dict[str, int], sgd: bool) -> Workload:
    root, training = checkout.find(), context.mode == "training"
    with _inside(root), _without_pretrained_weights(name) as weights_are_ours:
        try:
            benchmark = _construct(_model_class(root, name), name, context, batch_sizes.get(context.mode))
            model, example = benchmark.get_module()
        except (ModuleNotFoundError, FileNotFoundError) as error:
            raise Unavailable(f"it is not installed ({error}); run `python install.py {name}` in {root}") from error
        except NotImplementedError as error:
            raise Unavailable(f"TorchBench does not run it this way: {str(error) or 'not implemented'}") from error
    if name == "yolov3":
        # Its training example is its own loop's, so both modes take the image size of its inference.
        example = (torch.rand(benchmark.batch_size, 3, 384, 512),)
    if isinstance(model, nn.Module):
        # In training Mask R-CNN returns its losses, and wants targets that its inputs lack.
        model.train(training and name != "vision_maskrcnn")
        if training:
            building.turn_off_dropout(model)
    if name == "maml":
        # Its inference takes gradient steps on the examples that it is given.
        model.forward = torch.enable_grad()(model.forward)
    if weights_are_ours:
        weights.vary_constants(model)
        weights.fit_normalisations(model, lambda: model(example[0][:1]))
    if context.device == "cuda":
        # PyTorch's nightly allows TF32 for this suite alone.
        torch.set_float32_matmul_precision("high")
    return Workload(
        model,
        _as_inputs(example),
        optimizer=building.optimizer(context, sgd),
        tolerance=tolerance_for(ALLOWANCES, name, context),
    )


def _as_inputs(example: Any) -> Inputs:
    if isinstance(example, Mapping):
        return Inputs(**example)
    return Inputs(example) if isinstance(example, torch.Tensor) else Inputs(*example)


@contextlib.contextmanager
def _inside(root: Path) -> Iterator[None]:
    """Models read files relative to the checkout. And it replaces `manual_seed` with one that ignores the seed."""
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    folder, manual_seed = Path.cwd(), torch.manual_seed
    os.chdir(root)
    try:
        yield
    finally:
        os.chdir(folder)
        torch.manual_seed = manual_seed


@contextlib.contextmanager
def _without_pretrained_weights(name: str) -> Iterator[list[str]]:
    """Keeps a torchvision classifier from downloading weights. The list has its name once one was built this way."""
    built: list[str] = []
    try:
        models = importlib.import_module("torchvision.models")
    except ImportError:
        models = None
    if not callable(original := getattr(models, name, None)):
        yield built
        return

    def untrained(**settings: Any) -> Any:
        built.append(name)
        return original(**{key: value for key, value in settings.items() if key not in ("weights", "pretrained")})

    setattr(models, name, untrained)
    try:
        yield built
    finally:
        setattr(models, name, original)


def _model_class(root: Path, name: str) -> Any:
    found = {
        path.parent.name: package
        for package in reversed(_PACKAGES)
        for path in (root / "torchbenchmark" / package).glob("*/__init__.py")
    }
    if name not in found:
        if any(entry.name == name for entry in SUITE.entries):
            raise Unavailable(f"the checkout at {root} has no {name}")
        raise unknown("TorchBench model", name, found)
    model_class = getattr(importlib.import_module(f"torchbenchmark.{found[name]}.{name}"), "Model", None)
    if model_class is None:
        raise Unavailable(f"{name} defines no Model here")
    return model_class


def _construct(model_class: Any, name: str, context: Context, usual_batch_size: int | None) -> Any:
    fixed = name in FIXED_BATCH_SIZE or not getattr(model_class, "ALLOW_CUSTOMIZE_BSIZE", True)
    benchmark = model_class(
        test="train" if context.mode == "training" else "eval",
        device=context.device,
        batch_size=usual_batch_size if fixed else context.batch_size or usual_batch_size,
        # Left to itself, it rounds many models to float16 on CUDA before we cast them.
        extra_args=["--precision", "fp32"],
    )
    if fixed and context.batch_size not in (None, benchmark.batch_size):
        raise Unavailable(f"its batch size is fixed at {benchmark.batch_size}")
    return benchmark
