"""Runs the code once under the recorder, and leaves everything as it was."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _native
from .._errors import Error
from . import environment, grad_scaler, host_random, internals, side_effects, trees
from .call import ArgumentNames, Call
from .captured import Captured
from .captured_builder import CapturedBuilder
from .failures import is_our_bug, refuse_if_data_was_needed
from .graph import DTYPE_NAMES, type_of
from .guards import ArgumentGuard, Guard, ModeGuard, StateGuard
from .locations import collected_refusals, describe_origin, refuse
from .modes import Modes
from .optimizers import OptimizerCapture, require_an_update
from .patching import Patches
from .recorder import Recorder, require_ordinary
from .side_effects import SideEffect, Verdict
from .snapshots import Change
from .sources import INPUT, Held, NumberCell, Setting
from .torch_functions import refuse_pointer
from .watcher import Watcher


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    call: Call
    modules: Mapping[str, nn.Module]
    optimizers: Mapping[str, Optimizer]  # by the prefix of their state
    argument_names: ArgumentNames
    replacements: Mapping[Any, Callable[..., Any]]
    first_output: str | None
    replicas: int | None


def _leaf(index: int, call: Call) -> Any:
    return call.leaves[index]


def _pass_on(error: Exception) -> NoReturn:
    """The user's own exceptions arrive as themselves."""
    if not isinstance(error, Error) and internals.NO_DATA in str(error):
        refuse_pointer(describe_origin(error))
    refuse_if_data_was_needed(error)
    if not isinstance(error, Error) and not is_our_bug(error):
        error.add_note("gradplan was running this code on tensors without data, to compile it.")
    raise error


def _require_unchanged(argument: Any, old: Call) -> None:
    """The code gets a copy, so a change to an object such as a cache would be lost."""
    new = Call([argument], {})
    if new.structure != old.structure or not all(map(is_, new.leaves, old.leaves)):
        refuse(
            "side_effect",
            f"the step changes the {type(argument).__name__} among its arguments",
            "Return a new one, or write to its tensors in place",
        )


class Run:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._named: dict[int, tuple[str, str]] = {}  # the name and the role of each tensor of the modules
        self._persistent: list[Tensor] = []
        for prefix, module in request.modules.items():
            self._name_tensors(prefix, module)
        tensors = chain(self._persistent, request.call.leaves)
        gpus = (each.device for each in tensors if isinstance(each, Tensor) and each.is_cuda)
        replacements = {k: new for old, new in request.replacements.items() for k in internals.keys_for(old)}
        self._recorder = Recorder(
            next(gpus, torch.device("cpu")),
            _native.operators(),
            self._identify,
            replacements,
            request.replicas,
            request.modules.values(),
        )
        self._patches = Patches()
        self._watcher = Watcher(self._patches)
        self._optimizers: list[OptimizerCapture] = []
        self._scalers: list[grad_scaler.ScalerCapture] = []
        self.cache_entries: list[Change] = []
        """The changes that stay."""

    def _name_tensors(self, prefix: str, module: nn.Module) -> None:
        for name, parameter in module.named_parameters(prefix):
            self._named.setdefault(id(parameter), (name, "parameter"))
        for name, buffer in module.named_buffers(prefix):
            self._named.setdefault(id(buffer), (name, "buffer"))
        tensors = chain(module.parameters(), *map(internals.persistent_buffers, module.modules()))
        self._persistent += [each for each in tensors if each.dtype in DTYPE_NAMES]

    def _identify(self, tensor: Tensor) -> tuple[Held, str, str]:
        held, name = self._watcher.held(tensor, f"tensor.{len(self._watcher.tensors)}")
        role = "parameter" if isinstance(tensor, nn.Parameter) or tensor.requires_grad else "buffer"
        return held, *self._named.get(id(tensor), (name, role))

    def _stand_in(self, index: int, name: str) -> Tensor:
        recorder, example, fetch = self._recorder, self._request.call.leaves[index], partial(_leaf, index)
        if not isinstance(example, Tensor):
            cell, setting = NumberCell(torch.float64), Setting(fetch, example)
            return recorder.new_number(recorder.sources.add_setting(name, INPUT, cell, setting).value)
        require_ordinary(example, name)
        source = recorder.sources.add(name, INPUT, type_of(example), fetch, active=example.requires_grad)
        return recorder.admit(example, source).tensor

    def _prepare(self) -> list[Tensor]:
        """Returns the stand-ins for the arguments."""
        request, recorder, patches, watcher = self._request, self._recorder, self._patches, self._watcher
        names, structure = request.argument_names, request.call.structure
        if threading.active_count() == 1:  # or another thread's draws would be taken for the step's
            for name, generator in host_random.GLOBAL_GENERATORS.items():
                watcher.watch(generator, name)
        # Replacements come first, so that no patch of ours hides what they replace.
        environment.patch_replacements(patches, request.replacements)
        environment.patch_environment(patches, recorder)
        self._scalers = grad_scaler.patch(patches, recorder, self._optimizers)
        watcher.start()
        for prefix, module in request.modules.items():
            watcher.watch(module, prefix)
        watcher.watch(request.function, "")
        for path, end in trees.walk(structure):
            if isinstance(end, trees.Constant):
                if isinstance(end.value, np.ndarray):
                    refuse("usage", f"'{names[path]}' is a NumPy array", "Pass torch.from_numpy of it")
                watcher.watch(end.value, names[path])

        stand_ins = [self._stand_in(i, names[path]) for i, path in enumerate(trees.leaf_paths(structure))]
        for tensor in self._persistent:
            recorder.record_of(tensor)
        for prefix, optimizer in request.optimizers.items():
            self._optimizers.append(
                OptimizerCapture(recorder, optimizer, prefix, lambda t: self._identify(t)[1])
            )
            self._optimizers[-1].install(patches)
        return stand_ins

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        is_expected = any(each.is_running and each.optimizer is optimizer for each in self._optimizers)
        if self._patches.applies() and not is_expected:
            refuse(
                "usage",
                f"this steps a {type(optimizer).__name__} that the compiler was not given",
                "List it in `optimizers`, and call it as optimizer.step()",
            )

    def _has_changed(self, name: str) -> bool:
        with self._recorder.suspended():
            return any(each.name == name for each in self._watcher.changes())

    def _execute(self, stand_ins: list[Tensor], hunted: SideEffect | None) -> Any:
        registered: list[Any] = []
        with self._recorder.interception.start():  # the classes' own code builds them
            args, kwargs = self._request.call.with_leaves(stand_ins, registered)
        before = [Call([each], {}) for each in registered]
        hunt: AbstractContextManager[None] = nullcontext()
        if hunted is not None:
            hunt = side_effects.stopping_when(partial(self._has_changed, hunted.name), hunted.refuse)
        with ExitStack() as stack, collected_refusals() as refusals:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(environment.plain_execution())
            try:
                with self._recorder.interception.start(), hunt:
                    result = self._request.function(*args, **kwargs)
            except Exception as error:
                if not refusals:
                    _pass_on(error)
            if refusals:
                raise refusals[0]
        for argument, old in zip(registered, before, strict=True):
            _require_unchanged(argument, old)
        return result

    def _gather_results(self, result: Any) -> CapturedBuilder:
        self._recorder.scalars.require_none_pending()
        changes = [(change, side_effects.judge(change)) for change in self._watcher.changes()]
        for change, verdict in changes:
            if verdict is Verdict.REFUSED:
                raise SideEffect(change)
        builder = CapturedBuilder(self._recorder, result, self._request.first_output)
        for optimizer in self._optimizers:
            builder.add_optimizer(optimizer)
        require_an_update(self._recorder, self._optimizers)
        for scaler in self._scalers:
            builder.add_scaler(scaler)
        holders = Counter(map(id, self._watcher.values_before()))
        for change, verdict in changes:
            if verdict is Verdict.REPEATED:
                builder.add_assignment(change, lambda tensor: holders[id(tensor)] <= 1)
            else:
                self.cache_entries.append(change)
        return builder

    def _restore(self) -> None:
        try:
            for change in list(self._watcher.changes()):
                change.undo()
            for change in self.cache_entries:
                change.set(change.new)
        finally:
            self._patches.undo()
            self._recorder.close()

    def capture(self, hunted: SideEffect | None = None) -> Captured:
        """Raises SideEffect for one that it cannot allow. Given that, it refuses at its line."""
        recorder, request = self._recorder, self._request
        try:
            with recorder.suspended():
                stand_ins = self._prepare()
            result = self._execute(stand_ins, hunted)
            with recorder.suspended():
                builder = self._gather_results(result)
        finally:
            self._restore()
        guards: list[Guard] = [
            ArgumentGuard(request.call, request.argument_names, recorder.memory.depends_on_strides),
            ModeGuard(),
            StateGuard(self._watcher),
        ]
        listed = [recorder.outside[id(tensor)].source for tensor in self._persistent]
        modes = Modes(self._watcher.modules(), (held for held, _ in self._watcher.tensors.values()))
        return builder.build(request.call, guards, listed, modes)
