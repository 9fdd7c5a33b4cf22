"""Makes of a symbolic run the trace that is saved."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._capture.base import trees
from .._capture.base.traits import Ghost, Traits, traits_of
from .._capture.graph.nodes import DTYPES
from .._capture.graph.optimizer_state import unborn
from .._capture.graph.sources import INPUT, Bindings, Source
from .._capture.graph.trace import StateSlot, Trace
from .._capture.log.entries import Marker
from .._capture.recorder.assumptions import Assumption
from .._capture.recorder.tensors import Number, Outside
from .._capture.tracing.builder import TraceBuilder
from .._capture.tracing.tracer import Tracer
from .._dry_run import purity
from .._dry_run.snapshot import Change, ContainerPart
from .._dry_run.stage import DryRun, Stage
from .._replay.call import name_results
from . import leftovers
from .leftovers import Leftover


@dataclass(eq=False)
class SavedEntry:
    trace: Trace
    bindings: Bindings
    assumptions: list[Assumption]
    leftovers: list[Leftover]  # what the code assigns, but the plan does not keep as state
    left_gradients: list[Leftover]  # each `.grad` that the code looked for in vain, and then left behind
    stepped: list[Optimizer]
    splits_scaling: bool
    unborn: dict[int, tuple[Optimizer, Tensor, str]]  # the state that has no data yet, by its stand-in's id

    def state(self) -> dict[StateSlot, Tensor]:
        """Optimizer state that does not exist yet is made here, as zeros. The optimizer does not get it."""
        tensors = {slot: supply.fetch(self.bindings) for slot, supply in self.trace.state.items()}
        return {
            slot: unborn(*self.unborn[id(each)], Traits(*traits_of(each))) if type(each) is Ghost else each
            for slot, each in tensors.items()
        }


def _never_fetched(_: Bindings) -> NoReturn:
    raise AssertionError("only gradplan-run supplies the inputs of a saved plan")


class _Concluder:
    def __init__(self, run: DryRun, stage: Stage, tracer: Tracer) -> None:
        self._run, self._stage, self._builder = run, stage, TraceBuilder(tracer)
        self._feed, self._recorder = tracer.feed, tracer.feed.recorder
        self.leftovers: list[Leftover] = []
        self.left_gradients: list[Leftover] = []

    def _stand_in(self, value: Any) -> Any:
        position = self._run.call.position_of(value)
        return self._recorder.stand_in_for(value) if position is None else self._feed.values[position]

    def build(self) -> Trace:
        builder, recorder, program = self._builder, self._recorder, self._stage.paths.program
        recorder.gradients.finish_averaging()
        builder.kept += self._arguments()
        for tensor in self._stage.state:
            if tensor.dtype in DTYPES:
                recorder.stand_in_for(tensor)
                builder.kept.append(recorder.outside[id(tensor)].source)
        for index, (name, each) in enumerate(name_results(self._run.result, program.first_output)):
            builder.add_result(name, self._stand_in(each), index == 0 and program.first_output is not None)
        for outside in list(recorder.outside.values()):
            self._add_gradient(outside)
        for outside in list(recorder.outside.values()):
            self._add_write(outside)
        parts = (each for each in self._stage.snapshot.parts if isinstance(each, ContainerPart))
        holders = Counter(id(x) for each in parts for x in each.before.values())
        for change in purity.assignments(self._run):
            self._add_assignment(change, holders)
        builder.finish_updates()
        return builder.build()

    def _arguments(self) -> list[Source]:
        """Each is an input, even if the step does not use it."""
        recorder, sources = self._recorder, []
        inputs = {each.name: each for each in recorder.sources.by_value.values() if each.role == INPUT}
        for leaf, name in zip(self._run.leaves, self._feed.request.names.inputs, strict=True):
            if isinstance(leaf, Tensor):
                recorder.stand_in_for(leaf)
                sources.append(recorder.outside[id(leaf)].source)
            else:
                if name not in inputs:
                    inputs[name] = recorder.sources.add(name, INPUT, (torch.float64, ()), _never_fetched)
                sources.append(inputs[name])
        return sources

    def _add_gradient(self, outside: Outside) -> None:
        accumulator, source = self._recorder.gradients.accumulator(outside.stand_in), outside.source
        if accumulator.grad is None or (source.role == INPUT and not outside.traits.requires_grad):
            return
        if accumulator.grad is accumulator.found and not self._recorder.record_of(accumulator.grad).version:
            return
        self._builder.add_output(f"grad.{source.name}", self._recorder.data_of(accumulator.grad))
        _, found = self._run.rehearsal.gradients_found.get(id(outside.tensor), (None, ...))
        if found is None and source.role != INPUT:
            self.left_gradients.append(leftovers.gradient(source.name, outside.tensor))

    def _add_write(self, outside: Outside) -> None:
        source = outside.source
        if outside.stand_in.record is outside.record and not outside.record.version:
            return
        if source.role != INPUT:
            source.final = self._recorder.data_of(outside.stand_in)
        elif not source.name.startswith("grad."):
            self._builder.add_output(f"new.{source.name}", self._recorder.data_of(outside.stand_in))

    def _add_assignment(self, change: Change, holders: Counter[int]) -> None:
        """A tensor is state if it replaces state that is like it, and else an output."""
        olds: list[Any] = []
        news: list[Any] = []
        structure = trees.flatten(change.new, news, floats=False)
        is_alike = trees.flatten(change.old, olds, floats=False) == structure
        values, was_read = [], False
        for index, new in enumerate(map(self._stand_in, news)):
            is_used = is_alike and self._run.call.position_of(olds[index]) is not None
            old = self._recorder.outside.get(id(olds[index])) if is_used else None
            values.append(value := self._recorder.data_of(new))
            fits = old is not None and old.source.value.type == value.type and type(new) is not Number
            if old and fits and holders[id(old.tensor)] <= 1 and not old.traits.requires_grad:
                old.source.final = value
            else:
                self._builder.add_output(f"new.{change.name}", value)
                was_read |= old is not None
        if news and (was_read or not is_alike):
            self.leftovers.append(leftovers.assigned(change, values, was_read))


def saved_entry(run: DryRun, stage: Stage) -> SavedEntry:
    purity.require_self_contained(run, stage)
    call, path = run.call, run.call.node.path()
    call.close_tracer()

    def conclude(tracer: Tracer) -> tuple[_Concluder, Trace, list[Assumption]]:
        concluder = _Concluder(run, stage, tracer)
        return (
            concluder,
            concluder.build(),
            [*tracer.feed.assumptions | tracer.feed.recorder.assumptions.made],
        )

    tracer = Tracer(call, call.request(is_saved=True))
    try:
        tracer.record(path)
        concluder, trace, assumptions = tracer.ask(conclude)
    finally:
        tracer.close()

    bindings, stepped, ghosts = Bindings(), [], {}
    outside = {position for node in path for position, _ in node.admitted}
    bindings.tensors = [each if position in outside else None for position, each in enumerate(call.tensors)]
    bindings.numbers = call.numbers
    for node in (each for each in path if each.function in (Marker.STEP, Marker.OWN_STEP)):
        stepped.append(optimizer := call.objects[node.args[0].index])
        for _, _, parameters, layouts, state, _ in node.args[2] if node.function is Marker.STEP else ():
            keys = [(x, key) for x, layout in zip(parameters, layouts, strict=True) for key in layout.names]
            for (parameter, key), ref in zip(keys, state, strict=True):
                ghosts[id(call.tensors[ref.index])] = optimizer, call.tensors[parameter.index], key
    return SavedEntry(
        trace,
        bindings,
        assumptions,
        concluder.leftovers,
        concluder.left_gradients,
        stepped,
        run.splits_scaling,
        ghosts,
    )
