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
        self.filled: dict[Any, Any] = {}  # by template

    def __missing__(self, number: int) -> int:
        value = self[number] = self._formulas[number](self.known)
        return value

    def forget(self, first: int) -> None:
        """The sizes from that one on."""
        if first < len(self.known):
            del self.known[first:]
            self.clear()
            self.filled.clear()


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


class Templates:
    """Makes one for each distinct tuple, so that a call fills in a shape once, and not for each tensor."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Template] = {}

    def of(self, value: Any, numbers: Iterator[int | None]) -> Template | None:
        """Takes for each integer the number of its formula, or None if it is fixed. Gives None if all are."""
        if type(value) is int:
            number = next(numbers)
            return None if number is None else itemgetter(number)
        if not isinstance(value, (tuple, list)):
            return None
        own = [next(numbers) for _ in integers_in(value)]
        if all(each is None for each in own):
            return None
        fixed: list[int] = []
        key = (_types_in(value), outline(value, fixed), *zip(own, fixed, strict=True))
        if key not in self._known:
            inner = iter(own)
            parts = [(i, part) for i, each in enumerate(value) if (part := self.of(each, inner)) is not None]
            self._known[key] = _remembering(value, parts)
        return self._known[key]


def _types_in(value: Any) -> Any:
    return (type(value), *map(_types_in, value)) if isinstance(value, (tuple, list)) else type(value)


def _remembering(value: Any, parts: list[tuple[int, Template]]) -> Template:
    make = getattr(type(value), "_make", type(value))

    def fill(sizes: Sizes) -> Any:
        if (known := sizes.filled.get(fill)) is None:
            items = list(value)
            for index, part in parts:
                items[index] = part(sizes)
            known = sizes.filled[fill] = make(items)
        return known

    return fill


def filled(value: Any, template: Template | None, sizes: Sizes) -> Any:
    return value if template is None else template(sizes)
