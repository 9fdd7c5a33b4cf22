"""Pieces of Python state as they were before the captured code ran, and how they differ now."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import is_
from types import CellType
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._capture.base.patching import MISSING, put_attribute, put_item
from .._capture.base.reachable import Container, Reachable, Variable, base_of
from .._capture.base.trees import is_same_plain

_MOST_ARRAY_BYTES = 64 << 20  # a larger array is data


def _differs(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, tuple) and len(old) == len(new):
        return any(map(_differs, old, new))
    return old is not new and not is_same_plain(old, new)


@dataclass(eq=False)
class Change:
    name: str
    old: Any
    new: Any
    part: "Part"
    get: Callable[[], Any] | None = None  # None, as `put` is, if something has changed as a whole
    put: Callable[[Any], None] | None = None
    is_new_key: bool = False  # of a dict

    def emptied(self) -> "Change":
        """Only its place."""
        return replace(self, old=None, new=None)


class Place(NamedTuple):
    """Where something was held."""

    name: str
    value: Any
    get: Callable[[], Any] | None  # None where to look again is slow


class Part(Protocol):
    name: str
    owner: Any

    def changes(self) -> Iterator[Change]: ...

    def restore(self) -> None: ...

    def places(self, is_wanted: Callable[[Any], bool]) -> Iterable[Place]: ...


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class _VariablePart:
    owner = None

    def __init__(self, variable: Variable) -> None:
        self.name, holder, key = variable
        self._put = partial(put_item if isinstance(holder, dict) else put_attribute, holder, key)
        if isinstance(holder, CellType):
            self._get: Callable[[], Any] = partial(_cell_contents, holder)
        else:
            self._get = partial((holder if isinstance(holder, dict) else vars(holder)).get, key, MISSING)
        self._before = self._get()

    def changes(self) -> Iterator[Change]:
        if _differs(self._before, now := self._get()):
            yield Change(self.name, self._before, now, self, self._get, self._put)

    def restore(self) -> None:
        self._put(self._before)

    def places(self, is_wanted: Callable[[Any], bool]) -> Iterable[Place]:
        return [Place(self.name, self._before, self._get)] if is_wanted(self._before) else ()


class ContainerPart:
    def __init__(self, container: Container) -> None:
        self.container, self.owner, self._items = container, container.owner, container.items
        self.name = container.name
        self._base = base_of(type(container.items))
        self.before = container.contents()

    def _get(self, key: Any) -> Any:
        return self.container.contents().get(key, MISSING)

    def _put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self._base.pop(self._items, key, None)
        else:
            self._base.__setitem__(self._items, key, value)

    def restore(self) -> None:
        if issubclass(self._base, dict):
            for key in self.container.contents().keys() - self.before.keys():
                self._put(key, MISSING)
            for key, value in self.before.items():
                self._put(key, value)
        else:
            self._base.clear(self._items)
            (set.update if self._base is set else self._base.extend)(self._items, self.before.values())

    def places(self, is_wanted: Callable[[Any], bool]) -> Iterable[Place]:
        for key, value in self.before.items():
            if is_wanted(value):
                get = partial(dict.get, self._items, key) if issubclass(self._base, dict) else None
                yield Place(self.container.name_of(key), value, get)

    def changes(self) -> Iterator[Change]:
        before = self.before
        if not before and not self._base.__len__(self._items):
            return
        now = self.container.contents()
        if len(now) == len(before) and all(map(is_, now.values(), before.values())):
            return
        pairs = ((key, before.get(key, MISSING), now.get(key, MISSING)) for key in before | now)
        changed = [(key, old, new) for key, old, new in pairs if _differs(old, new)]
        if issubclass(self._base, dict) or (self._base is list and len(before) == len(now)):
            for key, old, new in changed:
                is_new_key = old is MISSING and not self.container.are_attributes
                get, put = partial(self._get, key), partial(self._put, key)
                yield Change(self.container.name_of(key), old, new, self, get, put, is_new_key)
        elif changed:
            yield Change(self.container.name, before, now, self)


class StatePart:
    """An array's contents, or a random generator's state."""

    def __init__(self, name: str, owner: Any, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.name, self.owner, self._get, self._put, self._before = name, owner, get, put, get()

    def changes(self) -> Iterator[Change]:
        if not _is_same_state(self._before, now := self._get()):
            yield Change(self.name, self._before, now, self)

    def restore(self) -> None:
        self._put(self._before)

    def places(self, is_wanted: Callable[[Any], bool]) -> Iterable[Place]:
        return ()


def _is_same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_is_same_state(a[key], b[key]) for key in a)
    if isinstance(a, tuple) and any(isinstance(each, np.ndarray) for each in a):
        return all(map(_is_same_state, a, b))
    return bool(a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b)


def state_part(name: str, value: Any) -> StatePart | None:
    kind = type(value)
    if issubclass(kind, random.Random) and kind is not random.SystemRandom:
        return StatePart(name, value, value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState):
        return StatePart(name, value, value.get_state, value.set_state)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return StatePart(name, value, partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if (
        kind is np.ndarray
        and value.dtype != object
        and value.flags.writeable
        and value.nbytes <= _MOST_ARRAY_BYTES
    ):
        return StatePart(name, value, value.copy, partial(np.copyto, value))
    return None


class Snapshot:
    def __init__(self, reachable: Reachable, known: Mapping[int, StatePart | None]) -> None:
        """`known` has, by id, the objects whose part is settled, whether they can be reached or not."""
        states = (state_part(name, each) for name, each in reachable.objects if id(each) not in known)
        self.parts: list[Part] = [*filter(None, (*known.values(), *states))]
        self.parts += [*map(ContainerPart, reachable.containers), *map(_VariablePart, reachable.variables)]

    def changes(self) -> list[Change]:
        return [change for part in self.parts for change in part.changes()]

    def restore(self) -> None:
        for part in dict.fromkeys(change.part for change in self.changes()):
            part.restore()
