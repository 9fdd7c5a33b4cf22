"""Recognizes native code that takes tensors, and the autograd Functions that call it."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .._capture.base.locations import is_model_code

_MOST_DEPTH = 2  # of the helpers between a Function and its extension


def is_extension(function: Any) -> bool:
    """pybind11 writes a function's signature at the top of its docstring."""
    module = function.__module__
    if not isinstance(module, str) or module.partition(".")[0] in ("builtins", "torch", "numpy"):
        return False
    return "Tensor" in (function.__doc__ or "").partition("\n")[0]


def _named_in(function: FunctionType) -> Iterator[Any]:
    """What its globals and its closure hold, with the attributes that it takes of modules."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = dict(function.__globals__)
    for name, cell in cells:
        try:
            scope[name] = cell.cell_contents
        except ValueError:  # it is yet to be assigned
            continue
    found = None
    for each in dis.get_instructions(function):
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            found = scope.get(each.argval)
        else:
            is_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(found, ModuleType)
            found = vars(found).get(each.argval) if is_attribute else None
        yield found


def _reached_from(function: Any, depth: int = 0) -> Iterator[Any]:
    """It, and what the model's own code names on the way."""
    yield function
    if not isinstance(function, FunctionType) or not isinstance(
        own := inspect.unwrap(function), FunctionType
    ):
        return
    if is_model_code(own.__code__.co_filename) and depth <= _MOST_DEPTH:
        yield own.__code__
        for each in _named_in(own):
            yield from _reached_from(each, depth + 1)


def _is_native(found: Any) -> bool:
    if isinstance(found, CodeType):
        return "data_ptr" in found.co_names
    return isinstance(found, BuiltinFunctionType) and is_extension(found)


class Habits(NamedTuple):
    calls_native_code: bool
    communicates: bool


@lru_cache(maxsize=1024)
def habits_of(function: Any) -> Habits:
    """Of an autograd Function, as far as its code shows."""
    found = [*_reached_from(function.forward), *_reached_from(function.backward)]
    modules = {each.__module__ or "" for each in found if isinstance(each, FunctionType)}
    return Habits(any(map(_is_native, found)), any(each.startswith("torch.distributed") for each in modules))
