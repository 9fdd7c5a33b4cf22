"""Runs in eager a step whose calls keep ending there, and compiles the outermost modules that it calls.

Each of those is a step in turn, so one whose own calls keep ending in eager leaves it to its children.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .._capture.base import internals
from .._capture.base.patching import Patches
from .._program import Program
from . import running
from .call import thread
from .paths import Paths

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class _Thread(threading.local):
    owner: Paths | None = None


_thread = _Thread()


def _is_worth_a_plan(module: nn.Module) -> bool:
    """One of PyTorch's own layers is a single call."""
    if isinstance(module, _WRAPPERS):
        return False
    return next(module.children(), None) is not None or not type(module).__module__.startswith("torch.")


def _call_module(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (owner := _thread.owner) is None or thread.call is not None:
        return original(module, *args, **kwargs)
    if (paths := owner.modules.get(module)) is None:
        if not _is_worth_a_plan(module):
            return original(module, *args, **kwargs)
        program = Program(original, {}, [], lambda *_: None)
        paths = owner.modules[module] = Paths(program, owner.options, is_strict=False, owner=owner)
    return run(paths, (module, *args), kwargs)


_MODULE_CALLS = Patches()
_MODULE_CALLS.function(*internals.MODULE_CALL, _call_module)


@internals.hidden_from_dynamo
def run(paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if thread.call is not None or thread.is_plain or (cause := paths.cause_to_use_modules()) is None:
        return running.run(paths, args, kwargs)
    outer, _thread.owner = _thread.owner, paths
    try:
        with _MODULE_CALLS:
            return paths.program.function(*args, **kwargs)
    finally:
        _thread.owner = outer
        paths.count_call(cause)
