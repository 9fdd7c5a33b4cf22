"""The switches that a step was called under, so that it can be run under them again."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .._capture.base.modes import Modes
from .._capture.base.reachable import Reachable

_TRAINING, _REQUIRES_GRAD = attrgetter("training"), attrgetter("requires_grad")


class Switches:
    """The `training` and `requires_grad` flags of what a step can reach, the grad mode and autocast."""

    def __init__(self, reachable: Reachable) -> None:
        self._modules = [each for _, each in reachable.of_kind(nn.Module)]
        tensors = (each for _, each in reachable.of_kind(Tensor) if type(each) in (Tensor, nn.Parameter))
        self._tensors = [x for x in tensors if isinstance(x, nn.Parameter) or (x.requires_grad and x.is_leaf)]

    def now(self) -> Hashable:
        training = tuple(map(_TRAINING, self._modules))
        flags = tuple(map(_REQUIRES_GRAD, self._tensors))
        return training, flags, Modes.now(), torch.is_inference_mode_enabled()

    @contextmanager
    def set_to(self, state: Any) -> Iterator[None]:
        training, flags, modes, is_inference = state
        with ExitStack() as stack:
            stack.callback(Modes.now().apply)
            stack.enter_context(torch.inference_mode(is_inference))
            modes.apply()
            for module, is_training in zip(self._modules, training, strict=True):
                stack.callback(setattr, module, "training", module.training)
                module.training = is_training
            for tensor, flag in zip(self._tensors, flags, strict=True):
                if tensor.is_leaf and tensor.requires_grad != flag:
                    stack.callback(tensor.requires_grad_(flag).requires_grad_, not flag)
            yield
