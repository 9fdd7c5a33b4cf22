"""Takes the integers out of keys and layouts, and puts others in."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ..._capture.log.entries import Ref

Formula = Callable[[Any], int]
"""Takes the sizes."""


class Sizes(dict[int, int]):
    """Gives the value of each of a family's formulas, by its number."""

    def __init__(self, formulas: Sequence[Formula], known: Sequence[int] = ()) -> None:
        self.known, self._formulas = list(known), formulas

    def __missing__(self, number: int) -> int:
        value = self[number] = self._formulas[number](self.known)
        return value

    def forget(self, first: int) -> None:
        """The sizes from that one on."""
        if first < len(self.known):
            del self.known[first:]
            self.clear()


Template = Callable[[Sizes], Any]


def parse_formula(text: str) -> Formula:
    """The text is the compiler's own, and holds only arithmetic on `s`."""
    formula: Formula = eval(f"lambda s: {text}", {"__builtins__": {}})
    return formula


def outline(value: Any, integers: list[int]) -> Hashable:
    """What is left of it without its integers, which go to the list."""
    if type(value) is int:
        integers.append(value)
        return int
    if isinstance(value, (tuple, list)):
        return tuple([outline(each, integers) for each in value])
    if isinstance(value, Ref):
        return type(value).__name__, value.index
    if type(value) is np.ndarray:
        return value.shape, value.tobytes()
    key: Hashable = value
    return key


def integers_in(value: Any) -> list[int]:
    integers: list[int] = []
    outline(value, integers)
    return integers


def template_of(value: Any, numbers: Iterator[int | None]) -> Template | None:
    """Takes for each integer the number of its formula, or None if it is fixed. Gives None if all are."""
    if type(value) is int:
        number = next(numbers)
        return None if number is None else itemgetter(number)
    if not isinstance(value, (tuple, list)):
        return None
    parts = [(i, part) for i, each in enumerate(value) if (part := template_of(each, numbers)) is not None]
    make = getattr(type(value), "_make", type(value))

    def fill(sizes: Sizes) -> Any:
        items = list(value)
        for index, part in parts:
            items[index] = part(sizes)
        return make(items)

    return fill if parts else None


def filled(value: Any, template: Template | None, sizes: Sizes) -> Any:
    return value if template is None else template(sizes)
