"""All that a plan depends on in a tensor from outside the step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import internals

NOT_LEAF = 1
HAS_HOOKS = 2
HAS_HOOKS_AFTER_ACCUMULATION = 4
HAS_HOOKED_ACCUMULATOR = 8
IS_NEGATED = 16  # or conjugated, by a bit and not in memory
OVERRIDES_FUNCTIONS = 32  # its class has a __torch_function__
IS_LAZY = 64
IS_NOT_DENSE = 128

_STRIDED = torch.strided


class Ghost(Tensor):
    """Stands, in a dry run, for a tensor that a real call would have made. It has no data."""

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("this tensor holds no data, because it was made while a step was being compiled")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {tuple(self.shape)}, with no data>"


class Traits(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    requires_grad: bool
    oddities: int  # a sum of the flags above

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def difference(self, other: "Traits") -> str:
        words = ("dtype", "shape", "strides", "device", "requires_grad flag", "hooks or history")
        order = (1, 0, 3, 4, 2, 5)
        return next((words[i] for i in order if self[i] != other[i]), "")


def _oddities_of_class(tensor: Tensor) -> int:
    if type(tensor) is Ghost:
        return 0
    if nn.parameter.is_lazy(tensor):
        return IS_LAZY
    if internals.computes_its_own_way(tensor):
        return IS_NOT_DENSE
    return OVERRIDES_FUNCTIONS if internals.overrides_functions(tensor) else 0


def traits_of(tensor: Tensor) -> tuple[Any, ...]:
    """A plain tuple, which is quicker to make and equals the Traits."""
    kind = type(tensor)
    oddities = 0 if kind is nn.Parameter or kind is Tensor else _oddities_of_class(tensor)
    if oddities >= IS_LAZY or tensor.layout is not _STRIDED or tensor.is_nested:
        return torch.float32, (), (), torch.device("cpu"), False, oddities & IS_LAZY or IS_NOT_DENSE
    if requires_grad := tensor.requires_grad:
        if not tensor.is_leaf:
            oddities |= NOT_LEAF
    elif tensor.is_neg():
        oddities |= IS_NEGATED
    if (dtype := tensor.dtype).is_complex and tensor.is_conj():
        oddities |= IS_NEGATED
    if tensor._backward_hooks:
        oddities |= HAS_HOOKS
    if tensor._post_accumulate_grad_hooks:
        oddities |= HAS_HOOKS_AFTER_ACCUMULATION
    return dtype, tensor.shape, tensor.stride(), tensor.device, requires_grad, oddities


class TraitsGuard:
    """For many tensors that seldom change, of which no leaf will give way to a result of autograd."""

    def __init__(self, expected: Sequence[tuple[Any, ...]]) -> None:
        self._expected = list(expected)
        self._is_plain = not any(each[5] for each in expected)
        self._quick: Callable[..., bool] | None = None
        self._handles = 0  # the quick check sees no hooks, so it serves only until one is registered

    def holds(self, tensors: Sequence[Any]) -> bool:
        if self._quick is not None and self._handles == RemovableHandle.next_id and self._quick(*tensors):
            return True
        if [isinstance(each, Tensor) and traits_of(each) for each in tensors] != self._expected:
            return False
        if self._is_plain:
            self._quick, self._handles = internals.layout_guard(tensors), RemovableHandle.next_id
        return True
