"""Makes freshly initialised weights fit for checking and timing.

Libraries initialise for training. Whole branches start multiplied by zero, so a miscompiled one would not show. And
normalisations that trust stored statistics have none yet, so values shrink to denormals or overflow with depth.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

# A parameter below this switches its branch off: layer scales start at 1e-4 to 1e-6.
_NEGLIGIBLE = 1e-3
# Large enough for an error in a branch to show, and small enough for the sum of many branches to stay ordinary.
_GAIN = 0.2
# The usual standard deviation of a transformer's weights.
_SPREAD = 0.02
_JITTER = 0.1
# How much of each channel's mean a batch norm takes out. With none, a deep random network forgets its input. With all
# it is chaotic: in 16 bits eager's own result is mostly error, and any compiled one would pass.
_MEAN_SHARE = 0.1


@torch.no_grad()
def vary_constants(model: nn.Module) -> None:
    """Redraw each parameter that starts constant or negligible, so that mishandling it changes the output."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point() or not parameter.numel():
            continue
        low, high = map(float, parameter.aminmax())
        if low != high and max(-low, high) >= _NEGLIGIBLE:
            continue
        if abs(low) >= _NEGLIGIBLE:
            parameter.normal_(low, abs(low) * _JITTER)
        elif parameter.dim() > 1 or "bias" in name.rpartition(".")[2]:
            parameter.normal_(0, _SPREAD)
        else:
            parameter.normal_(_GAIN, _GAIN * _JITTER)


def _fit_batch_norm(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    values = inputs[0].float().transpose(0, 1).flatten(1)
    mean = values.mean(dim=1) * _MEAN_SHARE
    # One variance for the layer: a channel's own, from one sample, could be next to nothing.
    if variance := float((values - mean[:, None]).square().mean()):
        module.get_buffer("running_mean").copy_(mean)
        module.get_buffer("running_var").uniform_(variance * (1 - _JITTER), variance * (1 + _JITTER))


def _fit_no_norm(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if square := float(inputs[0].float().square().mean()):
        module.get_parameter("weight").div_(square**0.5)


def _fitter(module: nn.Module) -> Callable[[nn.Module, tuple[Tensor, ...]], None] | None:
    if isinstance(getattr(module, "running_var", None), Tensor):
        return _fit_batch_norm
    # MobileBERT's stand-in for a layer norm, which only scales and shifts.
    return _fit_no_norm if type(module).__name__ == "NoNorm" else None


@torch.no_grad()
def fit_normalisations(model: nn.Module, forward: Callable[[], object]) -> None:
    """Scale each normalisation that does not look at its input to what one `forward` brings it, if there are any."""
    hooks = [module.register_forward_pre_hook(fit) for module in model.modules() if (fit := _fitter(module))]
    if hooks:
        training = model.training
        model.eval()
        forward()
        model.train(training)
    for hook in hooks:
        hook.remove()
