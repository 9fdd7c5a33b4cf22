"""Records the entries that are no torch function. Each runs with the interception suspended."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..base.functions import Marks
from ..base.locations import refuse
from ..graph.nodes import CONSTANTS, DATA
from ..log.entries import Callback, Entry, Marker, NumberRef, fill
from ..recorder import branches, checks
from ..recorder.cond import Cond
from ..recorder.custom_functions import Application
from ..recorder.sparse_rows import touched_rows
from ..recorder.special_operators import only_element
from .feed import Feed
from .optimizers import Steps
from .reads import Reads


class Markers:
    """Has a method for each marker, under its name."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._recorder = feed, feed.recorder
        self.reads = Reads(feed)
        self.steps: dict[Optimizer, Steps] = {}
        self.awaits_gradients = False  # whether a `.grad` was looked for that an earlier call may leave
        self._applications: dict[Hashable, Application] = {}
        self._checkpoints: list[ExitStack] = []
        self._conds: list[Cond] = []

    def steps_of(self, optimizer: Optimizer) -> Steps:
        if optimizer not in self.steps:
            self.steps[optimizer] = Steps(self._feed, optimizer)
        return self.steps[optimizer]

    def prepare(self, entry: Entry) -> None:
        if entry.function is Marker.STEP:
            self.steps_of(self._feed.value_of(entry.args[0])).name_state(entry.args[2])

    def operands(self, entry: Entry) -> tuple[Any, ...]:
        """Hyperparameters stay references, since they get their names only here."""
        kept = {Marker.STEP: 2, Marker.OWN_STEP: 1, Marker.SYMBOL: 0}.get(entry.function)
        return tuple(x if i == kept else fill(x, self._feed.value_of) for i, x in enumerate(entry.args))

    def perform(self, marker: Marker, operands: Sequence[Any]) -> Any:
        method: Callable[..., Any] = getattr(self, marker.name.lower())
        return method(*operands)

    # Data

    def data(self, tensor: Tensor, device: torch.device) -> Tensor:
        self._recorder.device = self._feed.use_device(device)
        return self._recorder.wrap(self._recorder.record_of(tensor))

    def read(self, tensor: Tensor, stays_on_device: bool) -> None:
        self._feed.entry.reading = self.reads.add(tensor, stays_on_device)

    def check(self, condition: Tensor, passes_if: bool, message: str, shown: Tensor | None) -> bool:
        recorder = self._recorder
        if shown is not None:
            recorder.graph.require(
                recorder.data_of(condition), message + ", but is {}", recorder.data_of(shown)
            )
            return True
        value = only_element(recorder, condition)
        if value.depends_on != DATA:
            return recorder.assumptions.truth(value)
        checks.require_truth(recorder.graph, value, message, passes_if)
        return passes_if

    def symbol(self, number: NumberRef, origin: Any) -> Tensor:
        if isinstance(origin, str):
            return self._feed.setting(number, origin)
        return self.steps_of(origin[0]).setting(origin[1], number)

    # Gradients

    def _tell(self, tensor: Tensor, found: Any) -> None:
        if found is not ...:
            self._recorder.gradients.tell(tensor, found)
            self._take_over(tensor)
            self.awaits_gradients |= (
                found is None and self._recorder.gradients.accumulator(tensor).grad is None
            )

    def _take_over(self, tensor: Tensor) -> None:
        feed = self._feed
        if (position := feed.positions[id(tensor)]) in feed.outside:
            feed.graded |= 1 << position
            feed.told |= 1 << position

    def node_name(self, tensor: Tensor) -> str | None:
        node = self._recorder.record_of(tensor).shadow.grad_fn
        return None if node is None else type(node).__name__

    def find_gradients(self, tensors: Sequence[Tensor], found: Sequence[Any]) -> tuple[bool, ...]:
        for pair in zip(tensors, found, strict=True):
            self._tell(*pair)
        return tuple(self._recorder.gradients.accumulator(each).grad is not None for each in tensors)

    def get_gradient(self, tensor: Tensor, found: Any) -> Tensor | None:
        self._tell(tensor, found)
        return self._recorder.gradients.get(tensor)

    def sparse_gradients(self, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        recorder = self._recorder
        found = [recorder.gradients.accumulator(each) for each in tensors]
        if any(each.grad is not None and each.lookups is None for each in found):
            refuse("optimizer", "SparseAdam has a dense gradient", "Use Adam")
        grads = [None if each.grad is None else recorder.detach(each.grad) for each in found]
        masks = [
            None if each.grad is None else touched_rows(recorder, each.grad, each.lookups or ())
            for each in found
        ]
        return grads, masks

    def set_gradients(self, tensors: Sequence[Tensor], grad: Tensor | None) -> None:
        for tensor in tensors:
            self._recorder.gradients.set(tensor, grad)
            self._take_over(tensor)

    def backward(self, outputs: Any, cotangents: Any, inputs: Any, _: bool, create_graph: bool) -> None:
        self._recorder.gradients.backward(outputs, cotangents, inputs or None, create_graph)

    def hook(self, tensor: Tensor, key: tuple[str, int]) -> None:
        gradients = self._recorder.gradients
        if key[0] != "accumulated":
            gradients.add_hook(tensor, partial(self._feed.call_hook, key))
        elif self._recorder.record_of(tensor).shadow.is_leaf:
            gradients.accumulator(tensor).hooks_after.append(partial(self._feed.call_hook, key, None))
        else:
            raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")

    def begin_function(self, key: Hashable, name: str, args: Sequence[Any]) -> None:
        def backward(saved: Any, cotangents: Any) -> Any:
            return self._feed.call_back(Callback(key, (saved, cotangents), torch.is_grad_enabled()))

        self._applications[key] = Application(self._recorder, name, args, backward, calls_back=True)

    def end_function(self, key: Hashable, _: Any, outputs: Sequence[Any], *marks: Any) -> list[Any]:
        return self._applications.pop(key).attach(outputs, Marks(*marks))

    # Regions

    def begin_checkpoint(self) -> None:
        self._checkpoints.append(ExitStack())
        self._checkpoints[-1].enter_context(self._recorder.graph.checkpoint())

    def end_checkpoint(self) -> None:
        self._checkpoints.pop().close()

    def begin_cond(self, predicate: Tensor, operands: Sequence[Tensor]) -> bool | None:
        """Gives the predicate if that is a constant."""
        condition = only_element(self._recorder, predicate)
        if condition.depends_on == CONSTANTS:
            return self._recorder.assumptions.truth(condition)
        self._conds.append(Cond(self._recorder, condition, operands))
        return None

    def otherwise(self, results: Sequence[Tensor]) -> None:
        self._conds[-1].otherwise(results)

    def end_cond(self, _: Tensor, __: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return self._conds.pop().join(results)

    # Optimizers

    def step(self, optimizer: Optimizer, kind: type, groups: Any, skips: Any, scale: Any) -> None:
        self.steps_of(optimizer).step_stock(kind, groups, skips, scale)

    def own_step(self, optimizer: Optimizer, groups: Any, skips: Any, closure_results: list[Any]) -> None:
        self.steps_of(optimizer).step_own(groups, skips, closure_results)

    def average(self, update: Callable[..., None], averaged: Any, model: Any, _: Any) -> None:
        branches.call_both_ways(self._recorder, update, averaged, model)

    # Replicas

    def join(self, group: Any) -> int:
        return self._recorder.replication.join(group)

    def wrapper(self, wrapper: Any, syncs: bool) -> None:
        self._recorder.replication.enter_wrapper(wrapper, syncs)

    def exchange(self, _: Any, op: str, tensor: Tensor, is_own_call: bool, options: Any) -> Tensor:
        """A new tensor, which has a gradient if `tensor` does."""
        recorder = self._recorder
        replication, record = recorder.replication, recorder.record_of(tensor)
        replication.has_own_calls |= is_own_call
        shadow = (
            record.shadow.expand(replication.count, *tensor.shape) if op == "all_gather" else record.shadow
        )
        shadow = shadow.sum(0, dtype=shadow.dtype) if op == "reduce_scatter" else shadow
        shadow = shadow.clone(memory_format=torch.contiguous_format)
        memory = recorder.memory
        value = memory.read_tracked(record) if shadow.requires_grad else memory.read_untracked(record)
        exchange = replication.exchange_in_turn if is_own_call else replication.exchange
        return recorder.new_tensor(exchange(op, value, tuple(shadow.shape), **dict(options)), shadow)
