"""Patches what the captured code may call and no PyTorch mode sees."""

import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from . import branches, cond, custom_functions, distributed, host_math, host_random, internals
from .locations import here, is_model_code, refuse
from .patching import Patches
from .recorder import Recorder

_TENSOR_TYPES = ("Float", "Double", "BFloat16", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")


def patch_environment(patches: Patches, recorder: Recorder) -> None:
    _patch_autograd(patches, recorder)
    _patch_devices(patches)
    _patch_training_loop(patches, recorder)
    _patch_compilers(patches)
    cond.patch(patches, recorder)
    distributed.patch(patches, recorder)
    host_random.patch(patches)
    host_math.patch(patches)
    # With momentum=None, batch norms call float() on their counter.
    patches.attribute(nn.modules.batchnorm, "float", lambda counter: 1.0 * counter.item())

    def import_plainly(find_and_load: Callable[..., Any], *args: Any) -> Any:
        """What a module does on its first import is no part of the step."""
        patches.undo()
        try:
            with recorder.suspended(), torch.enable_grad():
                return find_and_load(*args)
        finally:
            patches.redo()

    patches.function(vars(importlib)["_bootstrap"], "_find_and_load", import_plainly)


@contextmanager
def plain_execution() -> Iterator[None]:
    """Turns off PyTorch's own caches, threads and compilers, and restores the grad mode whatever happens."""
    with ExitStack() as stack:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        # This cache would keep stand-ins, or offer casts from before the capture.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        stack.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(False)
        # On a GPU, PyTorch's backward passes would run in a thread that the capture's patches leave alone.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def patch_replacements(patches: Patches, replacements: Mapping[Any, Callable[..., Any]]) -> None:
    for old, new in replacements.items():
        if not _is_function_class(getattr(old, "__self__", old)):
            patches.everywhere(old, new, spare=replacements)


def _is_function_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


def _enter_saved_tensors_hooks(_: Any, hooks: Any) -> None:
    if not isinstance(hooks, torch.autograd.graph.save_on_cpu):
        refuse(
            "autograd",
            "hooks on saved tensors cannot run inside a plan",
            "Remove them; memory_budget bounds the memory",
        )


def _patch_bound_apply(patches: Patches, apply: Callable[..., Any]) -> None:
    """A native `apply` that was bound earlier cannot be replaced, so the `forward` that it calls is."""
    entered: list[bool] = []  # the grad mode, once `apply` has begun

    def forward(function: Any, grad_enabled: bool, *args: Any, **kwargs: Any) -> Any:
        if any(map(internals.is_transformed, args)):
            return function.forward(*args, **kwargs)
        with torch.set_grad_enabled(grad_enabled):
            return apply(function, *args[0 if internals.has_setup_context(function) else 1 :], **kwargs)

    def get_attribute(original: Callable[..., Any], function: Any, name: str) -> Any:
        if name == "forward" and entered:
            return partial(forward, function, entered.pop())
        if name == internals.CONTEXT_CLASS and not custom_functions.runs_natively(function):
            entered[:] = [torch.is_grad_enabled()]
        return original(function, name)

    patches.function(type(torch.autograd.Function), "__getattribute__", get_attribute)


class _Engine:
    """`torch.autograd.backward` is no torch function, but calls the engine under whatever name it has."""

    def __init__(self, engine: Any, patches: Patches, recorder: Recorder) -> None:
        self._engine, self._patches, self._recorder = engine, patches, recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, accumulate_grad: bool = False, **kwargs: Any) -> Any:
        if accumulate_grad and self._patches.applies():
            return self._accumulate(*args, **kwargs)
        return self._engine.run_backward(*args, accumulate_grad=accumulate_grad, **kwargs)

    def _accumulate(
        self,
        tensors: Sequence[Tensor],
        grad_tensors: Sequence[Tensor | None],
        keep_graph: bool,
        create_graph: bool,
        inputs: Sequence[Tensor] = (),
        **_: Any,
    ) -> None:
        with self._recorder.suspended():
            self._recorder.gradients.backward(tensors, grad_tensors, inputs or None, create_graph)


def _patch_autograd(patches: Patches, recorder: Recorder) -> None:
    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if not patches.applies():
            return internals.apply_natively(function, *args, **kwargs)
        recorder.functions.add(function)
        for key, equivalent in recorder.replacements.items():
            if getattr(key, "__self__", key) is function:
                return equivalent(*args, **kwargs)
        return custom_functions.apply(recorder, function, *args, **kwargs)

    def checkpoint(*_: Any, **__: Any) -> Iterator[None]:
        with recorder.graph.checkpoint():
            yield

    def variable(
        _: Any, cls: type, data: Tensor | None = None, requires_grad: bool = False, **__: Any
    ) -> Tensor:
        return torch.empty(0) if data is None else data.detach().requires_grad_(requires_grad)

    patches.attribute(
        *internals.AUTOGRAD_ENGINE, _Engine(getattr(*internals.AUTOGRAD_ENGINE), patches, recorder)
    )
    patches.attribute(*internals.FUNCTION_APPLY, classmethod(apply))
    if internals.IS_APPLY_NATIVE:
        _patch_bound_apply(patches, apply)
    for place in internals.CHECKPOINT_GENERATORS:
        patches.function(*place, checkpoint)
    patches.function(
        *internals.ONCE_DIFFERENTIABLE_ERROR,
        lambda *_: partial(custom_functions.not_differentiable, recorder),
    )
    hooks = torch.autograd.graph.saved_tensors_hooks
    patches.function(hooks, "__enter__", _enter_saved_tensors_hooks)
    patches.function(hooks, "__exit__", lambda *_: None)
    legacy = type(torch.autograd.Variable)
    patches.attribute(legacy, "__call__", type.__call__)
    patches.function(legacy, "__call__", variable)


def _run_on_one_device(_: Any, wrapper: nn.DataParallel[nn.Module], *args: Any, **kwargs: Any) -> Any:
    if len(wrapper.device_ids) > 1:
        warnings.warn_explicit(
            f"this DataParallel over {len(wrapper.device_ids)} devices now runs on one. To use them all, "
            f"start a process for each: torchrun --nproc-per-node={len(wrapper.device_ids)} SCRIPT, "
            f"with replicas={len(wrapper.device_ids)}",
            UserWarning,
            *here(),
        )
    return wrapper.module(*args, **kwargs)


def _patch_devices(patches: Patches) -> None:
    """Every device means the plan's."""
    patches.function(nn.DataParallel, "forward", _run_on_one_device)
    patches.function(torch.cuda, "synchronize", lambda *_, **__: None)
    patches.function(nn.RNNBase, "flatten_parameters", lambda *_: None)  # it moves weights about for cuDNN
    if not torch.cuda.is_available():
        patches.function(torch.cuda, "current_device", lambda _: 0)
        for name in _TENSOR_TYPES:
            patches.attribute(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))


def _call_script_function(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    return (internals.python_source_of(function) or partial(original, function))(*args, **kwargs)


def _is_compiling(original: Callable[[], bool]) -> bool:
    """Libraries ask before they branch on data. PyTorch itself means its own compiler."""
    return is_model_code(sys._getframe(2).f_code.co_filename) or original()


def _patch_compilers(patches: Patches) -> None:
    patches.function(torch.jit.ScriptFunction, "__call__", _call_script_function)
    patches.function(torch.compiler, "is_compiling", _is_compiling)


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def _refuse_scheduler(*_: Any, **__: Any) -> NoReturn:
    refuse(
        "optimizer",
        "a scheduler cannot step inside a plan",
        "Call scheduler.step() between the calls of the step",
    )


def _patch_training_loop(patches: Patches, recorder: Recorder) -> None:
    def zero_grad(original: Callable[..., None], owner: Any, set_to_none: bool = True) -> None:
        """The original looks at each gradient first, which would make the plan depend on having one."""
        if not set_to_none:
            return original(owner, set_to_none)
        groups = getattr(owner, "param_groups", None) or [{"params": owner.parameters()}]
        for group in groups:
            for parameter in group["params"]:
                parameter.grad = None
        return None

    patches.function(nn.Module, "zero_grad", zero_grad)
    patches.function(Optimizer, "zero_grad", zero_grad)
    patches.function(AveragedModel, "update_parameters", partial(branches.call_both_ways, recorder))
    for scheduler in _subclasses(LRScheduler):
        if "step" in vars(scheduler):
            patches.function(scheduler, "step", _refuse_scheduler)
