"""The arithmetic of run-time numbers, with the results and the errors of Python's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.internals import Overload, aten
from . import checks
from .tensors import Number

MATH = ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "erf")
_BOUNDED = ("tanh", "erf")

_BITWISE = ("and", "or", "xor")
_ARITHMETIC = {
    "add": (aten.add.Tensor, aten.add.Scalar),
    "sub": (aten.sub.Tensor, aten.sub.Scalar),
    "mul": (aten.mul.Tensor, aten.mul.Scalar),
    "truediv": (aten.div.Tensor, aten.div.Scalar),
    "floordiv": (aten.floor_divide.default, aten.floor_divide.Scalar),
    "mod": (aten.remainder.Tensor, aten.remainder.Scalar),
    "pow": (aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar),
    "and": (aten.bitwise_and.Tensor, aten.bitwise_and.Scalar),
    "or": (aten.bitwise_or.Tensor, aten.bitwise_or.Scalar),
    "xor": (aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar),
}
_COMPARISONS = {
    name: (getattr(aten, name).Tensor, getattr(aten, name).Scalar)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


ARITHMETIC, COMPARISONS = tuple(_ARITHMETIC), tuple(_COMPARISONS)


def _apply(overload: Overload, number: Number, dtype: torch.dtype | None = None) -> Number:
    """A function of one number, computed in `dtype`."""
    recorder = number.recorder
    with recorder.suspended():
        value = recorder.graph.convert(number.value, dtype or number.value.dtype)
        return recorder.new_number(recorder.graph.apply(overload, value.type, value))


def apply_math(name: str, number: Number) -> Number:
    """Takes one of MATH."""
    if type(number) is not Number:  # the log is being run in eager
        return getattr(math, name)(number)  # type: ignore[no-any-return]
    result = _apply(getattr(aten, name).default, number, torch.float64)
    if name not in _BOUNDED:
        _require_defined(result, [number], f"math.{name} has no finite result for {{}}")
    return result


def _require_defined(result: Number, operands: list[Number], message: str) -> None:
    """Python raises where floats would make a NaN or an infinity. The message shows the first operand."""
    recorder = result.recorder
    if checks.is_on_trial(recorder):
        return
    with recorder.suspended():
        graph, flag = recorder.graph, (torch.bool, ())
        holds = graph.apply(aten.isfinite.default, flag, result.value)
        is_nan = graph.apply(aten.isnan.default, flag, result.value)
        for operand in operands:
            passes_nan_on = graph.apply(aten.isnan.default, flag, operand.value)
            is_infinite = graph.apply(aten.isinf.default, flag, operand.value)
            excused = graph.select(is_nan, passes_nan_on, is_infinite)
            holds = graph.apply(aten.logical_or.default, flag, holds, excused)
        graph.require(holds, message, operands[0].value)


def _require_divisor(divisor: Any) -> None:
    if type(divisor) is not Number:
        if divisor == 0:
            raise ZeroDivisionError("division by zero")
    elif not checks.is_on_trial(divisor.recorder):
        with divisor.recorder.suspended():
            graph = divisor.recorder.graph
            graph.require(graph.convert(divisor.value, torch.bool), "division by zero")


def _calculate(name: str, number: Number, left: Any, right: Any) -> Number:
    """With the errors of Python's numbers."""
    if name in ("truediv", "floordiv", "mod"):
        _require_divisor(right)
    result = _combine(name, number, left, right)
    if name == "pow" and (type(right) is Number or right < 0 or right % 1):
        operands = [each for each in (left, right) if type(each) is Number]
        _require_defined(result, operands, "this power has no finite, real result for {}")
    return result


def _combine(name: str, number: Number, left: Any, right: Any) -> Number:
    recorder = number.recorder
    may_be_fraction = name == "truediv" or (name == "pow" and (type(right) is Number or right < 0))
    is_float = may_be_fraction or isinstance(left, float) or isinstance(right, float)
    dtype = torch.float64 if is_float else torch.int64
    if name in _BITWISE and is_float:
        raise TypeError(f"a float has no bitwise {name}")
    if name in _BITWISE and isinstance(left, bool) and isinstance(right, bool):
        dtype = torch.bool
    result = (torch.bool if name in _COMPARISONS else dtype, ())
    with_tensor, with_scalar = _COMPARISONS.get(name) or _ARITHMETIC[name]
    with recorder.suspended():
        graph = recorder.graph
        first = (
            graph.convert(left.value, dtype) if type(left) is Number else graph.constant(left, (dtype, ()))
        )
        if type(right) is Number:
            return recorder.new_number(
                graph.apply(with_tensor, result, first, graph.convert(right.value, dtype))
            )
        return recorder.new_number(graph.apply(with_scalar, result, first, right))


def _method(name: str, reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        is_numpy_scalar = not isinstance(other, Tensor) and hasattr(other, "dtype") and other.ndim == 0
        other = other.item() if is_numpy_scalar else other
        left, right = (other, self) if reflected else (self, other)
        if isinstance(other, (int, float)):
            return (_combine if is_numpy_scalar else _calculate)(name, self, left, right)
        if isinstance(other, Tensor):
            return (_COMPARISONS.get(name) or _ARITHMETIC[name])[0](left, right)
        return NotImplemented

    return method


for _name in _COMPARISONS:
    setattr(Number, f"__{_name}__", _method(_name, reflected=False))
for _name in _ARITHMETIC:
    setattr(Number, f"__{_name}__", _method(_name, reflected=False))
    setattr(Number, f"__i{_name}__", _method(_name, reflected=False))
    setattr(Number, f"__r{_name}__", _method(_name, reflected=True))
for _name, _function in {
    "neg": lambda self: _apply(aten.neg.default, self),
    "abs": lambda self: _apply(aten.abs.default, self),
    "round": lambda self, digits=None: round(float(self), digits),
    "hash": lambda self: hash(float(self)),
}.items():
    setattr(Number, f"__{_name}__", _function)
