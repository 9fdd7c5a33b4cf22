"""Pieces of Python state as they were before the captured code ran, and how they differ now."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from .patching import MISSING, put_item
from .trees import is_same_plain


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _differs(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, tuple) and len(old) == len(new):
        return any(map(_differs, old, new))
    return old is not new and not is_same_plain(old, new)


@dataclass(eq=False)
class Change:
    name: str
    old: Any
    new: Any
    put: Callable[[Any], None] | None  # None if something changed as a whole
    undo: Callable[[], None]
    is_new_key: bool = False  # of a dict
    is_draw: bool = False  # from a random generator

    def set(self, value: Any) -> None:
        assert self.put is not None
        self.put(value)


@dataclass(eq=False)
class Place:
    """Where one value is kept."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None] | None  # None if a snapshot of its dict tells its changes
    before: Any = field(init=False)

    def __post_init__(self) -> None:
        self.before = self.get()

    def changes(self) -> Iterator[Change]:
        if self.put is not None and _differs(self.before, now := self.get()):
            yield Change(self.name, self.before, now, self.put, partial(self.put, self.before))


class Snapshot:
    """Of a dict, list, set or deque."""

    def __init__(self, name: str, container: Any, are_attributes: bool) -> None:
        self.name, self.container, self._are_attributes = name, container, are_attributes
        self.before: Any = dict(container) if isinstance(container, dict) else list(container)

    def name_of(self, key: Any) -> str:
        return join(self.name, key) if self._are_attributes else f"{self.name}[{key!r}]"

    def _restore(self) -> None:
        container = self.container
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(self.before)

    def changes(self) -> Iterator[Change]:
        container, before = self.container, self.before
        if isinstance(container, dict):
            for key in {**before, **container}:
                old, new = before.get(key, MISSING), dict.get(container, key, MISSING)
                if _differs(old, new):
                    put, is_new_key = (
                        partial(put_item, container, key),
                        old is MISSING and not self._are_attributes,
                    )
                    yield Change(self.name_of(key), old, new, put, self._restore, is_new_key)
        elif isinstance(container, list) and len(container) == len(before):
            for index, (old, new) in enumerate(zip(before, container, strict=True)):
                if _differs(old, new):
                    yield Change(
                        self.name_of(index), old, new, partial(container.__setitem__, index), self._restore
                    )
        elif len(container) != len(before) or any(map(_differs, before, container)):
            yield Change(self.name, before, container, None, self._restore)


class ArraySnapshot:
    def __init__(self, name: str, array: np.ndarray[Any, Any]) -> None:
        self.name, self._array, self._before = name, array, array.tobytes()

    def has_changed(self) -> bool:
        return self._array.tobytes() != self._before

    def changes(self) -> Iterator[Change]:
        if self.has_changed():
            old = np.frombuffer(self._before, self._array.dtype).reshape(self._array.shape)
            yield Change(self.name, old, self._array, None, partial(np.copyto, self._array, old))


def _is_same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_is_same_state(a[key], b[key]) for key in a)
    if isinstance(a, tuple) and any(isinstance(each, np.ndarray) for each in a):
        return all(map(_is_same_state, a, b))
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


class GeneratorSnapshot:
    def __init__(self, name: str, get: Callable[[], Any], put: Callable[[Any], None]) -> None:
        self._name, self._get, self._put, self._before = name, get, put, get()

    def changes(self) -> Iterator[Change]:
        if not _is_same_state(self._before, now := self._get()):
            yield Change(self._name, self._before, now, None, partial(self._put, self._before), is_draw=True)
