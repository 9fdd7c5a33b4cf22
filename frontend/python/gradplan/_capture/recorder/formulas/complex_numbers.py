"""Operators on complex tensors, in terms of their real and imaginary parts. Some operands may be real."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.internals import aten, composite_kernel

_MOST_MULTIPLIED_POWER = 64


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _parts(x: Any) -> tuple[Any, Any]:
    return (x.real, x.imag) if _is_complex(x) else (x, 0)


def _product(multiply: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Tensor:
    """For any product that is linear in each operand."""
    (a, b), (c, d) = _parts(x), _parts(y)
    if not _is_complex(x):
        return torch.complex(multiply(a, c), multiply(a, d))
    if not _is_complex(y):
        return torch.complex(multiply(a, c), multiply(b, c))
    return torch.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _einsum(equation: str, operands: list[Tensor], **_: Any) -> Any:
    if len(operands) == 1:
        return torch.complex(*(torch.einsum(equation, each) for each in _parts(operands[0])))
    if len(operands) == 2:
        return _product(partial(torch.einsum, equation), *operands)
    in_pairs = composite_kernel(aten.einsum.default)
    return in_pairs(equation, operands) if in_pairs else NotImplemented


def _adding(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def add_product(start: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        product = multiply(x, y) if alpha == 1 else multiply(x, y) * alpha
        if beta == 0:  # not even a NaN counts, but the gradient is there
            return product + torch.where(start.new_zeros((), dtype=torch.bool), start, 0)
        return product + (start if beta == 1 else start * beta)

    return add_product


def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        return NotImplemented
    if not _is_complex(y):
        return torch.complex(*(_as_tensor(each, y) / y for each in _parts(x)))
    if not isinstance(y, Tensor):
        y = torch.full((), y, dtype=x.dtype.to_complex())
    # Scaled, so that the squares cannot overflow.
    scale = torch.maximum(y.real.abs(), y.imag.abs()).detach()
    is_zero = scale == 0
    c, d = (each / torch.where(is_zero, 1, scale) for each in _parts(y))
    c = torch.where(is_zero, 1, c)
    return x * torch.complex(c, -d) / ((c * c + d * d) * scale)


def _as_tensor(x: Any, like: Any) -> Any:
    return x if isinstance(x, Tensor) else like.new_full((), x)


def _is_zero(z: Tensor) -> Tensor:
    return ~z.bool()


def _abs(z: Tensor) -> Tensor:
    """As in eager, this and the next two have no slope at zero."""
    is_zero = _is_zero(z)
    return torch.where(is_zero, 0, torch.hypot(torch.where(is_zero, 1, z.real), z.imag))


def _sign_of(x: Tensor) -> Tensor:
    return torch.ones_like(x).copysign(x.detach())


def _angle(z: Tensor) -> Tensor:
    is_zero, (a, b) = _is_zero(z), _parts(z)
    return torch.atan2(torch.where(is_zero, b.detach(), b), torch.where(is_zero, _sign_of(a), a))


def _sgn(z: Tensor) -> Tensor:
    is_zero = _is_zero(z)
    return torch.where(is_zero, 0, z / torch.where(is_zero, 1, z.abs()))


def _exp(z: Tensor) -> Tensor:
    size = z.real.exp()
    return torch.complex(size * z.imag.cos(), size * z.imag.sin())


def _expm1(z: Tensor) -> Tensor:
    a, b = _parts(z)
    return torch.complex(a.expm1() * b.cos() - 2 * (b / 2).sin().square(), a.exp() * b.sin())


def _log(z: Tensor) -> Tensor:
    return torch.complex(torch.hypot(z.real, z.imag).log(), torch.atan2(z.imag, z.real))


def _log1p(z: Tensor) -> Tensor:
    is_small = z.detach().abs() < 0.5
    a, b = _parts(torch.where(is_small, z, 0))
    logarithm = (1 + z).log()
    return torch.complex(
        torch.where(is_small, (a * (a + 2) + b * b).log1p() / 2, logarithm.real), logarithm.imag
    )


def _sqrt(z: Tensor) -> Tensor:
    a, b = _parts(z)
    is_right, side = a >= 0, _sign_of(b)
    larger = (torch.hypot(a, b) / 2 + torch.where(is_right, a, -a) / 2).sqrt()
    smaller = b / torch.where(larger == 0, 1, 2 * larger)
    return torch.complex(
        torch.where(is_right, larger, side * smaller), torch.where(is_right, smaller, side * larger)
    )


def _integer_power(z: Tensor, exponent: int) -> Tensor:
    if exponent < 0:
        return _integer_power(z, -exponent).reciprocal()
    if exponent < 2:
        return z.clone() if exponent else torch.where(z.new_ones((), dtype=torch.bool), 1, z)
    half = _integer_power(z, exponent // 2)
    return half * half * z if exponent % 2 else half * half


def _pow(base: Any, exponent: Any) -> Tensor:
    is_number = type(exponent) in (int, float)
    if is_number and abs(exponent) <= _MOST_MULTIPLIED_POWER and exponent == int(exponent):
        return _integer_power(base, int(exponent))
    if is_number and exponent == 0.5:
        return _sqrt(base)
    dtype = (base if type(base) not in (int, float, bool, complex) else exponent).dtype.to_complex()
    base = base.to(dtype) if isinstance(base, Tensor) else torch.full((), base, dtype=dtype)
    is_zero = _is_zero(base)
    power = (exponent * torch.where(is_zero, 1, base).log()).exp()
    real = torch.zeros_like(power.real) + _parts(exponent)[0]
    of_zero = torch.where(real > 0, 0, torch.where(real == 0, power, math.nan))
    return torch.where(is_zero, of_zero, power)


def _sinh(z: Tensor) -> Tensor:
    return torch.complex(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin())


def _cosh(z: Tensor) -> Tensor:
    return torch.complex(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin())


def _tanh(z: Tensor) -> Tensor:
    slope, sine, cosine = z.real.tanh(), z.imag.sin(), z.imag.cos()
    return torch.complex(slope * cosine, sine) / torch.complex(cosine, slope * sine)


def _turned(function: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """The function of z times i, over i."""
    result = function(torch.complex(-z.imag, z.real))
    return torch.complex(result.imag, -result.real)


def _equal(x: Any, y: Any) -> Any:
    dtype = torch.result_type(x, y)
    (a, b), (c, d) = (_parts(each.to(dtype) if isinstance(each, Tensor) else each) for each in (x, y))
    return (a == c) & (b == d)


def _of_truth(name: str) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        return getattr(aten, name)(*(each.bool() if isinstance(each, Tensor) else each for each in args))

    return apply


def _of_size(name: str) -> Callable[..., Any]:
    def apply(z: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
        return getattr(aten, name)(z.abs(), *(each for each in args if not isinstance(each, torch.dtype)))

    return apply


def _variance(z: Tensor, *args: Any, **kwargs: Any) -> Any:
    return aten.var(z.real, *args, **kwargs) + aten.var(z.imag, *args, **kwargs)


def _deviation(z: Tensor, *args: Any, **kwargs: Any) -> Any:
    variance = _variance(z, *args, **kwargs)
    return torch.where(variance == 0, 0, torch.where(variance == 0, 1, variance).sqrt())


def _lerp(start: Tensor, end: Tensor, weight: Any) -> Any:
    if _is_complex(weight):
        return start + weight * (end - start)
    return torch.complex(start.real.lerp(end.real, weight), start.imag.lerp(end.imag, weight))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(F.linear, x, weight) if bias is None else _product(F.linear, x, weight) + bias


COMPLEX_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": partial(_product, lambda x, y: x * y),
    "div": _divide,
    "reciprocal": partial(_divide, 1),
    "square": lambda z: z * z,
    "addcmul": lambda start, x, y, value=1: start + x * y * value,
    "addcdiv": lambda start, x, y, value=1: start + x * value / y,
    "lerp": _lerp,
    **{name: partial(_product, torch.matmul) for name in ("matmul", "mm", "bmm", "mv", "dot")},
    **{name: _adding(torch.matmul) for name in ("addmm", "addmv", "baddbmm")},
    "addbmm": _adding(partial(torch.einsum, "bik,bkj->ij")),
    "vdot": lambda x, y: x.conj() @ y,
    "linear": _linear,
    "einsum": _einsum,
    **{name: lambda z: torch.complex(z.real, -z.imag) for name in ("conj_physical", "_conj_physical")},
    "abs": _abs,
    "angle": _angle,
    "sgn": _sgn,
    "exp": _exp,
    "exp2": lambda z: _exp(z * math.log(2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _log(z) / math.log(2),
    "log10": lambda z: _log(z) / math.log(10),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _sqrt(z).reciprocal(),
    "pow": _pow,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": partial(_turned, _sinh),
    "cos": lambda z: _cosh(torch.complex(-z.imag, z.real)),
    "tan": partial(_turned, _tanh),
    "sigmoid": lambda z: (1 + _exp(-z)).reciprocal(),
    "eq": _equal,
    "ne": lambda x, y: ~_equal(x, y),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    **{
        name: _of_truth(name)
        for name in ("any", "all", "count_nonzero", "logical_not", "logical_and", "logical_or", "logical_xor")
    },
    **{name: _of_size(name) for name in ("linalg_vector_norm", "norm")},
    "var": _variance,
    "std": _deviation,
}
"""By an operator's family."""


def _polar(size: Tensor, angle: Tensor) -> Any:
    if size.dtype != angle.dtype or size.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if size.requires_grad:  # eager's slope is that along the result's own direction, which zero lacks
        size = size.detach() + (size.abs() - size.abs().detach())
    return torch.complex(size * angle.cos(), size * angle.sin())


def _real_angle(x: Tensor) -> Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), math.nan, x.sign().neg().clamp(min=0) * math.pi)


FORMULAS: dict[str, Callable[..., Any]] = {"aten.polar.default": _polar, "aten.angle.default": _real_angle}
"""Those with real operands."""
