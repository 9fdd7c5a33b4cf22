"""Autocast to float16 becomes autocast to bfloat16, whose range leaves a GradScaler nothing to do."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from .patching import Patches

_DEVICES = ("cpu", "cuda")
_unpatched_set_dtype = torch.set_autocast_dtype


@cache
def _give_notice() -> None:
    warnings.warn(
        "gradplan runs autocast's float16 as bfloat16, so a GradScaler in a compiled step does nothing",
        stacklevel=1,
    )


def _set_dtype(original: Callable[[str, torch.dtype], None], device: str, dtype: torch.dtype) -> None:
    if dtype is torch.float16 and torch.is_autocast_enabled(device):
        _give_notice()
        dtype = torch.bfloat16
    original(device, dtype)


def _step(_: Any, __: GradScaler, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)


def patch(patches: Patches, recorder: Any) -> None:
    patches.function(torch, "set_autocast_dtype", _set_dtype)
    patches.function(GradScaler, "scale", lambda _, __, outputs: outputs)
    patches.function(GradScaler, "get_scale", lambda *_: 1.0)
    patches.function(GradScaler, "step", _step)
    for name in ("unscale_", "update"):
        patches.function(GradScaler, name, lambda *_, **__: None)


@contextmanager
def in_bfloat16() -> Iterator[None]:
    """For an autocast region that is open around the step. Needs the patches."""
    before = {device: torch.get_autocast_dtype(device) for device in _DEVICES}
    try:
        for device, dtype in before.items():
            torch.set_autocast_dtype(device, dtype)
        yield
    finally:
        for device, dtype in before.items():
            _unpatched_set_dtype(device, dtype)
