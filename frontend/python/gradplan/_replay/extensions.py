"""Recognizes native code that takes tensors, and the autograd Functions that call it."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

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


def _calls_native_code(function: Any, depth: int) -> bool:
    if isinstance(function, BuiltinFunctionType):
        return is_extension(function)
    if not isinstance(function, FunctionType) or not isinstance(
        own := inspect.unwrap(function), FunctionType
    ):
        return False
    if not is_model_code(own.__code__.co_filename) or depth > _MOST_DEPTH:
        return False
    return "data_ptr" in own.__code__.co_names or any(
        _calls_native_code(x, depth + 1) for x in _named_in(own)
    )


@cache
def is_native_function(function: Any) -> bool:
    """As far as its code shows. Others are found out when they run."""
    return _calls_native_code(function.forward, 0) or _calls_native_code(function.backward, 0)
