"""Carries run-time numbers into operators.

Where PyTorch needs a number and gets a 0-d tensor, it calls `item` just before the operator. That returns a
placeholder, which is found again among the operator's arguments.
"""

import secrets
from typing import Any

import torch
from torch import Tensor

from ..base.locations import describe_here, refuse
from ..base.operators import Arguments, Operator
from ..base.trees import items_of, map_items
from ..graph.nodes import CONSTANTS, Value, is_inexact
from . import checks
from .tensors import Number, Tensors

_OPERANDS = "self other exponent alpha"
_RUN_TIME_NUMBERS = {
    (family, name)
    for families, names in {
        "add sub rsub mul div pow floor_divide remainder fmod eq ne lt le gt ge where": _OPERANDS,
        "addcmul addcdiv masked_fill fill": "value",
        "lerp": "weight",
        "clamp clamp_min clamp_max": "min max",
        "full full_like new_full scalar_tensor": "fill_value s",
        "normal normal_functional uniform bernoulli": "mean std from to p",
        "dropout": "p",
        "batch_norm instance_norm": "momentum",
    }.items()
    for family in families.split()
    for name in names.split()
}
"""The arguments, other than tensors, that a plan can take at run time."""


# Drawn for each process, so that no program holds them.
_FIRST_FLOAT = 0.5 + secrets.randbits(48) * 2**-53
_FIRST_INT = 2**30 + secrets.randbits(29)

_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


class Scalars:
    def __init__(self, recorder: Tensors) -> None:
        self._recorder = recorder
        self.pending: dict[float, tuple[Value, str]] = {}

    def placeholder(self, value: Value) -> Any:
        if value.dtype == torch.bool:
            return checks.truth(self._recorder, value)  # under torch.func, `if` comes this way
        if value.depends_on == CONSTANTS:
            return self._recorder.assumptions.tensor(value, "this number").item()
        if value.dtype.is_complex:
            refuse(
                "dtype", "this call makes a Python number of a complex tensor", "Compute with it as a tensor"
            )
        count = len(self.pending)
        number = _FIRST_FLOAT + count * 2**-40 if value.dtype.is_floating_point else _FIRST_INT + count
        self.pending[number] = value, describe_here()
        return number

    def restore(self, arguments: Arguments) -> Arguments:
        """Puts a Number in each placeholder's place."""
        used = set()

        def number_for(argument: Any) -> Any:
            if type(argument) is Number or argument not in self.pending:
                return argument
            used.add(argument)
            return self._recorder.new_number(self.pending[argument][0])

        restored: Arguments = map_items(int, number_for, map_items(float, number_for, arguments))
        for placeholder in used:
            del self.pending[placeholder]
        self.require_none_pending()
        return restored

    def require_none_pending(self) -> None:
        if self.pending:
            _, where = self.pending.popitem()[1]
            self.pending.clear()
            refuse(
                "data_dependence",
                "this call reads a number that is known only at run time",
                "Compute with it as a tensor; torch.stack makes one tensor of several",
                where,
            )

    def settle(self, operator: Operator, arguments: Arguments, is_native: bool) -> Arguments:
        """Leaves Numbers only where the plan can take them. The others become tensors or constants."""
        tensors = [each for each in items_of(Tensor, arguments) if type(each) is not Number]

        def as_tensor(number: Number) -> Tensor:
            dtype = torch.result_type(number.example, number.example)
            if tensors:
                widest = max(
                    tensors, key=lambda each: (is_inexact(each.dtype), each.dtype.to_real().itemsize)
                )
                like = torch.empty(1, dtype=widest.dtype.to_real(), device="meta")
                dtype = torch.result_type(like, number.example)
            return self._recorder.new_tensor(self._recorder.graph.convert(number.value, dtype))

        def as_constant(number: Number) -> Any:
            return self._recorder.assumptions.tensor(number.value, f"an argument of {operator.name}").item()

        # As a narrow tensor, a number would lose bits that eager's arithmetic keeps.
        scales_narrow = operator.family in _ARITHMETIC and is_native and any(map(_is_narrow, tensors))
        settled = {}
        for name, argument in arguments.items():
            if type(argument) is Number and scales_narrow:
                settled[name] = argument
            elif name in operator.tensor_parameters:
                settled[name] = map_items(Number, as_tensor, argument)
            elif is_native and (operator.family, name) in _RUN_TIME_NUMBERS:
                settled[name] = argument
            else:
                settled[name] = map_items(Number, as_constant, argument)
        return settled
