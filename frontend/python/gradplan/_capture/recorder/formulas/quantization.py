"""Fake quantization, for training models that will be quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...base.locations import refuse
from .requiring import require

_FLAT_SCALE = 0.1  # PyTorch's, for a range of nothing but zero
_LEAST_SCALE = 6.1e-5  # float16's least normal number


def _with_slope_of(value: Tensor, other: Tensor) -> Tensor:
    """For a finite `other`."""
    return value.detach() + (other - other.detach()) if other.requires_grad else value.detach()


def _quantize(x: Tensor, scale: Tensor, zero_point: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The values, whose slope is 1 where they are not clipped, and the mask of those places."""
    scale = scale.detach().float()
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    scaled = wide * scale.reciprocal()
    is_fractional = isinstance(zero_point, Tensor) and zero_point.is_floating_point()
    levels = (scaled + zero_point.detach()).round() if is_fractional else scaled.round() + zero_point
    mask = (levels >= low) & (levels <= high)
    offset = zero_point.detach() if isinstance(zero_point, Tensor) else zero_point
    clipped = levels.nan_to_num(low).clamp(low, high).float()
    return _with_slope_of(((clipped - offset) * scale).to(x.dtype), torch.where(mask, x, 0)), mask


def _per_tensor(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Any:
    if not x.is_floating_point() or not low <= zero_point <= high:
        return NotImplemented
    return _quantize(x, torch.full((), scale, dtype=torch.float32), zero_point, low, high)


def _by_tensors(x: Tensor, scale: Tensor, zero_point: Tensor, is_enabled: Tensor, low: int, high: int) -> Any:
    if not x.is_floating_point() or low > high:
        return NotImplemented
    values, mask = _quantize(x, scale.reshape(()), zero_point.reshape(()).int(), low, high)
    is_enabled = is_enabled.reshape(()) >= 1
    return torch.where(is_enabled, values, x), mask | ~is_enabled


def _along(axis: int, x: Tensor, *parameters: Tensor) -> list[Tensor]:
    return [each.view(-1, *[1] * (x.dim() - 1 - axis)) for each in parameters]


def _per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int) -> Any:
    fits = 0 <= axis < x.dim() and scale.shape == zero_point.shape == (x.shape[axis],)
    if not x.is_floating_point() or not fits or low > high:
        return NotImplemented
    if not zero_point.is_floating_point():
        require(
            (zero_point >= low) & (zero_point <= high),
            "`zero_point` must be between `quant_min` and `quant_max`",
        )
    scale, zero_point = _along(axis, x, scale, zero_point)
    return _quantize(x, scale, zero_point, low, high)


def _learnable(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, factor: float) -> Any:
    if x.dtype != torch.float32 or low > high:
        return NotImplemented
    step, offset = scale.detach(), zero_point.detach().round().clamp(low, high)
    values, _ = _quantize(x.detach(), step, offset.int(), low, high)
    scaled = x.detach() * step.reciprocal()
    levels = (scaled + offset).round()
    is_inside = (levels >= low) & (levels <= high)
    by_scale = levels.clamp(low, high) - offset - torch.where(is_inside, scaled, 0)
    learned = scale * by_scale - zero_point * torch.where(is_inside, 0, step)
    return _with_slope_of(values, torch.where(is_inside, x, 0) + factor * learned)


def _learnable_per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, *options: Any) -> Any:
    return _learnable(x, scale.reshape(()), zero_point.reshape(()), *options)


def _learnable_per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *options: Any) -> Any:
    if not 0 <= axis < x.dim() or not scale.shape == zero_point.shape == (x.shape[axis],):
        return NotImplemented
    scale, zero_point = _along(axis, x, scale, zero_point)
    return _learnable(x, scale, zero_point, *options)


def _grid_for(least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point whose levels span that range, and zero."""
    steps = high - low
    below, above = (-least).clamp(min=0), most.clamp(min=0)
    is_centered = (below > 0) & (above > 0) & is_symmetric
    even = torch.maximum(below / (steps // 2 + 1), above / (steps // 2))
    below = torch.where(is_centered, even * (steps // 2 + 1), below).double()
    width = below + torch.where(is_centered, even * (steps // 2), above)
    scale = (width / steps).float()
    is_flat = scale.reciprocal().isinf()
    zero_point = torch.where(is_flat, low if abs(low) < abs(high) else high, low + below / scale)
    zero_point = torch.where(is_centered, (low + high) / 2, zero_point).round().clamp(low, high)
    return torch.where(is_flat, _FLAT_SCALE, scale).clamp(min=_LEAST_SCALE), zero_point.int()


def _observe_and_quantize(
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    is_per_channel: bool,
    is_symmetric: bool,
) -> Any:
    """What PyTorch's default set-ups for quantization-aware training call."""
    if x.dtype != torch.float32 or low >= high:
        return NotImplemented
    if is_per_channel and not least.numel():
        refuse(
            "side_effect",
            "this observer has yet to size its buffers",
            "Run the model once before compiling it",
        )
    rows = (
        x.detach().movedim(axis, 0).reshape(x.shape[axis], -1)
        if is_per_channel
        else x.detach().reshape(1, -1)
    )
    observes, quantizes = observes.bool().reshape(()), quantizes.bool().reshape(())
    for running, seen in (least, rows.amin(1)), (most, rows.amax(1)):
        seen = seen.view(running.shape)
        moved = torch.where(running.isinf(), seen, running + rate * (seen - running))
        running.copy_(torch.where(observes, moved, running))
    for old, new in zip((scale, zero_point), _grid_for(least, most, low, high, is_symmetric), strict=True):
        old.copy_(torch.where(quantizes, new, old))
    step, offset = (
        _along(axis % x.dim(), x, scale, zero_point) if is_per_channel else (scale[0], zero_point[0])
    )
    values, mask = _quantize(x, step, offset, low, high)
    return torch.where(quantizes, values, x), mask | ~quantizes


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.fake_quantize_per_tensor_affine_cachemask.default": _per_tensor,
    "aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default": _by_tensors,
    "aten.fake_quantize_per_channel_affine_cachemask.default": _per_channel,
    "aten._fake_quantize_learnable_per_tensor_affine.default": _learnable_per_tensor,
    "aten._fake_quantize_learnable_per_channel_affine.default": _learnable_per_channel,
    "aten._fused_moving_avg_obs_fq_helper.default": _observe_and_quantize,
}
