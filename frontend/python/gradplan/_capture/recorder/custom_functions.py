"""Records an `autograd.Function` as its forward operators and a `custom_vjp`.

The backward is recorded when a backward pass over the shadows reaches it, just when eager would run it. So a
Function whose backward applies itself is followed only as deep as it is differentiated.

A backward that is no pure function, as one that reads a value, is recorded *inline* instead: the pass stops
at the Function's results, the backward runs on their gradients, and the pass goes on from what it returns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._errors import CaptureError
from ..base import internals
from ..base.functions import Marks
from ..base.locations import describe_here, refuse
from ..graph.memory import Record
from ..graph.nodes import Region, Value, is_inexact
from .gradients import refuse_changed_since_forward
from .recording import Recording
from .tensors import Number, Traced

Backward = Callable[[tuple[Tensor | None, ...], list[Tensor | None]], Any]
"""Takes the saved tensors and the cotangents, and returns what a Function's backward does."""


class ShadowFunction(torch.autograd.Function):
    """Stands for an application in the shadows' autograd graph."""

    @staticmethod
    def forward(ctx: Any, application: "Application", likes: list[Tensor], *inputs: Tensor) -> Any:
        ctx.application = application
        ctx.set_materialize_grads(False)
        return tuple(torch.empty_like(each) for each in likes)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        needed = [internals.backward_needs(node) for node, _ in ctx.next_functions]
        return None, None, *ctx.application.backward(cotangents, needed)


class Application:
    """One call of `Function.apply`."""

    def __init__(
        self,
        recorder: Recording,
        name: str,
        args: Sequence[Any],
        backward: Backward,
        calls_back: bool = False,
    ) -> None:
        """Comes before the forward's operators, and only if an argument needs a gradient.

        `calls_back` if the backward is the user's code.
        """
        self._recorder, self._name, self._args, self._backward = recorder, name, args, backward
        self._calls_back, self._is_inline = calls_back, calls_back and name in recorder.inlined
        self._region: Region | None = None
        self._originals: dict[Record, tuple[Tensor, Record, int]] = {}  # of the snapshots, with versions
        recorder.applications.append(self)
        self._where, self._start = describe_here(), recorder.graph.next_serial()
        self.positions = [position for position, each in enumerate(args) if _requires_grad(recorder, each)]
        records = [recorder.record_of(args[position]) for position in self.positions]
        self._inputs = [recorder.memory.read_tracked(each) for each in records]
        # The engine does not say whether it needs a leaf's gradient, so none of these is one.
        self._input_shadows = [each.shadow.clone() for each in records]
        self._differentiable: set[int] = set()  # the gradients that were recorded with create_graph
        self._withheld: set[int] = set()  # those that a pass needed, but got None for

    def attach(self, outputs: Sequence[Any], marks: Marks) -> list[Any]:
        """Gives the forward's outputs their gradient."""
        recorder, self._materializes = self._recorder, marks.materializes
        excluded = set(map(id, marks.non_differentiable))
        floats = [i for i, each in enumerate(outputs) if _is_tensor(each) and is_inexact(each.dtype)]
        self._slots = [i for i in floats if id(outputs[i]) not in excluded]
        self._outputs = outputs = list(outputs)
        self._saved = [None if each is None else self._snapshot(each) for each in marks.saved]
        if not self._slots:
            return outputs
        records = [recorder.record_of(outputs[i]) for i in self._slots]
        values = [recorder.memory.read_untracked(each) for each in records]
        if self._is_inline:
            self._results = [recorder.graph.add("variable", {"value": v}, [v.type]).value for v in values]
        else:
            args = {"outputs": values, "inputs": self._inputs}
            node = recorder.graph.add("custom_vjp", args, [each.type for each in values])
            self._region = recorder.graph.add_backward(node)
            self._region.on_escape = self._inline_next_time
            self._results = list(self._region.results)
        shadows = ShadowFunction.apply(self, [each.shadow for each in records], *self._input_shadows)  # type: ignore[no-untyped-call]
        for slot, old, value, shadow in zip(self._slots, records, self._results, shadows, strict=True):
            tensor, result = outputs[slot], recorder.new_tensor(value, shadow)
            if any(tensor is each for each in marks.dirty):
                recorder.assign(tensor, result)
            elif type(tensor) is Traced and not any(tensor is each for each in self._args):
                if old.root.serial > self._start:
                    recorder.rebind(tensor, result.record)
                else:
                    outputs[slot] = result
            else:
                outputs[slot] = result
                continue
            for index, saved in enumerate(marks.saved):
                if saved is tensor:
                    self._saved[index] = self._snapshot(result)
        return outputs

    def _snapshot(self, tensor: Tensor) -> Record:
        record = self._recorder.record_of(tensor)
        snapshot = self._recorder.memory.new(record.shadow, self._recorder.memory.read(record))
        snapshot.identity = record.identity if record.shadow.requires_grad else None
        # A write to a saved tensor must not be lost, unless nobody could see it.
        if self._calls_back and (not record.root.serial or not self._recorder.is_strict):
            self._originals[snapshot] = tensor, record, record.root.version
        return snapshot

    def _restore(self, saved: Record | None) -> Tensor | None:
        if saved is None:
            return None
        shadow = saved.shadow if saved.identity else saved.shadow.detach()
        graph = self._recorder.graph
        record = Record(shadow, saved.value, saved.identity, graph.region, graph.next_serial())
        if saved in self._originals:
            tensor, record.parent, record.version = self._originals[saved]
            if record.root.version != record.version or self._recorder.record_of(tensor) is not record.parent:
                refuse_changed_since_forward()
        return self._recorder.wrap(record)

    def _cotangents(self, shadows: Sequence[Tensor | None], values: Sequence[Value]) -> list[Tensor | None]:
        recorder = self._recorder
        cotangents: list[Tensor | None] = [None] * len(self._outputs)
        for slot, output in enumerate(self._outputs):
            if _is_tensor(output) and slot not in self._slots and self._materializes:
                cotangents[slot] = recorder.new_tensor(
                    recorder.graph.constant(0, (output.dtype, tuple(output.shape)))
                )
        for slot, value, shadow in zip(self._slots, values, shadows, strict=True):
            if shadow is not None or self._materializes:
                # One region serves every pass, so it must not matter which cotangents require grad.
                own = torch.empty(
                    value.shape, dtype=value.dtype, device="meta", requires_grad=torch.is_grad_enabled()
                )
                cotangents[slot] = recorder.new_tensor(value, own.clone() if shadow is None else own + shadow)
        return cotangents

    def backward(self, shadows: Sequence[Tensor | None], needed: list[bool]) -> list[Tensor | None]:
        recorder = self._recorder
        with recorder.suspended():
            if self._calls_back:
                recorder.gradients.running[-1].run_fired_hooks()
            if self._region is None:
                records = self._run_inline(shadows, needed)
            else:
                records = self._run_in_region(self._region, shadows, needed)
            return [record.shadow if record else None for record in records]

    def _run(self, shadows: Sequence[Tensor | None], values: Sequence[Value]) -> list[Record | None]:
        recorder = self._recorder
        saved, cotangents = tuple(map(self._restore, self._saved)), self._cotangents(shadows, values)
        with recorder.interception.resume():
            gradients = self._fit(self._backward(saved, cotangents))
        return [None if each is None else recorder.record_of(each) for each in gradients]

    def _run_in_region(
        self, region: Region, shadows: Sequence[Tensor | None], needed: list[bool]
    ) -> list[Record | None]:
        recorder = self._recorder
        try:
            with recorder.graph.within(region):
                records = self._run(shadows, region.cotangents)
                for index, record in enumerate(records):
                    value = recorder.graph.localize(recorder.memory.read_tracked(record)) if record else None
                    self._keep(region, index, value, needed[index])
        except CaptureError:
            self._inline_next_time()
            raise
        return records

    def _inline_next_time(self) -> None:
        if self._calls_back and not self._recorder.is_strict:
            self._recorder.inlined.add(self._name)

    def _run_inline(self, shadows: Sequence[Tensor | None], needed: list[bool]) -> list[Record | None]:
        recorder = self._recorder
        if recorder.graph.region is not None:
            problem = f"{self._name}.backward cannot run within another Function's backward"
            refuse("autograd", problem, "Take that gradient outside the backward")
        running = recorder.gradients.running[-1]
        gradients = running.gradients_of(self._results)
        records = self._run(shadows, [gradients[each] for each in self._results])
        for value, record, is_needed in zip(self._inputs, records, needed, strict=True):
            if record is not None and is_needed:
                running.starts.append((value, recorder.memory.read_tracked(record)))
        return records

    def _fit(self, returned: Any) -> list[Tensor | None]:
        """Checks what the backward returned, and gives each gradient its input's type, as the engine does."""
        gradients = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        count = len(self._args)
        if len(gradients) < count or any(each is not None for each in gradients[count:]):
            refuse(
                "autograd",
                f"{self._name}.backward returned {len(gradients)} gradients, not {count}",
                "Return a gradient or None for each argument",
                self._where,
            )
        return [
            None if gradients[i] is None else gradients[i].sum_to_size(value.shape).to(value.dtype)
            for i, value in zip(self.positions, self._inputs, strict=True)
        ]

    def _keep(self, region: Region, index: int, new: Value | None, needed: bool) -> None:
        """One gradient must serve every pass. Each pass may leave out those that it does not need."""
        gradients, fingerprints = region.gradients, self._recorder.fingerprints
        old = gradients[index]
        if new is None and needed:
            self._withheld.add(index)
        agrees = not (index in self._withheld and (old or new))
        if old and new:
            both = torch.is_grad_enabled() and index in self._differentiable
            agrees = old is new if both else fingerprints[old] == fingerprints[new]
        if not agrees:
            refuse(
                "autograd",
                f"{self._name}.backward computes different things in two backward passes",
                "Make it depend only on its arguments and on what the forward saved",
                self._where,
            )
        if new and index not in self._differentiable:
            gradients[index] = new
            if torch.is_grad_enabled():
                self._differentiable.add(index)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) is not Number


def _requires_grad(recorder: Recording, value: Any) -> bool:
    return _is_tensor(value) and recorder.record_of(value).shadow.requires_grad
