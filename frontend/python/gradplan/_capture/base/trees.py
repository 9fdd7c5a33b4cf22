"""Takes nested containers apart into their tensors and floats, and puts them together again."""

import dataclasses
import enum
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import internals

FLOATS = (float, np.floating)
PLAIN = (
    *(type(None), type(...), int, float, complex, str, bytes, range, slice, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
"""Immutable values that are compared by equality."""


def is_same_plain(a: Any, b: Any) -> bool:
    return type(a) is type(b) and issubclass(type(a), PLAIN) and (repr(a) == repr(b) and (a == b or a != a))


class RunTimeNumber:
    """What a dry run gives Python in the place of a number. It is a leaf, as a tensor is."""


class Length(int):
    """In the place of a slice's stop, where its start may change from call to call."""


class Constant:
    """Whatever else a tree holds. Objects that are not plain values are compared by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and (
            self.value is other.value or is_same_plain(self.value, other.value)
        )


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...] | None  # None for a sequence
    children: tuple["Structure", ...]

    def items(self) -> Iterator[tuple[Any, "Structure"]]:
        keys = self.keys or getattr(self.kind, "_fields", None) or range(len(self.children))
        return zip(keys, self.children, strict=True)


_MOST_ITEMS = 4096
TENSOR, FLOAT = "a tensor", "a float"
_CONTEXT = "<context>"  # the last key of an object that PyTorch's pytree registry takes apart
Structure = str | Constant | Branch


def flatten(tree: Any, leaves: list[Any], floats: bool = True) -> Structure:
    """Appends the tensors, and the floats if asked, to `leaves`."""
    if isinstance(tree, (Tensor, RunTimeNumber)):
        leaves.append(tree)
        return TENSOR
    if floats and isinstance(tree, FLOATS):
        leaves.append(tree)
        return FLOAT
    if isinstance(tree, (tuple, list)):
        return Branch(type(tree), None, tuple([flatten(item, leaves, floats) for item in tree]))
    if isinstance(tree, Mapping):
        items = tree
    elif isinstance(tree, SimpleNamespace):
        items = vars(tree)
    elif dataclasses.is_dataclass(type(tree)):
        items = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    elif internals.is_pytree(type(tree)) and type(tree) is not deque:  # a deque is there to be changed
        parts, context = internals.flatten_pytree(tree)
        children = [flatten(part, leaves, floats) for part in parts]
        return Branch(
            type(tree), (*range(len(children)), _CONTEXT), (*children, flatten(context, leaves, floats=False))
        )
    else:
        return Constant(tree)
    return Branch(type(tree), tuple(items), tuple([flatten(items[key], leaves, floats) for key in items]))


def outline(tree: Any, leaves: list[Any], floats: bool = True, depth: int = 0) -> Structure:
    """As far as `flatten` is safe on any object, which may be a data set, load lazily or contain itself."""
    if isinstance(tree, Tensor) or (floats and isinstance(tree, FLOATS)):
        return flatten(tree, leaves)
    items: Any = tree.data if isinstance(tree, UserDict) else tree
    if isinstance(tree, SimpleNamespace) or dataclasses.is_dataclass(type(tree)):
        items = tree if isinstance(tree, dict) else getattr(tree, "__dict__", None)
    if not isinstance(items, (tuple, list, dict)) or len(items) > _MOST_ITEMS >> 2 * depth:
        return Constant(tree)
    keys = tuple(dict.keys(items)) if isinstance(items, dict) else None
    parts = dict.values(items) if isinstance(items, dict) else items
    return Branch(type(tree), keys, tuple([outline(each, leaves, floats, depth + 1) for each in parts]))


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, str):
        return next(leaves)
    if isinstance(structure, Constant):
        return structure.value
    kind: Any = structure.kind
    children = [unflatten(child, leaves) for child in structure.children]
    if structure.keys is None:
        return kind(*children) if hasattr(kind, "_make") else kind(children)
    if structure.keys and structure.keys[-1] is _CONTEXT:
        return internals.unflatten_pytree(kind, children[:-1], children[-1])
    items = dict(zip(structure.keys, children, strict=True))
    if issubclass(kind, Mapping):
        if dataclasses.is_dataclass(kind):
            return structure.kind(**items)
        return items if issubclass(kind, defaultdict) else kind(items)
    # The fields already hold what __post_init__ made of them.
    instance = kind.__new__(kind)
    for name, child in items.items():
        object.__setattr__(instance, name, child)
    return instance


def walk(structure: Structure, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Structure]]:
    """The leaves and the constants, each with the keys that lead to it."""
    if isinstance(structure, Branch):
        for key, child in structure.items():
            yield from walk(child, (*path, key))
    else:
        yield path, structure


def leaf_paths(structure: Structure) -> list[tuple[Any, ...]]:
    return [path for path, end in walk(structure) if isinstance(end, str)]


def first_difference(old: Structure, new: Structure) -> tuple[Any, ...]:
    if isinstance(old, Branch) and isinstance(new, Branch) and old[:2] == new[:2]:
        for (key, before), now in zip(old.items(), new.children, strict=False):
            if before != now:
                return (key, *first_difference(before, now))
    return ()


_NESTED = (list, tuple, dict)


def map_items(kind: type, function: Callable[[Any], Any], argument: Any) -> Any:
    """Applies `function` to whatever is of that kind in an operator's argument, result or dict of them."""
    if isinstance(argument, kind):
        return function(argument)
    if not isinstance(argument, _NESTED):
        return argument
    mapped: Any = dict(argument) if isinstance(argument, dict) else list(argument)
    for key, item in argument.items() if isinstance(argument, dict) else enumerate(argument):
        if isinstance(item, kind):
            mapped[key] = function(item)
        elif isinstance(item, _NESTED):
            mapped[key] = map_items(kind, function, item)
    return mapped


def items_of(kind: type, argument: Any) -> list[Any]:
    """What `map_items` would apply its function to."""
    if isinstance(argument, kind):
        return [argument]
    found: list[Any] = []
    if isinstance(argument, _NESTED):
        for item in argument.values() if isinstance(argument, dict) else argument:
            if isinstance(item, kind):
                found.append(item)
            elif isinstance(item, _NESTED):
                found += items_of(kind, item)
    return found
