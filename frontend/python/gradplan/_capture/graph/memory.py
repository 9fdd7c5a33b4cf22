"""Turns views and writes into values.

A view remembers its parent. A write climbs from parent to parent, and gives the root a new value and version.
A view of an older version is rebuilt when it is next read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..base.internals import is_alias
from ..base.locations import refuse
from ..base.operators import Operator
from ..base.trees import map_items
from .nodes import Graph, Node, Region, Value


class OperatorName(str):
    """How a `view_scatter` names a view operator."""

    operator: Operator


class View:
    """How a tensor is taken from its parent: as a result of `node`, which had `parent` among its operands."""

    def __init__(self, node: Node, result: int, parent: Value) -> None:
        self._node, self._result, self._parent = node, result, parent

    @property
    def conjugates(self) -> bool:
        return self._node.op == "aten._conj.default"

    @property
    def is_fixed(self) -> bool:
        """Whether a place in memory, the same in every call, is all that there is to it."""
        return not self.conjugates

    def take(self, graph: Graph, parent: Value) -> Value:
        node = self._node
        assert node.operator is not None
        args = map_items(Value, lambda each: parent if each is self._parent else each, node.args)
        value = graph.add(node.operator, args, [out.type if out else None for out in node.out]).out[
            self._result
        ]
        assert value is not None
        return value

    def put(self, graph: Graph, parent: Value, value: Value) -> Value:
        node = self._node
        assert node.operator is not None
        first, *others = node.args
        if node.args[first] is not self._parent:
            refuse(
                "aliasing", f"the result of {node.op} is a view, and cannot be written to", "Clone it first"
            )
        name = OperatorName(node.op)
        name.operator = node.operator
        step: dict[str, Any] = {"op": name, "args": {other: node.args[other] for other in others}}
        if len(node.out) > 1:
            step["result"] = self._result
        return graph.add(
            "view_scatter", {"base": parent, "value": value, "view": [step]}, [parent.type]
        ).value


@dataclass(eq=False, slots=True, repr=False)
class Record:
    """What the capture knows of one tensor."""

    shadow: Tensor
    value: Value
    identity: Value | None  # where its gradient goes, if it has one
    region: Region | None
    serial: int
    parent: "Record | None" = None
    view: View | None = None  # None if it is the whole of its parent
    detached: bool = False  # it shares its parent's data, but not its gradient
    version: int = 0
    is_consumed: bool = False  # by an operator whose backward may have saved it

    @property
    def root(self) -> "Record":
        record = self
        while record.parent is not None:
            record = record.parent
        return record

    @property
    def is_conjugate(self) -> bool:
        """Whether eager's tensor has the conjugate bit, or as an imaginary part of such, the negative one."""
        flips = self.view is not None and self.view.conjugates
        return self.parent is not None and flips != self.parent.is_conjugate

    def geometry(self) -> Tensor | None:
        """A shadow that lies in its root's as the tensor does, in every call."""
        record = self
        while record.view is None and record.parent is not None:
            record = record.parent
        shadow = record.shadow
        while record.parent is not None:
            if record.view is not None and not record.view.is_fixed:
                return None
            record = record.parent
        root = record.shadow
        return shadow if shadow is root or (shadow.dtype == root.dtype and is_alias(shadow, root)) else None


class Memory:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._journal: dict[Record, tuple[Value, Value | None, int]] | None = None
        self.written: list[Record] = []  # the root of each write, for the caller to take

    def new(self, shadow: Tensor, value: Value) -> Record:
        identity = value if shadow.requires_grad else None
        return Record(shadow, value, identity, self._graph.region, self._graph.next_serial())

    def new_outside(self, shadow: Tensor, value: Value) -> Record:
        """For a tensor that was there before the step, whenever it is first seen."""
        return Record(shadow, value, value if shadow.requires_grad else None, region=None, serial=0)

    def new_view(self, shadow: Tensor, value: Value, parent: Record, view: View | None) -> Record:
        record = self.new(shadow, value)
        record.parent, record.view, record.version = parent, view, parent.root.version
        record.detached = parent.shadow.requires_grad and not shadow.requires_grad
        return record

    def new_detached(self, shadow: Tensor, parent: Record) -> Record:
        record = self.new_view(shadow, self.read(parent), parent, None)
        record.detached = True
        return record

    def read(self, record: Record) -> Value:
        """Its data. Gradients may go anywhere from there."""
        parent = record.parent
        if parent is None:
            return record.value
        version = parent.root.version
        if record.version != version or not self._graph.sees(record.value):
            value = self.read(parent) if record.detached else self.read_tracked(parent)
            record.value = record.view.take(self._graph, value) if record.view else value
            record.version = version
            if not record.detached:
                record.identity = record.value if record.value.active else None
        return record.value

    def read_untracked(self, record: Record) -> Value:
        return self._graph.stop_gradient(self.read(record))

    def read_tracked(self, record: Record) -> Value:
        value = self.read(record)
        if record.identity is None or not record.shadow.requires_grad:
            return self._graph.stop_gradient(value)
        if record.identity is value:
            return value
        args = {"value": value, "gradient_of": record.identity}
        return self._graph.add("with_gradient_of", args, [value.type]).value

    def write(self, record: Record, value: Value, tracked: bool) -> None:
        """An untracked write changes the data, and leaves the gradient going where it went."""
        root = record.root
        if root.region is not (region := self._graph.region):
            if any(each is not None and each.is_branch for each in (region, root.region)):
                refuse(
                    "side_effect",
                    "a write cannot cross the edge of a branch of torch.cond",
                    "Return the new value from both branches",
                )
            refuse(
                "autograd",
                "a custom backward changes a tensor from outside it",
                "Write to a clone, or make the change outside the backward",
            )
        self.written.append(root)
        version = self._graph.next_serial()
        while (parent := record.parent) is not None:
            if record.detached:
                self._store(record, value, tracked, version)
                tracked = False
            if record.view is not None:
                base = self.read_tracked(parent) if tracked else self.read(parent)
                value = record.view.put(self._graph, base, value)
            record = parent
        self._store(root, value, tracked, version)

    def _store(self, record: Record, value: Value, tracked: bool, version: int) -> None:
        if self._journal is not None:
            self._journal.setdefault(record, (record.value, record.identity, record.version))
        record.value, record.version = value, version
        if tracked:
            record.identity = value

    @contextmanager
    def trial(self) -> Iterator[dict[Record, Value]]:
        """Undoes the writes within. Afterwards the dict holds what they left in the roots from before."""
        start = self._graph.next_serial()
        written: dict[Record, Value] = {}
        outer, self._journal = self._journal, {}
        try:
            yield written
        finally:
            for record, before in self._journal.items():
                if record.serial < start:
                    if record.parent is None:
                        written[record] = record.value
                    record.value, record.identity, record.version = before
            self._journal = outer

    @property
    def is_trial_clean(self) -> bool:
        return not self._journal
