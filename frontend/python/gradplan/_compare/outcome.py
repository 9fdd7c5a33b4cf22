"""What a call has left behind, by name."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .start import Start, host_copy

_DEPTH = 6


class Value(NamedTuple):
    now: Tensor
    before: Tensor | None = None  # if the tensor was there before the call
    source: int = 0  # then, its id


Outcome = dict[str, Value]


def results_in(result: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Its tensors, arrays and numbers."""
    parts: Any = ()
    if isinstance(result, Tensor):
        yield name, result
    elif isinstance(result, (numbers.Number, np.ndarray, np.bool_)):
        if (array := np.array(result)).dtype.kind in "biufc":
            yield name, torch.from_numpy(array)
    elif isinstance(result, Mapping):
        parts = result.items()
    elif isinstance(result, (tuple, list)):
        parts = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    elif not callable(result) and not isinstance(result, Optimizer):
        parts = getattr(result, "__dict__", {}).items()
    for key, part in parts if depth < _DEPTH else ():
        yield from results_in(part, f"{name}.{key}", depth + 1)


def _state(start: Start) -> list[tuple[str, Tensor]]:
    reachable = start.reach()
    named = {id(tensor): (name, tensor) for name, tensor in reachable.of_kind(Tensor)}
    for prefix, module in reversed(reachable.of_kind(nn.Module)):  # a shorter way may lead through a list
        for name, tensor in module.named_parameters(prefix, recurse=False):
            named[id(tensor)] = name, tensor
    for prefix, optimizer in reachable.of_kind(Optimizer):
        for parameter, state in optimizer.state.items():
            for key, tensor in state.items() if isinstance(state, dict) and id(parameter) in named else ():
                if isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):
                    named[id(tensor)] = f"{prefix}.{named[id(parameter)][0]}.{key}", tensor
    return [*named.values(), *(pair for key, pair in start.unnamed.items() if key not in named)]


def _add(outcome: Outcome, name: str, tensor: Tensor, start: Start) -> None:
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return
    unique, count = name, 1
    while unique in outcome:
        unique = f"{name} ({(count := count + 1)})"
    now, before = host_copy(tensor), start.contents_of(tensor)
    if before is not None and before.dtype == now.dtype and torch.equal(before, now):
        now = before
    outcome[unique] = Value(now, before, id(tensor))


def gradients(start: Start) -> Outcome:
    outcome: Outcome = {}
    for name, tensor in _state(start):
        if tensor.is_leaf and tensor.grad is not None:
            _add(outcome, f"grad.{name}", tensor.grad, start)
    return outcome


def outcome_of(results: Mapping[str, Tensor], start: Start) -> Outcome:
    outcome: Outcome = {}
    for name, tensor in (*results.items(), *_state(start)):
        if name in results or not start.is_data(tensor):
            _add(outcome, name, tensor, start)
    return outcome | gradients(start)
