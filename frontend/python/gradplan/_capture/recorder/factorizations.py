"""Records inverses, determinants and Cholesky factors: the compiler's loop, and a derivative of products."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.functions import Marks
from ..base.internals import aten
from ..base.locations import refuse
from ..base.operators import Arguments, Operator
from ..base.trees import items_of
from .custom_functions import Application
from .formulas.precision import for_exact_products
from .formulas.requiring import require
from .recording import Recording

_MOST_ROWS = {"cpu": 256, "cuda": 64}  # a GPU launches kernels for each
_MOST_TRIANGULAR_ROWS = 128  # unless the right-hand sides are as many as a quarter of them

Derivative = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the matrices, the result and its cotangent."""


def _refuse(operator: Operator, what: str) -> None:
    refuse(
        "operator",
        f"the operator {operator.name} is not compiled for {what}",
        "Use gradplan.jit, or name a PyTorch equivalent with replace={function: equivalent}",
    )


def _may_leave_to_pytorch(recorder: Recording) -> bool:
    """Only `jit` pauses for an operator, and not beneath torch.func or within a region."""
    return not (recorder.is_strict or recorder.in_transform or recorder.graph.region)


def require_worth_inverting(recorder: Recording, operator: Operator, arguments: Arguments) -> None:
    """Of a triangular system, whose formula takes the inverse."""
    matrix, sides = arguments["self"], arguments["B"]
    rows = matrix.shape[-1] if matrix.dim() else 0
    is_narrow = 4 * sides.numel() < matrix.numel()
    if rows > _MOST_TRIANGULAR_ROWS and is_narrow and _may_leave_to_pytorch(recorder):
        _refuse(operator, f"more than {_MOST_TRIANGULAR_ROWS} rows and few right-hand sides")


def _by_inverse(_: Tensor, inverse: Tensor, cotangent: Tensor) -> Tensor:
    transposed = for_exact_products(inverse).mT
    return -(transposed @ for_exact_products(cotangent) @ transposed)


def _by_log_determinant(matrices: Tensor, _: Tensor, cotangent: Tensor) -> Tensor:
    gradient: Tensor = cotangent[..., None, None] * torch.linalg.inv_ex(matrices).inverse.mT
    return gradient


def _by_determinant(matrices: Tensor, determinant: Tensor, cotangent: Tensor) -> Tensor:
    if matrices.shape[-1] == 1:
        return cotangent[..., None, None]
    inverse, info = torch.linalg.inv_ex(matrices)
    if torch.is_grad_enabled():
        require(~info.bool(), "a compiled det with create_graph=True needs an invertible matrix")
    slope = torch.where(info[..., None, None] == 0, inverse.mT, 0)
    return (cotangent * determinant)[..., None, None] * slope


def _by_lower_factor(_: Tensor, factor: Tensor, cotangent: Tensor) -> Tensor:
    """The gradient is symmetric, as eager's is."""
    factor = for_exact_products(factor)
    lower = (factor.mT @ for_exact_products(cotangent)).tril()
    middle = (lower + lower.tril(-1).mT) / 2
    half = torch.linalg.solve_triangular(factor.mT, middle, upper=True)
    gradient: Tensor = torch.linalg.solve_triangular(factor.mT, half.mT, upper=True)
    return gradient


def _by_upper_factor(matrices: Tensor, factor: Tensor, cotangent: Tensor) -> Tensor:
    return _by_lower_factor(matrices, factor.mT, cotangent.mT)


_DERIVATIVES: dict[str, tuple[int, Derivative]] = {  # each with the result that has it
    "linalg_inv_ex": (0, _by_inverse),
    "linalg_det": (0, _by_determinant),
    "linalg_slogdet": (1, _by_log_determinant),
    "linalg_cholesky_ex": (0, _by_lower_factor),
}


def record(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    matrices = arguments[operator.parameters[0].name]
    if matrices.dtype not in (torch.float32, torch.float64) or matrices.dim() < 2:
        _refuse(operator, f"a {matrices.dtype} tensor of shape {tuple(matrices.shape)}")
    if matrices.shape[-1] > (most := _MOST_ROWS[recorder.device.type]) and _may_leave_to_pytorch(recorder):
        _refuse(operator, f"more than {most} rows")
    index, derivative = _DERIVATIVES[operator.family]
    derivative = _by_upper_factor if arguments.get("upper") else derivative

    def backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> Tensor:
        with recorder.suspended(), recorder.interception.resume():  # without autocast
            return derivative(saved[0], saved[1], cotangents[index])

    is_tracked = torch.is_grad_enabled() and recorder.record_of(matrices).shadow.requires_grad
    application = Application(recorder, operator.name, [matrices], backward) if is_tracked else None
    with torch.no_grad():
        results = items_of(Tensor, recorder.record(operator, arguments))
        if not matrices.shape[-1]:  # the determinant of nothing is 1, and nothing fails
            first = int(operator.family in ("linalg_det", "linalg_slogdet"))
            results = [
                recorder.call(aten.full.default, each.shape, fill, dtype=each.dtype)
                for each, fill in zip(results, (first, 0), strict=False)
            ]
    if application is not None:
        marks = Marks((matrices, results[index]), (), (), True)
        results[: index + 1] = application.attach(results[: index + 1], marks)
    if arguments.get("check_errors"):
        name = f"linalg.{operator.family.removeprefix('linalg_')}"
        recorder.call(aten._linalg_check_errors.default, results[1], name, is_matrix=matrices.dim() == 2)
    return results[0] if len(results) == 1 else tuple(results)


def record_without_factors(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """Beneath torch.func these also give LU factors. The derivatives that take those are refused."""
    if not recorder.in_transform:
        return NotImplemented
    public = getattr(aten, operator.family.removeprefix("_")).default
    results = items_of(Tensor, recorder.call(public, **arguments))
    shape, dtype = arguments["A"].shape, arguments["A"].dtype
    factors = recorder.call(aten.full.default, shape, torch.nan, dtype=dtype)
    pivots = recorder.call(aten.zeros.default, shape[:-1], dtype=torch.int32)
    count = 2 if operator.family == "_linalg_slogdet" else 1
    return *results[:count], factors, pivots, *results[count:]
