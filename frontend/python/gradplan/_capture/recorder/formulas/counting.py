"""Operators that count or compact, where the length of the result is known."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .requiring import require


def _nonzero_static(tensor: Tensor, *, size: int, fill_value: int = -1) -> Any:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    if not tensor.numel() or not tensor.dim() or not size:
        return tensor.new_full((size, tensor.dim()), fill_value, dtype=torch.int64)
    chosen = tensor.flatten().bool()
    rows = torch.where(chosen, chosen.cumsum(0) - 1, size).clamp(max=size)  # one more row takes the rest
    positions = rows.new_full((size + 1,), -1).scatter(0, rows, torch.arange(len(rows)))[:size]
    columns = [
        positions // math.prod(tensor.shape[dim + 1 :]) % length if tensor.dim() > 1 else positions
        for dim, length in enumerate(tensor.shape)
    ]
    return torch.stack(columns, 1).masked_fill(positions.unsqueeze(1) < 0, fill_value)


def _repeat_interleave(repeats: Tensor, *, output_size: int) -> Any:
    if repeats.dim() != 1 or repeats.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("repeat_interleave takes a vector of int32 or int64 repeats")
    if not len(repeats):
        return repeats.new_zeros(0)
    ends = repeats.cumsum(0)
    require(repeats >= 0, "repeats can not be negative")
    require(ends[-1] == output_size, f"the repeats must add up to output_size, which is {output_size}")
    return torch.searchsorted(ends, torch.arange(output_size), right=True).to(repeats.dtype)


def put_rows(tensor: Tensor, dim: int, mask: Tensor, values: Tensor, accumulates: bool) -> Tensor:
    """`tensor[:, mask] = values` from `dim` on, where the values have a row for each place that is chosen."""
    lines, chosen = tensor.flatten(dim, dim + mask.dim() - 1), mask.flatten()
    count = values.shape[dim - lines.dim()]
    require(chosen.sum() == count, f"the mask must select as many places as there are values, {count}")
    if not count:
        return tensor.clone()
    values = values.reshape(values.shape[-lines.dim() :]) if values.dim() > lines.dim() else values
    values = values.to(tensor.dtype).expand(*lines.shape[:dim], count, *lines.shape[dim + 1 :])
    rows = values.index_select(dim, (chosen.cumsum(0) - 1).clamp(0, count - 1))
    chosen = chosen.view(-1, *[1] * (lines.dim() - dim - 1))
    return torch.where(chosen, lines + rows if accumulates else rows, lines).view(tensor.shape)


def _histc(tensor: Tensor, bins: int, low: float, high: float) -> Any:
    is_valid = bins > 0 and math.isfinite(low) and math.isfinite(high) and low <= high
    if not is_valid or not (tensor.is_floating_point() or tensor.is_cuda) or tensor.itemsize == 2:
        return NotImplemented
    if not tensor.numel():
        return tensor.new_zeros(bins)
    x = tensor.detach().flatten()
    x = x if x.is_floating_point() else x.long()
    start, stop = x.new_full((), low), x.new_full((), high)
    if low == high:
        start, stop = x.min(), x.max()
        require(torch.stack([start, stop]).isfinite(), "the range of histc is not finite")
        margin = (start == stop).to(x.dtype)
        start, stop = start - margin, stop + margin
    scaled = (x - start) * bins
    places = (scaled / (stop - start)).long() if x.is_floating_point() else scaled // (stop - start)
    places = torch.where((x >= start) & (x <= stop), places.clamp(max=bins - 1), bins)
    return places.new_zeros(bins + 1).scatter_add(0, places, torch.ones_like(places))[:bins].to(tensor.dtype)


def _bincount(numbers: Tensor, weights: Tensor | None, minlength: int) -> Any:
    is_integer = not numbers.is_floating_point() and numbers.dtype != torch.bool
    if numbers.dim() != 1 or not is_integer or (weights is not None and weights.shape != numbers.shape):
        return NotImplemented
    places = numbers.long()
    if not len(places):
        return places.new_zeros(minlength)
    require(places >= 0, "bincount only supports non-negative inputs")
    require(places < minlength, f"a compiled bincount needs its inputs below minlength, which is {minlength}")
    if weights is None:
        weights = torch.ones_like(places)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).scatter_add(0, places, weights)


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten.nonzero_static.default": _nonzero_static,
    "aten.repeat_interleave.Tensor": _repeat_interleave,
    "aten.histc.default": _histc,
    "aten.bincount.default": _bincount,
}
