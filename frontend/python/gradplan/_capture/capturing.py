"""Runs the code under the recorder, and leaves everything as it was."""

import inspect
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _native
from .._errors import Error
from . import environment, internals, side_effects, trees
from .call import ArgumentNames, Call
from .captured import Captured
from .concluding import Conclusion
from .graph import type_of
from .guards import ArgumentGuard, Guard, ModeGuard, StateGuard
from .locations import collected_refusals, describe_origin, refuse
from .optimizers import OptimizerCapture
from .patching import Patches
from .recorder import Recorder, require_ordinary
from .side_effects import Verdict
from .sources import INPUT, Held, NumberCell, Outside, Setting
from .torch_functions import refuse_pointer
from .watcher import Change, Watcher

_one_at_a_time = threading.Lock()  # since the patches are process-wide
_thread = threading.local()


@dataclass(frozen=True)
class _Request:
    function: Callable[..., Any]
    call: Call
    modules: Mapping[str, nn.Module]
    optimizers: Mapping[str, Optimizer]  # by the prefix of their state
    argument_names: ArgumentNames
    replacements: Mapping[Any, Callable[..., Any]]
    first_output: str | None


class _SideEffect(Exception):
    """A run changed this, at a line that is not known yet."""

    def __init__(self, name: str, refuse_at: Callable[..., NoReturn]) -> None:
        self.name, self.refuse_at = name, refuse_at


def _leaf(index: int, call: Call) -> Any:
    return call.leaves[index]


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """It would keep stand-ins, or offer casts made before the capture."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(was_enabled)


class _Run:
    """One run of the code."""

    def __init__(self, request: _Request) -> None:
        self._request = request
        self._patches = Patches()
        self._named: dict[int, tuple[Tensor, str, str]] = {}
        self._persistent: list[Tensor] = []
        for prefix, module in request.modules.items():
            self._name_tensors(prefix, module)
        tensors = chain((each for each, _, _ in self._named.values()), request.call.leaves)
        devices = [each.device for each in tensors if isinstance(each, Tensor) and each.device.type == "cuda"]
        replacements = {
            key: new for old, new in request.replacements.items() for key in internals.keys_for(old)
        }
        self._recorder = Recorder(
            devices[0] if devices else torch.device("cpu"), _native.operators(), self._identify, replacements
        )
        self._outside: list[tuple[Tensor, Outside]] = []
        self.cache_entries: list[Change] = []

    def _name_tensors(self, prefix: str, module: nn.Module) -> None:
        for name, parameter in module.named_parameters(prefix):
            self._named.setdefault(id(parameter), (parameter, name, "parameter"))
            self._persistent.append(parameter)
        for name, buffer in module.named_buffers(prefix):
            self._named.setdefault(id(buffer), (buffer, name, "buffer"))
        self._persistent += chain.from_iterable(map(internals.persistent_buffers, module.modules()))

    def _identify(self, tensor: Tensor) -> tuple[Held, str, str]:
        held, name = self._watcher.held(tensor, f"tensor.{len(self._watcher.tensors)}")
        if id(tensor) in self._named:
            return held, *self._named[id(tensor)][1:]
        return (
            held,
            name,
            "parameter" if isinstance(tensor, nn.Parameter) or tensor.requires_grad else "buffer",
        )

    def _stand_ins(self) -> list[Any]:
        recorder, request = self._recorder, self._request
        for path, end in trees.walk(request.call.structure):
            if isinstance(end, trees.Constant):
                if isinstance(end.value, np.ndarray):
                    refuse(
                        f"'{request.argument_names[path]}' is a NumPy array", "Pass torch.from_numpy of it"
                    )
                self._watcher.watch(end.value, request.argument_names[path])
        stand_ins: list[Any] = []
        for index, path in enumerate(trees.leaf_paths(request.call.structure)):
            name, example, fetch = (
                request.argument_names[path],
                request.call.leaves[index],
                partial(_leaf, index),
            )
            if isinstance(example, Tensor):
                require_ordinary(example, name)
                source = recorder.sources.add(
                    name, INPUT, type_of(example), fetch, active=example.requires_grad
                )
                outside = recorder.admit(example, source)
                stand_ins.append(recorder.wrap(outside.record))
                recorder.outside[id(stand_ins[-1])] = outside
            else:
                source = recorder.sources.add_setting(
                    name, INPUT, NumberCell(torch.float64), Setting(fetch, example)
                )
                stand_ins.append(recorder.new_number(source.value))
        return stand_ins

    def _prepare(self) -> None:
        request, recorder, patches = self._request, self._recorder, self._patches
        # Replacements come first, so that no patch of ours hides what they replace.
        environment.patch_replacements(patches, request.replacements)
        environment.patch_environment(patches, recorder)
        watcher = self._watcher = Watcher(patches)
        for prefix, module in request.modules.items():
            watcher.watch(module, prefix)
        watcher.watch(request.function, "")
        if threading.active_count() == 1:  # or another thread's draws would be taken for the step's
            watcher.watch_generator(random.random.__wrapped__.__self__, "Python's random generator")  # type: ignore[attr-defined]
            watcher.watch_generator(np.random.get_state.__self__, "NumPy's random generator")  # type: ignore[attr-defined]
        self._arguments = self._stand_ins()
        for tensor in self._persistent:
            recorder.record_of(tensor)
        self._optimizers = [
            OptimizerCapture(recorder, optimizer, prefix, lambda tensor: self._identify(tensor)[1])
            for prefix, optimizer in request.optimizers.items()
        ]
        for each in self._optimizers:
            each.install(patches)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._patches.applies() and not any(
            o.is_running and o.optimizer is optimizer for o in self._optimizers
        ):
            refuse(
                f"this steps a {type(optimizer).__name__} that the compiler was not given",
                "List it in `optimizers`, and call it as optimizer.step()",
            )

    def _has_changed(self, name: str) -> bool:
        with self._recorder.suspended():
            return any(each.name == name for each in chain(self._watcher.draws(), self._watcher.changes()))

    def _execute(self, hunting: _SideEffect | None) -> Any:
        args, kwargs = self._request.call.with_leaves(self._arguments)
        tracing: AbstractContextManager[None] = nullcontext()
        if hunting is not None:
            tracing = side_effects.stopping_when(partial(self._has_changed, hunting.name), hunting.refuse_at)
        with ExitStack() as stack:
            stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            with _without_autocast_cache(), self._recorder.interception.start(), tracing:
                return self._request.function(*args, **kwargs)

    def _conclude(self, result: Any) -> Conclusion:
        recorder, watcher = self._recorder, self._watcher
        recorder.scalars.require_none_pending()
        for draw in watcher.draws():
            what = draw.name if draw.name.endswith(" generator") else f"the random generator '{draw.name}'"
            raise _SideEffect(draw.name, partial(environment.refuse_host_random, what))
        changes = [(change, side_effects.judge(change)) for change in watcher.changes()]
        for change, verdict in changes:
            if verdict is Verdict.REFUSED:
                raise _SideEffect(change.name, partial(side_effects.refuse_change, change.name))

        conclusion = Conclusion(recorder)
        conclusion.add_result(result, self._request.first_output)
        conclusion.add_gradients()
        arguments = {id(each): each for each in self._arguments}
        conclusion.add_writes(
            [(arguments.get(key, each.example), each) for key, each in recorder.outside.items()]
        )
        for optimizer in self._optimizers:
            conclusion.add_optimizer(optimizer)
        mentions = Counter(map(id, watcher.values_before()))
        for change, verdict in changes:
            if verdict is Verdict.TENSORS:
                conclusion.add_assignment(change, lambda tensor: mentions[id(tensor)] <= 1)
            elif verdict is Verdict.FLAG:
                conclusion.add_flag(change)
            else:
                self.cache_entries.append(change)
        return conclusion

    def _restore(self) -> None:
        try:
            if hasattr(self, "_watcher"):
                for change in [*self._watcher.draws(), *self._watcher.changes()]:
                    change.undo()
                for change in self.cache_entries:
                    assert change.put is not None
                    change.put(change.new)
        finally:
            self._patches.undo()

    def capture(self, hunting: _SideEffect | None = None) -> Captured:
        recorder, request = self._recorder, self._request
        try:
            with recorder.suspended():
                self._prepare()
            with collected_refusals() as refusals:
                try:
                    result = self._execute(hunting)
                except Exception as error:
                    if refusals:
                        raise refusals[0] from None
                    _refuse_failure(error)
                if refusals:
                    raise refusals[0]
            with recorder.suspended():
                conclusion = self._conclude(result)
        finally:
            self._restore()
            recorder.close()
        guards: list[Guard] = [
            ArgumentGuard(request.call, request.argument_names, recorder.memory.depends_on_strides),
            ModeGuard(),
            StateGuard(self._watcher),
        ]
        return conclusion.captured(
            request.call, guards, [recorder.outside[id(t)].source for t in self._persistent]
        )


def _refuse_failure(error: Exception) -> NoReturn:
    if isinstance(error, Error):
        raise error
    where = describe_origin(error)
    try:
        if internals.NO_DATA in str(error):
            refuse_pointer(where)
        refuse(
            f"{type(error).__name__}: {str(error).strip().rstrip('.')}",
            "If the code runs eagerly on these inputs, write this line with other operators",
            where,
        )
    except Error as refusal:
        raise refusal from error


def _capture(request: _Request) -> Captured:
    try:
        first = _Run(request)
        captured = first.capture()
        if first.cache_entries:
            second = _Run(request)
            again = second.capture()
            if second.cache_entries or _operations(again) != _operations(captured):
                for change in (*first.cache_entries, *second.cache_entries):
                    change.forget()
                name = first.cache_entries[0].name
                raise _SideEffect(name, partial(side_effects.refuse_change, name))
            return again
        return captured
    except _SideEffect as effect:
        hunted = effect
    try:
        _Run(request).capture(hunted)
    except _SideEffect:
        pass
    hunted.refuse_at()


def _operations(captured: Captured) -> list[Any]:
    return [(node["op"], node["args"]) for node in captured.entry("")["nodes"]]


def capture(
    fn: Callable[..., Any],
    call: Call,
    *,
    modules: Mapping[str, nn.Module],
    optimizers: Sequence[Optimizer] | Mapping[str, Optimizer] = (),
    signature: inspect.Signature | None = None,
    replace: Mapping[Callable[..., Any], Callable[..., Any]] | None = None,
    first_output: str | None = None,
) -> Captured:
    """Records `fn(*args, **kwargs)`. Raises CaptureError. Changes nothing.

    modules: keys prefix the state names; "" adds no prefix.
    optimizers: likewise. Several in a list are told apart by their positions.
    signature: names the inputs (default: fn's own; pass that of `module.forward`).
    replace: the public keyword, {extension_function: pytorch_equivalent}.
    first_output: the name of the first tensor of the result ("loss"). Others are named by their dict
        key, or `output`, `output.1`...
    """
    if getattr(_thread, "is_capturing", False):
        refuse("a step cannot be compiled or called inside another", "Call its module or function instead")
    if not isinstance(optimizers, Mapping):
        optimizers = {
            str(index) if len(optimizers) > 1 else "": each for index, each in enumerate(optimizers)
        }
    if signature is None:
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):
            signature = None
    prefixed = {key and f"{key}.": each for key, each in optimizers.items()}
    request = _Request(fn, call, modules, prefixed, ArgumentNames(signature), replace or {}, first_output)
    _thread.is_capturing = True
    try:
        with _one_at_a_time:
            return _capture(request)
    finally:
        _thread.is_capturing = False
