"""How a call gets a value that Python reads: from a pause of its plan, or in a few steps of PyTorch's."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..base.locations import refuse
from ..base.trees import items_of
from ..graph.evaluating import compute, evaluate, is_quick, nodes_behind
from ..graph.memory import Record
from ..graph.nodes import CONSTANTS, Node, Value
from ..graph.sources import Bindings, Fetch
from .feed import Feed


@dataclass(eq=False)
class Evaluation:
    """For what depends only on constants, earlier reads and a few small tensors, such as a counter."""

    value: Value
    nodes: list[Node] = field(default_factory=list)
    fetches: dict[Value, Fetch] = field(default_factory=dict)
    outside: list[int] = field(default_factory=list)  # the positions that it reads

    def __call__(self, bindings: Bindings) -> Tensor:
        tensors = {value: fetch(bindings).detach() for value, fetch in self.fetches.items()}
        compute(self.nodes, tensors)
        return tensors[self.value]


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Reading:
    pause: int  # from 1, or 0 if there is an evaluation
    evaluation: Evaluation | None
    history: str | None  # the name that eager prints as its grad_fn
    base: int | None  # the outside tensor in whose memory it lies
    geometry: Geometry | None  # and where, if that is the same in every call


def _value_read(pause: int, bindings: Bindings) -> Tensor:
    return bindings.values_read[pause - 1].cpu()


class Reads:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.paused: dict[Value, int] = {}
        self.on_device: set[int] = set()  # the outputs of pauses that need not come to the host

    def value_of(self, tensor: Tensor) -> Value:
        recorder = self._feed.recorder
        value = recorder.memory.read(recorder.record_of(tensor))
        while value.node is not None and value.node.op == "stop_gradient":
            value = value.node.args["value"]
        return value

    def add(self, tensor: Tensor, stays_on_device: bool) -> Reading:
        recorder = self._feed.recorder
        record, value = recorder.record_of(tensor), self.value_of(tensor)
        history = None if record.shadow.grad_fn is None else record.shadow.grad_fn.name()
        place = self._place_of(record)
        is_at_hand = value in self.paused or value in recorder.sources.by_value
        if (is_at_hand or not self._feed.entry.must_pause) and (evaluation := self._evaluation(value)):
            return Reading(0, evaluation, history, *place)
        if recorder.graph.region is not None:
            refuse(
                "data_dependence",
                "a custom backward or a branch of torch.cond cannot read a tensor's data",
                "Keep it a tensor, and choose with torch.where",
            )
        if stays_on_device and tensor.is_cuda:
            self.on_device.add(len(self.paused))
        recorder.sources.pauses = self.paused[value] = len(self.paused) + 1
        recorder.graph.add("pause", {"name": f"read.{len(self.paused)}", "value": value}, [])
        return Reading(len(self.paused), None, history, *place)

    def _place_of(self, record: Record) -> tuple[int | None, Geometry | None]:
        feed = self._feed
        base = feed.roots.get(record.root, -1)
        if base not in feed.outside or feed.outside[base].stand_in.record is not record.root:
            return None, None
        if (shadow := record.geometry()) is None:
            return base, None
        return base, Geometry(shadow.shape, shadow.stride(), int(shadow.storage_offset()))

    def _evaluation(self, value: Value) -> Evaluation | None:
        if value.depends_on == CONSTANTS:
            constant = evaluate(value, {})
            return Evaluation(value, fetches={value: lambda _: constant})
        if not is_quick(value, self.paused):
            return None
        evaluation, sources = Evaluation(value), self._feed.recorder.sources.by_value
        positions = {each.source.value: position for position, each in self._feed.outside.items()}
        for node in nodes_behind(value, known=self.paused):
            if node.value not in sources:
                evaluation.nodes.append(node)
                continue
            source = sources[node.value]
            if node.value is not value and source.traits is not None and source.traits.device.type != "cpu":
                return None
            evaluation.fetches[node.value] = source.fetch
            evaluation.outside += [positions[node.value]] if node.value in positions else []
        for operand in [value, *items_of(Value, [node.args for node in evaluation.nodes])]:
            if operand in self.paused:
                evaluation.fetches[operand] = partial(_value_read, self.paused[operand])
        return evaluation
