"""The Fourier transforms, as products with small matrices.

A long transform is split into short ones as Cooley and Tukey did, and one of a large prime length becomes a
convolution as Bluestein's does. So any length costs O(n log n). It is all linear, so any derivative follows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .precision import for_exact_products

_LONGEST_DIRECT = 64
_LONGEST_DIRECT_FACTOR = 256  # up to here, a prime's own matrix costs less than a convolution
_FORWARD, _BACKWARD = -1, 1


def _roots(powers: Tensor, order: int, like: Tensor) -> Tensor:
    """Those powers of exp(2πi / order). Parts that are zero are exactly so."""
    powers = powers % order
    angles = powers.double() * (2 * math.pi / order)
    real = angles.cos().masked_fill((4 * powers) % (2 * order) == order, 0)
    imaginary = angles.sin().masked_fill(2 * powers == order, 0)
    return torch.complex(real, imaginary).to(like.dtype.to_complex())


def _table(rows: int, columns: int, order: int, sign: int, like: Tensor) -> Tensor:
    return _roots(torch.arange(rows).unsqueeze(1) * (sign * torch.arange(columns)), order, like)


def _first_factor(length: int) -> int:
    """The divisor that comes nearest to splitting the length into equal, short factors."""
    stages = next(count for count in range(1, 64) if length <= _LONGEST_DIRECT**count)
    divisors = [each for each in range(2, math.isqrt(length) + 1) if length % each == 0]
    return min(divisors, key=lambda each: abs(math.log(each) - math.log(length) / stages), default=length)


def _direct(x: Tensor, sign: int, count: int) -> Tensor:
    matrix = _table(x.shape[-1], count, x.shape[-1], sign, x)
    return x @ matrix if x.is_complex() else torch.complex(x @ matrix.real, x @ matrix.imag)


def _by_convolution(x: Tensor, sign: int) -> Tensor:
    length = x.shape[-1]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(sign * torch.arange(length).square(), 2 * length, x)
    gap = chirp.new_zeros(padded - 2 * length + 1)
    response = _transform(torch.cat([chirp, gap, chirp[1:].flip(0)]).conj(), _FORWARD) / padded
    spectrum = _transform(torch.constant_pad_nd(x * chirp, [0, padded - length]), _FORWARD)
    return _transform(spectrum * response, _BACKWARD)[..., :length] * chirp


def _transform(x: Tensor, sign: int, count: int | None = None) -> Tensor:
    """The first `count` terms along the last axis, of a real or a complex tensor, unscaled."""
    length = x.shape[-1]
    first = length if length <= _LONGEST_DIRECT else _first_factor(length)
    if first == length:
        is_short = length <= _LONGEST_DIRECT_FACTOR
        return _direct(x, sign, count or length) if is_short else _by_convolution(x, sign)[..., :count]
    second = length // first
    columns = _transform(torch.unflatten(x, -1, (first, second)).mT, sign) * _table(
        second, first, length, sign, x
    )
    return _transform(columns.mT, sign, count and -(-count // first)).mT.flatten(-2)[..., :count]


def _along(dims: Sequence[int], x: Tensor, sign: int) -> Tensor:
    for dim in dims:
        x = _transform(x.movedim(dim, -1), sign).movedim(-1, dim)
    return x


def _scaled(x: Tensor, lengths: Sequence[int], normalization: int, dtype: torch.dtype) -> Tensor:
    """`normalization` is twice the power of the number of terms to divide by."""
    x = x * math.prod(lengths) ** (-normalization / 2) if normalization else x
    return x.to(dtype).clone(memory_format=torch.contiguous_format)


def _is_supported(x: Tensor) -> bool:
    return x.dtype.to_real() in (torch.float32, torch.float64) and x.numel() > 0


def _complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Any:
    if not _is_supported(x):
        return NotImplemented
    spectrum = _along(dims, for_exact_products(x), _FORWARD if forward else _BACKWARD)
    return _scaled(spectrum, [x.shape[dim] for dim in dims], normalization, x.dtype)


def _real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Any:
    if not _is_supported(x) or not dims:
        return NotImplemented
    lengths = [x.shape[dim] for dim in dims]
    count = lengths[-1] // 2 + 1 if onesided else lengths[-1]
    spectrum = _transform(for_exact_products(x).movedim(dims[-1], -1), _FORWARD, count).movedim(-1, dims[-1])
    spectrum = _along(dims[:-1], spectrum, _FORWARD)
    # A term that is its own conjugate is real. Rounding must not make its angle -π.
    is_real = torch.ones((), dtype=torch.bool)
    for dim, length in zip(dims, lengths, strict=True):
        terms = torch.arange(spectrum.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
        is_real = is_real & (2 * terms % length == 0)
    spectrum = torch.complex(spectrum.real, spectrum.imag.masked_fill(is_real, 0))
    return _scaled(spectrum, lengths, normalization, x.dtype.to_complex())


def _complex_to_real(x: Tensor, dims: list[int], normalization: int, length: int) -> Any:
    count = length // 2 + 1
    if not _is_supported(x) or not dims or x.shape[dims[-1]] < count:
        return NotImplemented
    half = _along(dims[:-1], for_exact_products(x), _BACKWARD).movedim(dims[-1], -1)[..., :count]
    # Each term stands for its conjugate too, unless it is that itself.
    is_real = 2 * torch.arange(count) % length == 0
    half = torch.complex(
        torch.where(is_real, half.real, 2 * half.real), torch.where(is_real, 0, 2 * half.imag)
    )
    if length <= _LONGEST_DIRECT:
        signal = half @ _table(count, length, length, _BACKWARD, half)
    else:
        signal = _transform(torch.constant_pad_nd(half, [0, length - count]), _BACKWARD)
    lengths = [*(x.shape[dim] for dim in dims[:-1]), length]
    return _scaled(signal.real.movedim(-1, dims[-1]), lengths, normalization, x.dtype.to_real())


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten._fft_c2c.default": _complex_to_complex,
    "aten._fft_r2c.default": _real_to_complex,
    "aten._fft_c2r.default": _complex_to_real,
}
