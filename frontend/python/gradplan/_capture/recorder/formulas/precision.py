"""For formulas whose matrix products stand for arithmetic that eager does in full precision."""

import torch
from torch import Tensor

from ...base.modes import Tf32


def for_exact_products(tensor: Tensor) -> Tensor:
    """Where a GPU may round float32 products to TF32, they are taken in float64."""
    if not Tf32.now().products:
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
