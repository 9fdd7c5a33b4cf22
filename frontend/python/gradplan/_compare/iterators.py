"""Gives each call the same items from the iterators that a step advances, which cannot be put back."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from typing_extensions import Self

from .._capture.base import internals

_MODULES = ("builtins", "itertools", "torch.utils.data.dataloader")


def is_opaque_iterator(value: Any) -> bool:
    return type(value).__module__ in _MODULES and hasattr(type(value), "__next__")


class Replay:
    """Only the first call fetches. So `aside` must hide what fetching does to the random generators."""

    def __init__(self, iterator: Iterator[Any], aside: Callable[[], AbstractContextManager[Any]]) -> None:
        self._fetch, self._aside = iterator.__next__, aside
        self._items: list[Any] = []
        self.position = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.position == len(self._items):
            with internals.no_operator_modes(), self._aside():
                self._items.append(self._fetch())
        self.position += 1
        return self._items[self.position - 1]
