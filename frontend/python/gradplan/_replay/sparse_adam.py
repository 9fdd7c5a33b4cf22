"""SparseAdam's step, as dense arithmetic under a mask of its gradient's rows, which the plan picks out."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._capture.base import internals
from .._capture.base.patching import refill
from .._capture.log.entries import Marker
from .autograd import found_gradient
from .call import thread
from .matcher import InEager


def _update(parameter: Tensor, grad: Tensor, rows: Tensor, state: Any, group: Mapping[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    state["step"] += 1
    count, (first_beta, second_beta) = state["step"], group["betas"]
    first, second = state["exp_avg"], state["exp_avg_sq"]
    grad = -grad if group.get("maximize") else grad
    first.copy_(torch.where(rows, first + (grad - first) * (1 - first_beta), first))
    second.copy_(torch.where(rows, second + (grad * grad - second) * (1 - second_beta), second))
    rate = group["lr"] * (math.sqrt(1 - second_beta**count) / (1 - first_beta**count))
    parameter.copy_(torch.where(rows, parameter - first / (second.sqrt() + group["eps"]) * rate, parameter))


def step(original: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    """Stands for its `step`, within its hooks."""
    call = thread.call
    if call is None or call.is_passive or call.is_symbolic:
        return original(optimizer, closure)
    with torch.enable_grad():
        loss = closure() if closure else None
    members = [(each, group) for group in optimizer.param_groups for each in group["params"]]
    parameters = [each for each, _ in members]
    try:
        with internals.function_modes_aside():
            call.emit(
                Marker.FIND_GRADIENTS, (parameters, [found_gradient(call, each) for each in parameters])
            )
            grads, masks = call.emit(Marker.SPARSE_GRADIENTS, (parameters,))
    except InEager:
        original(optimizer, None)
        return loss
    for (parameter, group), grad, rows in zip(members, grads, masks, strict=True):
        if grad is not None:
            state = optimizer.state[parameter]
            call.undo.append(partial(refill, state, dict(state)))
            _update(parameter, grad, rows, state, group)
    return loss
