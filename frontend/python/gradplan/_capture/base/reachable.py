"""Walks what a step's function can reach: its variables, and the objects and containers in them.

That gives tensors their names, and tells a dry run what to put back. No result depends on its being complete.
"""

import argparse
import dis
import inspect
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import internals
from .locations import Author, author_of
from .trees import PLAIN

CONTAINERS = (OrderedDict, dict, list, set, deque)
_ALWAYS_OPENED = (nn.Module, Optimizer, LRScheduler, GradScaler, SimpleNamespace, argparse.Namespace)
_MOST_ITEMS = 5000  # a longer container is data, whose items are not followed


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def base_of(kind: type) -> Any:
    """The one of CONTAINERS that it derives from."""
    return kind if kind in CONTAINERS else next(each for each in CONTAINERS if issubclass(kind, each))


class Container(NamedTuple):
    name: str
    items: Any  # one of CONTAINERS
    are_attributes: bool
    owner: Any  # the nearest object that holds it

    def contents(self) -> dict[Any, Any]:
        """It calls no method of a subclass, which could do anything."""
        if not (base := base_of(type(self.items))).__len__(self.items):
            return {}
        return dict(
            base.items(self.items) if issubclass(base, dict) else enumerate(base.__iter__(self.items))
        )

    def name_of(self, key: Any) -> str:
        if self.are_attributes:
            return join(self.name, str(key))
        # To print a tensor, as an optimizer's state has for keys, is slow and waits for its device.
        return f"{self.name}[{repr(key) if issubclass(type(key), (*PLAIN, tuple)) else type(key).__name__}]"


class Variable(NamedTuple):
    """A closure's cell, a global, or an attribute of a class."""

    name: str
    holder: CellType | dict[str, Any] | type
    key: str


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


@cache
def _author_of_module(name: str) -> Author:
    if name == "__main__" or name not in sys.modules:
        return Author.USER
    file = vars(sys.modules[name]).get("__file__")
    return author_of(file) if file else Author.PYTHON if name in sys.stdlib_module_names else Author.USER


def _attributes(instance: Any) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None


class Reachable:
    """Breadth first, so that each thing gets its shortest name."""

    def __init__(self, modules: Mapping[str, nn.Module], others: Iterable[tuple[str, Any]]) -> None:
        self.containers: list[Container] = []
        self.variables: list[Variable] = []
        self.objects: list[tuple[str, Any]] = []  # all that is no container or function, tensors included
        self._seen: dict[Any, Any] = {}
        self._waiting: deque[tuple[Any, str, Any, Collection[str]]] = deque()
        for roots in (modules.items(), others):
            for name, value in roots:
                self._add(value, name)
            while self._waiting:
                self._visit(*self._waiting.popleft())

    def of_kind(self, kind: Any) -> list[tuple[str, Any]]:
        return [each for each in self.objects if issubclass(type(each[1]), kind)]

    def _add(self, value: Any, name: str, owner: Any = None, mentioned: Collection[str] = ()) -> None:
        """Of a class or a Python module it follows only the `mentioned` names."""
        kind = type(value)
        if issubclass(kind, (type, ModuleType)):
            self._waiting.append((value, name, owner, mentioned))
        elif not issubclass(kind, PLAIN) and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._waiting.append((value, name, owner, ()))

    def _visit(self, value: Any, name: str, owner: Any, mentioned: Collection[str]) -> None:
        kind = type(value)
        if issubclass(kind, CONTAINERS):
            self._open(Container(name, value, False, owner))
        elif issubclass(kind, tuple):
            for index, item in enumerate(tuple.__getitem__(value, slice(_MOST_ITEMS))):
                self._add(item, f"{name}[{index}]", owner)
        elif issubclass(kind, (type, ModuleType)):
            self._visit_namespace(value, name, mentioned)
        elif kind is FunctionType:
            self._visit_function(value)
        elif inspect.ismethod(value) or inspect.isbuiltin(value):
            self._add(value.__self__, name.rpartition(".")[0] or "self")
            self._add(getattr(value, "__func__", None), name)
        elif kind in (staticmethod, classmethod, property):
            self._add(value.fget if kind is property else value.__func__, name)
        elif kind is partial:
            self._add((value.func, value.args, value.keywords), name)
        else:
            self._visit_object(value, name, owner)

    def _open(self, container: Container) -> None:
        self.containers.append(container)
        if 0 < base_of(type(container.items)).__len__(container.items) <= _MOST_ITEMS:
            for key, item in container.contents().items():
                if type(item) not in (int, float, str, bool) and item is not None:
                    self._add(item, container.name_of(key), container.owner)

    def _add_variable(self, variable: Variable, value: Any, mentioned: Collection[str]) -> None:
        if (key := (id(variable.holder), variable.key)) not in self._seen:
            self._seen[key] = variable.holder
            self.variables.append(variable)
            self._add(value, variable.name, None, mentioned)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        is_users = author_of(code.co_filename) is Author.USER
        variables, mentioned = _names_in(code) if is_users else ((), frozenset())
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value = cell.cell_contents if cell != CellType() else None
            if is_users and name != "__class__":
                self._add_variable(Variable(name, cell, "cell_contents"), value, mentioned)
            elif callable(value):  # as in a decorator
                self._add(value, name)
        scope = function.__globals__
        for name in variables:
            self._add_variable(Variable(name, scope, name), scope.get(name), mentioned)
        if is_users:
            self._add(function.__defaults__, f"a default of {function.__name__}")
            self._open(Container(function.__name__, vars(function), True, function))

    def _visit_namespace(self, namespace: Any, name: str, mentioned: Collection[str]) -> None:
        if not isinstance(namespace, type):
            if _author_of_module(namespace.__name__) is Author.USER:
                scope = vars(namespace)
                for key in scope.keys() & mentioned:
                    self._add_variable(Variable(join(name, key), scope, key), scope[key], mentioned)
            return
        for base in namespace.__mro__:
            if id(base) not in self._seen and _author_of_module(base.__module__) is Author.USER:
                self._seen[id(base)] = base
                for key, value in list(vars(base).items()):
                    if callable(value) or not key.startswith(("__", "_abc")):
                        self._add_variable(Variable(f"{base.__name__}.{key}", base, key), value, ())

    def _visit_object(self, instance: Any, name: str, owner: Any) -> None:
        self.objects.append((name, instance))
        kind, attributes = type(instance), _attributes(instance)
        author = _author_of_module(kind.__module__)
        if attributes is None or issubclass(kind, threading.Thread):
            return
        if issubclass(kind, Tensor):
            self._open(Container(name, attributes, True, instance))
        elif hasattr(kind, "cache_info"):  # functools.cache
            self._add(attributes.get("__wrapped__"), name)
        elif issubclass(kind, _ALWAYS_OPENED) or author is Author.USER or self._opens(author, owner):
            if issubclass(kind, nn.Module):
                for table in internals.MODULE_TABLES:
                    self._seen[id(attributes[table])] = attributes[table]
                    if isinstance(attributes[table], dict):  # TorchScript's are not
                        self._open(Container(name, attributes[table], True, instance))
            self._open(Container(name, attributes, True, instance))
            self._add(kind, kind.__name__)

    @staticmethod
    def _opens(author: Author, owner: Any) -> bool:
        """A library's object, such as a meter, but not the machinery behind it, which its threads may use."""
        is_behind_library = not (
            owner is None
            or issubclass(type(owner), _ALWAYS_OPENED)
            or _author_of_module(type(owner).__module__) is Author.USER
        )
        return author is Author.LIBRARY and not is_behind_library
