"""Follows the Python state that the captured code can reach: attributes, containers, closures and globals.

What the code reads becomes a guard. What it changes is found afterwards, and put back.
"""

import argparse
import builtins
import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import internals
from .host_random import state_access
from .locations import Author, author_of, refuse
from .patching import MISSING, Patches, put_attribute, put_item
from .snapshots import CONTAINERS, ArraySnapshot, Change, GeneratorSnapshot, Place, Snapshot, join
from .sources import Held
from .tensors import StandIn
from .trees import PLAIN, items_of

_IMPLICIT_METHODS = ("__call__", "__getitem__", "__iter__", "__len__", "__enter__")
_CONSTRUCTION = ("__init__", "__call__", "forward", "backward", "setup_context")


@dataclass(eq=False)
class _Object:
    instance: Any
    name: str
    snapshot: Snapshot
    read: set[str] = field(default_factory=set)


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@cache
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals, and all names, that the code and the functions within it mention."""
    found = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += _names_in(inner)[0]
            names |= _names_in(inner)[1]
    return tuple(dict.fromkeys(found)), frozenset(names)


def _author_of_module(name: str) -> Author:
    if name == "__main__" or name not in sys.modules:
        return Author.USER
    file = vars(sys.modules[name]).get("__file__")
    return author_of(file) if file else Author.PYTHON if name in sys.stdlib_module_names else Author.USER


class Watcher:
    def __init__(self, patches: Patches) -> None:
        self.places: dict[tuple[int, str], Place] = {}
        self.containers: list[Snapshot] = []
        self.arrays: list[ArraySnapshot] = []
        self.tensors: dict[int, tuple[Held, str]] = {}
        self._patches = patches
        self._generators: list[GeneratorSnapshot] = []
        self._objects: dict[int, _Object] = {}
        self._seen: dict[int, Any] = {}
        self._hooked: set[type] = set()
        self._iterators: set[int] = set()

    def start(self) -> None:
        self._hook(nn.Module)
        self._patches.function(builtins, "next", self._next)
        for name, hooks in internals.GLOBAL_MODULE_HOOKS.items():
            self.watch(hooks, name)

    def held(self, tensor: Tensor, name: str) -> tuple[Held, str]:
        return self.tensors.setdefault(id(tensor), (Held(tensor), name))

    def modules(self) -> list[nn.Module]:
        return [each.instance for each in self._objects.values() if isinstance(each.instance, nn.Module)]

    def watch(self, value: Any, name: str, mentioned: Collection[str] = ()) -> None:
        """Of a class or a Python module it follows only the `mentioned` names."""
        if isinstance(value, Tensor):
            if not isinstance(value, StandIn):
                self.held(value, name)
        elif isinstance(value, (type, ModuleType)):
            self._watch_namespace(value, name, mentioned)
        elif not isinstance(value, PLAIN) and value is not MISSING and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._watch_new(value, name)

    def _watch_new(self, value: Any, name: str) -> None:
        if issubclass(type(value), CONTAINERS):
            self._watch_container(Snapshot(name, value, are_attributes=False))
            if isinstance(value, dict) and _author_of_module(type(value).__module__) is not Author.PYTHON:
                self._watch_object(value, name)
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self.watch(item, f"{name}[{index}]")
        elif isinstance(value, FunctionType):
            self._watch_function(value)
        elif inspect.ismethod(value) or inspect.isbuiltin(value):
            self.watch(value.__self__, name.rpartition(".")[0] or "self")
            self.watch(getattr(value, "__func__", None), name)
        elif isinstance(value, (staticmethod, classmethod)):
            self.watch(value.__func__, name)
        elif isinstance(value, property):
            self.watch(value.fget, name)
        elif isinstance(value, partial):
            self.watch((value.func, value.args, value.keywords), name)
        elif isinstance(value, np.ndarray):
            if value.dtype != object and not isinstance(value, np.memmap):
                self.arrays.append(ArraySnapshot(name, value))
        elif (access := state_access(value)) is not None:
            self._generators.append(GeneratorSnapshot(name, *access))
        elif hasattr(type(value), "cache_info"):  # functools.cache
            self.watch(value.__wrapped__, name)
        else:
            if isinstance(value, Iterator):
                self._iterators.add(id(value))
            self._watch_object(value, name)

    def _watch_container(self, snapshot: Snapshot) -> None:
        self.containers.append(snapshot)
        for key, item in snapshot.before.items():
            if type(item) not in (int, float, str):
                self.watch(item, snapshot.name_of(key))

    def _add_place(self, owner: Any, key: str, place: Place, mentioned: Collection[str] = ()) -> None:
        self.places.setdefault((id(owner), key), place)
        self.watch(place.before, place.name, mentioned)

    def _watch_function(self, function: FunctionType) -> None:
        code = function.__code__
        author = author_of(code.co_filename)
        variables, mentioned = _names_in(code) if author is Author.USER else ((), frozenset())
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if author is Author.USER and name != "__class__":
                place = Place(
                    name, partial(_cell_contents, cell), partial(put_attribute, cell, "cell_contents")
                )
                self._add_place(cell, name, place, mentioned)
            elif callable(content := _cell_contents(cell)):  # as in a decorator
                self.watch(content, name)
        scope = function.__globals__
        for name in variables:
            if name in scope or not hasattr(builtins, name):
                place = Place(name, partial(scope.get, name, MISSING), partial(put_item, scope, name))
                self._add_place(scope, name, place, mentioned)
        if author is Author.USER:
            self.watch(function.__defaults__, f"a default of {function.__name__}")
            if vars(function):
                self._watch_container(Snapshot(function.__name__, vars(function), are_attributes=True))

    def _watch_namespace(self, owner: type | ModuleType, name: str, mentioned: Collection[str]) -> None:
        if isinstance(owner, type):
            for key in (*mentioned, *_CONSTRUCTION):
                self._watch_class_attribute(owner, key)
        elif _author_of_module(owner.__name__) is Author.USER:
            scope = vars(owner)
            for key in mentioned:
                if key in scope and (id(scope), key) not in self.places:
                    place = Place(
                        join(name, key), partial(scope.get, key, MISSING), partial(put_item, scope, key)
                    )
                    self._add_place(scope, key, place, mentioned)

    def _watch_class_attribute(self, cls: type, key: str) -> None:
        for base in cls.__mro__:
            scope = vars(base)
            is_new = key in scope and (id(base), key) not in self.places
            if is_new and key != "__getattribute__" and _author_of_module(base.__module__) is Author.USER:
                place = Place(
                    f"{base.__name__}.{key}",
                    partial(scope.get, key, MISSING),
                    partial(put_attribute, base, key),
                )
                self._add_place(base, key, place)
                if isinstance(place.before, FunctionType):
                    mentioned = _names_in(place.before.__code__)[1]
                    if not mentioned.isdisjoint(("type", "__class__")):  # as in type(self).count
                        self._watch_namespace(cls, cls.__name__, mentioned)

    # Of an object it follows only the attributes that are read, as they are read.

    def _watch_object(self, instance: Any, name: str) -> None:
        cls = type(instance)
        is_namespace = isinstance(instance, (SimpleNamespace, argparse.Namespace))
        is_python = _author_of_module(cls.__module__) is Author.PYTHON and not is_namespace
        if (
            is_python
            or isinstance(instance, Optimizer)
            or cls.__module__.startswith(("torch._", __package__))
        ):
            return
        if isinstance(instance, torch.jit.ScriptModule):
            refuse(
                "native_code",
                f"{name or 'the module'} is TorchScript, whose state cannot be followed",
                "Use it unscripted",
            )
        attributes = self._attributes(instance)
        watched = _Object(instance, name, Snapshot(name, attributes, are_attributes=True))
        self._objects[id(instance)] = watched
        for method in _IMPLICIT_METHODS:
            self._watch_class_attribute(cls, method)
        if isinstance(instance, nn.Module):
            for table in internals.MODULE_TABLES:
                self._seen[id(attributes[table])] = attributes[table]
                self._watch_container(Snapshot(name, attributes[table], are_attributes=True))
        elif not self._hook(cls):
            self._read_all(watched)

    @staticmethod
    def _attributes(instance: Any) -> dict[str, Any]:
        try:
            attributes: dict[str, Any] = object.__getattribute__(instance, "__dict__")
        except AttributeError:
            return {}
        return attributes

    def _hook(self, cls: Any) -> bool:
        """Built-in classes cannot be hooked."""
        if cls in self._hooked:
            return True
        original, objects = cls.__getattribute__, self._objects

        def get_attribute(instance: Any, key: str) -> Any:
            watched = objects.get(id(instance))
            if watched is not None and key not in watched.read and self._patches.applies():
                if key != "__dict__":
                    self._read(watched, key)
                elif author_of(sys._getframe(1).f_code.co_filename) is Author.USER:
                    self._read_all(watched)
            return original(*(instance, key))  # the form that is_our_bug knows as passing arguments on

        try:
            self._patches.attribute(cls, "__getattribute__", get_attribute)
        except (TypeError, AttributeError):
            return False
        self._hooked.add(cls)
        return True

    def _read_all(self, watched: _Object) -> None:
        for key in list(self._attributes(watched.instance)):
            self._read(watched, key)

    def _read(self, watched: _Object, key: str) -> None:
        watched.read.add(key)
        instance, name = watched.instance, join(watched.name, key)
        if isinstance(getattr(type(instance), key, None), MemberDescriptorType):
            place = Place(
                name, partial(getattr, instance, key, MISSING), partial(put_attribute, instance, key)
            )
        else:
            place = Place(name, partial(self._attributes(instance).get, key, MISSING), None)
        is_assigned = place.before is not watched.snapshot.before.get(key, MISSING)
        if key == "__class__" or (isinstance(instance, nn.Module) and internals.is_machinery(instance, key)):
            self.watch(place.before, name)  # Every call pays for each guard.
        elif not (is_assigned and items_of(StandIn, place.before)):
            self._add_place(instance, key, place)
        if isinstance(place.before, (type, ModuleType)):  # as a configuration, whose reads cannot be seen
            settings = [each for each, value in vars(place.before).items() if not callable(value)]
            self.watch(place.before, name, [each for each in settings if not each.startswith("__")])
        if place.before is MISSING:
            self._watch_class_attribute(type(instance), key)

    def _next(self, original: Callable[..., Any], iterator: Any, *default: Any) -> Any:
        if id(iterator) in self._iterators:
            refuse(
                "side_effect",
                "a plan cannot advance an iterator from outside the step",
                "Pass the item as an argument",
            )
        return original(iterator, *default)

    # Changes

    def values_before(self) -> list[Any]:
        """What was in each place and container."""
        contents = (each.before.values() for each in self.containers)
        return [*(place.before for place in self.places.values()), *chain.from_iterable(contents)]

    def changes(self) -> Iterator[Change]:
        attributes = (each.snapshot for each in self._objects.values())
        kept: list[Any] = [*self._generators, *attributes, *self.containers, *self.places.values()]
        for each in kept + self.arrays:
            yield from each.changes()
