"""What a call leaves in Python for the next one to find. A plan that runs with no Python loses it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._capture.base import trees
from .._capture.graph.nodes import CONSTANTS, Value
from .._dry_run.snapshot import Change


@dataclass(frozen=True)
class Leftover:
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None]
    example: Callable[[], Any]  # makes something of the form that is left
    was_read: bool = False  # the step read a tensor there, whose memory the new one cannot take
    is_constant: bool = False


def _example_of(value: Value, device: torch.device | None) -> Tensor:
    # A number may be compiled in, so it has a value that would not be there by chance.
    return torch.full((), 37, dtype=value.dtype, device=device).expand(value.shape)


def assigned(change: Change, values: list[Value], was_read: bool) -> Leftover:
    """`values` are those of the tensors in what was assigned."""
    assert change.get is not None and change.put is not None
    tensors: list[Any] = []
    structure = trees.flatten(change.new, tensors, floats=False)
    devices = [each.device if isinstance(each, Tensor) else None for each in tensors]

    def example() -> Any:
        leaves = map(_example_of, values, devices)
        pairs = zip(leaves, devices, strict=True)
        return trees.unflatten(
            structure, (leaf.contiguous() if device else leaf.item() for leaf, device in pairs)
        )

    is_constant = bool(values) and all(each.depends_on == CONSTANTS for each in values)
    return Leftover(change.name, change.get, change.put, example, was_read, is_constant)


def gradient(name: str, tensor: Tensor) -> Leftover:
    return Leftover(
        f"{name}.grad",
        lambda: tensor.grad,
        lambda grad: setattr(tensor, "grad", grad),
        lambda: torch.empty_like(tensor),
    )
