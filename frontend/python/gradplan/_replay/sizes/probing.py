"""Records a path's log again at other sizes, with none of the user's Python."""

import warnings
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ... import _native
from ..._capture.base.trees import map_items
from ..._capture.graph.evaluating import nodes_behind
from ..._capture.graph.nodes import Node as GraphNode
from ..._capture.graph.nodes import Value, frozen
from ..._capture.graph.sources import Bindings
from ..._capture.graph.trace import Trace
from ..._capture.log.entries import Marker
from ..._capture.tracing.feed import Request
from ..._capture.tracing.tracer import Tracer
from ..endings import Conclusion
from ..keys import Decoder
from ..tree import Node, Site
from .templates import Formula, Sizes, Template, Templates, filled, integers_in, outline, parse_formula

_MOST_SIZES = 6


class Unpaddable(Exception):
    """No one plan serves these sizes. The text says why."""


class Variable(NamedTuple):
    """An integer that follows from no earlier one."""

    entry: int
    place: int  # among the integers of that entry's key
    seen: Sequence[int]  # in each sample


class _Axis(NamedTuple):
    entry: int
    tensor: int  # among those that it makes
    axis: int


def _graph_of(nodes: Sequence[GraphNode]) -> Hashable:
    def describe(node: GraphNode) -> Hashable:
        return node.op, frozen(map_items(Value, lambda each: each.type, node.args))

    return tuple(map(describe, nodes))


def operators_of(trace: Trace) -> Hashable:
    """Without their arguments, which the compiler compares."""

    def names(nodes: list[Any]) -> Hashable:
        return tuple((each["op"], len(each["out"]), names(each["args"].get("nodes", []))) for each in nodes)

    return names(trace.body["nodes"])


def sized_parts(node: Node) -> tuple[Any, ...]:
    """All of an entry that may follow the sizes."""
    return node.key, node.made, node.updates, node.result, node.reading and node.reading.geometry


@dataclass(eq=False)
class Probe:
    """The path at one point."""

    values: tuple[int, ...]  # of the variables
    nodes: list[Node]
    conclusion: Conclusion

    def sized_ending(self) -> tuple[Any, ...]:
        trace, outcome = self.conclusion.trace, self.conclusion.outcome
        return [each.shape for each in trace.outputs], outcome.made, outcome.aliases

    @cached_property
    def split(self) -> tuple[Any, list[int]]:
        """What all probes of a family share, and their integers."""
        if any(each.views for each in self.conclusion.outcome.aliases):
            raise Unpaddable("the step keeps a view whose place changes")
        integers: list[int] = []
        shared = outline((list(map(sized_parts, self.nodes)), self.sized_ending()), integers)
        readings = [each.reading for each in self.nodes if each.reading is not None]
        evaluated = [each.evaluation and _graph_of(each.evaluation.nodes) for each in readings]
        guards = [_graph_of(nodes_behind(x.value)) for each in self.nodes for x in each.guards]
        trace = self.conclusion.trace
        return (shared, evaluated, guards, operators_of(trace), list(trace.state)), integers


class Guess:
    """How the integers that Python passes follow from a few variables, as far as the samples tell.

    Each call checks them, so a wrong guess only misses.
    """

    def __init__(self, samples: Sequence[list[Node]], varying: Container[Site]) -> None:
        """The last sample gives all that they share. The numbers at `varying` are inputs anyway."""
        self.path = samples[-1]
        self.variables: list[Variable] = []
        self._origins: list[int | _Axis] = []  # of the formulas' sizes: a variable's number, or an axis
        self._formulas: list[Formula] = []
        self._keys = self._fit_keys(samples)
        self._vary = [
            nodes[-1].site in varying or any(x.varies or x.numbers != nodes[-1].numbers for x in nodes)
            for nodes in zip(*samples, strict=True)
        ]
        if not 0 < len(self.variables) <= _MOST_SIZES:
            raise Unpaddable(f"{len(self.variables)} sizes change on their own")

    def _fit_keys(self, samples: Sequence[list[Node]]) -> list[Template | None]:
        found: dict[tuple[int, ...], Variable | _Axis] = {}
        keys = []
        for entry, nodes in enumerate(zip(*samples, strict=True)):
            keys.append(list(zip(*(integers_in(each.key) for each in nodes), strict=True)))
            for place, series in enumerate(keys[-1]):
                found.setdefault(series, Variable(entry, place, series))
            for tensor, layouts in enumerate(zip(*(each.made for each in nodes), strict=False)):
                for axis, series in enumerate(zip(*(each.shape for each in layouts), strict=False)):
                    found.setdefault(series, _Axis(entry, tensor, axis))
        found = {series: origin for series, origin in found.items() if len(set(series)) > 1}
        texts, _ = _native.fit_series([(type(x) is _Axis, series) for series, x in found.items()], True)
        for origin, text in zip(found.values(), texts, strict=True):
            self._formulas.append(parse_formula(text or f"s[{len(self._origins)}]"))
            if text is None:
                self._origins.append(origin if isinstance(origin, _Axis) else len(self.variables))
                self.variables += [origin] if isinstance(origin, Variable) else []
        templates = Templates()
        numbers = {series: number for number, series in enumerate(found)}
        return [
            templates.of(node.key, map(numbers.get, key)) for node, key in zip(self.path, keys, strict=True)
        ]

    @cached_property
    def sized_tensors(self) -> set[int]:
        """The positions of the outside tensors whose traits change."""
        sizes = Sizes([lambda _: -1] * len(self._formulas))
        changed = set()
        for node, key in zip(self.path, self._keys, strict=True):
            if key is not None and node.admitted:
                pairs = zip(node.admitted, _decode(node, key(sizes)).admitted, strict=True)
                changed |= {old[0] for old, new in pairs if old != new}
        return changed

    def probe(
        self,
        values: Sequence[int],
        bindings: Bindings,
        request: Request,
        conclude: Callable[[list[Node], Tracer], Conclusion],
    ) -> Probe:
        """The bindings are those of any call on this path. Raises what PyTorch does at these sizes."""
        nodes: list[Node] = []
        tracer, origins = Tracer(bindings, request), self._origins

        class Known(dict[int, int]):
            def __missing__(self, index: int) -> int:
                if isinstance(origin := origins[index], int):
                    return values[origin]
                if tracer.count <= origin.entry:
                    tracer.record(nodes[tracer.count :])
                return nodes[origin.entry].made[origin.tensor].shape[origin.axis]

        sizes = Sizes(self._formulas)
        sizes.known = Known()  # type: ignore[assignment]
        sized: set[int] = set()  # the tensors whose shapes or values follow the sizes
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for sample, key, varies in zip(self.path, self._keys, self._vary, strict=True):
                    node = _decode(sample, filled(sample.key, key, sizes))
                    node.varies = varies and sample.counts[1] > sample.parent.counts[1]  # type: ignore[union-attr]
                    node.numbers = None if node.varies else sample.numbers
                    if key is not None or not sized.isdisjoint(sample.touches):
                        sized |= {*sample.writes, *range(sample.first_made, sample.counts[0])}
                        sized |= {position for position, _ in sample.admitted if key is not None}
                        node.must_pause = node.function is Marker.READ
                    nodes.append(node)
                tracer.record(nodes[tracer.count :])
                for parent, node in zip([self.path[0].parent, *nodes], nodes, strict=False):
                    node.parent = parent
                    node.sum_up()
                return Probe(tuple(values), nodes, tracer.ask(lambda own: conclude(nodes, own)))
        finally:
            tracer.close()


def _decode(sample: Node, key: Any) -> Node:
    """A node in the sample's place, that has yet to be recorded."""
    assert sample.parent is not None
    decoder = Decoder(sample.parent.counts)
    args, kwargs = decoder.arguments(key)
    node = Node(sample.function, args, kwargs, sample.modes, sample.line, decoder.admitted, sample.first_made)
    return replace(
        node,
        key=key,
        site=sample.site,
        counts=sample.counts,
        depth=sample.depth,
        is_beneath=sample.is_beneath,
    )
