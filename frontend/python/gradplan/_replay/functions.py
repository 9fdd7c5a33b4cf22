"""Custom autograd functions, checkpoints and `torch.cond`: the calls that run code of the user's."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._capture.base import internals, trees
from .._capture.base.functions import Marks
from .._capture.eager import functions
from .._capture.log.entries import Marker
from . import hosting
from .autograd import requires_grad
from .call import Call, thread
from .extensions import habits_of
from .handlers import handles, inside
from .matcher import InEager
from .paths import Paths
from .tree import Cause


class _Context(torch.autograd.function.FunctionCtx):
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save = self.non_differentiable = self.dirty_tensors = ()
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.materialize_grads = True

    @property
    def saved_variables(self) -> tuple[Tensor | None, ...]:
        return self.saved_tensors

    def take_marks(self) -> Marks:
        marks = Marks(self.to_save, self.non_differentiable, self.dirty_tensors, self.materialize_grads)
        self.to_save = self.non_differentiable = self.dirty_tensors = self.saved_for_forward = ()
        return marks


class _noting_native_code:
    """If that takes the call to eager, later calls run the whole Function in PyTorch, at a pause."""

    __slots__ = ("_call", "_function")

    def __init__(self, function: Any) -> None:
        self._function, self._call = function, thread.call

    def __enter__(self) -> None:
        if self._call is not None and (self._call.is_eager or self._function is hosting.OnHost):
            self._call = None

    def __exit__(self, *_: object) -> None:
        if (call := self._call) is not None and call.cause is not None and call.cause.reason == "native_code":
            call.paths.native.add(self._function.__qualname__)
            for node in call.node.path():
                node.detour = node.leaves = None


def _runs_on_host(paths: Paths, function: Any) -> bool:
    """A collective at a pause would take no part in the ranks' votes."""
    if paths.is_strict or (habits := habits_of(function)).communicates:
        return False
    return habits.calls_native_code or function.__qualname__ in paths.native


def _apply_on_host(call: Call, function: Any, args: tuple[Any, ...]) -> Any:
    natively = partial(internals.apply_natively, function)
    try:
        with internals.function_modes_aside():
            why = f"{function.__name__} calls native code, and cannot be run on copies of its arguments"
            return hosting.run(call, natively, args, {}, Cause.here("native_code", why), is_users=True)
    except InEager:
        pass
    return natively(*args)


def _run_backward(function: Any, context: _Context, given: Any) -> Any:
    context.saved_tensors, cotangents = given
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    try:
        with _noting_native_code(function):
            is_boxed = getattr(function, "boxed_grads_call", False)
            return backward(context, *([cotangents] if is_boxed else cotangents))
    finally:
        context.saved_tensors = ()


def _positional(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    context = () if internals.has_setup_context(function) else (None,)
    if context and not kwargs:
        return args
    bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
    if not context:
        bound.apply_defaults()
    if bound.kwargs:
        raise TypeError("apply() takes no keyword arguments")
    return bound.args[len(context) :]


def _tensors_among(values: Any) -> list[Tensor | None]:
    return [each if isinstance(each, Tensor) else None for each in values]


def apply(call: Call, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for `function.apply`."""
    if (equivalent := call.paths.options.replacements.get(function)) is not None:
        return equivalent(*args, **kwargs)
    if internals.in_transform() or any(map(internals.is_transformed, args)):
        return internals.apply_natively(function, *args, **kwargs)
    if internals.is_reentrant_checkpoint(function):
        return _reentrant_checkpoint(call, *args)
    args = _positional(function, args, kwargs)
    if _runs_on_host(call.paths, function):
        return _apply_on_host(call, function, args)
    tensors, has_gradients, key = (
        _tensors_among(args),
        torch.is_grad_enabled(),
        ("function", len(call.callbacks)),
    )
    try:
        with internals.function_modes_aside():
            context = _Context(tuple([each is not None and requires_grad(call, each) for each in tensors]))
            backward = partial(_run_backward, function, context)
            if is_tracked := has_gradients and any(context.needs_input_grad):
                call.callbacks[key] = backward
                call.emit(Marker.BEGIN_FUNCTION, (key, function.__name__, tensors))
            torch.set_grad_enabled(False)
    except InEager:
        return internals.apply_natively(function, *args)
    try:
        with _noting_native_code(function):
            if internals.has_setup_context(function):
                results = function.forward(*args)
                function.setup_context(context, args, results)
            else:
                results = function.forward(context, *args)
    finally:
        torch.set_grad_enabled(has_gradients)
    if not is_tracked:
        return results
    outputs, marks = results if isinstance(results, tuple) else (results,), context.take_marks()
    with internals.function_modes_aside():
        try:
            attached = call.emit(Marker.END_FUNCTION, (key, tensors, _tensors_among(outputs), *marks))
        except InEager:
            attached = functions.attach(backward, tensors, _tensors_among(outputs), marks)
    outputs = tuple([old if new is None else new for old, new in zip(outputs, attached, strict=True)])
    return outputs if isinstance(results, tuple) else outputs[0]


class NotDifferentiable(torch.autograd.Function):
    """What `once_differentiable` does to a backward's results."""

    @staticmethod
    def forward(ctx: Any, *gradients: Tensor | None) -> Any:
        return gradients

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        raise RuntimeError(
            "trying to differentiate twice a function that was marked with @once_differentiable"
        )


def _mark(call: Call, marker: Marker) -> None:
    try:
        with internals.function_modes_aside():
            call.emit(marker, ())
    except InEager:
        return


def checkpoint(call: Call) -> Iterator[None]:
    _mark(call, Marker.BEGIN_CHECKPOINT)
    yield
    _mark(call, Marker.END_CHECKPOINT)


def _reentrant_checkpoint(call: Call, function: Callable[..., Any], _: bool, *args: Any) -> Any:
    torch.utils.checkpoint.check_backward_validity(args)
    tracked = torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in args
    )
    with torch.set_grad_enabled(tracked):
        _mark(call, Marker.BEGIN_CHECKPOINT)
        results = function(*args)
        _mark(call, Marker.END_CHECKPOINT)
    return results


@handles(internals.COND)
def _cond(call: Call, _: Any, args: tuple[Any, ...], __: dict[str, Any]) -> Any:
    """A strict step has both branches in its plan. Any other reads the predicate, as eager does."""
    predicate, true_fn, false_fn, operands = args
    if call.paths.is_strict and internals.in_transform():
        why = "torch.cond cannot be compiled ahead of time under torch.func. Choose with torch.where"
        call.leave(Cause.here("autograd", why))
    if internals.is_batched(predicate):  # then eager runs both branches too
        with inside(call):
            return tree_map(partial(torch.where, predicate), true_fn(*operands), false_fn(*operands))
    if call.paths.is_strict and isinstance(predicate, (Tensor, trees.RunTimeNumber)):
        if (known := call.emit(Marker.BEGIN_COND, (predicate, trees.items_of(Tensor, operands)))) is None:
            return _both_branches(call, predicate, (true_fn, false_fn), operands)
        predicate = known
    with inside(call):
        return (true_fn if predicate else false_fn)(*operands)


def _both_branches(call: Call, predicate: Any, branches: tuple[Any, Any], operands: Any) -> Any:
    first: list[Tensor] = []
    second: list[Tensor] = []
    try:
        with inside(call):
            structure = trees.flatten(branches[0](*operands), first, floats=False)
        call.emit(Marker.OTHERWISE, (first,))
        with inside(call):
            if trees.flatten(branches[1](*operands), second, floats=False) != structure:
                raise RuntimeError("the branches of torch.cond must return the same structure")
    except Exception as error:
        call.failure = call.failure or error  # the log is left within a branch
        raise
    return trees.unflatten(structure, iter(call.emit(Marker.END_COND, (predicate, first, second))))
