"""Optimizer state of which each rank holds a part.

The optimizer keeps its tensor, but with no memory, so that PyTorch refuses to read or write it. The part
is an attribute of that tensor.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._caller import find_caller
from .._capture.base import internals
from .._errors import Error
from .transport import Transport

_ATTRIBUTE = "_gradplan_shard"
_REFUSAL = (
    "this rank holds only its part of the optimizer's state. First call step.gather_optimizer_state() on "
    "every rank"
)


class _Shard(NamedTuple):
    part: Tensor
    transport: Transport


def is_sharded(tensor: Tensor) -> bool:
    """False again once something has been assigned to its `.data`."""
    return hasattr(tensor, _ATTRIBUTE) and not internals.has_memory(tensor)


def part_of(tensor: Tensor, length: int, transport: Transport) -> Tensor:
    """This rank's part. A tensor that is still whole, as after `load_state_dict`, is first cut down to it."""
    if not is_sharded(tensor):
        with torch.inference_mode(False):
            whole = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
            own = whole.reshape(-1)[transport.rank * length :][:length]
            part = torch.cat([own, own.new_zeros(length - len(own))])
        internals.release_memory(tensor, _REFUSAL)
        setattr(tensor, _ATTRIBUTE, _Shard(part, transport))
    shard: _Shard = getattr(tensor, _ATTRIBUTE)
    return shard.part


def gather(tensors: Iterable[Tensor]) -> None:
    """Makes them whole again. Every rank must call it."""
    for tensor in filter(is_sharded, tensors):
        part, transport = getattr(tensor, _ATTRIBUTE)
        whole = transport.all_gather(part).view(-1)[: tensor.nbytes // part.itemsize]
        tensor.data = whole.view(tensor.dtype).view(tensor.shape)
        delattr(tensor, _ATTRIBUTE)


def state_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """In the same order on every rank."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            entries = sorted(optimizer.state.get(parameter, {}).items())
            yield from (value for _, value in entries if isinstance(value, Tensor))


def is_state_of(owner: object, tensor: Tensor) -> bool:
    return isinstance(owner, Optimizer) and any(each is tensor for each in state_of(owner))


def require_whole(tensors: Iterable[Tensor]) -> None:
    if any(map(is_sharded, tensors)):
        raise Error(f"{find_caller()}: {_REFUSAL}")


def guard_state_dict(optimizer: Optimizer) -> None:
    optimizer.register_state_dict_pre_hook(lambda each: require_whole(state_of(each)))
