"""`autograd.grad`, `backward` and `.grad`.

Each becomes one `grad` node, which the compiler expands. PyTorch's own backward pass runs on the shadows, to
find out which gradients are None.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from . import internals
from .failures import refuse_if_data_was_needed
from .graph import Value, type_of
from .internals import aten
from .locations import refuse
from .memory import Record
from .sources import INPUT, Outside
from .tensors import StandIn

if TYPE_CHECKING:
    from .recorder import Recorder


def refuse_hook(what: str = "a backward hook") -> NoReturn:
    refuse(
        "autograd",
        f"{what} cannot run inside a plan",
        "Remove it. Change .grad after backward(), or change a gradient on its way with an autograd.Function",
    )


@dataclass(eq=False)
class Accumulator:
    """A tensor's `.grad`."""

    record: Record
    outside: Outside | None = None
    grad: Tensor | None = None
    is_on_top: bool = False  # `grad` is yet to be added to whatever the call finds in `.grad`
    found: bool | None = None  # whether the call must find a gradient there, if that matters
    found_record: Record | None = None
    was_reached: bool = False
    awaits_average: bool = False  # over the replicas, which is put off so that several passes share one
    is_shown: bool = False  # the code may hold `grad`


class Gradients:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.accumulators: dict[int, Accumulator] = {}  # by the id of the shadow
        self._retained: set[Accumulator] = set()

    def admit(self, outside: Outside) -> None:
        self.accumulators[id(outside.record.shadow)] = Accumulator(outside.record, outside, is_on_top=True)

    def _accumulator(self, tensor: Tensor) -> Accumulator:
        record = self._recorder.record_of(tensor)
        if id(record.shadow) not in self.accumulators:
            self.accumulators[id(record.shadow)] = Accumulator(record)
        return self.accumulators[id(record.shadow)]

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool) -> None:
        recorder = self._recorder
        record = recorder.record_of(tensor)
        if requires_grad and record.shadow.requires_grad and not record.shadow.is_leaf:
            return
        record.shadow.requires_grad_(requires_grad)
        if isinstance(tensor, StandIn) and tensor.is_leaf:
            tensor.requires_grad_(requires_grad)
        if requires_grad and record.identity is None:
            value = recorder.memory.read_untracked(record)
            record.value = record.identity = recorder.graph.add(
                "variable", {"value": value}, [value.type]
            ).value
            record.detached = True
            self._accumulator(tensor).record = record

    def retain(self, tensor: Tensor) -> None:
        self._retained.add(self._accumulator(tensor))

    def get(self, tensor: Tensor) -> Tensor | None:
        accumulator = self._accumulator(tensor)
        self._add_found_gradient(accumulator)
        self._average(accumulator)
        accumulator.is_shown = accumulator.grad is not None
        return accumulator.grad

    def _add_found_gradient(self, accumulator: Accumulator) -> None:
        outside = accumulator.outside
        if accumulator.is_on_top and outside is not None:
            accumulator.is_on_top = False
            accumulator.found = outside.example.is_leaf and outside.example.grad is not None
            if accumulator.found:
                added, accumulator.grad = accumulator.grad, self._found_gradient(outside)
                accumulator.found_record = self._recorder.record_of(accumulator.grad)
                if added is not None:
                    self._accumulate(accumulator, added)

    def _average(self, accumulator: Accumulator) -> None:
        if not accumulator.awaits_average or accumulator.grad is None:
            return
        accumulator.awaits_average = False
        recorder = self._recorder
        record = recorder.record_of(accumulator.grad)
        own = recorder.memory.read_tracked(record)
        mean = recorder.graph.add("parameter_gradient", {"value": own}, [own.type]).value
        if accumulator.is_shown:
            recorder.memory.write(record, mean, tracked=record.shadow.requires_grad)
        else:
            with torch.enable_grad():
                accumulator.grad = recorder.new_tensor(mean, record.shadow.clone())

    def finish_averaging(self) -> None:
        for accumulator in list(self.accumulators.values()):
            self._average(accumulator)

    def _found_gradient(self, outside: Outside) -> Tensor:
        fetch = outside.source.fetch

        def gradient(call: Any) -> Any:
            return fetch(call).grad

        source = self._recorder.sources.add(
            f"grad.{outside.source.name}", INPUT, type_of(outside.example), gradient
        )
        shadow = torch.empty_like(outside.record.shadow)
        return self._recorder.wrap(self._recorder.memory.new_outside(shadow, source.value))

    def set(self, tensor: Tensor, grad: Tensor | None) -> None:
        if grad is not None and type_of(grad) != type_of(tensor):
            raise RuntimeError("a gradient must have the shape and dtype of its tensor")
        accumulator = self._accumulator(tensor)
        accumulator.grad, accumulator.is_on_top = grad, False
        accumulator.awaits_average, accumulator.is_shown = False, grad is not None

    def _accumulate(self, accumulator: Accumulator, grad: Tensor) -> None:
        if accumulator.grad is None:
            accumulator.grad = grad
        elif self._recorder.record_of(grad).shadow.requires_grad:
            with torch.enable_grad():
                accumulator.grad = self._recorder.call(aten.add.Tensor, accumulator.grad, grad)
        else:
            with torch.no_grad():
                self._recorder.call(aten.add_.Tensor, accumulator.grad, grad)

    def grad(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        inputs: Sequence[Record],
        create_graph: bool,
        allow_unused: bool,
    ) -> list[Tensor | None]:
        recorder = self._recorder
        graph, memory = recorder.graph, recorder.memory
        if graph.region is not None and graph.region.is_branch:
            refuse("autograd", "a branch of torch.cond cannot take gradients", "Take them outside torch.cond")
        ends = [recorder.record_of(each) for each in outputs]
        weights = [None if each is None else recorder.record_of(each) for each in cotangents]
        try:
            with torch.autograd.set_detect_anomaly(False), recorder.shadows.remembering_kernels():
                shadows = torch.autograd.grad(
                    [each.shadow for each in ends],
                    [each.shadow for each in inputs],
                    [each and each.shadow for each in weights],  # type: ignore[misc]
                    retain_graph=True,
                    create_graph=create_graph,
                    allow_unused=allow_unused,
                )
        except RuntimeError as error:
            refuse_if_data_was_needed(error)  # here, where no `except` of the user's can hide it
            raise
        identities = [None if s is None else self._identity(r) for r, s in zip(inputs, shadows, strict=True)]
        distinct = list(dict.fromkeys(filter(None, identities)))
        if not distinct:
            return [None] * len(inputs)

        def cotangent(end: Record, weight: Record | None) -> Value:
            if weight is None:
                return graph.constant(1.0, type_of(end.shadow))
            return graph.convert(memory.read_tracked(weight), end.shadow.dtype)

        args = {
            "outputs": [memory.read_tracked(each) for each in ends],
            "cotangents": list(map(cotangent, ends, weights)),
            "inputs": distinct,
        }
        values = dict(
            zip(distinct, graph.add("grad", args, [each.type for each in distinct]).out, strict=True)
        )

        def tensor_for(identity: Value | None, shadow: Tensor) -> Tensor | None:
            if identity is None or (value := values[identity]) is None:
                return None
            with torch.enable_grad():
                return recorder.new_tensor(value, shadow.clone() if create_graph else None)

        return list(map(tensor_for, identities, shadows))

    def _identity(self, record: Record) -> Value | None:
        if not self._recorder.graph.is_within(record.region):
            return None  # a leaf that an earlier custom backward made for itself
        accumulator = self.accumulators.get(id(record.shadow))
        if accumulator is not None and accumulator.outside is not None:
            accumulator.was_reached = True
            if internals.has_hooks(accumulator.outside.example):
                refuse_hook(f"the hook on '{accumulator.outside.source.name}'")
        if not record.detached:
            self._recorder.memory.read(record)  # a stale view gets a new identity
        return record.identity

    def backward(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        inputs: Sequence[Tensor] | None,
        create_graph: bool,
    ) -> None:
        if inputs is None:
            targets = [
                each
                for each in self.accumulators.values()
                if each.record.shadow.requires_grad and (each.record.shadow.is_leaf or each in self._retained)
            ]
        else:
            targets = list(dict.fromkeys(map(self._accumulator, inputs)))
        if not targets:
            raise RuntimeError("backward() was called on a tensor that does not require grad")
        grads = self.grad(outputs, cotangents, [each.record for each in targets], create_graph, True)
        for target, grad in zip(targets, grads, strict=True):
            if grad is None:
                continue
            if target.record.region is not self._recorder.graph.region:
                refuse(
                    "autograd",
                    "backward() inside a custom backward adds to the .grad of a tensor from outside",
                    "Pass that tensor to the Function, and return its gradient from torch.autograd.grad",
                )
            if target.outside is not None and not target.outside.example.is_leaf:
                refuse(
                    "autograd",
                    f"the gradient of '{target.outside.source.name}' would go on into eager code",
                    "Detach that tensor, or compute it inside the step",
                )
            self._accumulate_on_replicas(target, grad)

    def _accumulate_on_replicas(self, target: Accumulator, grad: Tensor) -> None:
        replication = self._recorder.replication
        averages = replication.averages(target.outside)
        if not averages:
            self._average(target)
        elif target.outside is not None and replication.is_wrapped(target.outside):
            self._add_found_gradient(target)  # which a call under no_sync() may have left
        self._accumulate(target, grad)
        target.awaits_average = averages
        if target.is_shown:
            self._average(target)
