"""A step of one of PyTorch's own optimizers is one entry, which reads its hyperparameters at each call.

Its state is made at once, as zeros, so that the first step takes the same path as the others.
"""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._capture.base import internals, stock_optimizers
from .._capture.base.stock_optimizers import KERNEL_CHOICES, STOCK
from .._capture.base.traits import Ghost, Traits
from .._capture.base.trees import RunTimeNumber
from .._capture.graph.optimizer_state import count_step, entries_of, map_settings
from .._capture.log.entries import Marker, StateLayout
from .._execution.shards import first_zeros
from .autograd import found_gradient, set_gradients
from .call import Call, thread
from .keys import Opaque
from .matcher import InEager


@cache
def _layout(names: tuple[str, ...]) -> StateLayout:
    return StateLayout(names)


def stock_class(kind: Any) -> type[Optimizer] | None:
    """The one whose update it has, if it leaves that as it is."""
    stock = next((each for each in kind.__mro__ if each in STOCK), None)
    return stock if stock is not None and kind._init_group is stock._init_group else None


@lru_cache(maxsize=1024)
def _first_state(
    kind: Any, options: Any, dtype: torch.dtype, rank: int, default_dtype: torch.dtype
) -> dict[str, Tensor]:
    """What a first step makes for a parameter with two elements along each axis.

    The default dtype is in the cache's key because counters follow it.
    """
    with internals.plain_pytorch(), torch.no_grad():
        sample = torch.ones((2,) * rank, dtype=dtype, device="cpu")
        sample.grad = torch.ones_like(sample)
        optimizer = stock_optimizers.build(kind, [dict(options, params=[sample])], {})
        stock_optimizers.step(optimizer)
    return entries_of(optimizer.state.get(sample))


def switches_of(options: Mapping[str, Any]) -> Any:
    """Of a float, only whether it is zero decides what state there is."""

    def switch(value: Any) -> Any:
        if type(value) in (tuple, list):
            return tuple(map(switch, value))
        return 0.5 if type(value) is float and value else value

    return tuple((key, False if key in KERNEL_CHOICES else switch(value)) for key, value in options.items())


def _strides_of_state(shape: tuple[int, ...], parameter: Tensor) -> tuple[int, ...]:
    with internals.no_operator_modes():
        if shape != parameter.shape:
            return torch.empty(shape, device="meta").stride()
        if parameter.is_contiguous():  # spares `empty_like`, which is slow on this device
            return parameter.stride()
        return torch.empty_like(torch.empty_strided(shape, parameter.stride(), device="meta")).stride()


def first_state(kind: Any, options: Mapping[str, Any], switches: Any, parameter: Tensor) -> dict[str, Traits]:
    state = {}
    samples = _first_state(kind, switches, parameter.dtype, parameter.dim(), torch.get_default_dtype())
    for key, sample in samples.items():
        shape = tuple(
            own if size == 2 else 1 for size, own in zip(sample.shape, parameter.shape, strict=False)
        )
        is_counter = not shape and (key == "step" or parameter.dim() > 0)
        is_on_host = is_counter and not (options.get("fused") or options.get("capturable"))
        strides = _strides_of_state(shape, parameter)
        device = torch.device("cpu") if is_on_host else parameter.device
        state[key] = Traits(sample.dtype, torch.Size(shape), strides, device, False, 0)
    return state


def _bear(
    call: Call, optimizer: Optimizer, parameter: Tensor, state: Mapping[str, Traits]
) -> dict[str, Tensor]:
    with internals.no_operator_modes():
        if call.rehearsal is None:
            may_move = call.paths.options.may_move(parameter.device)
            tensors = {key: first_zeros(traits, may_move) for key, traits in state.items()}
        else:
            tensors = {
                key: internals.tensor_without_data(Ghost, *traits[:4]) for key, traits in state.items()
            }
    optimizer.state[parameter] = tensors
    call.born.append((optimizer, parameter))
    return tensors


def _options(call: Call, optimizer: Optimizer, number: int, keys: Any) -> dict[str, Any]:
    def as_float(_: Any, value: Any) -> float:
        if type(value) is float:
            return value
        if isinstance(value, RunTimeNumber):
            return value.example  # type: ignore[attr-defined,no-any-return]
        with internals.no_operator_modes():
            return float(call.read(value) if isinstance(value, Tensor) else value)

    group = optimizer.param_groups[number]
    return map_settings(number, {key: group[key] for key in keys if key in group}, as_float)


def _skips(call: Call, optimizer: Optimizer) -> Tensor | None:
    """A GradScaler tells a fused optimizer through its attributes."""
    return call.skips if call.skips is not None else getattr(optimizer, "found_inf", None)


def _are_tensors(entries: Mapping[str, Any]) -> bool:
    return all(isinstance(each, Tensor) for each in entries.values())


def _log_step(call: Call, kind: type[Optimizer], optimizer: Optimizer, born: list[Tensor]) -> bool:
    """Gives False, and logs nothing of the update, if the state is not as PyTorch makes it."""
    refs, groups = call.refs, []
    candidates = [
        [each for each in group["params"] if id(each) in refs or found_gradient(call, each) is not None]
        for group in optimizer.param_groups
    ]
    tensors = [each for group in candidates for each in group]
    have_gradients = iter(
        call.emit(Marker.FIND_GRADIENTS, (tensors, [found_gradient(call, x) for x in tensors]))
    )
    for number, group in enumerate(candidates):
        options = _options(call, optimizer, number, optimizer.defaults)
        if options.get("differentiable"):
            return False
        parameters, switches = [each for each in group if next(have_gradients)], None
        layouts, state, started, keeps_state = [], list[Tensor](), [], True
        for parameter in parameters:
            entries = optimizer.state.get(parameter) or {}
            if entries and not _are_tensors(entries) and not _are_tensors(entries := entries_of(entries)):
                return False
            started.append(1.0 if entries else 0.0)
            if not entries and keeps_state:
                switches = switches or switches_of(options)
                made = first_state(kind, options, switches, parameter)
                if keeps_state := bool(made):
                    entries = _bear(call, optimizer, parameter, made)
                    born.append(parameter)
            layouts.append(_layout(tuple(entries)))
            state += entries.values()
        groups.append((tuple(options), tuple(options.values()), parameters, layouts, state, started))
    call.emit(
        Marker.STEP,
        (optimizer, kind, groups, _skips(call, optimizer), getattr(optimizer, "grad_scale", None)),
    )
    return True


def step(original: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    """Stands for the `step` of each stock class, within its hooks."""
    call = thread.call
    if (
        call is None
        or (call.is_passive and call.skips is None)
        or (kind := stock_class(type(optimizer))) is None
    ):
        return original(optimizer, closure)
    with torch.enable_grad():
        loss = closure() if closure else None
    count, born = len(call.born), list[Tensor]()  # a call that goes on in eager forgets its own list
    try:
        with internals.function_modes_aside():
            if _log_step(call, kind, optimizer, born):
                if call.rehearsal is None:
                    count_step(optimizer)
                return loss
    except InEager:
        pass
    finally:
        if call.node.function is not Marker.STEP:
            call.unbear((optimizer, each) for each in born)
            del call.born[count:]
    if call.skips is None or not call.skips.item():
        original(optimizer, None)
    return loss


def own_step(call: Call, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    """Stands, in a symbolic run, for the `step` of any other optimizer."""
    with torch.enable_grad():
        results = [closure()] if closure else []
    with internals.function_modes_aside():
        tensors = [each for group in optimizer.param_groups for each in group["params"]]
        call.emit(Marker.FIND_GRADIENTS, (tensors, [found_gradient(call, each) for each in tensors]))
        groups = []
        for number, group in enumerate(optimizer.param_groups):
            options = _options(call, optimizer, number, group)
            values = tuple(x if isinstance(x, (float, tuple, list)) else Opaque(x) for x in options.values())
            groups.append((tuple(options), values, list(group["params"])))
        call.emit(Marker.OWN_STEP, (optimizer, groups, call.skips, results))
    return results[0] if results else None


def zero_grad(call: Call, original: Callable[..., None], owner: Any, set_to_none: bool = True) -> None:
    """The original looks at each gradient first, which would make the path depend on having one."""
    if not set_to_none:
        return original(owner, set_to_none)
    groups = owner.param_groups if isinstance(owner, Optimizer) else [{"params": owner.parameters()}]
    try:
        with internals.function_modes_aside():
            return set_gradients(call, [each for group in groups for each in group["params"]], None)
    except InEager:
        return original(owner)


def _is_one_entry(call: Call, optimizer: Optimizer) -> bool:
    """Whether skipping its update skips all that its `step` does."""
    own = vars(optimizer).get("step")
    if call.is_symbolic and type(optimizer) not in STOCK and isinstance(own, partial):
        return True
    is_wrapped = own is not None and not hasattr(own, "_wrapped_by_lr_sched")
    return type(optimizer) in STOCK and not is_wrapped and not internals.has_step_hooks(optimizer)


def step_unless_overflowed(
    call: Call,
    original: Callable[..., Any],
    scaler: Any,
    optimizer: Optimizer,
    state: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands for the part of GradScaler.step that would read its flags."""
    if not _is_one_entry(call, optimizer):
        return original(scaler, optimizer, state, *args, **kwargs)
    first, *others = state["found_inf_per_device"].values()
    call.skips = sum((each.to(first.device) for each in others), first)
    try:
        return optimizer.step(*args, **kwargs)
    finally:
        call.skips = None
