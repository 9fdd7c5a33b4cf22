"""Turns what a run of the code left behind into the plan's outputs and writes, and a call's effects."""

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from . import internals, trees
from .call import Call
from .captured import Binding, Captured, Effect, Slot
from .gradients import Accumulator
from .graph import Node, Value
from .guards import Guard
from .locations import here, refuse
from .optimizer_state import GroupsGuard, ParameterState
from .optimizers import OptimizerCapture
from .recorder import Recorder
from .serializing import Pruner, write_entry
from .sources import INPUT, Outside, Source, UniqueNames
from .tensors import Number
from .watcher import Change

_RETURNABLE = (*trees.PLAIN, type, FunctionType)


def _add_gradient(
    fetch: Callable[[Call], Tensor], index: int, binding: Binding, outputs: Sequence[Tensor]
) -> None:
    tensor = fetch(binding.call)
    if tensor.grad is None:
        tensor.grad = outputs[index].to(tensor.device)
    else:
        tensor.grad.detach().add_(outputs[index].to(tensor.device))


def _set_gradient(
    fetch: Callable[[Call], Tensor], index: int, binding: Binding, outputs: Sequence[Tensor]
) -> None:
    tensor = fetch(binding.call)
    tensor.grad = outputs[index].to(tensor.device)


def _clear_gradients(
    fetches: list[Callable[[Call], Tensor]], binding: Binding, outputs: Sequence[Tensor]
) -> None:
    for fetch in fetches:
        fetch(binding.call).grad = None


def _copy_back(
    fetch: Callable[[Call], Tensor], index: int, binding: Binding, outputs: Sequence[Tensor]
) -> None:
    fetch(binding.call).detach().copy_(outputs[index])


def _commit(optimizer: torch.optim.Optimizer, states: list[ParameterState], *_: Any) -> None:
    setattr(optimizer, internals.STEP_WAS_CALLED, True)
    for state in states:
        state.commit()


def _output(index: int, is_number: bool, binding: Binding, outputs: Sequence[Tensor]) -> Any:
    return outputs[index].item() if is_number else outputs[index]


def _renewed(source: Source, binding: Binding, outputs: Sequence[Tensor]) -> Tensor:
    """The plan wrote in place what the code assigned, so the old tensor, which others may hold, is restored."""
    old = source.fetch(binding.call).detach()
    new = old.clone()
    old.copy_(binding.originals[source])
    return new


def _build(
    structure: trees.Structure, leaves: list[Effect], binding: Binding, outputs: Sequence[Tensor]
) -> Any:
    return trees.unflatten(structure, (leaf(binding, outputs) for leaf in leaves))


class _GradientGuard:
    """Tensors that get a gradient have no hooks, and those whose `.grad` is read have one, or none, as before."""

    def __init__(self, accumulators: list[Accumulator]) -> None:
        pairs = [(each, each.outside.source) for each in accumulators if each.outside]
        self._reached = [(source.fetch, source.name) for each, source in pairs if each.was_reached]
        self._read = [
            (source.fetch, source.name, each.found) for each, source in pairs if each.found is not None
        ]

    def __call__(self, call: Call) -> str | None:
        for fetch, name in self._reached:
            if internals.has_hooks(tensor := fetch(call)) or not tensor.is_leaf:
                return f"the hooks or history of {name}"
        for fetch, name, found in self._read:
            if (fetch(call).grad is not None) != found:
                return f"whether {name} has a gradient"
        return None


def _extent(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_meta or not tensor.numel():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def find_overlap(tensors: list[tuple[Tensor, str, bool]]) -> tuple[str, str] | None:
    """Of tensors with their names and whether they are written: a written one, and another in its memory."""
    reach: dict[bool, tuple[int, str]] = {True: (0, ""), False: (0, "")}
    for (start, end), name, is_written in sorted(
        (_extent(tensor), name, written) for tensor, name, written in tensors
    ):
        if start < reach[True][0]:
            return reach[True][1], name
        if is_written and start < reach[False][0]:
            return name, reach[False][1]
        reach[is_written] = max(reach[is_written], (end, name))
    return None


class _OverlapGuard:
    """A write reaches only the tensor that the code wrote to, so no other may share its memory."""

    def __init__(self, sources: list[tuple[Source, bool]]) -> None:
        self._sources = sources
        self._addresses: list[int] = []
        self._state = [source.fetch for source, _ in sources if source.role != INPUT]
        self._arguments = [source.fetch for source, _ in sources if source.role == INPUT]
        self._writes_arguments = any(written for source, written in sources if source.role == INPUT)
        self._storages: set[int] = set()

    def overlap(self, call: Call) -> tuple[str, str] | None:
        return find_overlap([(source.fetch(call), source.name, written) for source, written in self._sources])

    def __call__(self, call: Call) -> str | None:
        addresses = [fetch(call).data_ptr() for fetch in self._state]
        is_known = addresses == self._addresses and not self._writes_arguments
        if is_known and self._storages.isdisjoint(
            [f(call).untyped_storage().data_ptr() for f in self._arguments]
        ):
            return None
        if (names := self.overlap(call)) is not None:
            return "whether {} shares memory with {}".format(*names)
        self._addresses = addresses
        self._storages = {fetch(call).untyped_storage().data_ptr() for fetch in self._state}
        return None


class Conclusion:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._names = UniqueNames()
        self._outputs: list[tuple[str, Value]] = []
        self._effects: list[Effect] = []
        self._replaced: list[Source] = []
        self._optimizer_state: list[tuple[ParameterState, bool, list[Source]]] = []
        self._optimizers: list[torch.optim.Optimizer] = []
        self._written_arguments: set[Source] = set()

    def _add_output(self, name: str, tensor: Tensor) -> int:
        value = self._recorder.data_of(tensor)
        self._outputs.append((self._names.claim(name), value))
        return len(self._outputs) - 1

    def _leaf(self, name: str, tensor: Tensor) -> Effect:
        return partial(_output, self._add_output(name, tensor), type(tensor) is Number)

    def add_result(self, result: Any, first_name: str | None) -> None:
        tensors: list[Tensor] = []
        structure = trees.flatten(result, tensors, floats=False)
        for _, end in trees.walk(structure):
            if isinstance(end, trees.Constant) and not isinstance(end.value, _RETURNABLE):
                refuse(
                    f"the step returns a {type(end.value).__name__}",
                    "Return tensors and numbers, in tuples, lists, dicts or dataclasses",
                )
        leaves = []
        for index, (path, tensor) in enumerate(zip(trees.leaf_paths(structure), tensors, strict=True)):
            name = ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
            name = "output" if name == "output.0" else name
            leaves.append(self._leaf(first_name if first_name and not index else name, tensor))
        self._result = leaves[0] if structure == trees.TENSOR else partial(_build, structure, leaves)

    def add_gradients(self) -> None:
        recorder, cleared = self._recorder, []
        for accumulator in list(recorder.gradients.accumulators.values()):
            if (outside := accumulator.outside) is None:
                continue
            source, grad = outside.source, accumulator.grad
            is_leaf = accumulator.record.shadow.is_leaf
            if grad is None:
                if not accumulator.is_on_top and accumulator.found is not False:
                    cleared.append(source.fetch)
            elif recorder.record_of(grad) is not accumulator.found_record or accumulator.found_record.version:
                # An argument that the code made differentiable is left as it came.
                if source.role != INPUT or outside.example.requires_grad:
                    effect = _add_gradient if accumulator.is_on_top else _set_gradient
                    self._effects.append(
                        partial(effect, source.fetch, self._add_output(f"grad.{source.name}", grad))
                    )
            flag = accumulator.record.shadow.requires_grad
            if source.role != INPUT and is_leaf and flag != outside.example.requires_grad:
                self._effects.append(
                    lambda b, _, fetch=source.fetch, flag=flag: fetch(b.call).requires_grad_(flag)
                )  # type: ignore[misc]
        self._effects.append(partial(_clear_gradients, cleared))

    def add_writes(self, tensors: list[tuple[Tensor, Outside]]) -> None:
        recorder = self._recorder
        for tensor, outside in tensors:
            source = outside.source
            if recorder.record_of(tensor) is outside.record and not outside.record.version:
                continue
            if source.role == INPUT:
                self._written_arguments.add(source)
                self._effects.append(
                    partial(_copy_back, source.fetch, self._add_output(f"new.{source.name}", tensor))
                )
            else:
                source.final = recorder.data_of(tensor)

    def add_assignment(self, change: Change, is_sole_holder: Callable[[Tensor], bool]) -> None:
        """Of tensors to an attribute. They become the plan's state if they replace state that is like them."""
        recorder, put = self._recorder, change.put
        assert put is not None
        olds: list[Tensor] = []
        news: list[Tensor] = []
        structure = trees.flatten(change.new, news, floats=False)
        if trees.flatten(change.old, olds, floats=False) != structure:
            olds = []
        leaves = []
        for index, new in enumerate(news):
            outside = recorder.outside.get(id(olds[index])) if olds else None
            value = recorder.data_of(new)
            if outside and outside.source.value.type == value.type and is_sole_holder(olds[index]):
                if type(new) is not Number and not outside.example.requires_grad:
                    outside.source.final = value
                    self._replaced.append(outside.source)
                    leaves.append(partial(_renewed, outside.source))
                    continue
            leaves.append(self._leaf(f"new.{change.name}", new))
        self._effects.append(lambda binding, outputs: put(_build(structure, leaves, binding, outputs)))

    def add_flag(self, change: Change) -> None:
        put, flag = change.put, change.new
        assert put is not None
        self._effects.append(lambda *_: put(flag))

    def add_optimizer(self, capture: OptimizerCapture) -> None:
        capture.require_unchanged()
        states = capture.conclude()
        self._optimizer_state += states
        self._optimizers.append(capture.optimizer)
        if capture.has_stepped:
            updated = [state for state, is_updated, _ in states if is_updated and state.layout]
            self._effects.append(partial(_commit, capture.optimizer, updated))

    def captured(self, call: Call, guards: list[Guard], listed: list[Source]) -> Captured:
        """`listed` is state that belongs in the plan even if it is not used. The code's changes are undone."""
        recorder = self._recorder
        sources = list(recorder.sources.by_value.values())
        location = here()
        ends = [Node("output", {"name": name, "value": value}, location) for name, value in self._outputs]
        ends += [Node("write", {"state": s.name, "value": s.final}, location) for s in sources if s.final]
        inputs = [each for each in sources if each.role == INPUT]
        pruner = Pruner()
        pruner.live.update(each.value for each in inputs)
        nodes = pruner.prune([*recorder.graph.prologue, *recorder.graph.nodes, *ends])
        used = [each for each in sources if each.role != INPUT and (each.final or each.value in pruner.live)]
        state = list(dict.fromkeys([*listed, *used]))

        guards += map(GroupsGuard, self._optimizers)
        guards += [
            parameter
            for parameter, is_updated, own in self._optimizer_state
            if is_updated or any(each.final or each.value in pruner.live for each in own)
        ]
        guards += [*recorder.assumptions.made, _GradientGuard(list(recorder.gradients.accumulators.values()))]
        guards += self._overlap_guards(call, [*inputs, *used])
        outputs = [Slot(name, *value.type) for name, value in self._outputs]
        entry = write_entry(nodes, pruner)
        return Captured(entry, inputs, state, outputs, guards, self._replaced, self._effects, self._result)

    def _overlap_guards(self, call: Call, sources: list[Source]) -> list[Guard]:
        own = {outside.source for outside in self._recorder.outside.values()}
        tensors = [
            (each, bool(each.final) or each in self._written_arguments) for each in sources if each in own
        ]
        if not any(is_written for _, is_written in tensors):
            return []
        guard = _OverlapGuard(tensors)
        if (names := guard.overlap(call)) is not None:
            refuse(
                "the step writes to '{}', which shares its memory with '{}'".format(*names),
                "Clone one of them, or take the view inside the step",
            )
        return [guard]
