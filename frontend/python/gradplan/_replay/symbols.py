"""What a symbolic dry run gives Python for a float argument, a hyperparameter or an `item()`.

A plan that runs with no Python must do that arithmetic itself, so each operation on one is an entry.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._capture.base import internals
from .._capture.base.locations import refuse
from .._capture.base.patching import Patches
from .._capture.base.raising import NO_MESSAGE
from .._capture.base.trees import RunTimeNumber
from .._capture.log.entries import Layout, Marker
from .._capture.recorder import numbers
from .._capture.recorder.tensors import Number
from .call import Call, thread
from .reading import truth

_SCALARS = (int, float, np.generic)
_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}


class Symbol(RunTimeNumber):
    """It passes `isinstance` as the number would."""

    def __init__(self, kind: type, example: Any = None, origin: Any = None) -> None:
        """One with an origin is logged only when it is first used."""
        self._kind, self._example, self._origin = kind, example, origin

    @staticmethod
    def of(layout: Layout) -> "Symbol":
        return Symbol(
            float if layout.dtype.is_floating_point else bool if layout.dtype == torch.bool else int
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    @property
    def example(self) -> float:
        return float(self) if self._origin is None else float(self._example)

    def log(self) -> None:
        call = _current_call()
        if self._origin is None:
            problem = "this uses a number that the step's last run has left in Python, which a plan cannot do"
            refuse("side_effect", problem, "Keep it in a tensor")
        logged = call.emit(Marker.SYMBOL, (self._example, self._origin))
        call.refs[id(self)] = call.refs[id(logged)]
        call.held.append(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _emit(func, *args, **kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Arithmetic with NumPy's scalars stays at run time. All else needs the value."""
        are_scalars = all(isinstance(each, _SCALARS) or np.ndim(each) == 0 for each in inputs)
        if ufunc in _UFUNCS and method == "__call__" and are_scalars and not options:
            return _emit(_UFUNCS[ufunc], *inputs)
        return getattr(ufunc, method)(*(x._value() if type(x) is Symbol else x for x in inputs), **options)

    def _value(self) -> Any:
        """The plan then holds only for this one."""
        return self._kind(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._kind, name):
            raise AttributeError(f"a number has no attribute '{name}'")
        return self if name == "real" else getattr(self._value(), name)

    def __bool__(self) -> bool:
        with internals.function_modes_aside():
            return bool(truth(_current_call(), Tensor.__bool__, (self,), {}))

    def __repr__(self) -> str:
        return _emit(Tensor.__repr__, self) if thread.call else "<a number that no step has computed>"

    def __format__(self, spec: str) -> str:
        return _emit(Tensor.__format__, self, spec)  # type: ignore[no-any-return]

    def __float__(self) -> float:
        return _emit(float, self)  # type: ignore[no-any-return]

    def __int__(self) -> int:
        return _emit(int, self)  # type: ignore[no-any-return]

    def __index__(self) -> int:
        return _emit(operator.index, self)  # type: ignore[no-any-return]

    def __neg__(self) -> Any:
        return _emit(operator.neg, self)

    def __abs__(self) -> Any:
        return _emit(operator.abs, self)

    def __trunc__(self) -> int:
        return int(self)

    def __invert__(self) -> Any:
        return _emit(operator.sub, -1, self)

    def __lshift__(self, bits: int) -> Any:
        return _emit(operator.mul, self, 1 << bits)

    def __rshift__(self, bits: int) -> Any:
        return _emit(operator.floordiv, self, 1 << bits)

    def __divmod__(self, other: Any) -> Any:
        return _emit(operator.floordiv, self, other), _emit(operator.mod, self, other)

    def __pos__(self) -> Any:
        return self

    def __hash__(self) -> int:
        return hash(float(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self), digits)

    def __copy__(self) -> "Symbol":
        return self

    def __deepcopy__(self, _: Any) -> "Symbol":
        return self


def _current_call() -> Call:
    if thread.call is None or thread.call.rehearsal is None:
        refuse(
            "side_effect", "this number was made while a step was being compiled", "Return it from the step"
        )
    thread.call.rehearsal.differs_from_calls = True
    return thread.call


def _emit(function: Any, *args: Any, **kwargs: Any) -> Any:
    with internals.function_modes_aside():
        return _current_call().emit(function, args, kwargs)


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, Tensor) or not isinstance(other, _SCALARS):
            return NotImplemented
        return _emit(function, other, self) if is_reflected else _emit(function, self, other)

    return method


for _name in numbers.COMPARISONS:
    setattr(Symbol, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in numbers.ARITHMETIC:
    setattr(Symbol, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False))
    setattr(Symbol, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True))


def _math(name: str, original: Callable[..., Any], x: Any, *more: Any) -> Any:
    if type(x) is Symbol and not more:
        return _emit(numbers.apply_math, name, x)
    return numbers.apply_math(name, x) if type(x) is Number and not more else original(x, *more)


def _power(original: Callable[..., Any], x: Any, y: Any) -> Any:
    return (1.0 * x) ** y if {type(x), type(y)} & {Symbol, Number} else original(x, y)


def _check(
    original: Callable[..., None], kind: type, condition: Any, message: Callable[[], str] | None
) -> None:
    """Behind `torch._check` and its like, which take a Python bool."""
    if type(condition) is Symbol and _emit(
        Marker.CHECK, condition, True, str(message()) if message else NO_MESSAGE, None
    ):
        return
    original(kind, False if type(condition) is Symbol else condition, message)


def _counter_as_float(counter: Any) -> Any:
    """With momentum=None, batch norms call float() on their counter."""
    return 1.0 * counter.item() if isinstance(counter, Tensor) else float(counter)


PATCHES = Patches()
"""For the time of a symbolic run."""
for _name in numbers.MATH:
    PATCHES.function(math, _name, partial(_math, _name))
PATCHES.function(math, "pow", _power)
PATCHES.function(torch, "_check_with", _check)
PATCHES.attribute(torch.nn.modules.batchnorm, "float", _counter_as_float)
