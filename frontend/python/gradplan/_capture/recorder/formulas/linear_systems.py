"""Linear systems, by way of inverses. Their products run at the speed of any others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...base.internals import aten
from .precision import for_exact_products
from .requiring import require


def _check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    if "cholesky" in name:
        problem = "The factorization could not be completed because the input is not positive-definite"
    elif "solve" in name:
        problem = "The solver failed because the input matrix is singular"
    else:
        problem = "The inversion could not be completed because the input matrix is singular"
    require(~info.bool(), f"{name}: {problem}")


def _is_system(matrix: Tensor, sides: Tensor, left: bool = True) -> bool:
    if min(matrix.dim(), sides.dim()) < 2 or matrix.dtype != sides.dtype:
        return False
    is_float = matrix.dtype.to_real() in (torch.float32, torch.float64)
    return is_float and matrix.shape[-1] == matrix.shape[-2] == sides.shape[-2 if left else -1]


def _invert_lower(matrix: Tensor, is_unit: bool) -> Tensor:
    """The inverses of the diagonal's blocks, which double in size. It reads nothing above the diagonal."""
    rows = matrix.shape[-1]
    padded = 1 << (rows - 1).bit_length()
    diagonal = matrix.diagonal(0, -2, -1)
    diagonal = torch.ones_like(diagonal) if is_unit else diagonal.reciprocal()
    blocks = torch.constant_pad_nd(diagonal, [0, padded - rows], 1)[..., None, None]
    matrix = torch.constant_pad_nd(matrix, [0, padded - rows] * 2)
    while (size := blocks.shape[-1]) < padded:
        first, second = torch.unflatten(blocks, -3, (-1, 2)).unbind(-3)
        tiles = matrix.reshape(*matrix.shape[:-2], *[padded // (2 * size), 2, size] * 2)[..., 1, :, :, 0, :]
        corner = -(second @ tiles.diagonal(0, -4, -2).movedim(-1, -3) @ first)
        blocks = torch.cat([torch.constant_pad_nd(first, [0, size]), torch.cat([corner, second], -1)], -2)
    return blocks[..., 0, :rows, :rows]


def _invert_triangle(matrix: Tensor, upper: bool, is_unit: bool = False) -> Tensor:
    matrix = for_exact_products(matrix)
    if not matrix.numel():
        return matrix
    return _invert_lower(matrix.mT, is_unit).mT if upper else _invert_lower(matrix, is_unit)


def _solve_triangular(
    matrix: Tensor, sides: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    if not _is_system(matrix, sides, left):
        return NotImplemented
    inverse, wide = _invert_triangle(matrix, upper, unitriangular), for_exact_products(sides)
    return (inverse @ wide if left else wide @ inverse).to(sides.dtype)


def _triangular_solve(
    sides: Tensor, matrix: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> Any:
    if not _is_system(matrix, sides):
        return NotImplemented
    solution = torch.linalg.solve_triangular(
        matrix.mT if transpose else matrix, sides, upper=upper != transpose, unitriangular=unitriangular
    )
    return solution, matrix.expand(*solution.shape[:-2], -1, -1).clone()


def _gram(factor: Tensor, upper: bool) -> Tensor:
    return factor.mH @ factor if upper else factor @ factor.mH


def _cholesky_solve(sides: Tensor, factor: Tensor, upper: bool) -> Any:
    if not _is_system(factor, sides):
        return NotImplemented
    half = torch.linalg.solve_triangular(factor.mH if upper else factor, sides, upper=False)
    return torch.linalg.solve_triangular(factor if upper else factor.mH, half, upper=True)


def _cholesky_inverse(factor: Tensor, upper: bool) -> Any:
    if not _is_system(factor, factor):
        return NotImplemented
    require(factor.diagonal(0, -2, -1) != 0, "cholesky_inverse: The factor has a zero on its diagonal")
    return _gram(_invert_triangle(factor, upper), not upper).to(factor.dtype)


def _solve_ex(matrix: Tensor, sides: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = sides.dim() == 1 or sides.shape == matrix.shape[:-1]
    columns = sides.unsqueeze(-1) if is_vector else sides
    if not _is_system(matrix, columns, left) or (is_vector and not left):
        return NotImplemented
    inverse, info = torch.linalg.inv_ex(matrix)
    if check_errors:
        aten._linalg_check_errors(info, "torch.linalg.solve_ex", is_matrix=matrix.dim() == 2)
    inverse, matrix, columns = (for_exact_products(x if left else x.mT) for x in (inverse, matrix, columns))
    solution = inverse @ columns
    # One step of refinement makes the residual as small as that of substitution.
    solution = solution + (inverse @ (columns - matrix @ solution)).detach()
    solution = (solution if left else solution.mT).to(sides.dtype)
    return solution.squeeze(-1) if is_vector else solution, info


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten._linalg_check_errors.default": _check_errors,
    "aten.linalg_solve_triangular.default": _solve_triangular,
    "aten.triangular_solve.default": _triangular_solve,
    "aten.linalg_solve_ex.default": _solve_ex,
    "aten.cholesky.default": lambda matrix, upper: torch.linalg.cholesky(matrix, upper=upper),
}

VALUES: dict[str, Callable[..., Any]] = {
    "aten.cholesky_solve.default": _cholesky_solve,
    "aten.cholesky_inverse.default": _cholesky_inverse,
}
"""Formulas that keep PyTorch's derivative, which also reaches the triangle that they do not read."""
