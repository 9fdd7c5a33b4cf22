"""PyTorch's switches that change what an operator means."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from .internals import float32_precision, is_any_autocast_enabled, is_cudnn_enabled, saved_tensors_hooks

_DEVICES = ("cpu", "cuda")
_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype


class Tf32(NamedTuple):
    """Where CUDA may round float32 products to TF32."""

    products: bool = True
    convolutions: bool = True

    @staticmethod
    def now() -> "Tf32":
        """These two reflect the older flags too, such as `cudnn.allow_tf32`."""
        products = float32_precision("cuda", "matmul") == "tf32"
        # Without cuDNN, a convolution is a product.
        return Tf32(products, float32_precision("cuda", "conv") == "tf32" if is_cudnn_enabled() else products)

    def strictest(self, other: "Tf32") -> "Tf32":
        return Tf32(self.products and other.products, self.convolutions and other.convolutions)


def _casts() -> tuple[torch.dtype | None, ...]:
    return tuple(
        [torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None for each in _DEVICES]
    )


def _changes_saved_tensors() -> bool:
    """`save_on_cpu` only moves them."""
    hooks = saved_tensors_hooks(False)
    return hooks is not None and not getattr(hooks[0], "__qualname__", "").startswith("save_on_cpu.")


def modes_key() -> Hashable:
    """Those that code switches within a step."""
    has_gradients = _is_grad_enabled()
    return (
        _default_dtype(),
        has_gradients,
        is_any_autocast_enabled() and _casts(),
        _changes_saved_tensors() if has_gradients else torch.is_inference_mode_enabled(),
    )


class Modes(NamedTuple):
    has_gradients: bool
    casts: tuple[torch.dtype | None, ...]  # autocast's type on each kind of device
    default_dtype: torch.dtype
    tf32: Tf32
    changes_saved_tensors: bool

    @staticmethod
    def now() -> "Modes":
        has_gradients = _is_grad_enabled()
        return Modes(
            has_gradients, _casts(), _default_dtype(), Tf32.now(), has_gradients and _changes_saved_tensors()
        )

    def apply(self) -> None:
        """Sets those that an operator's result depends on."""
        torch.set_grad_enabled(self.has_gradients)
        for device, dtype in zip(_DEVICES, self.casts, strict=True):
            torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)
        if _default_dtype() is not self.default_dtype:
            torch.set_default_dtype(self.default_dtype)
