"""The stand-ins that the captured code computes with."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from . import checks, internals
from .evaluating import evaluate
from .graph import CONSTANTS, Value
from .internals import aten
from .locations import refuse
from .memory import Record
from .trees import map_items

if TYPE_CHECKING:
    from .recorder import Recorder


def refuse_escaped() -> NoReturn:
    refuse(
        "side_effect",
        "this tensor holds no data, because it was made while a step was being captured",
        "Return the tensors that you need from the step. Do not keep them, or pass them to another thread",
    )


class StandIn(Tensor):
    recorder: "Recorder"
    _data: Tensor | None = None

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only outside a capture."""
        args, kwargs = map_items(StandIn, StandIn.materialize, [args, kwargs or {}])
        return func(*args, **kwargs)

    def materialize(self) -> Tensor:
        """A constant, such as a mask in a functools.cache, can outlive its capture."""
        if self._data is None:
            value = self.recorder.data_of(self)
            if value.depends_on != CONSTANTS:
                refuse_escaped()
            self._data = evaluate(value, {}).to(self.device)
        return self._data

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {tuple(self.shape)}, being captured>"


class Traced(StandIn):
    """A tensor."""

    record: Record


_ARITHMETIC = {
    "add": (aten.add.Tensor, aten.add.Scalar),
    "sub": (aten.sub.Tensor, aten.sub.Scalar),
    "mul": (aten.mul.Tensor, aten.mul.Scalar),
    "truediv": (aten.div.Tensor, aten.div.Scalar),
    "floordiv": (aten.floor_divide.default, aten.floor_divide.Scalar),
    "mod": (aten.remainder.Tensor, aten.remainder.Scalar),
    "pow": (aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar),
}
_COMPARISONS = {
    name: (getattr(aten, name).Tensor, getattr(aten, name).Scalar)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


class Number(StandIn):
    """A Python number that is known only at run time: a float argument, a hyperparameter or an `item()`.

    It is a 0-d tensor, since PyTorch takes one wherever it takes a number. But it promotes, computes and
    passes `isinstance` as the number would. Its dtype is float64, int64 or bool.
    """

    value: Value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    @property
    def example(self) -> float:
        """Some number of its type."""
        dtype = self.value.dtype
        return 0.5 if dtype.is_floating_point else True if dtype == torch.bool else 1

    __hash__ = Tensor.__hash__

    def apply(self, overload: internals.Overload, dtype: torch.dtype | None = None) -> "Number":
        """A function of one number, computed in `dtype`."""
        with self.recorder.suspended():
            value = self.recorder.graph.convert(self.value, dtype or self.value.dtype)
            return self.recorder.new_number(self.recorder.graph.apply(overload, value.type, value))

    def __neg__(self) -> "Number":
        return self.apply(aten.neg.default)

    def __abs__(self) -> "Number":
        return self.apply(aten.abs.default)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)


def require_defined(result: Number, operands: list[Number], message: str) -> None:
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
        checks.require(graph, holds, message, operands[0].value)


def _require_divisor(divisor: Any) -> None:
    if type(divisor) is not Number:
        if divisor == 0:
            raise ZeroDivisionError("division by zero")
    elif not checks.is_on_trial(divisor.recorder):
        with divisor.recorder.suspended():
            graph = divisor.recorder.graph
            checks.require(graph, graph.convert(divisor.value, torch.bool), "division by zero")


def _calculate(name: str, number: Number, left: Any, right: Any) -> Number:
    """With the errors of Python's numbers."""
    if name in ("truediv", "floordiv", "mod"):
        _require_divisor(right)
    result = _combine(name, number, left, right)
    if name == "pow" and (type(right) is Number or right < 0 or right % 1):
        operands = [each for each in (left, right) if type(each) is Number]
        require_defined(result, operands, "this power has no finite, real result for {}")
    return result


def _combine(name: str, number: Number, left: Any, right: Any) -> Number:
    recorder = number.recorder
    may_be_fraction = name == "truediv" or (name == "pow" and (type(right) is Number or right < 0))
    is_float = may_be_fraction or isinstance(left, float) or isinstance(right, float)
    dtype = torch.float64 if is_float else torch.int64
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
