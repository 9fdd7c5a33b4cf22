"""Patches Python's math functions to take run-time numbers, and the checks that PyTorch makes in Python."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import checks, internals
from .internals import aten
from .patching import Patches
from .tensors import Number, require_defined

_MATH = ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh", "erf")
_BOUNDED = ("tanh", "erf")


def patch(patches: Patches) -> None:
    for name in _MATH:
        patches.function(math, name, partial(_math, getattr(aten, name).default))
    patches.function(
        math, "pow", lambda pow, x, y: (1.0 * x) ** y if Number in (type(x), type(y)) else pow(x, y)
    )
    patches.function(torch, "_check_with", _check)
    patches.function(type(torch.distributions.constraints.simplex), "check", _is_on_simplex)


def _math(overload: internals.Overload, original: Callable[..., Any], x: Any, *more: Any) -> Any:
    if type(x) is not Number or more:
        return original(x, *more)
    result = x.apply(overload, torch.float64)
    if original.__name__ not in _BOUNDED:
        require_defined(result, [x], f"math.{original.__name__} has no finite result for {{}}")
    return result


def _check(
    original: Callable[..., None], kind: type, condition: Any, message: Callable[[], str] | None
) -> None:
    """Behind `torch._check` and its like, which take a Python bool."""
    if type(condition) is not Number:
        return original(kind, condition, message)
    text = message and str(message())
    with condition.recorder.suspended():
        return checks.assert_true(condition.recorder, condition.value, text)


def _is_on_simplex(_: Any, constraint: Any, value: Tensor) -> Tensor:
    """PyTorch's tolerance suits its own order of summation. A plan's sums may round more."""
    rounding = value.size(-1) * torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps / 2
    return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-6 + rounding)
