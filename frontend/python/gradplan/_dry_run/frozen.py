"""Calls that skip the Python. Each repeats what a symbolic run has logged."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from .._caller import find_caller
from .._capture.base import internals, trees
from .._capture.base.arguments import ArgumentNames, FlatArguments
from .._capture.base.locations import refuse
from .._capture.base.seeds import draw_seed
from .._capture.base.traits import Traits, traits_of
from .._capture.graph.optimizer_state import count_step, entries_of, map_settings, read_place, zeros_with
from .._capture.graph.sources import Bindings
from .._capture.log.entries import Marker, NumberRef
from .._errors import CaptureError
from .._execution.executable import Run
from .._execution.peers import seed_mask
from .._replay import committing
from .._replay.aliasing import PathOverlaps
from .._replay.call import thread
from .._replay.paths import Paths
from .._replay.tree import Node
from . import purity
from .ahead import pointing_to_jit, rehearse
from .stage import DryRun, Stage
from .switches import Switches

Get = Callable[[Sequence[Any]], Any]
"""Takes the leaves of a call's arguments."""

_RETURNABLE = (*trees.PLAIN, type, type(refuse))


def require_self_contained(run: DryRun, stage: Stage) -> None:
    """Of a step that will run with no Python."""
    for _, end in trees.walk(trees.flatten(run.result, [], floats=False)):
        if isinstance(end, trees.Constant) and not isinstance(end.value, _RETURNABLE):
            way_out = "Return tensors and numbers, in tuples, lists, dicts or dataclasses"
            refuse("usage", f"the step returns a {type(end.value).__name__}", way_out, find_caller())
    arrays = [
        (name, *np.lib.array_utils.byte_bounds(each)) for name, each in stage.reachable.of_kind(np.ndarray)
    ]
    for node in run.call.node.path():
        for address in (
            run.rehearsal.from_numpy[each] for each in node.writes & run.rehearsal.from_numpy.keys()
        ):
            for name in (name for name, low, high in arrays if low <= address < high):
                problem = f"this writes to the NumPy array '{name}', which needs the step's Python"
                refuse("side_effect", problem, "Keep it in a buffer", str(node.line))


def _options_of(optimizer: Optimizer) -> list[Any]:
    """All that shapes its update, but the hyperparameters' values."""
    return [
        (
            list(map(id, group["params"])),
            map_settings(0, {k: group.get(k) for k in optimizer.defaults}, lambda *_: None),
        )
        for group in optimizer.param_groups
    ]


def _leaves_at(get: Callable[[], Any]) -> tuple[list[Any], trees.Structure]:
    leaves: list[Any] = []
    return leaves, trees.flatten(get(), leaves, floats=False)


class _Frozen:
    """One plan, with the ways to a call's tensors and numbers."""

    def __init__(self, run: DryRun, stage: Stage) -> None:
        require_self_contained(run, stage)
        if run.splits_scaling:
            problem = "the step has only a part of a GradScaler's work"
            refuse("optimizer", problem, "Call both scaler.step() and scaler.update() in it", find_caller())
        call, path = run.call, run.call.node.path()
        self.plan, self.trace = call.conclude(run.escaped, run.result)
        self._structure, self._owned = stage.arguments.structure, stage.owned
        self._names = ArgumentNames(stage.paths.program.signature(len(call.args), call.kwargs))
        self._paths = trees.leaf_paths(self._structure)
        self._arguments = [self._describe(each) for each in stage.arguments.leaves]
        self._numbers, self._objects, self._callbacks = (
            list(call.numbers),
            list(call.objects),
            dict(call.callbacks),
        )
        self._guards = [guard for node in path for guard in node.guards]
        self._draws = [(node.device, node.is_replicated) for node in path for _ in range(node.draws)]
        self._overlaps = PathOverlaps(call.node)

        self._origins: dict[int, Get] = {id(each): itemgetter(index) for index, each in enumerate(run.leaves)}
        self._add_assignments(run, stage)
        self._found = [(self._way_to(x), grad is None) for x, grad in run.rehearsal.gradients_found.values()]
        for owner, grad in run.rehearsal.gradients_found.values():
            if grad is not None:
                self._origins[id(grad)] = partial(lambda get, leaves: get(leaves).grad, self._way_to(owner))
        self._set = [
            (self._way_to(x), self._way_to(grad)) for x, grad in run.rehearsal.gradients_set.values()
        ]
        self._flags = [(self._way_to(x), flag) for x, flag in run.rehearsal.flags_set.values()]

        self._settings: list[tuple[int, Get]] = []
        self._state: list[tuple[Optimizer, Tensor, int, dict[str, tuple[int, Traits]]]] = []
        self._stepped: list[Optimizer] = []
        admitted = {position: traits for node in path for position, traits in node.admitted}
        for node in path:
            self._add_entry(node, run, admitted)
        self._options = list(map(_options_of, self._stepped))
        self._tensors = [each if position in admitted else None for position, each in enumerate(call.tensors)]
        for position in (position for *_, state in self._state for position, _ in state.values()):
            self._tensors[position] = None
            admitted.pop(position, None)
        self._moving = [
            (at, self._origins[id(call.tensors[at])])
            for at in admitted
            if id(call.tensors[at]) in self._origins
        ]
        self._checked, self._traits = list(admitted), [traits_of(call.tensors[each]) for each in admitted]
        for position, _ in self._moving:
            self._tensors[position] = None
        self._result = self._template(run.result, run)
        self._assigned = [(put, self._template(new, run)) for put, new in self._assigned]
        self._origins.clear()

    def _describe(self, leaf: Any) -> Any:
        return (traits_of(leaf), id(leaf) in self._owned and id(leaf)) if isinstance(leaf, Tensor) else None

    def _way_to(self, tensor: Any) -> Get:
        return self._origins.get(id(tensor)) or (lambda _: tensor)

    def _add_assignments(self, run: DryRun, stage: Stage) -> None:
        self._places, self._assigned = [], list[tuple[Any, Any]]()
        for change in purity.assignments(run, stage):
            assert change.get is not None
            olds: list[Any] = []
            self._places.append((change.get, trees.flatten(change.old, olds, floats=False)))
            self._assigned.append((change.put, change.new))
            for index, old in enumerate(olds):
                self._origins[id(old)] = partial(
                    lambda get, index, _: _leaves_at(get)[0][index], change.get, index
                )

    def _add_entry(self, node: Node, run: DryRun, admitted: Mapping[int, Traits]) -> None:
        if node.function is Marker.SYMBOL:
            ref, origin = node.args
            if isinstance(origin, str):
                index = [self._names[path] for path in self._paths].index(origin)
                self._settings.append((ref.index, lambda leaves: float(leaves[index])))
            else:
                self._add_setting(ref, self._objects[origin[0].index], origin[1])
        elif node.function in (Marker.STEP, Marker.OWN_STEP):
            optimizer = self._objects[node.args[0].index]
            self._stepped.append(optimizer)
            for number, (names, values, *rest) in enumerate(
                node.args[2 if node.function is Marker.STEP else 1]
            ):
                for key, value in zip(names, values, strict=True):
                    for index, item in enumerate(value) if type(value) in (tuple, list) else [(None, value)]:
                        self._add_setting(item, optimizer, (number, key, index))
                if node.function is Marker.STEP:
                    self._add_state(optimizer, run, admitted, *rest)

    def _add_setting(self, ref: Any, optimizer: Optimizer, place: Any) -> None:
        if type(ref) is NumberRef:
            self._settings.append((ref.index, lambda _: read_place(optimizer, place)))

    def _add_state(
        self, optimizer: Optimizer, run: DryRun, admitted: Mapping[int, Traits], *lists: Sequence[Any]
    ) -> None:
        parameters, layouts, state, started = lists
        refs = iter(state)
        for parameter, layout, flag in zip(parameters, layouts, started, strict=True):
            positions = {key: next(refs).index for key in layout.names}
            if positions:
                entries = {key: (position, admitted[position]) for key, position in positions.items()}
                self._state.append((optimizer, run.call.tensors[parameter.index], flag.index, entries))

    def _template(self, value: Any, run: DryRun) -> tuple[trees.Structure, list[int | Get]]:
        leaves: list[Any] = []
        structure = trees.flatten(value, leaves, floats=False)
        positions = map(run.call.position_of, leaves)
        return structure, [
            self._way_to(x) if at is None else at for x, at in zip(leaves, positions, strict=True)
        ]

    def mismatch(self, arguments: FlatArguments) -> str | None:
        """As far as the arguments tell."""
        if arguments.structure != self._structure:
            path = trees.first_difference(self._structure, arguments.structure)
            return f"the argument {self._names[path]}" if path else "the number or names of the arguments"
        for leaf, known, path in zip(arguments.leaves, self._arguments, self._paths, strict=True):
            if (now := self._describe(leaf)) != known:
                return f"the {Traits(*now[0]).difference(Traits(*known[0])) or 'identity'} of {self._names[path]}"
        return None

    def bind(self, leaves: Sequence[Any]) -> Bindings | None:
        """None if the state has changed in a way that needs another plan. It changes nothing."""
        if (
            any(_leaves_at(get)[1] != structure for get, structure in self._places)
            or any((get(leaves).grad is None) != is_none for get, is_none in self._found)
            or list(map(_options_of, self._stepped)) != self._options
            or not all(each.fits() for each in self.plan.outcome.own_state)
        ):
            return None
        bindings = Bindings()
        tensors, numbers = bindings.tensors, bindings.numbers = list(self._tensors), list(self._numbers)
        bindings.objects = self._objects
        for position, get in self._moving:
            tensors[position] = get(leaves)
        if [traits_of(tensors[each]) for each in self._checked] != self._traits:
            return None
        for index, get in self._settings:
            numbers[index] = get(leaves)
        for optimizer, parameter, flag, entries in self._state:
            state = optimizer.state.get(parameter)
            numbers[flag] = 1.0 if state and entries_of(state) else 0.0
            for key, (position, traits) in entries.items() if numbers[flag] else ():
                tensors[position] = tensor = state.get(key)  # type: ignore[union-attr]
                if not isinstance(tensor, Tensor) or traits_of(tensor) != traits:
                    return None
        return bindings if all(each.holds(bindings) for each in self._guards) else None

    def run(self, paths: Paths, bindings: Bindings, leaves: Sequence[Any]) -> Any:
        plan, tensors, born = self.plan, bindings.tensors, []
        for get, grad in self._set:
            get(leaves).grad = grad(leaves)
        for optimizer, parameter, _, entries in self._state:
            if tensors[next(iter(entries.values()))[0]] is None:
                state = {key: zeros_with(traits) for key, (_, traits) in entries.items()}
                born.append((optimizer, parameter, state))
                for key, (position, _) in entries.items():
                    tensors[position] = state[key]
        if self._overlaps.find(tensors) is not None:
            raise CaptureError(
                f"{find_caller()}: the step writes to a tensor that shares its memory with another. Clone one of them",
                "aliasing",
            )
        bindings.seeds = [
            draw_seed(None, x) ^ (seed_mask() if is_ranked else 0) for x, is_ranked in self._draws
        ]  # type: ignore[arg-type]
        sources = committing.history_sources(plan, bindings)
        if plan.executable is None:
            return self._commit(bindings, leaves, [], sources, born)
        run = Run(plan.executable, paths.arena, paths.peers)
        try:
            run.advance(bindings)
        finally:
            # Ctrl-C lets the plan run to its end, and then the step's other effects must follow.
            if run.is_done:
                result = self._commit(bindings, leaves, run.outputs, sources, born)
        return result

    def _commit(
        self, bindings: Bindings, leaves: Sequence[Any], outputs: list[Tensor], sources: Any, born: list[Any]
    ) -> Any:
        plan = self.plan
        for get, flag in self._flags:
            get(leaves).requires_grad_(flag)
        values = committing.commit(plan, bindings, outputs, sources, self._callbacks.get, ())
        is_new = born or not all(each.is_started() for each in plan.outcome.own_state if each.is_updated)
        # To ask waits for the device, so it asks only while state is new.
        skipped = [
            self._objects[i] for i, at in plan.outcome.skipped.items() if is_new and outputs[at].item()
        ]
        for optimizer, parameter, state in born:
            if optimizer not in skipped:
                optimizer.state[parameter] = state
        for own in plan.outcome.own_state:
            if own.optimizer not in skipped:
                own.commit()
        for optimizer in self._stepped:
            setattr(optimizer, internals.STEP_WAS_CALLED, True)
            count_step(optimizer)
        plan.calls += 1

        def build(structure: trees.Structure, parts: list[int | Get]) -> Any:
            return trees.unflatten(structure, (values[x] if isinstance(x, int) else x(leaves) for x in parts))

        assigned = [(put, build(*template)) for put, template in self._assigned]
        result = build(*self._result)
        for put, value in assigned:
            put(value)
        return result


class FrozenStep:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._switches: Switches | None = None
        self._plans: list[tuple[Any, _Frozen]] = []  # each with its switches; the latest to run comes first

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        paths = self._paths
        if thread.call is not None:  # it is a part of another step
            return paths.program.function(*args, **kwargs)
        with paths.lock, paths.arena:
            paths.tally.calls += 1
            frozen, bindings, leaves = self.prepare(args, kwargs)
            return frozen.run(paths, bindings, leaves)

    def as_last_called(self):
        return self._switches.set_to(self._plans[0][0])

    def prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_Frozen, Bindings, list[Any]]:
        arguments, switches = FlatArguments(args, kwargs), self._switches and self._switches.now()
        for index, (known, frozen) in enumerate(self._plans):
            fits = known == switches and frozen.mismatch(arguments) is None
            if fits and (bindings := frozen.bind(arguments.leaves)) is not None:
                self._plans.insert(0, self._plans.pop(index))
                return frozen, bindings, arguments.leaves
        frozen = self._compile(args, kwargs, arguments)
        bindings = frozen.bind(arguments.leaves)
        assert bindings is not None, "a new plan does not serve its own example"
        return frozen, bindings, arguments.leaves

    def _compile(self, args: Sequence[Any], kwargs: Mapping[str, Any], arguments: FlatArguments) -> _Frozen:
        paths, count, start = self._paths, len(self._plans), time.perf_counter()
        why = self._plans[0][1].mismatch(arguments) or "the modes or the state" if count else "the first call"
        if count >= paths.options.max_plans:
            raise CaptureError(
                f"{find_caller()}: the step has {count} plan{'s' * (count > 1)} already, and this would need "
                f"another, for {why}. Pass a number that keeps changing as a float argument or a tensor, pad "
                "inputs to a few shapes, or raise max_plans",
                "too_many_plans",
            )

        def take(run: DryRun, stage: Stage) -> _Frozen:
            self._switches = self._switches or Switches(stage.reachable)
            return _Frozen(run, stage)

        frozen = rehearse(paths, args, kwargs, take, is_pure=True)
        plan, trace = frozen.plan, frozen.trace
        plan.executable = None if trace.does_nothing else paths.compile(trace)
        plan.why, plan.seconds = why, time.perf_counter() - start
        paths.plans.append(plan)
        assert self._switches is not None
        self._plans.insert(0, (self._switches.now(), frozen))
        return frozen
