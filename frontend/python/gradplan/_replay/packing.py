"""Packing and padding sequences. The lengths are read, but only the shapes that they give select a plan."""

from typing import Any

import torch
from torch import Tensor

from .call import Call
from .handlers import handles, inside

_torch: Any = torch


def _counts_in(tensor: Tensor) -> list[int] | None:
    """If they are what eager takes: positive, and in falling order."""
    if tensor.dim() != 1 or tensor.dtype != torch.int64 or not tensor.is_cpu:
        return None
    counts = tensor.tolist()
    return counts if counts and counts[-1] > 0 and counts == sorted(counts, reverse=True) else None


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor] | None:
    if padded.dim() < 2 or not padded.numel() or (counts := _counts_in(lengths)) is None:
        return None
    padded = padded.transpose(0, 1) if batch_first else padded
    if counts[0] > len(padded) or len(counts) != padded.shape[1]:
        return None
    is_running = torch.arange(counts[0], device="cpu").unsqueeze(1) < lengths
    return padded[torch.nonzero_static(is_running, size=sum(counts)).unbind(1)], is_running.sum(1)


def _pad(
    rows: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: int
) -> tuple[Tensor, Tensor] | None:
    if not rows.dim() or (counts := _counts_in(batch_sizes)) is None:
        return None
    if sum(counts) != len(rows) or 0 < total_length < len(counts):
        return None
    is_running = torch.arange(counts[0], device="cpu") < batch_sizes.unsqueeze(1)
    padded = rows.new_full((max(total_length, len(counts)), counts[0], *rows.shape[1:]), padding)
    padded = padded.index_put(torch.nonzero_static(is_running, size=len(rows)).unbind(1), rows)
    return padded.transpose(0, 1) if batch_first else padded, is_running.sum(0)


@handles(_torch._pack_padded_sequence, _torch._pad_packed_sequence)
def _rearrange(call: Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Other arguments are left to PyTorch, for its errors."""
    with inside(call):
        results = None if kwargs else (_pack if function is _torch._pack_padded_sequence else _pad)(*args)
    return results or call.emit(function, args, kwargs)
