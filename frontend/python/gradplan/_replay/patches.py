"""Takes over what a step may call and no PyTorch mode sees. On other threads each is the original.

A change to a class is slow, so those are made once. The functions of modules are changed for each call only,
since torch.compile knows some by their identity.
"""

import importlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._capture.base import internals
from .._capture.base.locations import here, is_model_code
from .._capture.base.patching import Patches
from .._capture.base.stock_optimizers import STOCK
from .._capture.eager import chaining
from .._capture.log.proxies import Proxy
from . import autograd, distributed, functions, optimizers, sparse_adam
from .call import Call, thread
from .matcher import InEager
from .tree import Cause
from .watching import SUBCLASS

_TENSOR_TYPES = ("Float", "Double", "BFloat16", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
Original = Callable[..., Any]


def _patch(patches: Patches, owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """The handler takes the call and the original first."""

    def replacement(original: Original, *args: Any, **kwargs: Any) -> Any:
        if (call := thread.call) is None or call.is_passive:
            return original(*args, **kwargs)
        return handler(call, original, *args, **kwargs)

    patches.function(owner, name, replacement)


def _outside_the_step(call: Call, original: Original, *args: Any, **kwargs: Any) -> Any:
    with call.mode.suspended():
        return original(*args, **kwargs)


def _import(call: Call, original: Original, *args: Any) -> Any:
    with call.mode.suspended(), torch.enable_grad():
        return original(*args)


# Autograd


class _Engine:
    """`torch.autograd.backward` is no torch function, but calls the engine under whatever name it has."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def queue_callback(self, callback: Callable[[], Any]) -> None:
        if (call := thread.call) is None or internals.is_in_backward_pass():
            self._engine.queue_callback(callback)
        else:
            call.after_pass.append(callback)

    def run_backward(self, *args: Any, accumulate_grad: bool = False, **kwargs: Any) -> Any:
        if accumulate_grad and (call := thread.call) is not None and not call.is_passive:
            try:
                with internals.function_modes_aside():
                    return self._log(call, *args, **kwargs)
            except InEager:
                pass
        run = partial(self._engine.run_backward, *args, accumulate_grad=accumulate_grad, **kwargs)
        is_real = thread.call is None or thread.call.is_passive
        with chaining.capturing((args[4] if len(args) > 4 else kwargs.get("inputs", ())) if is_real else ()):
            return thread.call.replicas.backward(args[0], run) if accumulate_grad and thread.call else run()

    @staticmethod
    def _log(
        call: Call,
        tensors: Sequence[Tensor],
        grad_tensors: Sequence[Tensor | None],
        keep_graph: bool,
        create_graph: bool,
        inputs: Sequence[Tensor] = (),
        **_: Any,
    ) -> None:
        autograd.backward(call, tensors, grad_tensors, inputs, keep_graph, create_graph)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if (call := thread.call) is None or call.is_passive:
        return internals.apply_natively(function, *args, **kwargs)
    return functions.apply(call, function, *args, **kwargs)


def _patch_bound_apply(patches: Patches) -> None:
    """A native `apply` that was bound earlier cannot be replaced, so the `forward` that it calls is."""

    def forward(function: Any, has_gradients: bool, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(has_gradients):
            return _apply(function, *args[0 if internals.has_setup_context(function) else 1 :], **kwargs)

    def get_attribute(call: Call, original: Original, function: Any, name: str) -> Any:
        if name == "forward" and call.native_apply is not None:
            has_gradients, call.native_apply = call.native_apply, None
            return partial(forward, function, has_gradients)
        if (
            name == internals.CONTEXT_CLASS
            and sys._getframe(3).f_code is not internals.apply_natively.__code__
        ):
            call.native_apply = None if internals.in_transform() else torch.is_grad_enabled()
        return original(function, name)

    _patch(patches, type(torch.autograd.Function), "__getattribute__", get_attribute)


def _variable(
    _: Call, __: Any, cls: type, data: Tensor | None = None, requires_grad: bool = False, **___: Any
) -> Tensor:
    return torch.empty(0) if data is None else data.detach().requires_grad_(requires_grad)


# Subclasses


def _as_subclass(call: Call, original: Original, tensor: Tensor, cls: type) -> Any:
    """It is no torch function, and fails under an operator mode."""
    if cls is Tensor and type(tensor) in (Tensor, Proxy):
        return tensor.view_as(tensor)
    with internals.function_modes_aside():
        call.leave_quietly(Cause.here("dtype", SUBCLASS))
    call.mode.stop_listening()
    return original(tensor, cls)


# Devices and other compilers


def _run_on_one_device(
    _: Call, __: Any, wrapper: nn.DataParallel[nn.Module], *args: Any, **kwargs: Any
) -> Any:
    if len(wrapper.device_ids) > 1:
        warnings.warn_explicit(
            f"this DataParallel over {len(wrapper.device_ids)} devices now runs on one. To use them all, "
            f"start a process for each: torchrun --nproc-per-node={len(wrapper.device_ids)} SCRIPT, "
            f"with replicas={len(wrapper.device_ids)}",
            UserWarning,
            *here(),
            registry=_WARNED,
        )
    if wrapper.device_ids:
        args, kwargs = torch.utils._pytree.tree_map_only(
            Tensor, lambda x: x.to(wrapper.src_device_obj), (args, kwargs)
        )
    return wrapper.module(*args, **kwargs)


_WARNED: dict[Any, Any] = {}


def _call_script(_: Call, original: Original, function: Any, *args: Any, **kwargs: Any) -> Any:
    if (source := internals.python_source_of(function)) is not None:
        return source(*args, **kwargs)
    # Optimized, it would fuse operators and give them a backward of its own, which no mode sees.
    internals.forget_optimizations(function)
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return original(function, *args, **kwargs)


def _is_compiling(_: Call, original: Callable[[], bool]) -> bool:
    """Libraries ask before they branch on data. PyTorch itself means its own compiler."""
    return is_model_code(sys._getframe(3).f_code.co_filename) or original()


def _is_dynamo_compiling(original: Callable[[], bool]) -> bool:
    """Told so, `torch.cond` calls its operator at once, under whatever name it was imported."""
    return (thread.call is not None and sys._getframe(2).f_code is torch.cond.__code__) or original()


class _ProfilerRange(torch.autograd.profiler.record_function):
    """That around an optimizer's step is slow under a mode, and of no use without a profiler."""

    def __enter__(self) -> Any:
        if sys._getframe(1).f_code is internals.HOOKED_STEP and not internals.is_profiling():
            self.run_callbacks_on_exit = False
            return self
        return super().__enter__()  # type: ignore[no-untyped-call]


def _is_on_simplex(_: Call, __: Any, constraint: Any, value: Tensor) -> Tensor:
    """PyTorch's tolerance suits its own order of summation. A plan's sums may round more."""
    rounding = value.size(-1) * torch.finfo(torch.promote_types(value.dtype, torch.float32)).eps / 2
    return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-6 + rounding)


@cache
def install() -> None:
    # Meta kernels would import it within a call, when it would take our patches for PyTorch's own functions.
    importlib.import_module("torch._dynamo")
    patches = Patches()
    patches.attribute(*internals.AUTOGRAD_ENGINE, _Engine(getattr(*internals.AUTOGRAD_ENGINE)))
    patches.attribute(*internals.FUNCTION_APPLY, classmethod(_apply))
    if internals.IS_APPLY_NATIVE:
        _patch_bound_apply(patches)
    replacements: list[tuple[Any, str, Any]] = [
        (type(torch.autograd.Variable), "__call__", _variable),
        (*internals.MODULE_BACKWARD_HOOK, autograd.hook_module),
        (Tensor, "as_subclass", _as_subclass),
        (nn.Module, "zero_grad", optimizers.zero_grad),
        (Optimizer, "zero_grad", optimizers.zero_grad),
        (*internals.SCALER_STEP, optimizers.step_unless_overflowed),
        (*internals.SCALER_START, _outside_the_step),
        (torch.utils.data.DataLoader, "__iter__", _outside_the_step),
        (*internals.LOADER_NEXT, _outside_the_step),
        (nn.DataParallel, "forward", _run_on_one_device),
        (nn.RNNBase, "flatten_parameters", lambda *_: None),  # it moves weights about for cuDNN
        (torch.jit.ScriptFunction, "__call__", _call_script),
        (internals.SCRIPT_METHOD, "__call__", _call_script),
        (type(torch.distributions.constraints.simplex), "check", _is_on_simplex),
    ]
    for each in replacements:
        _patch(patches, *each)
    distributed.install(patches)
    for cell in {id(cell): cell for cell in map(internals.step_cell, STOCK)}.values():
        own = cell.cell_contents
        cell.cell_contents = partial(optimizers.step, own)
    cell = internals.step_cell(torch.optim.SparseAdam)
    cell.cell_contents = partial(sparse_adam.step, cell.cell_contents)
    patches.__enter__()


EACH_CALL = Patches()
for _place in internals.CHECKPOINT_GENERATORS:
    _patch(EACH_CALL, *_place, lambda call, *_, **__: functions.checkpoint(call))
_patch(EACH_CALL, *internals.ONCE_DIFFERENTIABLE_ERROR, lambda *_: functions.NotDifferentiable.apply)
_patch(EACH_CALL, vars(importlib)["_bootstrap"], "_find_and_load", _import)
EACH_CALL.attribute(torch.autograd.profiler, "record_function", _ProfilerRange)
_patch(EACH_CALL, torch.compiler, "is_compiling", _is_compiling)
EACH_CALL.function(torch.compiler, "is_dynamo_compiling", _is_dynamo_compiling)

WITHOUT_GPU = Patches()
"""In a strict step, every device means the plan's."""
_patch(WITHOUT_GPU, torch.cuda, "synchronize", lambda *_, **__: None)
_patch(WITHOUT_GPU, torch.cuda, "current_device", lambda *_: 0)
for _name in _TENSOR_TYPES:
    WITHOUT_GPU.attribute(torch.cuda, f"{_name}Tensor", getattr(torch, f"{_name}Tensor"))


def replacing(replace: Mapping[Any, Callable[..., Any]]) -> Patches:
    """For the functions of `replace=` that come to no mode. They are replaced under every name."""
    patches = Patches()
    for old in replace:
        owner = getattr(old, "__self__", old)
        if not (isinstance(owner, type) and issubclass(owner, torch.autograd.Function)):
            patches.everywhere(old, _Replaced((old, replace[old])), spare=replace)
    return patches


class _Replaced:
    def __init__(self, pair: tuple[Any, Any]) -> None:
        self._pair = pair  # a tuple, since `everywhere` would replace an attribute too

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._pair[thread.call is not None](*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pair[0], name)
