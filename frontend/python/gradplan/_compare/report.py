"""How far two calls are apart, and whether rounding explains it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS = 10
_LAST_PLACES = 2  # that storing a value may cost
_SHAKES = 4  # a difference may be so many times what shaking eager's weights has caused
_NOISE_SHAKES = 100  # and so many, for a tensor that is mostly rounding error, as a gradient of zero is


class Rounding(NamedTuple):
    tolerance: float  # of a tensor's largest value, or of its largest change if it is written in place
    shake: float  # a relative change that stands for this much rounding

    @property
    def gradient_shift(self) -> float:
        """Of a gradient's largest value. Allowing for it adds nothing to that gradient's own tolerance."""
        return self.tolerance / _SHAKES


ROUNDING = {
    torch.float64: Rounding(1e-10, 1e-14),
    torch.float32: Rounding(1e-4, 2e-6),
    torch.float16: Rounding(1e-2, 1e-3),  # TF32 has as many digits
    torch.bfloat16: Rounding(4e-2, 8e-3),
}


@dataclass(frozen=True)
class Difference:
    largest: float  # of any element. It is infinite if shapes, types or NaNs differ
    allowed: float
    size: float = 0.0  # eager's largest value
    note: str = ""

    @property
    def ok(self) -> bool:
        return self.largest <= self.allowed

    def excess(self) -> float:
        return self.largest / self.allowed if self.allowed else math.inf if self.largest else 0.0

    def allowing(self, shaken: float) -> "Difference":
        factor = _NOISE_SHAKES if 0 < self.size < _SHAKES * shaken else _SHAKES
        return replace(self, allowed=max(self.allowed, factor * shaken))


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _largest_finite(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def distance(got: Tensor, expected: Tensor) -> float:
    if got.shape != expected.shape:
        return math.inf
    differs = (got != expected) & ~(got.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    gaps = (widened(got[differs]) - widened(expected[differs])).abs().nan_to_num(math.inf, math.inf)
    return max(float(gaps.max()), float(not (got.is_floating_point() or got.is_complex())))


def _describe(tensor: Tensor | None) -> str:
    return "nothing" if tensor is None else f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def difference(
    got: Tensor | None, expected: Tensor | None, before: Tensor | None, rounding: Rounding
) -> Difference:
    if got is None or expected is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return Difference(
            math.inf, 0.0, note=f"{_describe(got)} compiled, but {_describe(expected)} in eager"
        )
    if not (expected.is_floating_point() or expected.is_complex()):
        return Difference(distance(got, expected), 0.0)
    # An update is often far smaller than its weight, in which its error would hide.
    scale = size = _largest_finite(widened(expected))
    if before is not None and before.shape == expected.shape:
        scale = min(size, _largest_finite(widened(expected) - widened(before)))
    allowed = rounding.tolerance * scale + _LAST_PLACES * torch.finfo(expected.dtype).eps * size
    return Difference(distance(got, expected), allowed, size)


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        differences: The `largest` difference, the `allowed` one and `ok`, by name and the worst first. It
            covers the results, the gradients and each tensor that a call changed. Results that are still
            differentiable, as a module's are, get a backward pass whose gradients are compared too.
        eager_causes: Why the compiled call ran in eager, if it did. `ok` then says nothing about a plan.
    """

    name: str
    differences: dict[str, Difference]
    eager_causes: list[str]

    @property
    def ok(self) -> bool:
        """Whether every difference is within rounding."""
        return all(each.ok for each in self.differences.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        count, wrong = len(self.differences), sum(not each.ok for each in self.differences.values())
        verdict = "differs from eager beyond rounding" if wrong else "matches eager within rounding"
        lines = [f"{self.name} {verdict}, in {wrong or count} of {count} values"]
        rows = list(self.differences.items())[:_ROWS]
        width = max((len(name) for name, _ in rows), default=0)
        lines += [f"  {'':{width}}  Difference  Allowed"] * bool(rows)
        for name, each in rows:
            figures = each.note or f"{each.largest:<10.1e}  {each.allowed:.1e}"
            lines.append(f"  {name:{width}}  {figures}" + "  WRONG" * (not each.ok))
        lines += [f"The call did not run compiled from {each}" for each in self.eager_causes]
        return "\n".join(lines)

    __repr__ = __str__
