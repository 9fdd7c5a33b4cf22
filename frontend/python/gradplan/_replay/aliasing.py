"""Finds outside tensors that share the memory of one that a path has written to."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from .._capture.base.traits import Traits, traits_of
from .._execution.overlap import Overlaps, address_of
from .tree import Node


def positions_in(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class PathOverlaps:
    """For the calls that have come to one node."""

    def __init__(self, end: Node) -> None:
        admitted = [pair for node in end.path() for pair in node.admitted]
        self._positions = [position for position, _ in admitted]
        self._spans = [traits.span for _, traits in admitted]
        self._written = [bool(end.written >> position & 1) for position in self._positions]
        self._added_to = list(positions_in(end.graded & ~end.told))  # whose `.grad` gains in place
        self._overlaps = Overlaps(self._spans, self._written)
        self._has_writes = bool(end.written or self._added_to)

    def find(self, tensors: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
        """A written tensor, and another in its memory."""
        if not self._has_writes:
            return None
        outside, overlaps = [tensors[each] for each in self._positions], self._overlaps
        if grads := [grad for each in self._added_to if (grad := tensors[each].grad) is not None]:
            outside += grads
            overlaps = Overlaps([*self._spans, *map(_span, grads)], self._written + [True] * len(grads))
        found = overlaps.find(outside)
        return None if found is None else (outside[found[0]], outside[found[1]])


def _span(tensor: Tensor) -> int:
    is_dense = not tensor.is_sparse and tensor.is_contiguous()
    return tensor.nbytes if is_dense else Traits(*traits_of(tensor)).span


class PendingWrites:
    """The memory that a call's log has written to so far."""

    def __init__(self) -> None:
        self._written = self._added_to = 0
        self._extents: list[tuple[int, int, Tensor]] = []

    def covering(
        self, tensor: Tensor, node: Node, tensors: Sequence[Any], ignored: Collection[int]
    ) -> Tensor | None:
        """A written tensor, whose id is not `ignored`, that shares this one's memory."""
        added_to = node.graded & ~node.told
        new = [tensors[each] for each in positions_in(node.written & ~self._written)]
        new += [tensors[each].grad for each in positions_in(added_to & ~self._added_to)]
        self._written, self._added_to = node.written, self._added_to | added_to
        for each in new:
            if each is not None and (start := address_of(each)):
                self._extents.append((start, start + _span(each), each))
        if not self._extents or not (first := address_of(tensor)):
            return None
        last = first + _span(tensor)
        return next(
            (x for start, end, x in self._extents if start < last and first < end and id(x) not in ignored),
            None,
        )
