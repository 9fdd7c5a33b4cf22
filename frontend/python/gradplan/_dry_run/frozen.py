"""Calls that skip the Python. Each repeats what a symbolic run has logged."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from .._caller import find_caller
from .._capture.base import trees
from .._capture.base.arguments import ArgumentNames, FlatArguments
from .._capture.base.locations import refuse
from .._capture.base.seeds import draw_seed
from .._capture.base.traits import Traits, TraitsGuard, traits_of
from .._capture.graph.sources import Bindings
from .._capture.log.entries import Marker
from .._errors import CaptureError, InternalError
from .._execution.executable import Run
from .._execution.peers import seed_mask
from .._replay import committing
from .._replay.aliasing import PathOverlaps
from .._replay.call import thread
from .._replay.paths import Paths
from . import purity
from .ahead import pointing_to_jit, rehearse
from .frozen_effects import Effects
from .frozen_updates import Born, Updates
from .stage import DryRun, Stage
from .switches import Switches


class _Bound(NamedTuple):
    bindings: Bindings
    slots: list[Any]  # see Effects


class _FrozenPath:
    """One plan, with the ways to a call's tensors and numbers."""

    def __init__(self, run: DryRun, stage: Stage) -> None:
        purity.require_self_contained(run, stage)
        if run.splits_scaling:
            problem = "the step has only a part of a GradScaler's work"
            refuse("optimizer", problem, "Call both scaler.step() and scaler.update() in it", find_caller())
        call, path = run.call, run.call.node.path()
        self.plan, self.trace = call.conclude(run.escaped, run.result)
        self.switches = Switches(stage.reachable)
        self.switched: Any = None

        self._structure, self._owned = stage.arguments.structure, stage.owned
        self._names = ArgumentNames(stage.paths.program.signature(len(call.args), call.kwargs))
        self._leaf_names = [self._names[each] for each in trees.leaf_paths(self._structure)]
        self._arguments = list(map(self._describe, stage.arguments.leaves))
        self._floats = [
            (node.args[0].index, self._leaf_names.index(node.args[1]))
            for node in path
            if node.function is Marker.SYMBOL and isinstance(node.args[1], str)
        ]

        traits = {position: each for node in path for position, each in node.admitted}
        self._effects, self._updates = Effects(run, stage), Updates(run, stage, traits)
        slots = {
            position: self._effects.slot_of(run.outside[position])
            for position in sorted(traits.keys() - self._updates.positions)
        }
        # As a call finds them: the step may have changed a flag before it first used the tensor.
        found = {slot: traits_of(run.outside[position]) for position, slot in slots.items()}
        self._fixed = [slot for slot in found if not self._effects.is_open(slot)]
        self._guard = TraitsGuard([found.pop(slot) for slot in self._fixed])
        self._open = [pair for pair in found.items() if pair[0] >= len(self._arguments)]
        # For each position, its place among the slots, the optimizers' state and a last None.
        slots |= {at: index for index, at in enumerate(self._updates.positions, len(self._effects))}
        self._places = [slots.get(position, -1) for position in range(len(call.tensors))]
        self._numbers = list(call.numbers)
        for index in self._updates.started:
            self._numbers[index] = 1.0
        self._callbacks = dict(call.callbacks)
        self._guards = [(guard, node.line) for node in path for guard in node.guards]
        self._draws = [(node.device, node.is_replicated) for node in path for _ in range(node.draws)]
        self._overlaps = PathOverlaps(call.node)

    def settle(self) -> None:
        """Once the dry run's stage has put everything back."""
        self.switched = self.switches.now()
        self._updates.settle()

    def _describe(self, leaf: Any) -> Any:
        """A parameter among the arguments is state, and so must be that very one."""
        return (traits_of(leaf), id(leaf) in self._owned and id(leaf)) if isinstance(leaf, Tensor) else None

    def _changed_argument(self, arguments: FlatArguments) -> str | None:
        if arguments.structure != self._structure:
            path = trees.first_difference(self._structure, arguments.structure)
            return f"the argument {self._names[path]}" if path else "the number or names of the arguments"
        for leaf, known, name in zip(arguments.leaves, self._arguments, self._leaf_names, strict=True):
            if (now := self._describe(leaf)) != known:
                return f"the {Traits(*now[0]).difference(Traits(*known[0])) or 'identity'} of {name}"
        return None

    def bind(self, arguments: FlatArguments) -> _Bound | str:
        """Or else says what has changed so that the call needs another plan. It changes nothing."""
        if (change := self._changed_argument(arguments)) is not None:
            return change
        if self.switches.now() != self.switched:
            return "a training or requires_grad flag, the grad mode or autocast"
        if isinstance(slots := self._effects.fill(arguments.leaves), str):
            return slots
        if not (
            self._guard.holds([slots[each] for each in self._fixed])
            and all(traits_of(slots[slot]) == traits for slot, traits in self._open)
            and all(each.fits() for each in self.plan.outcome.own_state)
        ):
            return "the shape, dtype, strides, device or hooks of the state"
        bindings = Bindings()
        numbers = bindings.numbers = self._numbers.copy()
        for index, leaf in self._floats:
            numbers[index] = float(arguments.leaves[leaf])
        if isinstance(state := self._updates.bind(bindings), str):
            return state
        tensors = [*slots, *state, None]
        bindings.tensors = [tensors[each] for each in self._places]
        for guard, line in self._guards:
            if not guard.holds(bindings):
                return f"what {line} makes of a float or a hyperparameter"
        return _Bound(bindings, slots)

    def run(self, paths: Paths, bound: _Bound) -> Any:
        plan, (bindings, slots) = self.plan, bound
        self._effects.set_gradients(slots)
        born = self._updates.bear(bindings, paths.options)
        if self._overlaps.find(bindings.tensors) is not None:
            raise CaptureError(
                f"{find_caller()}: the step writes to a tensor that shares its memory with another. "
                "Clone one of them",
                "aliasing",
            )
        for device, is_replicated in self._draws:
            assert device is not None
            bindings.seeds.append(draw_seed(None, device) ^ (seed_mask() if is_replicated else 0))
        sources = committing.history_sources(plan, bindings)
        if plan.executable is None:
            return self._commit(bound, [], sources, born)
        run = Run(plan.executable.serving(bindings, paths.peers), paths.arena, paths.peers)
        try:
            run.advance(bindings)
        finally:
            # Ctrl-C lets the plan run to its end, and then the step's other effects must follow.
            if run.is_done:
                result = self._commit(bound, run.outputs, sources, born)
        return result

    def _commit(self, bound: _Bound, outputs: list[Tensor], sources: Mapping[int, Tensor], born: Born) -> Any:
        self._effects.set_flags(bound.slots)
        values = committing.commit(self.plan, bound.bindings, outputs, sources, self._callbacks.get, ())
        self._updates.commit(self.plan, outputs, born)
        self.plan.calls += 1
        return self._effects.finish(values, bound.slots)


class FrozenStep:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._known: list[_FrozenPath] = []  # the latest to run comes first

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        paths = self._paths
        if thread.call is not None or thread.is_plain:  # it is a part of another step
            return paths.program.function(*args, **kwargs)
        with paths.lock, paths.arena:
            paths.tally.calls += 1
            path, bound = self.prepare(args, kwargs)
            return path.run(paths, bound)

    def as_last_called(self) -> AbstractContextManager[None]:
        return self._known[0].switches.set_to(self._known[0].switched)

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_FrozenPath, _Bound]:
        arguments, changes = FlatArguments(args, kwargs), []
        for index, path in enumerate(self._known):
            if not isinstance(bound := path.bind(arguments), str):
                if index:
                    self._known.insert(0, self._known.pop(index))
                return path, bound
            changes.append(bound)
        path = self._compile(args, kwargs, changes[0] if changes else "the first call")
        if isinstance(bound := path.bind(arguments), str):
            raise InternalError(f"{find_caller()}: a new plan does not serve its own example, for {bound}")
        self._known.insert(0, path)
        return path, bound

    def _compile(self, args: Sequence[Any], kwargs: Mapping[str, Any], why: str) -> _FrozenPath:
        paths, count, start = self._paths, len(self._known), time.perf_counter()
        if count >= paths.options.max_plans:
            raise CaptureError(
                f"{find_caller()}: the step has {count} plan{'s' * (count > 1)} already, and this would need "
                f"another, for {why}. Pass a number that keeps changing as a float argument or a tensor, "
                "change tensors in place, pad inputs to a few shapes, or raise max_plans",
                "too_many_plans",
            )
        with pointing_to_jit(paths.options):
            path = rehearse(paths, args, kwargs, _FrozenPath, is_pure=True)
            path.plan.executable = None if path.trace.does_nothing else paths.compile(path.trace)
        path.settle()
        path.plan.why, path.plan.seconds = why, time.perf_counter() - start
        paths.plans.append(path.plan)
        return path
