"""Turns what a run of the code left behind into the plan's outputs and writes, and a call's effects."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor

from . import effects, leftovers, trees
from .call import Call
from .captured import Captured, Effect, Slot
from .grad_scaler import ScalerCapture
from .gradients import Accumulator
from .graph import Node, Value
from .guards import GradientGuard, Guard
from .locations import here, refuse
from .modes import Modes
from .optimizer_state import GroupsGuard
from .optimizers import OptimizerCapture
from .overlap import OverlapGuard
from .recorder import Recorder
from .serializing import Pruner, write_entry
from .snapshots import Change
from .sources import INPUT, Fetch, Outside, Source, UniqueNames
from .tensors import Number
from .tf32 import Tf32

_RETURNABLE = (*trees.PLAIN, type, FunctionType)


class CapturedBuilder:
    def __init__(self, recorder: Recorder, result: Any, first_name: str | None) -> None:
        self._recorder = recorder
        self._names = UniqueNames()
        self._outputs: list[tuple[str, Value]] = []
        self._effects: list[Effect] = []
        self._replaced: list[Fetch] = []
        self._written: set[Source] = set()
        self._optimizers: list[OptimizerCapture] = []
        self._scalers: list[ScalerCapture] = []
        self._leftovers: list[leftovers.Leftover] = []
        self._left_gradients: list[leftovers.Leftover] = []
        recorder.gradients.finish_averaging()
        self._result = self._add_result(result, first_name)
        self._add_gradients()
        if (turn := recorder.replication.turn) is not None:
            self._outputs.append((self._names.claim("exchanged"), turn))
        for outside in list(recorder.outside.values()):
            self._add_write(outside)

    def _add_output(self, name: str, tensor: Tensor) -> int:
        self._outputs.append((self._names.claim(name), self._recorder.data_of(tensor)))
        return len(self._outputs) - 1

    def _leaf(self, name: str, tensor: Tensor) -> Effect:
        return partial(effects.output, self._add_output(name, tensor), type(tensor) is Number)

    def _add_result(self, result: Any, first_name: str | None) -> Effect:
        tensors: list[Tensor] = []
        structure = trees.flatten(result, tensors, floats=False)
        for _, end in trees.walk(structure):
            if isinstance(end, trees.Constant) and not isinstance(end.value, _RETURNABLE):
                refuse(
                    "usage",
                    f"the step returns a {type(end.value).__name__}",
                    "Return tensors and numbers, in tuples, lists, dicts or dataclasses",
                )
        leaves: list[Effect] = []
        for path, tensor in zip(trees.leaf_paths(structure), tensors, strict=True):
            name = ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
            name = "output" if name == "output.0" else name
            is_loss = first_name is not None and not leaves
            leaves.append(self._leaf(first_name if first_name and is_loss else name, tensor))
            name, value = self._outputs[-1]
            self._outputs[-1] = name, self._recorder.replication.reported(value, is_loss)
        return leaves[0] if structure == trees.TENSOR else partial(effects.build, structure, leaves)

    def _add_gradients(self) -> None:
        cleared = []
        for accumulator in list(self._recorder.gradients.accumulators.values()):
            if (outside := accumulator.outside) is None:
                continue
            source, shadow = outside.source, accumulator.record.shadow
            if accumulator.grad is not None:
                self._add_gradient(accumulator, accumulator.grad, outside)
            elif not accumulator.is_on_top:
                cleared.append(source.fetch)
            if (
                source.role != INPUT
                and shadow.is_leaf
                and shadow.requires_grad != outside.example.requires_grad
            ):
                self._effects.append(partial(effects.set_requires_grad, source.fetch, shadow.requires_grad))
        self._effects.append(partial(effects.clear_gradients, cleared))

    def _add_gradient(self, accumulator: Accumulator, grad: Tensor, outside: Outside) -> None:
        source, record = outside.source, self._recorder.record_of(grad)
        is_as_found = record is accumulator.found_record and not record.version
        # An argument that the code made differentiable is left as it came.
        if is_as_found or (source.role == INPUT and not outside.example.requires_grad):
            return
        effect = effects.add_gradient if accumulator.is_on_top else effects.set_gradient
        self._effects.append(partial(effect, source.fetch, self._add_output(f"grad.{source.name}", grad)))
        if accumulator.found is False and source.role != INPUT:
            self._left_gradients.append(leftovers.gradient(source.name, outside.example))

    def _add_write(self, outside: Outside) -> None:
        source = outside.source
        if self._recorder.record_of(outside.tensor) is outside.record and not outside.record.version:
            return
        self._written.add(source)
        if source.role == INPUT:
            index = self._add_output(f"new.{source.name}", outside.tensor)
            self._effects.append(partial(effects.copy_back, source.fetch, index))
        else:
            source.final = self._recorder.data_of(outside.tensor)

    def add_assignment(self, change: Change, has_one_holder: Callable[[Tensor], bool]) -> None:
        """Of tensors or a flag. A tensor is state if it replaces state that is like it, or else an output."""
        olds: list[Tensor] = []
        news: list[Tensor] = []
        structure = trees.flatten(change.new, news, floats=False)
        is_alike = trees.flatten(change.old, olds, floats=False) == structure
        leaves: list[Effect] = []
        was_read = False
        for index, new in enumerate(news):
            old = self._recorder.outside.get(id(olds[index])) if is_alike else None
            value = self._recorder.data_of(new)
            fits = old is not None and old.source.value.type == value.type and type(new) is not Number
            if old and fits and has_one_holder(old.tensor) and not old.example.requires_grad:
                old.source.final = value
                self._written.add(old.source)
                self._replaced.append(old.source.fetch)
                leaves.append(partial(effects.renewed, old.source.fetch))
                continue
            leaves.append(self._leaf(f"new.{change.name}", new))
            was_read |= old is not None
        if was_read or not is_alike:
            self._leftovers.append(
                leftovers.assigned(change, list(map(self._recorder.data_of, news)), was_read)
            )
        assert change.put is not None
        self._effects.append(partial(effects.assign, change.put, partial(effects.build, structure, leaves)))

    def add_optimizer(self, capture: OptimizerCapture) -> None:
        updated = capture.conclude()
        self._optimizers.append(capture)
        if capture.stepped_at:
            skipped = None
            if capture.skipped is not None:
                skipped = self._add_output("skipped", self._recorder.new_tensor(capture.skipped))
            self._effects.append(partial(effects.commit, capture.optimizer, updated, skipped))

    def add_scaler(self, scaler: ScalerCapture) -> None:
        self._scalers.append(scaler)
        if (left := scaler.conclude()) is not None:
            flags = {key: (stage, self._add_output("found_inf", flag)) for key, (stage, flag) in left.items()}
            self._effects.append(scaler.hand_over(flags))

    def build(self, call: Call, guards: list[Guard], listed: list[Source], modes: Modes) -> Captured:
        """For when the code's changes are undone. `listed` is state that the plan has even if unused."""
        recorder = self._recorder
        sources = list(recorder.sources.by_value.values())
        inputs = [each for each in sources if each.role == INPUT]
        location = here()
        ends = [Node("output", {"name": name, "value": value}, location) for name, value in self._outputs]
        ends += [Node("write", {"state": s.name, "value": s.final}, location) for s in sources if s.final]
        replicas = recorder.replication.conclude()
        pruner = Pruner()
        pruner.live.update(each.value for each in inputs)
        nodes = pruner.prune([*recorder.graph.prologue, *recorder.graph.nodes, *ends])
        used = [each for each in sources if each.final or each.value in pruner.live]

        for capture in self._optimizers:
            guards += [GroupsGuard(capture.optimizer), *capture.state_in_use(set(used))]
        guards += [*recorder.assumptions.made, GradientGuard(recorder.gradients.accumulators.values())]
        guards += [scaler.guard() for scaler in self._scalers]
        if self._written:
            guards.append(self._overlap_guard(call, used))
        return Captured(
            entry=write_entry(nodes, pruner),
            inputs=inputs,
            state=[each for each in dict.fromkeys([*listed, *used]) if each.role != INPUT],
            outputs=[Slot(name, *value.type) for name, value in self._outputs],
            guards=guards,
            replaced=self._replaced,
            effects=self._effects,
            result=self._result,
            assumptions=list(recorder.assumptions.made),
            leftovers=self._leftovers,
            left_gradients=self._left_gradients,
            stepped=[each.optimizer for each in self._optimizers if each.stepped_at],
            modes=modes,
            replicas=replicas,
            tf32=recorder.tf32.strictest(Tf32.now()),
            scales_gradients=bool(self._scalers),
            splits_scaling=any(scaler.spans_calls for scaler in self._scalers),
        )

    def _overlap_guard(self, call: Call, used: list[Source]) -> Guard:
        own = {outside.source for outside in self._recorder.outside.values()}
        guard = OverlapGuard([each for each in used if each in own], self._written)
        if (names := guard.find(call)) is not None:
            refuse(
                "aliasing",
                "the step writes to '{}', which shares its memory with '{}'".format(*names),
                "Clone one of them, or take the view inside the step",
            )
        return guard
