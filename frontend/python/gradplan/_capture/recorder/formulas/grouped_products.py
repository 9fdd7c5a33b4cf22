"""The products of a mixture of experts, whose groups of rows have lengths that depend on data.

Each group is padded to whole blocks, so that a block has one expert. However the rows fall, the blocks hold
at most twice as many rows as there are, and one batched product serves them all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .requiring import require

_FEWEST_HALVED_ROWS = 128  # smaller blocks hold less padding, but each needs a copy of its expert's weights


class _Blocks:
    """For `rows` rows, of which group i ends before `ends[i]`. Those after the last group are in none."""

    def __init__(self, rows: int, ends: Tensor) -> None:
        groups = len(ends)
        mean = -(-rows // groups)
        size = -(-mean // 2) if mean >= _FEWEST_HALVED_ROWS else mean
        count = (rows + min(groups, rows) * (size - 1)) // size

        ends = ends.long()
        starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        require((ends >= starts) & (ends <= rows), f"the offsets of the groups must rise from 0 to {rows}")
        lengths = (ends - starts + size - 1) // size
        last_blocks = lengths.cumsum(0)
        shifts = (last_blocks - lengths) * size - starts  # from a row to its place in the blocks

        self.groups = torch.searchsorted(last_blocks, torch.arange(count), right=True).clamp(max=groups - 1)
        sources = torch.arange(count * size).view(count, size) - shifts[self.groups].unsqueeze(1)
        self._is_filled = (sources < ends[self.groups].unsqueeze(1)).unsqueeze(2)
        self._sources = sources.clamp(0, rows - 1)

        own = torch.arange(rows)
        self._is_grouped = (own < ends[-1]).unsqueeze(1)
        places = own + shifts[torch.searchsorted(ends, own, right=True).clamp(max=groups - 1)]
        self._places = places.clamp(0, count * size - 1)

    def pack(self, matrix: Tensor) -> Tensor:
        return torch.where(self._is_filled, matrix[self._sources], 0)

    def unpack(self, blocks: Tensor) -> Tensor:
        return torch.where(self._is_grouped, blocks.flatten(0, 1)[self._places], 0)


def _by_rows(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if not x.numel() or not weights.numel():
        return x @ weights.sum(0)
    blocks = _Blocks(len(x), ends)
    # The copies keep the weights' order in memory.
    is_transposed = weights.stride(1) < weights.stride(2)
    copies = weights.mT[blocks.groups].mT if is_transposed else weights[blocks.groups]
    return blocks.unpack(blocks.pack(x) @ copies)


def _by_terms(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    sums = a.new_zeros(len(ends), len(a), b.shape[1])
    if not a.numel() or not b.numel():
        return sums + a @ b
    blocks = _Blocks(len(b), ends)
    return sums.index_add(0, blocks.groups, blocks.pack(a.mT).mT @ blocks.pack(b))


def _grouped_mm(
    a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Any:
    """Rows that are in no group give zeros, where eager leaves what was in memory."""
    ranks = a.dim(), b.dim()
    if bias is not None or dtype not in (None, a.dtype) or a.dtype != b.dtype or not {*ranks} <= {2, 3}:
        return NotImplemented
    if ends is None:
        return torch.bmm(a, b) if ranks == (3, 3) else NotImplemented
    if ends.dim() != 1 or ends.is_floating_point() or a.shape[-1] != b.shape[-2] or not len(ends):
        return NotImplemented
    if ranks == (2, 2):
        return _by_terms(a, b, ends)
    if ranks == (2, 3) and len(ends) == len(b):
        return _by_rows(a, b, ends)
    if ranks == (3, 2) and len(ends) == len(a):
        return _by_rows(b.mT, a.mT, ends).mT.contiguous()
    return NotImplemented


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm.default": _grouped_mm,
    # What transformers calls in its place under a compiler, unless the weights are bfloat16.
    "transformers.grouped_mm_fallback.default": _grouped_mm,
}
