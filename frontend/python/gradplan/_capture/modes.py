"""The switches that a capture was made under, so that it can be made under them again."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .sources import Held

_DEVICES = ("cpu", "cuda")


class Modes:
    """The `training` and `requires_grad` flags, whether gradients are enabled, and autocast."""

    def __init__(self, modules: Iterable[nn.Module], tensors: Iterable[Held]) -> None:
        self._training = [(module, module.training) for module in modules]
        self._requires_grad = [(held, held.tensor.requires_grad) for held in tensors if held.tensor.is_leaf]
        self._is_inference, self._has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._casts = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _DEVICES]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            for device, (is_enabled, dtype) in zip(_DEVICES, self._casts, strict=True):
                stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
                stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_enabled(device, is_enabled)
                torch.set_autocast_dtype(device, dtype)
            for module, is_training in self._training:
                stack.callback(setattr, module, "training", module.training)
                module.training = is_training
            for held, requires_grad in self._requires_grad:
                if held.tensor.is_leaf and held.tensor.requires_grad != requires_grad:
                    held.tensor.requires_grad_(requires_grad)
                    stack.callback(held.tensor.requires_grad_, not requires_grad)
            yield
