"""Puts the parts of an index into forms in which one plan can serve many of their values."""

from typing import Any

import numpy as np
from torch import Tensor

_INTS = (int, np.int64)


class Window:
    """A slice with no step."""

    __slots__ = ("length", "start")

    def __init__(self, start: int, length: int) -> None:
        self.start, self.length = start, length


def _axis_after_ellipsis(rest: tuple[Any, ...], rank: int) -> int:
    """Negative if that takes more to tell, as before a mask."""
    taking = [each for each in rest if each is not None]
    return rank - len(taking) if all(type(each) in (slice, *_INTS) for each in taking) else -1


def normalized(parts: tuple[Any, ...], tensor: Tensor) -> list[Any]:
    result, shape, axis = list(parts), tensor.shape, 0
    for place, part in enumerate(parts):
        kind, is_known = type(part), 0 <= axis < len(shape)
        if kind is slice:
            has_bounds = type(part.start) in _INTS and (part.stop is None or type(part.stop) in _INTS)
            if has_bounds and is_known and part.step is None:
                start, stop, _ = part.indices(shape[axis])
                result[place] = Window(start, stop - start) if start < stop else part
            axis += is_known
        elif kind in _INTS:
            if is_known and not -shape[axis] <= part < shape[axis]:  # a plan would tell only at the end
                raise IndexError(
                    f"index {part} is out of bounds for dimension {axis} with size {shape[axis]}"
                )
            axis += is_known
        elif part is ...:
            axis = _axis_after_ellipsis(parts[place + 1 :], len(shape))
        elif part is not None:
            axis = -1
            if kind is list and set(map(type, part)) == {int}:
                result[place] = np.array(part)
    return result
