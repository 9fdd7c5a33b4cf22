"""Puts the parts of an index into forms in which one plan can serve many of their values."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_TAKE_ONE_AXIS = (int, slice, np.int64)


class Window(NamedTuple):
    """A slice with no step."""

    start: int
    length: int


def _axis_of(place: int, parts: tuple[Any, ...]) -> int | None:
    """From the end if it follows an ellipsis. None if that takes more to tell, as after a mask."""
    for others, first, direction in (parts[:place], 0, 1), (parts[place + 1 :], -1, -1):
        are_plain = all(type(each) in _TAKE_ONE_AXIS or each is None for each in others)
        if are_plain and (direction > 0 or any(each is ... for each in parts)):
            return first + direction * sum(each is not None for each in others)
    return None


def _normalized(part: Any, size: int, axis: int) -> Any:
    if type(part) is not slice:
        if not -size <= part < size:  # a plan would only tell at the end of the call
            raise IndexError(f"index {part} is out of bounds for dimension {axis} with size {size}")
        return part
    if part.step is not None or type(part.stop) not in (int, np.int64, type(None)):
        return part
    start, stop, _ = part.indices(size)
    return Window(start, stop - start) if start < stop else part


def normalized(parts: tuple[Any, ...], tensor: Tensor) -> list[Any]:
    result = list(parts)
    for place, part in enumerate(parts):
        if (kind := type(part)) is list:
            result[place] = np.array(part) if set(map(type, part)) == {int} else part
        elif type(part.start if kind is slice else part) in (int, np.int64):
            axis, shape = _axis_of(place, parts) if place else 0, tensor.shape
            if axis is not None and -len(shape) <= axis < len(shape):
                result[place] = _normalized(part, shape[axis], axis % len(shape))
    return result
