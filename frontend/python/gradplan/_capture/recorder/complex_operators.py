"""Records the operators that take or give complex tensors, for graph/planes.py to make real."""

import math
from typing import Any

import torch
from torch import Tensor

from ..base.internals import aten
from ..base.locations import refuse
from ..base.operators import Arguments, Operator
from ..base.seeds import COMPLEX_DRAWS
from ..base.trees import items_of, map_items
from ..graph.nodes import is_inexact, require_supported
from ..graph.planes import ELEMENTS, OF_PLANES, PLANEWISE
from . import decomposing
from .failures import judge_by_eager
from .formulas.complex_numbers import COMPLEX_FORMULAS
from .recording import Recording
from .tensors import Number


def _is_complex(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return argument.dtype.is_complex
    if isinstance(argument, (list, tuple)):
        return any(map(_is_complex, argument))
    return isinstance(argument, complex) or (isinstance(argument, torch.dtype) and argument.is_complex)


def involves_complex(operator: Operator, arguments: Arguments) -> bool:
    return operator.family in ("complex", "view_as_complex") or any(map(_is_complex, arguments.values()))


def _is_planewise(operator: Operator, arguments: Arguments) -> bool:
    has_complex_factor = items_of(complex, [each for name, each in arguments.items() if name not in ELEMENTS])
    return operator.family in PLANEWISE and not has_complex_factor


def _in_precision_of_result(recorder: Recording, operator: Operator, arguments: Arguments) -> Arguments:
    """A formula promotes as its operator does, and gets only the arguments that eager takes."""

    def shadow_of(tensor: Tensor) -> Any:
        return tensor.example if type(tensor) is Number else recorder.record_of(tensor).shadow.detach()

    shadows = map_items(Tensor, shadow_of, arguments)
    try:
        dtype = items_of(Tensor, recorder.shadows.run(operator, shadows, items_of(Tensor, shadows))[0])[
            0
        ].dtype
    except Exception as error:
        judge_by_eager(error, operator, shadows)
    require_supported(dtype, f"the result of {operator.name}")

    def converted(tensor: Tensor) -> Any:
        if type(tensor) is Number or not is_inexact(dtype):
            return tensor
        wanted = dtype.to_complex() if tensor.is_complex() else dtype.to_real()
        return tensor if tensor.dtype == wanted else recorder.call(aten.to.dtype, tensor, wanted)

    operands: Arguments = map_items(Tensor, converted, arguments)
    return operands


def _draw(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """eager/draws.py draws the same."""
    dtype = arguments["dtype"] or arguments["self"].dtype
    shape = [*(arguments["self"].shape if "self" in arguments else arguments["size"]), 2]
    with recorder.interception.resume():
        if not dtype.is_complex:
            return operator.overload(arguments["self"].real, dtype=dtype)
        if operator.family.startswith("randn"):
            return torch.view_as_complex(torch.randn(shape, dtype=dtype.to_real()) * math.sqrt(0.5))
        return torch.view_as_complex(torch.rand(shape, dtype=dtype.to_real()))


def apply(recorder: Recording, operator: Operator, arguments: Arguments, is_native: bool) -> Any:
    if operator.family in OF_PLANES or (is_native and _is_planewise(operator, arguments)):
        return recorder.record(operator, arguments)
    if operator.family in COMPLEX_DRAWS:
        return _draw(recorder, operator, arguments)
    if operator.is_random:
        problem = f"{operator.name} is not supported on complex tensors"
        refuse("dtype", problem, "Use torch.randn, torch.rand, or real tensors")
    formula = COMPLEX_FORMULAS.get(operator.family) if operator.namespace == "aten" else None
    if formula is not None:
        arguments = _in_precision_of_result(recorder, operator, arguments)
    return decomposing.decompose(recorder, operator, arguments, formula=formula)
