"""One call of a step, from its beginning to its end."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from .._caller import find_caller
from .._capture.base import internals
from .._capture.base.patching import SharedContext
from .._errors import Error
from . import accumulators, patches
from .call import Call, thread
from .interception import OPERATOR_MODE, Interception
from .paths import Paths
from .symbols import Symbol
from .tree import Cause

_WITHOUT_DYNAMO = SharedContext(lambda: torch.compiler.set_stance("force_eager"))
_TRANSFORMED = "a plan cannot be called under torch.func or forward_ad. Compile the code that applies them"
_has_gpu = cache(torch.cuda.is_available)


class intercepted:
    """The step's Python runs within."""

    def __init__(self, call: Call) -> None:
        self._call, self._interception, paths = call, Interception(call), call.paths
        self._contexts: list[Any] = [_WITHOUT_DYNAMO, patches.EACH_CALL]
        if paths.is_strict and not _has_gpu():
            self._contexts.append(patches.WITHOUT_GPU)
        if paths.options.replace:
            paths.replacing = paths.replacing or patches.replacing(paths.options.replace)
            self._contexts.append(paths.replacing)

    def __enter__(self) -> None:
        call = self._call
        patches.install()
        accumulators.refresh()
        call.new_symbol = Symbol.of
        if call.node.leaves is not None:
            call.leave_quietly(call.node.leaves)
        elif internals.operator_mode_count() and call.paths.may_run_eagerly:
            call.leave_quietly(Cause(find_caller(), OPERATOR_MODE, "usage"))
        elif internals.in_transform() or internals.in_forward_mode():
            call.leave_quietly(Cause(find_caller(), _TRANSFORMED, "autograd"))
        for each in self._contexts:
            each.__enter__()
        self._interception.start()
        call.is_running_python = not call.is_eager
        if not call.node.edges or (call.rehearsal is not None and call.rehearsal.is_first):
            call.start_watch()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        call = self._call
        call.stop_watch()
        call.is_running_python = False
        self._interception.stop()
        for each in reversed(self._contexts):
            each.__exit__(None, None, None)
        if isinstance(error, RuntimeError) and internals.NO_DATA in str(error) and call.paths.is_strict:
            raise Cause.address(error).error() from error


def close(call: Call) -> None:
    """Cuts the cycles that would keep the call's tensors alive."""
    call.close()
    if call.mode is not None:
        call.mode.close()
    call.has_ended = True


def run(
    paths: Paths,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    prepare_undo: Callable[[], list[Callable[[], None]]] = list,
) -> Any:
    """`prepare_undo` gives what takes back Python's own effects, if the call fails."""
    if thread.call is not None or thread.is_plain:  # it is a part of another step
        return paths.program.function(*args, **kwargs)
    with paths.lock, paths.arena:
        start, call = time.perf_counter(), Call(paths, args, kwargs)
        call.undo = prepare_undo()
        try:
            call.replicas.start()
            try:
                with intercepted(call):
                    result = paths.program.function(*args, **kwargs)
            except BaseException as error:
                _finish_after(call, error)
                raise
            call.finish(result)
            return call.replicas.conclude(result, call.plan)
        except BaseException as error:
            call.votes.give_up(error)
            call.abandon(error)
            raise
        finally:
            close(call)
            paths.count_call(call.cause)
            if call.cause is None and not call.compile_seconds:
                paths.tally.timed_calls += 1
                paths.tally.python_seconds += time.perf_counter() - start - call.waiting_seconds
            call.votes.allow_interrupts()


def _finish_after(call: Call, error: BaseException) -> None:
    """As in eager, what came before an exception has happened. In a strict step, a call is all or nothing."""
    if call.failure is not None and call.failure is not error:
        raise call.failure
    if call.failure is not None or call.paths.is_strict or isinstance(error, Error):
        return
    paths, node = call.paths, call.node
    if not call.votes.allows_finishing_after(error) or node.parent is None:
        return
    is_small = paths.is_small(node.eager_bytes, call.argument_bytes())
    if paths.may_run_eagerly and is_small:
        call.leave_quietly(Cause(str(node.line), f"{type(error).__name__} is raised after this", "usage"))
    call.finish(None)
    if call.is_eager:
        call.votes.end_in_eager(0)
