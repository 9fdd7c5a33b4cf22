"""What a call does in Python after its plan has run. Each takes the binding and the outputs last."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from . import internals, trees
from .captured import Binding, Effect
from .optimizer_state import ParameterState, count_step
from .sources import Fetch

Outputs = Sequence[Tensor]


def output(index: int, is_number: bool, binding: Binding, outputs: Outputs) -> Any:
    return outputs[index].item() if is_number else outputs[index]


def build(structure: trees.Structure, leaves: list[Effect], binding: Binding, outputs: Outputs) -> Any:
    return trees.unflatten(structure, (leaf(binding, outputs) for leaf in leaves))


def assign(put: Callable[[Any], None], value: Effect, binding: Binding, outputs: Outputs) -> None:
    put(value(binding, outputs))


def renewed(fetch: Fetch, binding: Binding, outputs: Outputs) -> Tensor:
    """The plan wrote in place what the code assigned. Others may hold the old tensor, so it is restored."""
    old = fetch(binding.call).detach()
    new = old.clone()
    old.copy_(binding.originals[fetch])
    return new


def copy_back(fetch: Fetch, index: int, binding: Binding, outputs: Outputs) -> None:
    fetch(binding.call).detach().copy_(outputs[index])


def set_gradient(fetch: Fetch, index: int, binding: Binding, outputs: Outputs) -> None:
    tensor = fetch(binding.call)
    tensor.grad = outputs[index].to(tensor.device)


def add_gradient(fetch: Fetch, index: int, binding: Binding, outputs: Outputs) -> None:
    if (grad := fetch(binding.call).grad) is None:
        set_gradient(fetch, index, binding, outputs)
    else:
        grad.detach().add_(outputs[index].to(grad.device))


def clear_gradients(fetches: list[Fetch], binding: Binding, outputs: Outputs) -> None:
    for fetch in fetches:
        fetch(binding.call).grad = None


def set_requires_grad(fetch: Fetch, flag: bool, binding: Binding, outputs: Outputs) -> None:
    fetch(binding.call).requires_grad_(flag)


def commit(
    optimizer: Optimizer,
    states: list[ParameterState],
    skipped: int | None,
    binding: Binding,
    outputs: Outputs,
) -> None:
    """A skipped step makes no state. To ask waits for the device, so it asks only while some is missing."""
    setattr(optimizer, internals.STEP_WAS_CALLED, True)
    count_step(optimizer)
    if skipped is not None and not all(state.is_started() for state in states) and outputs[skipped].item():
        return
    for state in states:
        state.commit()
