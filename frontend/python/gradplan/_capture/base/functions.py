"""What the forward of an `autograd.Function` tells its context."""

from typing import NamedTuple

from torch import Tensor


class Marks(NamedTuple):
    saved: tuple[Tensor | None, ...]
    non_differentiable: tuple[Tensor, ...]
    dirty: tuple[Tensor, ...]
    materializes: bool  # whether the backward gets zeros in place of a missing cotangent
