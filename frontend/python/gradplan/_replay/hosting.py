"""Runs in PyTorch, at a pause, what the compiler lacks.

The operands are read, PyTorch works on copies of them, and its results are inputs that the plan meets late.
PyTorch's own graph from those copies to the results gives the derivatives, each of which is hosted in turn.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._capture.base import internals, traits, trees
from .._capture.graph.nodes import DTYPES
from .._capture.log.entries import fill, parts_of
from .._capture.log.proxies import Proxy
from .autograd import requires_grad
from .call import Call, thread
from .handlers import inside
from .matcher import InEager
from .tree import Cause

_SPARSE_OPTIONS = ("sparse", "sparse_grad")
_PARTS_OF_SPARSE = ("values", "indices")
_HIDDEN_OPERAND = "this uses a tensor of the step that its Function was not given. Pass it to apply()"


def _value_of(call: Call | None, tensor: Tensor) -> Tensor:
    if call is not None and not call.is_passive:
        try:
            return call.read(tensor, stays_on_device=True)
        except InEager:
            pass
    return tensor


def _fits_plans(tensor: Tensor) -> bool:
    if type(tensor) is Proxy:
        return True
    return tensor.dtype in DTYPES and traits.traits_of(tensor)[5] < traits.OVERRIDES_FUNCTIONS


class _Operand(NamedTuple):
    tensor: Tensor  # the step's
    leaf: Tensor  # its value, which must stay as it is
    copy: Tensor  # what PyTorch is given
    history: Any = None  # its first grad_fn

    @staticmethod
    def of(tensor: Tensor, value: Tensor, is_tracked: bool) -> "_Operand":
        leaf = value.detach().to(tensor.device).requires_grad_(is_tracked)
        with torch.enable_grad():
            if not _fits_plans(tensor):
                return _Operand(tensor, leaf, leaf.clone())
            layout = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            copy = torch.empty_like(layout, device=tensor.device).copy_(leaf)
        return _Operand(tensor, leaf, copy, copy.grad_fn)

    def updated(self, value: Tensor) -> "_Operand":
        if value.shape != self.copy.shape:  # its `.data` has been replaced, as when it is freed
            return self._replace(leaf=self.copy.detach())
        self.copy.data.copy_(value.detach())
        return self._replace(leaf=value.detach().to(self.copy))

    @property
    def is_written(self) -> bool:
        """Native code may write with no word to autograd."""
        if self.copy.layout is not torch.strided or self.copy.is_quantized:
            return internals.version_of(self.copy) > 0
        if self.leaf.requires_grad and internals.version_of(self.copy) > 1:
            return True
        return not torch.equal(internals.as_bytes(self.copy), internals.as_bytes(self.leaf))


class _Guard(TorchFunctionMode):
    """The step's tensors are behind the log, so code that finds one by itself takes the call to eager."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self._call
        if not call.is_eager and any(id(each) in call.refs for each in parts_of((args, kwargs), Tensor)):
            call.leave_quietly(Cause.here("native_code", _HIDDEN_OPERAND))
        return func(*args, **kwargs or {})


def _in_pytorch(call: Call | None) -> AbstractContextManager[None]:
    return nullcontext() if call is None else call.mode.suspended()


def _guarded(call: Call | None) -> Any:
    return nullcontext() if call is None or call.is_eager else _Guard(call)


class _Graph(NamedTuple):
    """PyTorch's own, of one hosted call."""

    leaves: list[Tensor]
    results: list[Tensor]
    values: list[Tensor]  # the results, detached
    outside: list[_Operand]  # its backward sees them as they are by then, and may write to them


class OnHost(torch.autograd.Function):
    """Joins such a graph to the step's."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, *operands: Tensor) -> Any:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        return tuple([each.clone() for each in graph.values])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        graph, call, create_graph = ctx.graph, thread.call, torch.is_grad_enabled()
        results = [a for a, b in zip(graph.results, cotangents, strict=True) if b is not None]
        given = [each for each in cotangents if each is not None]
        if not given:
            return (None,) * (1 + len(graph.leaves))
        flags = [create_graph and each.requires_grad for each in given]
        with internals.function_modes_aside():
            values = [_value_of(call, each) for each in given]
            latest = [_value_of(call, each.tensor) for each in graph.outside]
        with _in_pytorch(call):
            outside = list(map(_Operand.updated, graph.outside, latest))
            weights = list(map(_Operand.of, given, values, flags))
            copies = [each.copy for each in weights]
            with _guarded(call):
                gradients = torch.autograd.grad(
                    results, graph.leaves, copies, True, create_graph, allow_unused=True
                )
            written = [(x.tensor, x.copy.clone()) for x in outside if not x.history and x.is_written]
            weights = [each for each in weights if each.leaf.requires_grad]
        for tensor, value in written:
            tensor.data.copy_(value)
        operands = [*ctx.saved_tensors, *(each.tensor for each in weights)]
        leaves = [*graph.leaves, *(each.leaf for each in weights)]
        return None, *_attach(call, operands, leaves, gradients, graph.outside)


def _attach(
    call: Call | None,
    operands: Sequence[Tensor],
    leaves: list[Tensor],
    results: Sequence[Tensor | None],
    outside: list[_Operand],
) -> list[Tensor | None]:
    """Gives the results as the step's tensors. `leaves` stand for the `operands` in their graph."""
    with _in_pytorch(call):
        places = [i for i, each in enumerate(results) if each is not None and each.requires_grad]
        values = [None if each is None else each.detach() for each in results]
        if places:  # a backward may change what it has saved, and the plan may read its inputs after that
            values = [None if each is None else each.clone() for each in values]
    if places:
        graph = _Graph(leaves, [results[i] for i in places], [values[i] for i in places], outside)  # type: ignore[misc]
        # Saving the operands themselves would forbid writes that eager allows.
        attached = OnHost.apply(graph, *[each.clone() for each in operands])  # type: ignore[no-untyped-call]
        for place, each in zip(places, attached, strict=True):
            values[place] = each
    return values


def _may_be_copied(tensor: Tensor) -> bool:
    if any(isinstance(each, Tensor) for each in vars(tensor).values()):
        return False
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested and not tensor.is_meta
    return _fits_plans(tensor) or (is_plain and not tensor.requires_grad)


def _is_hostable(function: Any, tensors: Sequence[Tensor], kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__") or any(map(kwargs.get, _SPARSE_OPTIONS)):
        return False
    if "c10d" in (getattr(function, "__module__", None) or ""):  # it would take no part in the ranks' votes
        return False
    if name.endswith(_PARTS_OF_SPARSE) and any(each.layout is not torch.strided for each in tensors):
        return False
    return all(map(_may_be_copied, tensors))


def _is_plain(result: Any) -> bool:
    if isinstance(result, (tuple, list)):
        return all(map(_is_plain, result))
    return isinstance(result, (Tensor, *trees.PLAIN))


def _shares_memory(result: Tensor, operand: _Operand) -> bool:
    if not _fits_plans(operand.tensor):
        return _fits_plans(result) and internals.is_alias(result, operand.copy)
    return result.layout is not torch.strided or internals.is_alias(result, operand.copy)


def _can_return(
    result: Any, made: list[Tensor], operands: list[_Operand], written: list[_Operand], is_users: bool
) -> bool:
    """Whether the step can take over what PyTorch has made of the copies."""
    # What a Function passes on unchanged is a tensor of its own to autograd.
    unshared = [each for each in made if not (is_users and each.requires_grad)]
    return (
        (is_users or _is_plain(result))
        and all(_fits_plans(each.tensor) for each in written)
        and all(_fits_plans(each) for each in made if each.requires_grad)
        and not any(_shares_memory(each, operand) for each in unshared for operand in operands)
    )


def run(
    call: Call,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    cause: Cause,
    is_users: bool = False,
) -> Any:
    """It leaves for the `cause` if copies will not do. `is_users` for a Function's `apply`."""
    tensors = list({id(each): each for each in parts_of((args, kwargs), Tensor)}.values())
    if not _is_hostable(function, tensors, kwargs):
        call.leave(cause)
    flags = [torch.is_grad_enabled() and requires_grad(call, each) for each in tensors]
    values = [call.read(each, stays_on_device=True) if _fits_plans(each) else each for each in tensors]
    with _in_pytorch(call):
        operands = list(map(_Operand.of, tensors, values, flags))
        copies = {id(each.tensor): each.copy for each in operands}
        for each in operands:
            vars(each.copy).update(vars(each.tensor))
        own_args, own_kwargs = fill((args, kwargs), lambda each: copies[id(each)], Tensor)
        with _guarded(call if is_users else None):
            result = function(*own_args, **own_kwargs)

        steps = {id(each.copy): each.tensor for each in operands}  # what the step gets for each result
        made = list({id(x): x for x in parts_of(result, Tensor) if id(x) not in steps}.values())
        is_resized = any(each.copy.shape != each.leaf.shape for each in operands)
        written = [] if is_resized else [each for each in operands if each.is_written]
        is_lost = is_resized or not _can_return(result, made, operands, written, is_users)
        changed = [each for each in written if each.copy.grad_fn is not each.history]  # for autograd too
        overwritten = [(x.tensor, x.copy.detach().clone()) for x in written if x.copy.grad_fn is x.history]
        tracked = [each for each in operands if each.leaf.requires_grad]
        outside = [x for x in operands if type(x.tensor) is not Proxy and _fits_plans(x.tensor)]
    if is_lost:
        call.leave(cause)
    with inside(call):
        results = [*made, *(each.copy for each in changed)]
        new = _attach(call, [x.tensor for x in tracked], [x.leaf for x in tracked], results, outside)
        for operand, value in zip(changed, new[len(made) :], strict=True):
            operand.tensor.copy_(value)  # type: ignore[arg-type]
        with torch.no_grad():
            for tensor, value in overwritten:
                tensor.copy_(value)
    steps.update(zip(map(id, made), new, strict=False))  # type: ignore[arg-type]
    return fill(result, lambda each: steps[id(each)], Tensor)
