"""Notices writes through `.data` or NumPy, of which autograd is not told.

Eager's backward pass would then mix the new values with the old activations. One that repeats the forward
pass cannot, since it no longer has the old values.
"""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from ..._caller import find_caller
from ..._errors import Error
from ..base import internals


def _has_norm(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and internals.has_memory(tensor)
    return is_plain and tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_meta


def _norms(tensors: Mapping[int, Tensor]) -> dict[int, Tensor]:
    norms: dict[int, Tensor] = {}
    with torch.no_grad():
        for is_narrow, run in groupby(tensors, lambda each: tensors[each].itemsize == 2):
            positions = list(run)
            found = internals.norms_of(
                [tensors[x] for x in positions], dtype=torch.float32 if is_narrow else None
            )
            norms.update(zip(positions, found, strict=True))
    return norms


class Unchanged:
    """The tensors' norms as they are now, by position. To take them waits for no GPU."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._ids = {position: id(each) for position, each in tensors.items() if _has_norm(each)}
        self._norms = _norms({position: tensors[position] for position in self._ids})

    def require(self, tensors: Mapping[int, Tensor]) -> None:
        """A copy, as a hook for saved tensors makes, cannot have been written to."""
        same = {
            key: each for key, each in tensors.items() if self._ids.get(key) == id(each) and _has_norm(each)
        }
        now = _norms(same)
        for _, run in groupby(now, lambda each: (now[each].device, now[each].dtype)):
            positions = list(run)
            new = torch.stack([now[each] for each in positions])
            old = torch.stack([self._norms[each].to(new) for each in positions])
            if not torch.allclose(old, new, rtol=0, atol=0, equal_nan=True):
                raise Error(
                    f"{find_caller()}: a tensor that a compiled call has used was changed through .data or "
                    "NumPy before this backward pass, which must repeat that call. Change it after the "
                    "backward pass, or compile the whole step"
                )
