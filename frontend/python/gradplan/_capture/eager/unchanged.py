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
from ..._native import hash_memory
from ..base import internals


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and internals.has_memory(tensor)
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _order_in_memory(tensor: Tensor) -> list[int] | None:
    return None if tensor.is_contiguous() else sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _hash(tensor: Tensor, order: list[int] | None) -> int:
    if order is not None:
        tensor = tensor.detach().permute(order)
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.detach().cpu().contiguous()
    return hash_memory(tensor.data_ptr(), tensor.nbytes)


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
    """What the tensors hold now: a hash on the host, and on a GPU a norm, which needs no wait."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        readable = {key: each for key, each in tensors.items() if _is_readable(each)}
        self._identities = {key: (id(each), each.shape) for key, each in readable.items()}
        self._orders = {key: _order_in_memory(each) for key, each in readable.items() if each.is_cpu}
        self._hashes = {key: _hash(readable[key], order) for key, order in self._orders.items()}
        on_gpu = {key: each for key, each in readable.items() if not each.is_cpu}
        self._norms = _norms(
            {key: x for key, x in on_gpu.items() if x.is_floating_point() and x.itemsize > 1}
        )

    def _have_changed(self, tensors: Mapping[int, Tensor]) -> bool:
        for key, each in tensors.items():
            if each.shape != self._identities[key][1]:
                return True
            if key in self._hashes and _hash(each, self._orders[key]) != self._hashes[key]:
                return True
        now = _norms({key: each for key, each in tensors.items() if key in self._norms})
        for _, run in groupby(now, lambda each: (now[each].device, now[each].dtype)):
            positions = list(run)
            new = torch.stack([now[each] for each in positions])
            old = torch.stack([self._norms[each].to(new) for each in positions])
            if not torch.allclose(old, new, rtol=0, atol=0, equal_nan=True):
                return True
        return False

    def require(self, tensors: Mapping[int, Tensor]) -> None:
        """A copy, as a hook for saved tensors makes, cannot have been written to."""
        known = self._identities
        same = {key: x for key, x in tensors.items() if key in known and known[key][0] == id(x)}
        if self._have_changed({key: each for key, each in same.items() if _is_readable(each)}):
            raise Error(
                f"{find_caller()}: a tensor that a compiled call has used was changed through .data or "
                "NumPy before this backward pass, which must repeat that call. Change it after the "
                "backward pass, or compile the whole step"
            )
