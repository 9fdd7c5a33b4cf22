"""Pieces of Python state as they were before the captured code ran, and how they differ now."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from .patching import MISSING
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
    get: Callable[[], Any] | None = None  # there whenever `put` is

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
            yield Change(self.name, self.before, now, self.put, partial(self.put, self.before), get=self.get)


CONTAINERS = (OrderedDict, dict, list, set, deque)


class Snapshot:
    """Of one of the CONTAINERS. It calls no method of a subclass, which could do anything."""

    def __init__(self, name: str, container: Any, are_attributes: bool) -> None:
        self.name, self._container, self._are_attributes = name, container, are_attributes
        self._base: Any = next(each for each in CONTAINERS if isinstance(container, each))
        self._is_dict = isinstance(container, dict)
        self.before = self._items()

    def _items(self) -> dict[Any, Any]:
        return dict(
            self._base.items(self._container)
            if self._is_dict
            else enumerate(self._base.__iter__(self._container))
        )

    def name_of(self, key: Any) -> str:
        return join(self.name, key) if self._are_attributes else f"{self.name}[{key!r}]"

    def views(self) -> tuple[list[Collection[Any]], list[str]]:
        """Live collections that show any change, and a name for each of their items."""
        container, items = self._container, self._items()
        views = [self._base.keys(container), self._base.values(container)] if self._is_dict else [container]
        views = views if items else views[:1]
        return views, list(map(self.name_of, items)) * len(views)

    def _get(self, key: Any) -> Any:
        return self._items().get(key, MISSING)

    def _put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self._base.pop(self._container, key, None)
        else:
            self._base.__setitem__(self._container, key, value)

    def _restore(self) -> None:
        self._base.clear(self._container)
        if self._is_dict:
            for key, value in self.before.items():
                self._put(key, value)
        else:
            (set.update if self._base is set else self._base.extend)(self._container, self.before.values())

    def changes(self) -> Iterator[Change]:
        before, now = self.before, self._items()
        pairs = ((key, before.get(key, MISSING), now.get(key, MISSING)) for key in before | now)
        changed = [(key, old, new) for key, old, new in pairs if _differs(old, new)]
        if self._is_dict or (self._base is list and len(before) == len(now)):
            for key, old, new in changed:
                is_new_key = old is MISSING and not self._are_attributes
                get, put = partial(self._get, key), partial(self._put, key)
                yield Change(self.name_of(key), old, new, put, self._restore, is_new_key, get=get)
        elif changed:
            yield Change(self.name, before, now, None, self._restore)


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
