"""Which gradients, buffers and results a step shares with the other ranks."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..base.internals import aten
from ..base.locations import refuse
from ..graph.nodes import DATA, Value
from ..graph.trace import Replicas
from .tensors import Outside, Tensors


class Replication:
    """With `replicas=N`, a step is as if DistributedDataParallel wrapped whatever is not wrapped already."""

    def __init__(self, recorder: Tensors, asked: int | None, modules: Iterable[nn.Module]) -> None:
        self._recorder, self._asked = recorder, asked
        self._group: Any = None
        self.count = asked or 1
        self.has_own_calls = False
        self.turn: Value | None = None  # true, but only known once the code's own calls so far have ended
        self._buffers = {id(buffer) for module in modules for buffer in module.buffers()}
        self._wrapped: dict[int, bool] = {}  # by tensor: whether its wrapper now averages or broadcasts it
        self._averages_unwrapped = False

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

    def add_wrapped(self, tensors: Iterable[Tensor], is_shared: bool) -> None:
        self._wrapped.update(dict.fromkeys(map(id, tensors), is_shared))

    def is_wrapped(self, outside: Outside) -> bool:
        return id(outside.tensor) in self._wrapped

    def averages(self, outside: Outside | None) -> bool:
        """Whether the backward pass that has just reached this tensor averages its gradient."""
        if outside is None or outside.source.role != "parameter" or self.count == 1:
            return False
        if self.is_wrapped(outside):
            return self._wrapped[id(outside.tensor)]
        self._averages_unwrapped |= self._asked is not None
        return self._asked is not None

    def exchange(self, op: str, value: Value, shape: tuple[int, ...], **args: Any) -> Value:
        args |= {"value": value, "replicas": self.count}
        return self._recorder.graph.add(op, args, [(value.dtype, shape)]).value

    def exchange_in_turn(self, op: str, value: Value, shape: tuple[int, ...], **args: Any) -> Value:
        """For the code's own calls. The ranks may use the results differently, or not at all, so only a
        chain of dependencies that ends in an output keeps every plan's calls, and keeps them in order."""
        graph = self._recorder.graph
        if not graph.is_outermost() or not graph.prologue:
            return self.exchange(op, value, shape, **args)
        turn = self.turn or self._true_after(graph.prologue[0].value)
        value = graph.select(turn, value, graph.convert(turn, value.dtype))
        # The ranks compare the lines of what they exchange, and may each make this call on another.
        graph.nodes[-1].location = graph.prologue[0].location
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
        )
