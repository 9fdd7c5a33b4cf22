"""The torch functions that need more than an entry of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._capture.base import internals
from .call import Call

Handler = Callable[[Call, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the call, the function and its arguments."""

_ATTRIBUTES = (
    "shape dtype device ndim layout itemsize nbytes names is_cuda is_cpu is_meta is_sparse is_nested"
)
_MORE_ATTRIBUTES = (
    "is_quantized is_mkldnn is_sparse_csr is_mps is_xpu is_xla is_vulkan is_mtia is_maia is_ipu"
)
_METHODS = (
    "size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point "
    "is_complex is_signed is_conj is_neg is_inference is_same_size get_device has_names __len__ __dir__"
)
_FUNCTIONS = (
    "numel is_floating_point is_complex is_same_size is_conj is_neg is_signed device promote_types can_cast"
)


def getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def setter(name: str) -> Any:
    return getattr(Tensor, name).__set__


def query(_: Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch answers it from a proxy's layout."""
    return function(*args, **kwargs)


HANDLERS: dict[Any, Handler] = dict.fromkeys(
    (
        *(getter(name) for name in f"{_ATTRIBUTES} {_MORE_ATTRIBUTES}".split() if hasattr(Tensor, name)),
        *(getattr(Tensor, name) for name in _METHODS.split() if hasattr(Tensor, name)),
        *(getattr(torch, name) for name in _FUNCTIONS.split()),
        *internals.BOOKKEEPING,
    ),
    query,
)


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


class inside:
    """Within a handler, this runs code whose torch calls are the step's again."""

    __slots__ = ("_mode",)

    def __init__(self, call: Call) -> None:
        self._mode = call.mode

    def __enter__(self) -> None:
        internals.push_function_mode(self._mode)

    def __exit__(self, *_: object) -> None:
        internals.pop_function_mode()
