"""A plan's write reaches only the tensor that the code wrote to, so no other may share its memory."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from torch import Tensor

from .._capture.base.internals import has_memory


class Extent(NamedTuple):
    start: int
    end: int
    place: int
    is_written: bool


def address_of(tensor: Tensor) -> int:
    """0 for one that has no memory, as sharded state."""
    return tensor.data_ptr() if has_memory(tensor) else 0


def _first_overlap(extents: list[Extent]) -> tuple[int, int] | None:
    furthest = {True: Extent(0, 0, 0, True), False: Extent(0, 0, 0, False)}
    for each in extents:
        if each.start < furthest[True].end:
            return furthest[True].place, each.place
        if each.is_written and each.start < furthest[False].end:
            return each.place, furthest[False].place
        if each.end > furthest[each.is_written].end:
            furthest[each.is_written] = each
    return None


class Overlaps:
    """For tensors of fixed sizes, of which few move between calls."""

    def __init__(self, spans: Sequence[int], are_written: Sequence[bool]) -> None:
        self._spans, self._are_written = spans, are_written
        self._addresses: list[int] = []  # when they were last found to be apart
        self._written: list[Extent] = []

    def find(self, tensors: Sequence[Tensor]) -> tuple[int, int] | None:
        """The indices of a written tensor and of another in its memory."""
        try:
            addresses = list(map(Tensor.data_ptr, tensors))
        except RuntimeError:
            addresses = list(map(address_of, tensors))
        if self._addresses and all(map(self._is_clear, self._moved(addresses))):
            return None
        extents = sorted(
            self._extent(i, start) for i, start in enumerate(addresses) if start and self._spans[i]
        )
        if (found := _first_overlap(extents)) is None:
            self._addresses, self._written = addresses, [each for each in extents if each.is_written]
        return found

    def _extent(self, index: int, start: int) -> Extent:
        return Extent(start, start + self._spans[index], index, self._are_written[index])

    def _moved(self, addresses: list[int]) -> list[Extent]:
        indices = compress(count(), map(ne, addresses, self._addresses))
        return [self._extent(index, addresses[index]) for index in indices]

    def _is_clear(self, moved: Extent) -> bool:
        before = bisect_left(self._written, (moved.end,)) - 1
        return not moved.is_written and (before < 0 or self._written[before].end <= moved.start)
