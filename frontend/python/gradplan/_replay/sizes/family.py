"""A path whose integers are formulas, and one call's way along it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple

from ..._capture.graph.sources import Bindings
from ..._capture.tracing.outcome import Outcome
from ..keys import Decoder
from ..tree import Cause, Node
from .probing import Guess, Probe, sized_parts
from .templates import Formula, Sizes, Template, Templates, filled, integers_in, outline

_fields_of = attrgetter(*(each.name for each in fields(Node)))


class Range(NamedTuple):
    """A variable is `unit` times its size, which is from `low` to `high`."""

    unit: int
    low: int
    high: int


@dataclass(slots=True)
class _Step:
    node: Node  # at the first probe's sizes
    key: Template | None
    made: Template | None
    updates: Template | None
    result: Template | None
    geometry: Template | None
    binds: list[int]  # the places in its key of the variables that it brings
    lacked: dict[Hashable, Cause]  # what may come in its place, and the compiler lacks, by its outline


class Family:
    def __init__(
        self,
        guess: Guess,
        ranges: Sequence[Range],
        probes: Sequence[Probe],
        formulas: Sequence[Formula],
        numbers: Sequence[int | None],
    ) -> None:
        """`numbers` has, for each of a probe's integers, the number of its formula."""
        self.guess, self.ranges, self.formulas = guess, ranges, formulas
        self.first, self._numbers = probes[0], numbers
        self.traces = [(self.sizes_of(each), each.conclusion.trace.body) for each in probes]
        places, templates = iter(numbers), Templates()
        self.steps = [self._step(index, templates, places) for index in range(len(self.first.nodes))]
        shapes, *others = self.first.sized_ending()
        self._shapes = [(each, templates.of(each, places)) for each in shapes]
        self._made, self._aliases = (templates.of(each, places) for each in others)
        self._work: dict[tuple[int, ...], int] = {}

    def _step(self, index: int, templates: Templates, numbers: Iterator[int | None]) -> _Step:
        node, parent = self.first.nodes[index], self.guess.path[index].parent
        assert parent is not None
        key, made, updates, result, geometry = (templates.of(each, numbers) for each in sized_parts(node))
        binds = [each.place for each in self.guess.variables if each.entry == index]
        exits = (parent.exits or {}).items()
        lacked = {outline(exit_key, []): cause for exit_key, cause in exits if isinstance(cause, Cause)}
        node.is_reusable = False
        return _Step(node, key, made, updates, result, geometry, binds, lacked)

    @property
    def serves_all_samples(self) -> bool:
        pairs = zip(self.guess.variables, self.ranges, strict=True)
        return all(
            y.low <= max(2, min(x.seen) // y.unit) and max(x.seen) // y.unit <= y.high for x, y in pairs
        )

    def sizes_of(self, probe: Probe) -> tuple[int, ...]:
        return tuple(value // each.unit for value, each in zip(probe.values, self.ranges, strict=True))

    def values_at(self, sizes: Sequence[int]) -> list[int]:
        return [size * each.unit for size, each in zip(sizes, self.ranges, strict=True)]

    def predicts(self, probe: Probe) -> bool:
        (shared, integers), (own, firsts) = probe.split, self.first.split
        sizes = Sizes(self.formulas, self.sizes_of(probe))
        pairs = zip(self._numbers, firsts, strict=True)
        return shared == own and integers == [first if n is None else sizes[n] for n, first in pairs]

    def output_shape(self, sizes: Sizes, index: int) -> tuple[int, ...]:
        shape: tuple[int, ...] = filled(*self._shapes[index], sizes)
        return shape

    def outcome(self, sizes: Sizes) -> Outcome:
        first = self.first.conclusion.outcome
        made, aliases = filled(first.made, self._made, sizes), filled(first.aliases, self._aliases, sizes)
        return replace(first, made=made, aliases=aliases)

    def work(self, known: tuple[int, ...]) -> int:
        """The bytes of the tensors that eager would make at these sizes."""
        if known not in self._work:
            sizes = Sizes(self.formulas, known)
            self._work[known] = sum(
                each.node.own_bytes(filled(each.node.made, each.made, sizes)) for each in self.steps
            )
        return self._work[known]


class Fitting:
    """A call whose entries so far are those of a family."""

    def __init__(self, family: Family) -> None:
        self.family, self.sizes = family, Sizes(family.formulas)
        self._depth = 0  # of the entries that it has checked

    def _takes(self, step: _Step, key: Any, parent: Node, bindings: Bindings) -> bool:
        if not step.binds:
            return self._matches(step, key, parent, bindings)
        first = sum(each.entry < parent.depth for each in self.family.guess.variables)
        self.sizes.forget(first)  # an entry may come twice, if others had to come before it
        if not (is_taken := self._bind(step, key) and self._matches(step, key, parent, bindings)):
            self.sizes.forget(first)
        return is_taken

    def _matches(self, step: _Step, key: Any, parent: Node, bindings: Bindings) -> bool:
        node, sizes = step.node, self.sizes
        if key != (node.key if step.key is None else step.key(sizes)):
            return False
        if not node.is_checked:
            return True
        if node.numbers is not None and node.numbers != bindings.numbers[parent.counts[1] : node.counts[1]]:
            return False
        return all(each.holds(bindings) for each in node.guards)

    def _bind(self, step: _Step, key: Any) -> bool:
        integers, known = integers_in(key), self.sizes.known
        for place in step.binds:
            unit, low, high = self.family.ranges[len(known)]
            if place >= len(integers) or not low <= (size := integers[place] // unit) <= high:
                return False
            known.append(size)
        return True

    def reaches(self, node: Node, bindings: Bindings, counts_pauses: bool = True) -> bool:
        """Checks the entries up to that node, which may have come from the tree."""
        steps = self.family.steps
        if node.depth > len(steps):
            return False
        for each in node.path()[self._depth :] if node.depth > self._depth else ():
            step, reading = steps[each.depth - 1], each.reading
            if not self._takes(step, each.key, each.parent, bindings):  # type: ignore[arg-type]
                return False
            if counts_pauses and reading is not None and reading.pause != step.node.reading.pause:
                return False
        self._depth = max(self._depth, node.depth)
        return True

    def lacks(self, parent: Node, key: Any) -> Cause | None:
        steps = self.family.steps
        lacked = steps[parent.depth].lacked if parent.depth < len(steps) else None
        return lacked.get(outline(key, [])) if lacked else None

    def next(self, parent: Node, key: Any, bindings: Bindings) -> Node | None:
        """A node for this call alone, if the key is the family's next."""
        steps, sizes = self.family.steps, self.sizes
        if parent.depth == len(steps) or not self._takes(step := steps[parent.depth], key, parent, bindings):
            return None
        node = Node(*_fields_of(step.node))
        node.parent, node.edges, node.is_loose = parent, {}, True
        if step.key is not None:
            decoder = Decoder(parent.counts)
            node.key, (node.args, node.kwargs), node.admitted = key, decoder.arguments(key), decoder.admitted
        if step.made is not None:
            node.made = step.made(sizes)
        if step.updates is not None:
            node.updates = step.updates(sizes)
        if step.result is not None:
            node.result = step.result(sizes)
        if step.geometry is not None:
            node.reading = replace(node.reading, geometry=step.geometry(sizes))
        node.eager_bytes = parent.eager_bytes + node.own_bytes(node.made)
        return node

    def note(self, node: Node) -> None:
        """The call has taken a node that `next` gave."""
        self._depth = node.depth
