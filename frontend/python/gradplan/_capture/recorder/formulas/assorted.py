"""The formulas that belong to no family."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...base.internals import aten


def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True)


def _cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


def _pdist(x: Tensor, p: float) -> Any:
    first, second = torch.ones(len(x), len(x)).triu(1).nonzero().unbind(1)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)


def _searchsorted(
    sequence: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str = "",
    **_: Any,
) -> Tensor:
    """Counting needs no order, and so no `sorter`."""
    entries, values = sequence if sequence.dim() == 1 else sequence.unsqueeze(-2), values.unsqueeze(-1)
    is_after = entries > values if right or side == "right" else entries >= values
    return (~is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(tensor.shape, mask.shape)  # type: ignore[no-untyped-call]
    positions = (mask.expand(shape).flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[positions].view(shape), tensor)


def _fill_diagonal(tensor: Tensor, value: float, wrap: bool) -> Any:
    if wrap or tensor.dim() != 2:
        return NotImplemented
    tensor.diagonal().fill_(value)
    return tensor


def _resize(tensor: Tensor, size: list[int], **_: Any) -> Tensor:
    missing = torch.Size(size).numel() - tensor.numel()
    if missing > 0:
        tensor = torch.cat([tensor.flatten(), tensor.new_zeros(missing)])
    return tensor.flatten()[: torch.Size(size).numel()].view(size)


def _nanmedian_along(tensor: Tensor, dim: int, keepdim: bool) -> Any:
    if not tensor.dim() or not tensor.numel():
        return torch.median(tensor, dim, keepdim)
    middle = ((~tensor.isnan()).sum(dim, keepdim=True) - 1).clamp(min=0) // 2  # NaN is sorted last
    indices = tensor.argsort(dim=dim, stable=True).gather(dim, middle)
    return tuple(each if keepdim else each.squeeze(dim) for each in (tensor.gather(dim, indices), indices))


def _nanmedian(tensor: Tensor) -> Any:
    return _nanmedian_along(tensor.flatten(), 0, False)[0] if tensor.numel() else NotImplemented


def _mode(tensor: Tensor, dim: int, keepdim: bool) -> Any:
    """The least of the most frequent values, at its last place."""
    if not tensor.dim() or not tensor.numel():
        return torch.median(tensor, dim, keepdim)
    ordered, order = tensor.detach().movedim(dim, -1).sort(stable=True)
    places = torch.arange(ordered.shape[-1])
    run_starts = torch.where(ordered != ordered.roll(1, -1), places, 0).cummax(-1).values
    indices = order.gather(-1, (places - run_starts).argmax(-1, keepdim=True)).movedim(-1, dim)
    return tuple(each if keepdim else each.squeeze(dim) for each in (tensor.gather(dim, indices), indices))


def _index_reduce(
    tensor: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Any:
    if not tensor.dim():
        return _index_reduce(tensor[None], dim, index, source.reshape(1), reduce, **options).squeeze(0)
    fits = source.dim() == tensor.dim() and index.dim() <= 1 and source.shape[dim] == index.numel()
    if not fits or source.movedim(dim, 0).shape[1:] != tensor.movedim(dim, 0).shape[1:] or reduce == "sum":
        return NotImplemented
    index = index.long().view(-1, *[1] * (tensor.dim() - 1 - dim % tensor.dim())).expand(source.shape)
    return tensor.scatter_reduce(dim, index, source, reduce, **options)


def _max_pool_backward(spatial: int, cotangent: Tensor, x: Tensor, *options: Any) -> Tensor:
    """torch.func's derivatives call it."""
    indices = options[-1].flatten(-spatial)
    zeros = cotangent.new_zeros(x.shape).flatten(-spatial)
    return zeros.scatter_add(-1, indices, cotangent.flatten(-spatial)).view(x.shape)


def _convolution_backward(cotangent: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    """torch.func's derivatives call it. It is a gradient like any other."""
    *geometry, wanted = options
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        operands = [
            each.clone() if each.requires_grad else each.detach().requires_grad_() for each in (x, weight)
        ]
        output = aten.convolution(*operands, None, *geometry)
    grads = torch.autograd.grad(output, operands, cotangent, create_graph=create_graph)
    bias = cotangent.sum([0, *range(2, cotangent.dim())])
    return tuple(grad if is_wanted else None for grad, is_wanted in zip((*grads, bias), wanted, strict=True))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _fused_lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> Any:
    """Recurrent cells call these two on a GPU. The last result is a workspace that nothing reads."""
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _fused_gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> Any:
    x, h = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + keep * (hidden - candidate), keep


FORMULAS: dict[str, Callable[..., Any]] = {
    "prims.convert_element_type.default": _convert,  # PyTorch's own stops the gradient
    "aten.cdist.default": _cdist,
    "aten.pdist.default": _pdist,
    "aten.searchsorted.Tensor": _searchsorted,
    "aten.masked_scatter.default": _masked_scatter,
    "aten.fill_diagonal_.default": _fill_diagonal,
    "aten.resize.default": _resize,
    "aten.resize_as.default": lambda tensor, template, **_: _resize(tensor, template.shape),
    "aten.as_strided_copy.default": lambda tensor, *geometry: tensor.as_strided(*geometry).clone(),
    "aten.nanmedian.dim": _nanmedian_along,
    "aten.mode.default": _mode,
    "aten.index_reduce.default": _index_reduce,
    "aten.max_pool2d_with_indices_backward.default": partial(_max_pool_backward, 2),
    "aten.max_pool3d_with_indices_backward.default": partial(_max_pool_backward, 3),
    "aten.convolution_backward.default": _convolution_backward,
    "aten._thnn_fused_lstm_cell.default": _fused_lstm_cell,
    "aten._thnn_fused_gru_cell.default": _fused_gru_cell,
}

VALUES: dict[str, Callable[..., Any]] = {"aten.nanmedian.default": _nanmedian}
