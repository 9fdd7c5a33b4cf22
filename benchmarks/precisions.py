"""The precisions in which users train, for PyTorch and for gradplan alike."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

NARROW_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}  # under autocast


def set_flags(precision: str) -> None:
    """Only f32 and tf32 change PyTorch's defaults, which are TF32 for convolutions and f32 for products."""
    if precision in ("f32", "tf32"):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, NARROW_TYPES.get(precision), enabled=precision in NARROW_TYPES)


def options_for(precision: str) -> dict[str, Any]:
    """Those of `gradplan.compile`."""
    return {"precision": precision} if precision in ("f32", "tf32") else {}


def training_step(
    forward: Callable[..., Tensor], optimizer: Optimizer, precision: str, device: torch.device
) -> Callable[..., Tensor]:
    """The usual step in plain PyTorch, which in float16 has a GradScaler."""
    scaler = torch.GradScaler(device.type, enabled=precision == "f16")

    def step(*inputs: Tensor) -> Tensor:
        with autocast(precision, device):
            loss = forward(*inputs)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def compiled_step(
    module: nn.Module, inputs: Sequence[Tensor], optimizer: Optimizer, precision: str, **options: Any
) -> Any:
    """The same step from gradplan."""
    import gradplan

    options |= options_for(precision)
    if precision not in NARROW_TYPES:
        return gradplan.compile(module, tuple(inputs), optimizer=optimizer, **options)
    step = training_step(module, optimizer, precision, inputs[0].device)
    return gradplan.compile_function(step, tuple(inputs), modules=module, optimizers=optimizer, **options)
