"""Which device a call's results are on. A plan has one, but Python sees each tensor where eager has it."""

from typing import Any

import torch
from torch import Tensor

from ..log.entries import parts_of

MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type, Tensor.type_as)


def _named_by(argument: Any) -> torch.device | None:
    if isinstance(argument, Tensor):
        return argument.device
    if type(argument) is int:
        return torch.device("cuda", argument)
    return torch.device(argument) if isinstance(argument, (str, torch.device)) else None


def device_of_results(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    if (named := _named_by(kwargs.get("device"))) is not None:
        return named
    second = args[1] if len(args) > 1 else None
    if function is Tensor.cpu:
        return torch.device("cpu")
    if function is Tensor.cuda:
        return _named_by(second) or torch.device("cuda")
    if function is Tensor.type and second is not None and not isinstance(second, torch.dtype):
        is_cuda = ".cuda." in second if isinstance(second, str) else second.is_cuda
        if is_cuda != args[0].is_cuda:
            return torch.device("cuda" if is_cuda else "cpu")
    if function in (Tensor.to, Tensor.type_as) and (named := _named_by(second)) is not None:
        return named
    devices = [each.device for each in parts_of((args, kwargs), Tensor) if not isinstance(each, (int, float))]
    return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
