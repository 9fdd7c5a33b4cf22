"""Makes the tensors that a call leaves behind from its plan's outputs."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._capture.eager import history
from .._capture.eager.history import PullBack, Rerun
from .._capture.eager.interpreter import Callbacks
from .._capture.eager.unchanged import Unchanged
from .._capture.graph.sources import Bindings
from .._capture.log import proxies
from .._capture.log.entries import Ref, TensorRef, fill
from .._capture.tracing.outcome import Alias
from .tree import PathPlan


def history_sources(plan: PathPlan, bindings: Bindings, given: Bindings | None = None) -> dict[int, Tensor]:
    """For before the plan runs. It may be `given` copies, of tensors that have changed since."""
    if plan.history is None:
        return {}
    sources = {each: bindings.tensors[each] for each in plan.history.sources}
    with torch.enable_grad():
        for position in (*plan.history.overwritten, *plan.outcome.unsaved & sources.keys()):
            sources[position] = sources[position].clone()
            if given is not None and given.tensors[position] is not bindings.tensors[position]:
                sources[position].data.copy_(given.tensors[position])
    return sources


def _operand(tensor: Tensor, numbers: Sequence[Any], ref: Ref) -> Any:
    return tensor if type(ref) is TensorRef else numbers[ref.index]


def _view(alias: Alias, base: Tensor, numbers: Sequence[Any]) -> Tensor:
    with torch.set_grad_enabled(alias.has_gradient):
        view = base if alias.has_gradient else base.detach()
        for entry in alias.views:
            args, kwargs = fill((entry.args, entry.kwargs), partial(_operand, view, numbers))
            view = entry.function(*args, **kwargs)
        if not alias.views:
            view = view.as_strided(alias.shape, alias.strides, view.storage_offset() + alias.offset)
    return view if alias.has_gradient else view.detach()


def _add_gradient(owner: Tensor, grad: Tensor) -> None:
    grad = grad if grad.device == owner.device else grad.to(owner.device)
    if (found := owner.grad) is None:
        owner.grad = grad
    elif found.is_sparse:
        owner.grad = grad + found
    else:
        found.detach().add_(grad)


class _Values(dict[int, Any]):
    def __init__(self, outside: Sequence[Any]) -> None:
        self._outside = outside

    def __missing__(self, position: int) -> Any:
        return self._outside[position]


def commit(
    plan: PathPlan,
    bindings: Bindings,
    outputs: Sequence[Tensor],
    sources: Mapping[int, Tensor],
    callbacks: Callbacks,
    escaped: Collection[int],
    pull_back: PullBack | None = None,
) -> Mapping[int, Any]:
    """Gives the tensors by position. The `escaped` proxies become theirs."""
    outcome, tensors = plan.outcome, bindings.tensors
    values = _Values(tensors)
    for position, index, device, strides in outcome.made:
        value = outputs[index]
        if device is None:
            value = value.item()  # type: ignore[assignment]
        elif strides is not None:
            value = torch.empty_strided(value.shape, strides, dtype=value.dtype, device=device).copy_(value)
        elif device != value.device:
            value = value.to(device)
        values[position] = value
    for position, index, is_versioned in outcome.copies:
        (tensors[position].detach() if is_versioned else tensors[position].data).copy_(outputs[index])
    for alias in outcome.aliases:
        if not alias.has_gradient:
            values[alias.position] = _view(alias, values[alias.base], bindings.numbers)
    for position in outcome.leaves:
        values[position].requires_grad_()
    if plan.history is not None:
        results = [values[each] for each in plan.history.results]
        made = {each: values[each] for each in outcome.leaves}
        rerun = Rerun(plan.history, bindings, callbacks, Unchanged({} if plan.history.obstacle else sources))
        values |= history.attach(rerun, pull_back or plan.pull_back, {**sources, **made}, results)
    for alias in outcome.aliases:
        if alias.has_gradient:
            values[alias.position] = _view(alias, values[alias.base], bindings.numbers)
    for position in escaped:
        values[position] = proxies.adopt(tensors[position], values[position])
    for position in outcome.retained:
        if values[position].grad_fn is not None:
            values[position].retain_grad()

    for position, data in outcome.rebound:
        tensors[position].data = values[data].to(tensors[position].device)
    for position in outcome.cleared:
        tensors[position].grad = None
    for position, source in outcome.gradients:
        owner, grad = values[position], values[source]
        owner.grad = grad if grad.device == owner.device else grad.to(owner.device)
    for position, source in outcome.added:
        _add_gradient(values[position], values[source])
    for sparse in outcome.sparse:
        owner, rows, terms = values[sparse.position], values[sparse.rows], values[sparse.values]
        if sparse.has_padding:
            rows, terms = rows[rows >= 0], terms[rows >= 0]
        if not sparse.is_added:
            owner.grad = None
        _add_gradient(owner, torch.sparse_coo_tensor(rows[None], terms, owner.shape, check_invariants=False))
    return values
