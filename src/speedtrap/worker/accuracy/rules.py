"""The rules that say whether two tensors agree. docs/method/measuring.md states them; keep the two in step."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from speedtrap.worker import tensors
from speedtrap.worker.workload.observation import GRADIENT, LOSS, OUTPUT, Values

FULL_PRECISION_TOLERANCE = 1e-4
LOW_PRECISION_TOLERANCE = 1e-3
# One ReLU that rounds to the other side of zero moves a small network's gradients by about this much.
GRADIENT_TOLERANCE = 1e-2
_FAR_OFF = 0.1
# How many roundings' worth of error a whole step gathers.
_ROUNDING_ADDS_UP = 8
# How many a result may be off by and pass with no reference. Between the two, only float64 can tell.
SURELY_ROUNDING = 2
# How far rounding takes the worst element of a large tensor beyond the typical one.
_WORST_OVER_TYPICAL = 30
WITHOUT_FLOAT64 = "eager, without float64"
UNRELATED_FLOAT64 = "a float64 result that eager is far from"
# Larger values stand for infinity, as in attention masks, and would drown every other error.
_HUGE = 1e30
_HOLDS_NAN = "holds NaN where eager does not"
_TF32_ROUNDING = 2**-10
# With no reference at all, a relative error beyond these is no rounding: by (low precision, gradient). In 16 bits a
# deep network's gradients can be more rounding than signal.
_MOST_ROUNDING = {(False, False): 1e-3, (False, True): 0.05, (True, False): 0.25, (True, True): math.inf}


@dataclass(frozen=True)
class Agreement:
    name: str
    margin: float
    """The error as a share of the error allowed."""
    rule: str
    detail: str = ""
    final: bool = False
    """No reference could excuse it."""
    despite_randomness: bool = False
    """Nor could other random numbers."""
    relative: float = 0.0
    """The distance from eager's values, as a share of their size."""

    @property
    def passed(self) -> bool:
        return self.margin <= 1


@dataclass(frozen=True)
class _Errors:
    rms: float
    largest: float
    pointwise: float
    """The largest error of an element, relative to its own size plus the tensor's."""
    size: float
    """The root mean square of the expected values."""


def _is_real_valued(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _shown(value: Tensor | str) -> str:
    if isinstance(value, str):
        return value[:100]
    return str(value.item()) if value.numel() == 1 else f"a tensor of shape {list(value.shape)}"


def _ratio(error: float, allowed: float) -> float:
    return 0.0 if error == 0 else error / allowed if allowed > 0 and not math.isnan(error) else math.inf


def _typical_size(tensor: Tensor) -> float:
    """The root mean square, unless a few enormous elements make that say nothing of the rest."""
    flat = _as_real(tensor).reshape(-1)
    sizes = flat[:: flat.numel() // 65536 | 1].double().abs()
    sizes = sizes[sizes < _HUGE]
    if not sizes.any():
        sizes = flat[flat != 0].double().abs()
        sizes = sizes[sizes < _HUGE]
        return float(sizes.norm()) / math.sqrt(max(flat.numel(), 1))
    size = float(sizes.square().mean().sqrt())
    if size <= 1:
        return size
    # Nor may a majority hide the rest: masked logits the real ones, or coordinates the scores beside them.
    is_fill = sizes == sizes.max()
    rest = sizes if is_fill.all() else sizes[~is_fill]
    smallest = rest[rest > 0].quantile(0.05) if rest.any() else 0.0
    return min(size, max(1.0, min(10 * float(rest.median()), 100 * float(smallest))))


class Tolerances:
    """Compares any step's values with one eager step's."""

    def __init__(
        self, eager: Values, dtype: torch.dtype | None, tolerance: float | None, device: str, tf32: bool = False
    ) -> None:
        self._tf32 = tf32
        self._eager = eager
        self._dtype = dtype
        self._tolerance = tolerance
        self._device = device
        real = {name: value for name, value in eager.items() if isinstance(value, Tensor) and _is_real_valued(value)}
        self._sizes = {name: _typical_size(value) for name, value in real.items()}
        gradients = [size for name, size in self._sizes.items() if name.startswith(GRADIENT) and size]
        self._gradient_size = statistics.median(gradients) if gradients else 0.0
        self._largest_gradient = max(gradients, default=0.0)

    def _rounding(self, tensor: Tensor) -> float:
        return max(torch.finfo(dtype).eps for dtype in (tensor.dtype, self._dtype) if dtype)

    def _is_low_precision(self, tensor: Tensor) -> bool:
        return self._rounding(tensor) > torch.finfo(torch.float32).eps

    def _allowed(self, name: str, tensor: Tensor) -> float:
        """The relative error allowed."""
        if name.startswith(GRADIENT):
            return max(GRADIENT_TOLERANCE, self._tolerance or 0)
        return self._tolerance or (
            LOW_PRECISION_TOLERANCE if self._is_low_precision(tensor) else FULL_PRECISION_TOLERANCE
        )

    def _size(self, name: str, tensor: Tensor) -> float:
        size = self._sizes[name] if name in self._sizes else _typical_size(tensor)
        if name == LOSS:
            # A loss may be a difference of much larger numbers, whose errors it inherits.
            return max(size, 1.0)
        if name.endswith("running_mean"):
            # So is a batch norm's mean: it is rounded like the values that it sums, at the usual momentum of 0.1.
            return max(size, 0.1 * math.sqrt(self._sizes.get(name.removesuffix("mean") + "var", 0.0)))
        if not name.startswith(GRADIENT):
            return size
        # Some gradients are zero in theory, such as a bias's before a normalisation, and hold only rounding. Under a
        # loss that a final normalisation makes constant, most are.
        rounding = _ROUNDING_ADDS_UP * torch.finfo(torch.float32).eps * self._largest_gradient
        return max(size, self._gradient_size / 100, rounding / GRADIENT_TOLERANCE)

    def _chunks(self, *whole: Tensor) -> Iterator[list[Tensor]]:
        """Matching pieces in float64, so that comparing needs little memory however large the tensors."""
        length = 1 << 17 if self._device == "cpu" else 1 << 24
        for parts in zip(*(_as_real(tensor).reshape(-1).split(length) for tensor in whole), strict=True):
            yield [part.to(self._device).double() for part in parts]

    def _errors(self, actual: Tensor, expected: Tensor, eager: Tensor, size: float) -> _Errors:
        """Over the elements where eager is an ordinary number."""
        squares = expected_squares = largest = pointwise = 0.0
        count = 0
        for got, wanted, ordinary in self._chunks(actual, expected, eager):
            if not ordinary.abs().max() < _HUGE:
                keep = ordinary.abs() < _HUGE
                got, wanted = got[keep], wanted[keep]
            if got.numel():
                error = (got - wanted).abs_().nan_to_num_(math.inf, math.inf)
                count += error.numel()
                squares += float(error @ error)
                expected_squares += float(wanted @ wanted)
                largest = max(largest, float(error.max()))
                pointwise = max(pointwise, float(error.div_(wanted.abs().add_(size + 1e-300)).max()))
        count = max(count, 1)
        return _Errors(math.sqrt(squares / count), largest, pointwise, math.sqrt(expected_squares / count))

    def _mismatch(self, actual: Tensor, eager: Tensor) -> str:
        """A difference that no tolerance covers."""
        if actual.dtype != eager.dtype:
            return f"is {actual.dtype}, and {eager.dtype} in eager"
        if actual.shape != eager.shape:
            return f"has shape {list(actual.shape)}, and {list(eager.shape)} in eager"
        if not _is_real_valued(eager) or not eager.numel():
            return ""
        for got, wanted in self._chunks(actual, eager):
            if got.abs().max() < _HUGE and wanted.abs().max() < _HUGE:
                continue
            if (wanted.isfinite() & ~got.isfinite()).any():
                return _HOLDS_NAN if (wanted.isfinite() & got.isnan()).any() else "holds infinity where eager does not"
            # Fused kernels work in float32, so they may rightly avoid an overflow that eager meets in 16 bits.
            special = ~(wanted.abs() < _HUGE) & ~(got.isfinite() & ~wanted.isfinite() & self._is_low_precision(eager))
            if not torch.allclose(got[special], wanted[special], rtol=1e-2, equal_nan=True):
                return "differs where eager holds NaN or infinity"
        return ""

    def against_eager(self, name: str, actual: Tensor | str, eager: Tensor | str) -> Agreement:
        if isinstance(actual, str) or isinstance(eager, str):
            if isinstance(actual, str) and isinstance(eager, str) and actual == eager:
                return Agreement(name, 0.0, "eager")
            return Agreement(name, math.inf, "eager", f"is {_shown(actual)}, and {_shown(eager)} in eager", True)
        if tensors.identical(actual, eager):
            return Agreement(name, 0.0, "eager")
        if mismatch := self._mismatch(actual, eager):
            is_plain = actual.dtype != eager.dtype or mismatch == _HOLDS_NAN
            return Agreement(name, math.inf, "eager", mismatch, final=True, despite_randomness=is_plain)
        if not _is_real_valued(eager):
            differing = int((actual != eager).sum())
            detail = f"differs in {differing} of {eager.numel()} elements"
            if eager.numel() == 1:
                detail = f"is {_shown(actual)}, and {_shown(eager)} in eager"
            margin = differing / ((self._tolerance or 0) * eager.numel() + 0.5)
            return Agreement(name, margin, "eager", detail, relative=differing / eager.numel())
        size = self._size(name, eager)
        errors = self._errors(actual, eager, eager, size)
        relative = _ratio(errors.rms, max(size, errors.size))
        margin = (relative if name.startswith(GRADIENT) else errors.pointwise) / self._allowed(name, eager)
        if name.startswith(GRADIENT):
            # Far off, though small beside the other gradients. Only float64 can say whether it holds any signal.
            margin = max(margin, _ratio(errors.rms, _FAR_OFF * errors.size))
        detail = f"differs from eager's by up to {errors.largest:.3g}, where values are about {errors.size:.3g}"
        # One wild element hardly moves the mean, so the worst one counts too.
        relative = relative if name.startswith(GRADIENT) else max(relative, errors.pointwise / _WORST_OVER_TYPICAL)
        return Agreement(name, margin, "eager", detail, relative=relative)

    def is_real_change(self, before: Tensor | str, after: Tensor | str) -> bool:
        """Whether a step moved a tensor by more than rounding, however far within the tolerance."""
        if not (isinstance(before, Tensor) and isinstance(after, Tensor)) or before.shape != after.shape:
            return False
        if not _is_real_valued(after) or before.dtype != after.dtype:
            return False
        moved = self._errors(before, after, after, _typical_size(after)).pointwise
        return moved > 2 * _ROUNDING_ADDS_UP * self._rounding(after)

    def rounding_share(self, name: str, eager: Tensor, roundings: int = _ROUNDING_ADDS_UP) -> float:
        """The relative error that is allowed with no reference, or that rounding in this dtype adds up to."""
        if not _is_real_valued(eager):
            return 0.0
        rounding = max(self._rounding(eager), _TF32_ROUNDING if self._tf32 else 0)
        return max(self._allowed(name, eager), roundings * rounding)

    def most_rounding(self, name: str, eager: Tensor, noise: float | None = None) -> float:
        """The largest relative error that rounding could explain. `noise`: eager's own elsewhere, if that is known."""
        is_low_precision = self._tf32 or (self._dtype is not None and torch.finfo(self._dtype).bits < 32)
        if not _is_real_valued(eager):
            # An argmax may flip, though not everywhere.
            most = _MOST_ROUNDING[True, False] if is_low_precision else 0.0
        elif noise is None:
            most = _MOST_ROUNDING[is_low_precision or self._is_low_precision(eager), name.startswith(GRADIENT)]
        else:
            most = _MOST_ROUNDING[False, name.startswith(GRADIENT)]
        return max(most, 2 * self.rounding_share(name, eager), 10 * (noise or 0))

    def without_reference(
        self, agreement: Agreement, actual: Tensor, eager: Tensor, roundings: int = _ROUNDING_ADDS_UP
    ) -> Agreement:
        """Where there is no float64: allows what rounding in this dtype adds up to."""
        if not _is_real_valued(eager):
            return dataclasses.replace(agreement, rule=WITHOUT_FLOAT64)
        name, size = agreement.name, self._size(agreement.name, eager)
        if name.startswith(GRADIENT) and self._is_low_precision(eager):
            size = max(size, self._gradient_size)
        errors = self._errors(actual, eager, eager, size)
        relative = _ratio(errors.rms, max(size, errors.size)) if name.startswith(GRADIENT) else agreement.relative
        margin = relative / self.rounding_share(name, eager, roundings)
        return dataclasses.replace(agreement, margin=margin, rule=WITHOUT_FLOAT64)

    def noise(self, exact: Values) -> dict[str, float]:
        """Eager's own error in each tensor, relative to the tensor's size."""
        found = {}
        for name, size in self._sizes.items():
            eager, reference = self._eager[name], exact.get(name)
            if isinstance(eager, Tensor) and isinstance(reference, Tensor) and eager.shape == reference.shape and size:
                errors = self._errors(eager, reference, eager, size)
                found[name] = _ratio(errors.rms, max(errors.size, size))
        return found

    def against_float64(
        self, agreement: Agreement, actual: Tensor, eager: Tensor, exact: Tensor, shared_noise: float, folded: bool
    ) -> Agreement:
        """Where it is not close to eager's: compiled may be a few times further from the truth than eager is."""
        name = agreement.name
        if not _is_real_valued(eager):
            ours, theirs = int((actual != exact).sum()), int((eager != exact).sum())
            return dataclasses.replace(agreement, margin=ours / (3 * theirs + 0.5), rule="float64")
        size, tolerance = self._size(name, eager), self._allowed(name, eager)
        compiled, own = self._errors(actual, exact, eager, size), self._errors(eager, exact, eager, size)
        if not math.isfinite(own.rms):
            return self.without_reference(agreement, actual, eager, SURELY_ROUNDING)
        if name.startswith(GRADIENT) and own.rms < GRADIENT_TOLERANCE / 10 * own.size:
            # It is small because of what scales it, as behind a LayerScale, and not by cancellation.
            size = min(size, own.size)
        low_precision = self._is_low_precision(eager)
        # The fewer the elements, the more of eager's error is luck.
        lenient = eager.numel() <= 16 or (folded and low_precision)
        factor = 10 if lenient else 3 if low_precision or eager.numel() < 1000 else 2
        noise = max(own.rms, size * self._rounding(eager) / 4)
        if name.startswith(GRADIENT):
            if own.rms > own.size:
                # Eager's is nothing but rounding, so only another gradient can say how much of that is fair.
                noise = max(noise, self._rounding(eager) * self._largest_gradient)
            margin = _ratio(compiled.rms, factor * max(noise, shared_noise * size) + tolerance * size)
        else:
            # The mean alone would hide one wild element among millions.
            margin = max(
                _ratio(compiled.rms, factor * noise + tolerance * size / 10),
                _ratio(compiled.largest, 5 * factor * max(own.largest, noise) + tolerance * size),
                # And the rounding of enormous elements would hide any error in the others.
                _ratio(compiled.pointwise, 5 * factor * max(own.pointwise, self._rounding(eager)) + tolerance),
            )
        eagers = f"within {own.rms:.2g}" if own.rms else "exactly"
        detail = (
            f"is off by {compiled.rms:.3g} on average and up to {compiled.largest:.3g} when compiled, "
            f"against a float64 result that eager matches {eagers}"
        )
        # Measured against an error as large as the values themselves, any result would pass.
        says_nothing = name.startswith(OUTPUT) and margin <= 1 and compiled.rms > own.rms > own.size
        rule = UNRELATED_FLOAT64 if says_nothing else "float64"
        return dataclasses.replace(agreement, margin=margin, rule=rule, detail=detail)


def nothing_to_compare(values: Values, training: bool, own_check: bool) -> str:
    """Why agreeing with these values would show nothing, if it would not."""

    def has_content(value: Tensor | str) -> bool:
        return isinstance(value, str) or bool(value.isfinite().any())

    if training:
        gradients = (value for name, value in values.items() if name.startswith(GRADIENT) and isinstance(value, Tensor))
        if not any((gradient.isfinite() & (gradient != 0)).any() for gradient in gradients):
            return "eager gives no finite gradient other than zero: the model is dead, or its module was not found"
    # A step that returns nothing is judged by what it changes.
    outputs = [value for name, value in values.items() if name.startswith(OUTPUT)] or values.values()
    return "" if own_check or any(map(has_content, outputs)) else "eager's output holds no finite number to compare"
