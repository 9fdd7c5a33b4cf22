"""Makes a trace of what has been recorded, with the outputs and the writes that it is given."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from ..base.locations import here
from ..graph.nodes import Node, Value
from ..graph.serializing import Pruner, write_entry
from ..graph.sources import INPUT, Source, UniqueNames
from ..graph.trace import Slot, StateSlot, Supply, Trace
from .tracer import Tracer


def _without_pauses(nodes: list[Node]) -> list[Node]:
    def plain(node: Node) -> Node:
        if node.body is not None:
            return replace(node, body=_without_pauses(node.body))
        if "after" in node.args and node.operator is None:
            return replace(node, args={key: each for key, each in node.args.items() if key != "after"})
        return node

    return [plain(node) for node in nodes if node.op != "pause"]


class TraceBuilder:
    def __init__(self, tracer: Tracer) -> None:
        self.feed, self.markers, self.recorder = tracer.feed, tracer.markers, tracer.feed.recorder
        self.kept: list[Source] = []  # what the plan has even if it does not use it
        self._paused = [(f"read.{number}", value) for value, number in self.markers.reads.paused.items()]
        self._outputs: list[tuple[str, Value]] = []
        self._names = UniqueNames()
        for name, _ in self._paused:
            self._names.claim(name)

    def add_output(self, name: str, value: Value) -> int:
        """Gives its place among the trace's outputs."""
        self._outputs.append((self._names.claim(name), value))
        return len(self._paused) + len(self._outputs) - 1

    def pause_at_outputs(self) -> int:
        """Each output so far gets a pause. Gives the number of the last."""
        on_device = self.markers.reads.on_device
        for name, value in self._outputs:
            self.recorder.graph.add("pause", {"name": name, "value": value}, [])
            on_device.add(len(self._paused))
            self._paused.append((name, value))
        self._outputs.clear()
        self.recorder.sources.pauses = len(self._paused)
        return len(self._paused)

    def add_result(self, name: str, tensor: Tensor, is_loss: bool) -> int:
        return self.add_output(
            name, self.recorder.replication.reported(self.recorder.data_of(tensor), is_loss)
        )

    def finish_updates(self) -> dict[Optimizer, int]:
        """Gives, for each optimizer whose steps may all be skipped, the output that says so."""
        skipped = {}
        for optimizer, steps in self.markers.steps.items():
            steps.conclude()
            if steps.skipped is not None:
                skipped[optimizer] = self.add_output("skipped", steps.skipped)
        if (turn := self.recorder.replication.turn) is not None:
            self.add_output("exchanged", turn)
        return skipped

    def build(self) -> Trace:
        sources = self.recorder.sources.by_value.values()
        ends = [
            Node("write", {"state": s.name, "value": s.final}, here())
            for s in self._sorted(sources)
            if s.final
        ]
        return self._build([*self.recorder.graph.nodes], ends, self._paused)

    def build_prefix(
        self, value: Value | None = None, nodes: list[Node] | None = None, others: Iterable[Value] = ()
    ) -> Trace:
        """Of a plan that only computes that, or else the last read, for a path that has no plan yet."""
        self.add_output("read", value or self._paused[-1][1])
        for each in others:
            self.add_output(f"kept.{len(self._outputs)}", each)
        trace = self._build(self.recorder.graph.nodes if nodes is None else nodes, [], [])
        trace.inputs = {slot: replace(supply, after=0) for slot, supply in trace.inputs.items()}
        trace.state = {slot: replace(supply, after=0) for slot, supply in trace.state.items()}
        if trace.replicas.count > 1:  # at its end the ranks would share their checks, which need not be alike
            trace.body["nodes"][-1]["op"], trace.pauses = "pause", 1
        return trace

    def _sorted(self, sources: Iterable[Source]) -> list[Source]:
        """Arguments and the modules' state come in their own order, whatever Python has used first."""
        order = self.feed.request.names.order
        return sorted(sources, key=lambda each: order.get(each.name, len(order)))

    def _build(self, nodes: list[Node], writes: list[Node], paused: list[tuple[str, Value]]) -> Trace:
        recorder, is_prefix = self.recorder, paused is not self._paused
        replicas = recorder.replication.conclude()
        sources = self._sorted(recorder.sources.by_value.values())
        outputs = [Node("output", {"name": name, "value": value}, here()) for name, value in self._outputs]
        nodes = [*(each.value.node for each in sources if each.value.node), *nodes, *outputs, *writes]
        pruner = Pruner()
        pruner.live.update(each.value for each in self.kept if each.role == INPUT)
        nodes = pruner.prune(_without_pauses(nodes) if is_prefix else nodes)
        kept, written = set(self.kept), {node.args["state"] for node in writes}
        inputs, state = {}, {}
        for each in sources:
            if each.role == INPUT and each.value in pruner.live:
                inputs[Slot(each.name, *each.value.type)] = Supply.of(each)
            elif each.role != INPUT and (each.value in pruner.live or each.name in written or each in kept):
                is_written = each.name in written
                increment = each.increment() if is_written else None
                slot = StateSlot(
                    each.name,
                    *each.value.type,
                    each.role,
                    is_written,
                    each.fresh,
                    increment,
                    each.is_refilled,
                    each.is_versioned,
                )
                state[slot] = Supply.of(each)
        return Trace(
            write_entry(nodes, pruner),
            inputs,
            state,
            [Slot(name, *value.type) for name, value in (*paused, *self._outputs)],
            len(paused),
            self.feed.device,
            self.feed.tf32,
            replicas,
            recorder.scales_gradients,
            is_prefix,
            frozenset(self.markers.reads.on_device),
        )
