"""The special functions that distributions and windows use. They are computed in float64."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

_FAR_ERFC = 25  # erfc underflows soon after
_FAR_BESSEL = 20  # from here on, the asymptotic series reaches float64's precision
_NEWTON_STEPS = 4


def _series(x: Tensor, ratios: Sequence[float]) -> Tensor:
    """The power series that starts with 1, and whose coefficients have these ratios."""
    *others, last = accumulate(ratios, lambda a, b: a * b, initial=1.0)
    total = torch.full_like(x, last)
    for coefficient in reversed(others):
        total = total * x + coefficient
    return total


def _erfcx(x: Tensor) -> Tensor:
    far = _series(x.square().reciprocal(), [0.5 - k for k in range(1, 8)]) / (x * math.sqrt(math.pi))
    return torch.where(x < _FAR_ERFC, x.square().exp() * x.erfc(), far)


def _ndtri(p: Tensor) -> Tensor:
    """In the tails, 2p - 1 has lost the bits of p. There it solves for the logarithm of the tail's mass."""
    logarithm = torch.minimum(p, 1 - p).log()
    x = (-logarithm).sqrt()
    for _ in range(_NEWTON_STEPS):
        scaled = _erfcx(x)
        x = x + ((scaled / 2).log() - x * x - logarithm) * scaled * (math.sqrt(math.pi) / 2)
    tail = torch.where(logarithm.isinf(), math.inf, x).copysign(p - 0.5)
    return torch.where((p - 0.5).abs() < 0.49, (2 * p - 1).erfinv(), tail) * math.sqrt(2)


def _bessel(order: int, is_scaled: bool, x: Tensor) -> Tensor:
    """The modified one of the first kind, of order 0 or 1. Scaled, it is over exp(|x|)."""
    size = x.abs()
    near = _series(x * x / 4, [1 / (k * (k + order)) for k in range(1, 38)]) * (size / 2) ** order
    far = _series(size.reciprocal(), [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, 26)])
    far = far * (2 * math.pi * size).rsqrt()
    near, far = (near * (-size).exp(), far) if is_scaled else (near, far * size.exp())
    value = torch.where(size < _FAR_BESSEL, near, far)
    return value.copysign(x) if order else value


def _in_float64(function: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    return function(x.double()).to(x.dtype if x.is_floating_point() else torch.get_default_dtype())


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "special_erfcx": _erfcx,
    "special_ndtri": _ndtri,
    "i0": partial(_bessel, 0, False),
    "special_i0e": partial(_bessel, 0, True),
    "special_i1": partial(_bessel, 1, False),
    "special_i1e": partial(_bessel, 1, True),
    "special_modified_bessel_i0": partial(_bessel, 0, False),
    "special_modified_bessel_i1": partial(_bessel, 1, False),
}
VALUES: dict[str, Callable[..., Any]] = {
    f"aten.{name}.default": partial(_in_float64, function) for name, function in _FUNCTIONS.items()
}
