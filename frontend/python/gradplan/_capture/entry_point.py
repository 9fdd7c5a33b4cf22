"""The entry point. It runs the code again where one run leaves a question open."""

import gc
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .call import ArgumentNames, Call
from .captured import Captured
from .failures import blame
from .locations import refuse
from .recorded_run import Request, Run
from .side_effects import SideEffect

_one_at_a_time = threading.Lock()  # since the patches are process-wide
_thread = threading.local()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Nearly all that a capture allocates lives until its end, so each collection would scan it in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _operations(captured: Captured) -> list[Any]:
    return [(node["op"], node["args"]) for node in captured.entry("")["nodes"]]


def _capture_with_caches(request: Request) -> Captured:
    """New dict entries and filled defaults are harmless if a second run adds none, and records the same."""
    first = Run(request)
    captured = first.capture()
    if not first.cache_entries:
        return captured
    second = Run(request)
    again = second.capture()
    if not second.cache_entries and _operations(again) == _operations(captured):
        return again
    for change in (*first.cache_entries, *second.cache_entries):
        change.set(change.old)
    raise SideEffect(first.cache_entries[0])


def _capture(request: Request) -> Captured:
    try:
        return _capture_with_caches(request)
    except SideEffect as effect:
        hunted = effect
    with suppress(SideEffect):
        Run(request).capture(hunted)
    return hunted.refuse()


def capture(
    fn: Callable[..., Any],
    call: Call,
    *,
    modules: Mapping[str, nn.Module],
    optimizers: Sequence[Optimizer] | Mapping[str, Optimizer] = (),
    signature: inspect.Signature | None = None,
    replace: Mapping[Callable[..., Any], Callable[..., Any]] | None = None,
    first_output: str | None = None,
    replicas: int | None = None,
) -> Captured:
    """Records `fn(*args, **kwargs)`. Raises CaptureError, InternalError or what `fn` raises. Changes nothing.

    modules: keys prefix the state names; "" adds no prefix.
    optimizers: likewise. Several in a list are told apart by their positions.
    signature: names the inputs (default: fn's own; pass that of `module.forward`).
    replace: the public keyword, {extension_function: pytorch_equivalent}.
    first_output: the name of the first tensor of the result ("loss"). Others are named by their dict
        key, or `output`, `output.1`...
    replicas: the public keyword. Without it, only the code's wrappers and calls exchange anything.
    """
    if getattr(_thread, "is_capturing", False):
        refuse(
            "usage",
            "a step cannot be compiled or called inside another",
            "Call its module or function instead",
        )
    if not isinstance(optimizers, Mapping):
        optimizers = {
            str(index) if len(optimizers) > 1 else "": each for index, each in enumerate(optimizers)
        }
    if signature is None:
        with suppress(TypeError, ValueError):
            signature = inspect.signature(fn)
    prefixed = {key and f"{key}.": each for key, each in optimizers.items()}
    request = Request(
        fn, call, modules, prefixed, ArgumentNames(signature), replace or {}, first_output, replicas
    )
    _thread.is_capturing = True
    try:
        with _one_at_a_time, _without_garbage_collection():
            return _capture(request)
    except Exception as error:
        blame(error)
    finally:
        _thread.is_capturing = False
