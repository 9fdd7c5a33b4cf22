"""`requires_grad`, `.grad`, hooks and backward passes.

An outside tensor's `.grad` stays PyTorch's own until the log first changes it. So clearing the gradients at
the start of a step frees them at once, and is no part of the path.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._capture.base import internals
from .._capture.base.raising import asking_frame
from .._capture.eager.interpreter import run_hooks
from .._capture.log.entries import Callback, Marker
from .._capture.log.proxies import Proxy
from . import accumulators
from .call import Call
from .handlers import getter, handles, inside, setter
from .matcher import InEager
from .tree import Cause

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_NO_GRAPH = "a plan has no autograd graph to look into or to hook. Use Tensor.register_hook"


def requires_grad(call: Call, tensor: Tensor) -> bool:
    return call.flags.get(id(tensor), tensor.requires_grad)


@handles(getter("requires_grad"))
def _get_flag(call: Call, _: Any, args: Args, __: Kwargs) -> bool:
    return requires_grad(call, args[0])


@handles(Tensor.requires_grad_, setter("requires_grad"))
def _set_flag(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, flag = args[0], args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    if type(tensor) is Proxy or (id(tensor) in call.refs and flag != requires_grad(call, tensor)):
        call.emit(Tensor.requires_grad_, (tensor, flag))
    if type(tensor) is not Proxy and not call.is_eager:
        if (rehearsal := call.rehearsal) is not None and tensor.is_leaf:
            rehearsal.undo.append(partial(tensor.requires_grad_, tensor.requires_grad))
            rehearsal.flags_set[id(tensor)] = tensor, flag
        if flag and id(tensor) in call.refs and not tensor.requires_grad:
            call.leaves.append(tensor)
        tensor.requires_grad_(flag)
    return tensor if function is Tensor.requires_grad_ else None


@handles(Tensor.detach_, torch.detach_)
def _detach_(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is not Proxy and args[0].is_leaf and not call.has_bit(call.node.written, args[0]):
        return _set_flag(call, Tensor.requires_grad_, (args[0], False), {})
    return call.emit(function, args, kwargs)


class _GradFn:
    """Code may ask whether a tensor has one. To look into it, the call must go on in eager."""

    def __init__(self, call: Call, tensor: Tensor) -> None:
        self._call, self._tensor = call, tensor

    def _real(self) -> Any:
        if not self._call.has_ended:
            with internals.function_modes_aside():
                self._call.leave_quietly(Cause.here("autograd", _NO_GRAPH))
        return self._tensor.grad_fn

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __repr__(self) -> str:
        return repr(self._real())


@cache
def _named(name: str) -> type:
    return type(name, (_GradFn,), {})


@handles(getter("grad_fn"))
def _grad_fn(call: Call, function: Any, args: Args, _: Kwargs) -> Any:
    (tensor,) = args
    if not requires_grad(call, tensor):
        return None
    if type(tensor) is not Proxy and id(tensor) not in call.flags:
        return function(tensor)
    if (frame := asking_frame()) is not None and frame.f_globals is vars(torch.autograd.graph):
        call.leave(Cause.here("autograd", _NO_GRAPH))
    name = call.emit(Marker.NODE_NAME, args)
    return None if name is None else _named(name)(call, tensor)


# .grad


def _own_gradient(call: Call, tensor: Tensor) -> Tensor | None:
    grad = tensor.grad if tensor.is_leaf else None
    if (rehearsal := call.rehearsal) is not None and id(tensor) not in rehearsal.gradients_set:
        rehearsal.gradients_found[id(tensor)] = tensor, grad
    return grad


def found_gradient(call: Call, tensor: Tensor) -> Any:
    """What the log needs to be told of its `.grad`: `...` for nothing."""
    if type(tensor) is Proxy or call.has_bit(call.node.told, tensor):
        return ...
    if (grad := _own_gradient(call, tensor)) is not None and id(grad) in call.refs:
        call.require_no_overlap()  # it may have been used since a backward pass has added to it
    return grad


@handles(getter("grad"))
def _get_gradient(call: Call, function: Any, args: Args, _: Kwargs) -> Any:
    (tensor,) = args
    if type(tensor) is Proxy or call.has_bit(call.node.graded, tensor):
        return call.emit(Marker.GET_GRADIENT, (tensor, found_gradient(call, tensor)))
    return _own_gradient(call, tensor) if tensor.is_leaf else function(tensor)


def set_gradients(call: Call, tensors: Iterable[Tensor], grad: Tensor | None) -> None:
    logged, graded, rehearsal = [], call.node.graded, call.rehearsal
    for tensor in tensors:
        if type(tensor) is Proxy or type(grad) is Proxy or (graded and call.has_bit(graded, tensor)):
            logged.append(tensor)
            continue
        if rehearsal is not None:
            rehearsal.undo.append(partial(setattr, tensor, "grad", tensor.grad))
            rehearsal.gradients_set[id(tensor)] = tensor, grad
        tensor.grad = grad
    # Others may hold a gradient that is to be replaced, so it still gains what a backward pass has added.
    gaining = call.node.graded & ~call.node.told
    if gaining and (held := [x for x in logged if call.has_bit(gaining, x) and x.grad is not None]):
        call.emit(Marker.FIND_GRADIENTS, (held, [found_gradient(call, each) for each in held]))
    if logged:
        call.emit(Marker.SET_GRADIENTS, (logged, grad))


@handles(setter("grad"), Tensor.grad.__delete__)  # type: ignore[union-attr]
def _set_gradient(call: Call, _: Any, args: Args, __: Kwargs) -> None:
    set_gradients(call, args[:1], args[1] if len(args) > 1 else None)


# Hooks


@handles(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
def _register_hook(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = args if len(args) > 1 else (args[0], kwargs["hook"])
    is_after = function is Tensor.register_post_accumulate_grad_hook
    if not requires_grad(call, tensor):
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    if internals.needs_engine(hook):
        call.leave(Cause.here("autograd", "this hook needs PyTorch's own backward pass. Use register_hook"))
    if type(tensor) is not Proxy:
        key = ("accumulated" if is_after else "leaf", call.position_of(tensor))
        if key[1] is not None and not internals.hooks_of(tensor, is_after):
            call.emit(Marker.HOOK, (tensor, key))
        with accumulators.own_handles():
            handle = function(tensor, hook)
        if call.rehearsal is not None:
            call.rehearsal.undo.append(handle.remove)
        return handle
    if is_after:
        call.leave(
            Cause.here("autograd", "this hook is on a tensor that the step has made. Use register_hook")
        )
    hooks: OrderedDict[int, Any] = OrderedDict()
    with accumulators.own_handles():
        handle = RemovableHandle(hooks)
    hooks[handle.id], key = hook, ("hook", len(call.callbacks))
    call.callbacks[key] = partial(run_hooks, hooks)
    call.emit(Marker.HOOK, (tensor, key))
    return handle


class _EdgeOfModule(NamedTuple):
    """Stands for the identity node that PyTorch puts on a module's inputs or outputs, to hook it."""

    tensor: Tensor  # the only one of them that has a gradient
    place: int
    among: int

    def register_hook(self, hook: Callable[..., Any]) -> None:
        def on_gradient(grad: Tensor) -> Any:
            grads = tuple(grad if each == place else None for each in range(among))
            return (hook(grads, grads) or grads)[place]

        _, place, among = self
        self.tensor.register_hook(on_gradient)  # type: ignore[no-untyped-call]


def hook_module(call: Call, original: Callable[..., Any], owner: Any, register: Any, values: Any) -> Any:
    """Stands for the part of a module's full backward hook that works on the autograd graph."""
    places = [place for place, each in enumerate(values) if isinstance(each, Tensor)]
    tracked = [place for place in places if values[place].requires_grad] if torch.is_grad_enabled() else []
    if len(tracked) > 1:
        with internals.function_modes_aside():
            why = "a module's backward hook would wait for several gradients. Use Tensor.register_hook"
            call.leave_quietly(Cause.here("autograd", why))
    if len(tracked) != 1:
        return original(owner, register, values)
    hooked, (place,) = list(values), tracked
    hooked[place] = values[place].view_as(values[place])
    register(_EdgeOfModule(hooked[place], places.index(place), len(places)))
    return tuple(hooked) if type(values) is tuple else type(values)(*hooked), places


# Backward passes


def _run_pass(call: Call, function: Any, args: Args, kwargs: Kwargs | None, frees_graph: bool) -> Any:
    if torch.is_anomaly_enabled():
        call.leave(
            Cause.here("autograd", "anomaly detection needs eager's backward pass. Use trace_nan=True")
        )
    result = call.emit(function, args, kwargs)
    while type(result) is Callback:
        key, argument, has_gradients = result
        if frees_graph:
            call.consumed.add(key)
        returned, error = None, None
        was_enabled = torch.is_grad_enabled()
        try:
            torch.set_grad_enabled(has_gradients)
            with inside(call):
                returned = call.callback_for(key)(argument)  # type: ignore[misc]
        except BaseException as raised:
            error = raised
        finally:
            torch.set_grad_enabled(was_enabled)
        try:
            if error is not None:
                call.failure = call.failure or (None if call.paths.may_run_eagerly else error)
                call.leave(Cause.here("autograd", f"this raises {type(error).__name__} in a backward pass"))
            result = call.emit(Marker.RETURN, (returned,))
        except InEager:
            result = call.resume_pass(returned, error)
            break
    while call.after_pass:
        with inside(call), torch.no_grad():
            call.after_pass.pop(0)()
    return result


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else list(tensors)


def backward(
    call: Call,
    outputs: Sequence[Any],
    cotangents: Sequence[Any],
    inputs: Sequence[Any],
    keep: bool,
    create: bool,
) -> None:
    if not all(isinstance(each, Tensor) for each in (*outputs, *inputs)):
        call.leave(Cause.here("autograd", "a plan cannot start or end a backward pass at a GradientEdge"))
    # A gradient that the log has already used must gain in place. So must one that a wrapper averages.
    refs, told = call.refs, call.node.told
    held = [each for each in call.leaves if call.has_wrapper or (each.is_leaf and id(each.grad) in refs)]
    if held := [each for each in held if not call.has_bit(told, each)]:
        call.emit(Marker.FIND_GRADIENTS, (held, [_own_gradient(call, each) for each in held]))
    start = call.node
    _run_pass(
        call, Marker.BACKWARD, (list(outputs), list(cotangents), list(inputs), keep, create), None, not keep
    )
    if call.votes.finds_unused and not call.is_eager:
        call.votes.await_usage(start, call.bound())


@handles(Tensor.backward)
def _backward(call: Call, _: Any, args: Args, kwargs: Kwargs) -> None:
    create, keep, gradient = bool(kwargs["create_graph"]), kwargs["retain_graph"], kwargs["gradient"]
    inputs = _listed(kwargs["inputs"])
    kwargs["inputs"] = inputs if kwargs["inputs"] is not None else None  # an iterator is used up by now
    backward(call, args, _listed(gradient) or [None], inputs, create if keep is None else bool(keep), create)


@handles(torch.autograd.grad)
def _grad(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    keep = kwargs["create_graph"] if kwargs["retain_graph"] is None else kwargs["retain_graph"]
    return _run_pass(call, function, args, kwargs, not keep)
