"""Plans for the reads of a path that has no plan yet, each of which goes on from where the last has ended.

A step may read hundreds of values, one for each gradient. To compile the model for each would take minutes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..base.locations import here
from ..graph.nodes import Node, Value
from ..graph.serializing import Pruner
from ..graph.trace import Slot, Supply, Trace
from .builder import TraceBuilder
from .tracer import Tracer

_MOST_ACTIVATION_BYTES = 256 << 20  # a plan need never store what eager does


def _flattened(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.body is not None:
            yield from _flattened(node.body)
        elif node.op != "pause":
            yield node


def _results_of(nodes: Iterator[Node]) -> list[Value]:
    return [each for node in nodes for each in node.out if each is not None]


@dataclass(eq=False)
class Prefixes:
    """For one recording."""

    tracer: Tracer
    _carried: dict[Value, Tensor] = field(default_factory=dict)
    _checked: set[Node] = field(default_factory=set)
    _coming: list[Value] = field(default_factory=list)

    def build(self, live: Sequence[int], carries: bool) -> Trace:
        """`live` are the positions of the proxies that Python holds, and so may go on from."""
        builder, feed = TraceBuilder(self.tracer), self.tracer.feed
        *_, read = builder.markers.reads.paused
        held = [feed.recorder.data_of(feed.values[each]) for each in live]
        whole = list(_flattened(feed.recorder.graph.nodes))
        inputs = [
            Node("input", {"name": f"carried.{index}"}, here(), out=[each])
            for index, each in enumerate(self._carried)
        ]
        rest = [node for node in whole if node not in self._checked and not self._is_carried(node)]
        needed = self._needed([*inputs, *rest], read)
        if is_whole := any(node.op == "grad" for node in needed):  # which goes back through what is carried
            self._carried.clear()
            needed = self._needed(whole, read)
        self._checked.update(node for node in whole if not node.out)

        computed = set(_results_of(node for node in needed if node.op != "input"))
        gradients = _results_of(node for node in needed if node.op == "grad")
        self._coming = [*dict.fromkeys([*gradients, *_affordable(held, computed)])] if carries else []
        trace = builder.build_prefix(read, None if is_whole else needed, self._coming)
        for node in (node for node in needed if node.op == "input"):
            supply = Supply(lambda _, tensor=self._carried[node.value]: tensor, 0, None)  # type: ignore[misc]
            trace.inputs[Slot(node.args["name"], *node.value.type)] = supply
        for each in self._carried.keys() - set(held):
            if each.node is None or each.node.op != "grad":
                del self._carried[each]
        return trace

    def take(self, outputs: Sequence[Tensor]) -> None:
        """Those of the latest prefix, after its read."""
        self._carried.update(zip(self._coming, outputs, strict=True))

    def _is_carried(self, node: Node) -> bool:
        return bool(node.out) and all(each is None or each in self._carried for each in node.out)

    @staticmethod
    def _needed(nodes: list[Node], read: Value) -> list[Node]:
        pruner = Pruner()
        pruner.live.add(read)
        return pruner.prune(nodes)


def _affordable(held: Sequence[Value], computed: set[Value]) -> Iterator[Value]:
    """The latest first."""
    room = _MOST_ACTIVATION_BYTES
    for value in reversed(held):
        if value in computed and (size := math.prod(value.shape) * value.dtype.itemsize) <= room:
            room -= size
            yield value
