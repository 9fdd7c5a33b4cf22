"""Where dry runs take place: all that they change is put back at its end."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from .._capture.base import internals, trees
from .._capture.base.arguments import ArgumentNames, FlatArguments
from .._capture.base.locations import Line, collected_refusals, refuse
from .._capture.base.patching import Patches
from .._capture.base.reachable import Reachable
from .._capture.base.stock_optimizers import STOCK
from .._capture.base.traits import Ghost
from .._capture.graph.evaluating import evaluate
from .._capture.graph.nodes import CONSTANTS
from .._capture.graph.optimizer_state import Place, map_settings
from .._capture.log import proxies
from .._capture.log.entries import Marker
from .._capture.tracing.tracer import NO_COLLECTIONS, Tracer
from .._errors import Error, add_note
from .._replay import optimizers, running, symbols
from .._replay.call import Call, name_results, thread
from .._replay.keys import Opaque
from .._replay.paths import Paths
from .._replay.rehearsal import Rehearsal
from .._replay.symbols import Symbol
from . import generators, output
from .snapshot import Change, Snapshot

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class DryRun:
    call: Call
    rehearsal: Rehearsal
    leaves: list[Any]  # of the arguments, as the step got them
    result: Any
    changes: list[Change]  # since the stage began
    escaped: list[int]
    splits_scaling: bool  # it has only a part of the way from a GradScaler's `unscale_` to its `update`
    outside: dict[int, Tensor]  # by position
    keeps_constants: bool = False  # known once it has ended


def _checksum(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not (is_plain and tensor.is_cpu and tensor.itemsize in _SAME_SIZE and internals.has_memory(tensor)):
        return None
    with internals.no_operator_modes():
        kind = _SAME_SIZE[tensor.itemsize]
        return (
            None if tensor.is_nested or tensor.is_neg() else int(tensor.detach().view(kind).sum(dtype=kind))
        )


def _alias(tensor: Tensor) -> Tensor:
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        alias = (
            tensor.detach().requires_grad_(tensor.requires_grad) if tensor.is_leaf else tensor.view_as(tensor)
        )
    if tensor.is_leaf:
        alias.grad = tensor.grad
    vars(alias).update(vars(tensor))
    return alias


def _update_average(original: Callable[..., None], averaged: AveragedModel, model: Any) -> None:
    if (call := thread.call) is None or call.rehearsal is None:
        return original(averaged, model)
    call.rehearsal.differs_from_calls = True
    tensors = [x for each in (averaged, model) for x in (*each.parameters(), *each.buffers())]
    with internals.function_modes_aside():
        call.emit(Marker.AVERAGE, (Opaque(original), Opaque(averaged), Opaque(model), tensors))
    return None


def _own_step(optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (call := thread.call) is None or call.rehearsal is None:
        return original(*args, **kwargs)
    if internals.has_step_hooks(optimizer):
        refuse("optimizer", "the hooks of this optimizer cannot be compiled ahead of time", "Remove them")
    call.rehearsal.differs_from_calls = True
    return optimizers.own_step(call, optimizer, *args, **kwargs)


_AVERAGING = Patches()
_AVERAGING.function(AveragedModel, "update_parameters", _update_average)


class Stage:
    """In a symbolic one, floats and what `item()` gives are run-time numbers.

    If it is for a plan that runs with no Python, each tensor among the arguments is a tensor of its own.
    """

    def __init__(
        self,
        paths: Paths,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_symbolic: bool,
        is_pure: bool,
        is_first: bool,
    ) -> None:
        self._is_first = is_first
        self.paths, self._args, self._kwargs = paths, args, kwargs
        self._is_symbolic = is_symbolic
        program = paths.program
        self.reachable = Reachable(program.modules, program.roots(args, kwargs))
        self.optimizers = [*dict.fromkeys([*program.each_optimizer(), *self._found(Optimizer)])]
        # The step may assign other buffers.
        self.state = [
            tensor
            for module in program.modules.values()
            for tensor in chain(module.parameters(), *map(internals.persistent_buffers, module.modules()))
        ]
        self.owned = {id(each) for each in program.tensors()}
        self.owned.update(
            id(p) for each in self.optimizers for group in each.param_groups for p in group["params"]
        )
        self.arguments = FlatArguments(args, kwargs)
        self._leaves = [
            _alias(each) if is_pure and isinstance(each, Tensor) and id(each) not in self.owned else each
            for each in self.arguments.leaves
        ]
        self.checksums: dict[int, tuple[Tensor, int | None]] = {}
        self.left_behind: list[tuple[weakref.ref[Any], Line]] = []  # the proxies that Python has kept
        self._runs: list[DryRun] = []
        self._stack = ExitStack()

    def _found(self, kind: type) -> list[Any]:
        return [each for _, each in self.reachable.of_kind(kind)]

    def __enter__(self) -> "Stage":
        with ExitStack() as stack:
            stack.enter_context(self.paths.lock)
            stack.enter_context(self.paths.arena)
            for each in (output.PATCHES, generators.PATCHES, NO_COLLECTIONS):
                stack.enter_context(each)
            if self._is_symbolic:
                self._make_symbolic(stack)
            self.snapshot = Snapshot(self.reachable, generators.watched_states(self.reachable))
            stack.callback(self._forget_runs)
            stack.callback(self._restore)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _restore(self) -> None:
        """A scaler keeps the tensors that it has made, since a plan may be bound to them."""
        made = [
            (each, name, vars(each).get(name))
            for each in self._found(GradScaler)
            for name in internals.SCALER_TENSORS
        ]
        self.snapshot.restore()
        for scaler, name, tensor in made:
            if type(tensor) is Tensor and vars(scaler).get(name) is None:
                setattr(scaler, name, tensor)

    def _forget_runs(self) -> None:
        self.checksums.clear()
        for run in self._runs:
            run.call.forget_proxies()
            run.result, run.changes, run.leaves, run.outside = None, [], [], {}

    def _make_symbolic(self, stack: ExitStack) -> None:
        patches = Patches()
        for optimizer in self.optimizers:
            for number, group in enumerate(optimizer.param_groups):
                symbol = partial(self._hyperparameter, optimizer)
                for key, value in map_settings(number, group, symbol).items():
                    patches.setting(partial(group.get, key), partial(group.__setitem__, key), value)
            if type(optimizer) not in STOCK:
                patches.attribute(optimizer, "step", partial(_own_step, optimizer, optimizer.step))
        for each in (patches, symbols.PATCHES, _AVERAGING):
            stack.enter_context(each)

    @staticmethod
    def _hyperparameter(optimizer: Optimizer, place: Place, value: Any) -> Symbol:
        return Symbol(float, float(value), (optimizer, place))

    def _give_arguments(self) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """In containers of their own, so that the example stays as it is."""
        names = ArgumentNames(self.paths.program.signature(len(self._args), self._kwargs))
        structure = self.arguments.structure
        for path, end in trees.walk(structure):
            if isinstance(end, trees.Constant) and isinstance(end.value, np.ndarray):
                refuse(
                    "usage",
                    f"'{names[path]}' is a NumPy array",
                    "Pass torch.from_numpy of it, or use gradplan.jit",
                )
        leaves = [
            Symbol(float, float(each), names[path])
            if self._is_symbolic and not isinstance(each, Tensor)
            else each
            for each, path in zip(self._leaves, trees.leaf_paths(structure), strict=True)
        ]
        return leaves, *self.arguments.with_leaves(leaves)

    def _on_new_tensor(self, tensor: Tensor) -> None:
        if self._is_symbolic and id(tensor) not in self.checksums:
            self.checksums[id(tensor)] = tensor, _checksum(tensor)

    def changed_in_secret(self) -> Tensor | None:
        """A tensor that something other than a torch call has written to."""
        return next((each for each, before in self.checksums.values() if _checksum(each) != before), None)

    def run(
        self,
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
        *,
        follows_families: bool = False,
    ) -> DryRun:
        leaves, args, kwargs = self._give_arguments()
        rehearsal = Rehearsal(
            self._is_symbolic,
            self._is_first,
            self.reachable,
            self._on_new_tensor,
            generators.check_builtin,
            follows_families,
        )
        self._is_first = False
        call, scalers = Call(self.paths, args, kwargs, rehearsal), self._found(GradScaler)
        if not self._runs:
            call.names()  # before the step changes its arguments or its modules
        splits_scaling = any(map(internals.is_in_mid_iteration, scalers))
        try:
            with self._passing_errors_on(call), running.intercepted(call):
                with around():
                    result = self.paths.program.function(*args, **kwargs)
                with internals.function_modes_aside():
                    call.require_no_overlap()
                    with internals.no_operator_modes():
                        self._undo(call, rehearsal)
                        changes = self.snapshot.changes()
                    numbers = _log_numbers(call, [result, *(each.new for each in changes if each.put)])
            splits_scaling |= any(map(internals.is_in_mid_iteration, scalers))
            outside = {at: call.tensors[at] for node in call.node.path() for at, _ in node.admitted}
            escaped = sorted({*call.kept_proxies(result), *numbers})
            run = DryRun(call, rehearsal, leaves, result, changes, escaped, splits_scaling, outside)
        except BaseException as error:
            self._undo(call, rehearsal)
            call.abandon(error)
            running.close(call)
            raise
        self._runs.append(run)
        self._stack.callback(running.close, call)
        return run

    @staticmethod
    @contextmanager
    def _passing_errors_on(call: Call) -> Iterator[None]:
        """A refusal stands even if the step has caught it. The user's own exceptions arrive as themselves."""
        with collected_refusals() as refusals:
            try:
                yield
            except Exception as error:
                if call.failure is None and not refusals:
                    if not isinstance(error, Error):
                        add_note(
                            error, "gradplan was running this code on tensors without data, to compile it."
                        )
                    raise
        if (failure := call.failure or next(iter(refusals), None)) is not None:
            raise failure

    @staticmethod
    def _undo(call: Call, rehearsal: Rehearsal) -> None:
        call.unbear(call.born)
        call.born.clear()
        while rehearsal.undo:
            rehearsal.undo.pop()()

    def end(self, run: DryRun) -> None:
        """Turns the proxies that Python keeps into what the next run can take for outside tensors."""
        call = run.call
        results = {call.position_of(each) for _, each in name_results(run.result, None)}
        tensors = [each for each in run.escaped if isinstance(call.tensors[each], Tensor)]
        kept = [each for each in tensors if each not in results]
        constants = call.ask(partial(_constants, kept)) if kept else {}
        call.close_tracer()
        for position in run.escaped:
            maker = call.owner_of(position) or call.node
            self.left_behind.append((weakref.ref(call.tensors[position]), maker.line))
        for position in tensors:
            proxy = call.tensors[position]
            if position in constants:
                proxies.adopt(proxy, constants[position].to(proxy.device))
            else:
                proxy.__class__ = Ghost
        run.keeps_constants = bool(constants)
        call.forget_proxies()  # the next run uses them again, and would find that Python has kept them all
        for change in run.changes:
            if (
                isinstance(change.part.owner, GradScaler)
                and change.name.rpartition(".")[2] not in internals.SCALER_TENSORS
            ):
                made = {name: vars(change.part.owner).get(name) for name in internals.SCALER_TENSORS}
                change.part.restore()
                vars(change.part.owner).update(made)

    def survivors(self) -> list[tuple[Any, Line]]:
        """After the stage's end: what Python has kept where it could not be taken back."""
        if any(each() is not None for each, _ in self.left_behind):
            gc.collect()
        return [(found, line) for each, line in self.left_behind if (found := each()) is not None]


def _log_numbers(call: Call, values: list[Any]) -> list[int]:
    """Gives the positions of those among the values. One that is only passed on has had no entry yet."""
    leaves: list[Any] = []
    trees.flatten(values, leaves, floats=False)
    numbers = [each for each in leaves if type(each) is Symbol]
    for each in numbers:
        if id(each) not in call.refs:
            each.log()
    return [call.refs[id(each)].index for each in numbers]


def _constants(positions: list[int], tracer: Tracer) -> dict[int, Tensor]:
    values = {each: tracer.feed.recorder.data_of(tracer.feed.values[each]) for each in positions}
    return {
        each: evaluate(value, {}).clone() for each, value in values.items() if value.depends_on == CONSTANTS
    }
