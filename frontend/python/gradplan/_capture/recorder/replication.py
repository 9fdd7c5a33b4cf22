"""Which gradients, buffers and results a step shares with the other ranks."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..base.internals import aten
from ..base.locations import refuse
from ..graph.nodes import DATA, Value
from ..graph.sources import Fetch
from ..graph.trace import Replicas
from .tensors import Outside, Tensors


def managed_by(wrapper: Any, named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    return [(name, each) for name, each in named if name not in wrapper.parameters_to_ignore]


def broadcast_by(wrapper: Any) -> list[Tensor]:
    """The buffers that a DistributedDataParallel takes from rank 0."""
    named = wrapper.module.named_buffers() if wrapper.broadcast_buffers else ()
    return [each for _, each in managed_by(wrapper, named)]


def names_within(wrapper: Any, number: int) -> dict[int, str]:
    """By the ids of its tensors. Wrappers are numbered as a call first trains them."""
    named = (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
    return {id(each): f"{number}.{name}" for name, each in named}


class Replication:
    """With `replicas=N`, a step is as if DistributedDataParallel wrapped whatever is not wrapped already.

    Each exchange has a name, which is the same on every rank whatever path it has taken.
    """

    def __init__(self, recorder: Tensors, asked: int | None, modules: Iterable[nn.Module]) -> None:
        self._recorder, self._asked = recorder, asked
        self._group: Any = None
        self.count = asked or 1
        self.has_own_calls = False
        self.turn: Value | None = None  # true, but only known once the code's own calls so far have ended
        self._buffers = {id(buffer) for module in modules for buffer in module.buffers()}
        self._wrapped: dict[int, bool] = {}  # by tensor: whether its wrapper now averages or broadcasts it
        self._averages_unwrapped = False
        self._wrappers: dict[Any, int] = {}  # numbered by their first use
        self._wrapped_names: dict[int, str] = {}
        self._gradient_names: dict[int, str] = {}  # by parameter, for the latest pass that has reached it
        self._subjects: dict[str, tuple[str, Fetch]] = {}
        self._exchanged: dict[str, Value] = {}
        self._calls = 0  # of `exchange`
        self._entries = 0  # that need the other ranks, before the current one
        self._is_entry_shared = False
        self._averaged: list[Tensor] = []  # by the current entry

    def end_entry(self) -> tuple[int, list[Tensor]]:
        """Gives how many so far need the other ranks, and the parameters that this one averages for."""
        self._entries, self._is_entry_shared = self._entries + self._is_entry_shared, False
        averaged, self._averaged = self._averaged, []
        return self._entries, averaged

    def join(self, group: Any) -> int:
        """Makes it the step's process group, and returns its size. None stands for the default one."""
        if group is None and not dist.is_initialized():
            return self.count
        group = group or dist.group.WORLD
        size = dist.get_world_size(group)
        if self._asked not in (None, size):
            refuse(
                "replicas",
                f"this uses a process group of {size} rank{'s' * (size != 1)}, but replicas={self._asked}",
                "Give the two the same size, or leave `replicas` out",
            )
        if self._group not in (None, group):
            refuse("replicas", "this uses a second process group", "Use one for the whole step")
        self._group, self.count = group, size
        return size

    def enter_wrapper(self, wrapper: Any, syncs: bool) -> None:
        """For the forward pass of a DistributedDataParallel."""
        if self.join(wrapper.process_group) == 1 or not torch.is_grad_enabled():
            return
        module, number = wrapper.module, self._wrappers.setdefault(wrapper, len(self._wrappers))
        parameters, buffers = managed_by(wrapper, module.named_parameters()), broadcast_by(wrapper)
        self._wrapped |= dict.fromkeys(map(id, (*module.parameters(), *module.buffers())), False)
        self._wrapped |= dict.fromkeys(map(id, (*dict(parameters).values(), *buffers)), syncs)
        self._wrapped_names |= names_within(wrapper, number)
        self._is_entry_shared |= syncs and bool(buffers)

    def averages(self, outside: Outside | None) -> bool:
        """Whether the backward pass that has just reached this tensor averages its gradient."""
        if outside is None or outside.source.role != "parameter" or self.count == 1:
            return False
        key = id(outside.tensor)
        if not self._wrapped.get(key, self._asked is not None):
            return False
        self._averages_unwrapped |= key not in self._wrapped
        self._is_entry_shared = True
        stem = f"mean.{self._entries}."
        name = self._gradient_names[key] = stem + self._wrapped_names.get(key, outside.source.name)
        self._subjects[name] = stem, outside.source.fetch
        self._averaged.append(outside.tensor)
        return True

    def mean_gradient(self, outside: Outside | None, own: Value) -> Value:
        assert outside is not None
        return self._add("parameter_gradient", self._gradient_names[id(outside.tensor)], own.shape, value=own)

    def exchange(self, op: str, value: Value, shape: tuple[int, ...], **args: Any) -> Value:
        self._calls += 1
        self._is_entry_shared |= self.count > 1
        return self._add(op, f"{op}.{self._calls}", shape, value=value, replicas=self.count, **args)

    def _add(self, op: str, name: str, shape: tuple[int, ...], **args: Any) -> Value:
        graph = self._recorder.graph
        result = graph.add(op, args | {"name": name}, [(args["value"].dtype, shape)]).value
        if graph.region is None:
            self._exchanged[name] = result
        return result

    def witness_of(self, names: Collection[str]) -> Value:
        """A scalar that a plan can compute only by making those exchanges."""
        graph = self._recorder.graph
        witness = graph.constant(True, (torch.bool, ()))
        for value in (value for name, value in self._exchanged.items() if name in names):
            witness = graph.apply(aten.logical_and.default, witness.type, witness, self._true_after(value))
        return witness

    def exchange_in_turn(self, op: str, value: Value, shape: tuple[int, ...], **args: Any) -> Value:
        """For the code's own calls. The ranks may use the results differently, or not at all, so only a
        chain of dependencies that ends in an output keeps every plan's calls, and keeps them in order."""
        graph = self._recorder.graph
        if not graph.is_outermost() or not graph.prologue:
            return self.exchange(op, value, shape, **args)
        turn = self.turn or self._true_after(graph.prologue[0].value)
        value = graph.select(turn, value, graph.convert(turn, value.dtype))
        result = self.exchange(op, value, shape, **args)
        self.turn = self._true_after(result)
        return result

    def _true_after(self, value: Value) -> Value:
        graph = self._recorder.graph
        flat = graph.apply(aten.reshape.default, (value.dtype, (math.prod(value.shape),)), value, [-1])
        first = graph.convert(graph.apply(aten.select.int, (value.dtype, ()), flat, 0, 0), torch.float32)
        return graph.apply(aten.ne.Scalar, (torch.bool, ()), first, math.nan)

    def reported(self, value: Value, is_loss: bool) -> Value:
        """A float scalar that a training step returns is the mean, unless wrappers say what is exchanged."""
        is_figure = (
            (is_loss or not value.shape) and value.dtype.is_floating_point and value.depends_on == DATA
        )
        if not (self._averages_unwrapped and is_figure):
            return value
        return self.exchange("all_reduce", value, value.shape, combiner="mean")

    def conclude(self) -> Replicas:
        """Marks the buffers that each rank keeps for itself."""
        if self.count == 1:
            return Replicas()
        first_shared = set()
        for outside in self._recorder.outside.values():
            source, key = outside.source, id(outside.tensor)
            if source.role == "buffer":  # the compiler names its broadcast
                self._subjects[source.name] = "", source.fetch
            is_ours = self._asked is not None and key not in self._wrapped
            if is_ours and (source.role == "parameter" or key in self._buffers):
                first_shared.add(source.name)
            elif source.role == "buffer" and not self._wrapped.get(key) and source.value.node is not None:
                source.value.node.args["unshared"] = True
        first_shared |= {
            each.name for each in self._recorder.sources.by_value.values() if each.role == "optimizer"
        }
        return Replicas(
            self.count,
            None if self._group is dist.group.WORLD else self._group,
            self.has_own_calls,
            frozenset(first_shared if self._averages_unwrapped else ()),
            dict(self._subjects),
        )
