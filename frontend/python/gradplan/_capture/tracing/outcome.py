"""What a call must do, after its plan has run, to leave its tensors as eager would have."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import internals
from ..base.locations import refuse
from ..graph.memory import Record
from ..graph.own_state import OwnState
from ..graph.sources import INPUT, Bindings, Fetch
from ..graph.trace import Trace
from ..log.entries import Entry
from ..recorder.gradients import nodes_from
from ..recorder.sparse_rows import refuse_sparse, sparse_parts
from ..recorder.tensors import Number, Outside
from . import second_half
from .builder import TraceBuilder
from .later_passes import parents_among, unsaved_among
from .second_half import Expected, SecondHalf
from .tracer import Tracer


class Made(NamedTuple):
    """A tensor that is an output of the plan."""

    position: int
    output: int
    device: torch.device | None  # None for a Python number
    strides: tuple[int, ...] | None  # if it is a copy with these, as its views may need


class Copy(NamedTuple):
    """An outside tensor that the call fills from an output of the plan."""

    position: int
    output: int
    is_versioned: bool


class Alias(NamedTuple):
    """A tensor in another's memory."""

    position: int
    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the base's
    has_gradient: bool
    views: Sequence[Entry] = ()  # if its place changes from call to call: the calls that lead to it


class SparseGradient(NamedTuple):
    """A `.grad` that is put together from two tensors."""

    position: int
    rows: int
    values: int
    has_padding: bool  # whose rows are -1
    is_added: bool


@dataclass(eq=False)
class Outcome:
    """Positions past the path's own are those of tensors that Python has not met, such as gradients."""

    made: list[Made] = field(default_factory=list)
    aliases: list[Alias] = field(default_factory=list)
    leaves: list[int] = field(default_factory=list)  # that require a gradient
    retained: list[int] = field(default_factory=list)  # that `retain_grad` was called on
    computed: list[int] = field(default_factory=list)  # that eager could still differentiate
    spent: set[int] = field(default_factory=set)  # those of them whose history a backward pass has freed
    copies: list[Copy] = field(default_factory=list)
    rebound: list[tuple[int, int]] = field(default_factory=list)  # an outside tensor, and its new `.data`
    cleared: list[int] = field(default_factory=list)
    gradients: list[tuple[int, int]] = field(default_factory=list)  # a tensor, and its `.grad`
    added: list[tuple[int, int]] = field(default_factory=list)  # a tensor, and what its `.grad` gains
    sparse: list[SparseGradient] = field(default_factory=list)
    skipped: dict[int, int] = field(default_factory=dict)  # an optimizer, and the output that says so
    own_state: list[OwnState] = field(default_factory=list)
    parents: dict[int, list[int]] = field(default_factory=dict)  # of the computed, the nearest among them
    unsaved: set[int] = field(default_factory=set)  # outside tensors that may change before a later pass
    second_half: SecondHalf | None = None


Expect = Callable[[Outcome], Expected | None]


class _Concluder:
    def __init__(self, tracer: Tracer, results: Mapping[int, str], loss: int | None) -> None:
        self._builder = TraceBuilder(tracer)
        self._feed, self._recorder = tracer.feed, tracer.feed.recorder
        self._results, self._loss = results, loss
        self._is_exact = self._feed.request.device is None
        self._wanted: dict[int, tuple[str, Tensor]] = {}
        self._unmet: dict[int, int] = {}
        self._next_position = max(self._feed.values, default=-1) + 1
        self.outcome = Outcome()

    def _want(self, name: str, tensor: Tensor) -> int:
        position = self._feed.positions.get(id(tensor), self._unmet.get(id(tensor)))
        if position is None:
            position = self._unmet[id(tensor)] = self._next_position
            self._next_position += 1
        if position not in self._feed.outside:
            self._wanted.setdefault(position, (name, tensor))
        return position

    def conclude(self, escaped: Sequence[int], expect: Expect) -> Trace:
        feed, outcome = self._feed, self.outcome
        self._recorder.gradients.finish_averaging()
        for position in sorted(escaped, key=lambda each: [*self._results, each].index(each)):
            self._want(self._results.get(position, f"kept.{position}"), feed.values[position])
        for position in escaped:
            if type(tensor := feed.values[position]) is not Number:
                self._add_gradient(position, tensor, f"kept.{position}")
        for position, outside in feed.outside.items():
            if feed.graded >> position & 1:
                self._add_gradient(position, outside.stand_in, outside.source.name)
            if outside.stand_in.record is not outside.record:
                data = self._recorder.detach(outside.stand_in)
                outcome.rebound.append((position, self._want(f"new.{outside.source.name}", data)))
        self._add_wanted()
        self._find_histories()
        if (expected := expect(outcome)) is not None and second_half.can_add(self._builder, expected):
            return self._conclude_halfway(expected)
        for outside in self._recorder.outside.values():
            self._add_write(outside, outside.source.role == INPUT)
        objects = feed.bindings.objects
        for optimizer, output in self._builder.finish_updates().items():
            outcome.skipped[objects.index(optimizer)] = output
        outcome.own_state = [
            x for each in self._builder.markers.steps.values() for x in each.own_state.values()
        ]
        return self._builder.build()

    def _conclude_halfway(self, expected: Expected) -> Trace:
        """The run outlasts the call, so it gets copies of what may change meanwhile."""
        for outside in self._recorder.outside.values():
            self._add_write(outside, is_copied=True)
        written = {each.source.value for each in self._recorder.outside.values() if each.record.version}
        written |= {self._feed.outside[x].source.value for x in self.outcome.unsaved & {*expected.sources}}
        for source in self._recorder.sources.by_value.values():
            if source.value in written or source.traits is None:
                source.fetch = partial(_copy_of, source.fetch)
        self.outcome.second_half = second_half.add(self._builder, expected)
        return self._builder.build()

    def _add_gradient(self, position: int, tensor: Tensor, name: str) -> None:
        accumulator, outcome = self._recorder.gradients.accumulator(tensor), self.outcome
        if accumulator.grad is not None and (lookups := accumulator.lookups):
            rows, values = sparse_parts(self._recorder, accumulator.grad, lookups)
            parts = self._want(f"grad.{name}.rows", rows), self._want(f"grad.{name}", values)
            has_padding = any(each.padding is not None for each in lookups)
            outcome.sparse.append(SparseGradient(position, *parts, has_padding, accumulator.is_on_top))
        elif accumulator.grad is not None and accumulator.grad is not accumulator.found:
            effects = outcome.added if accumulator.is_on_top else outcome.gradients
            effects.append((position, self._want(f"grad.{name}", accumulator.grad)))
        elif accumulator.grad is None and accumulator.outside is not None and not accumulator.is_on_top:
            outcome.cleared.append(position)

    def _add_wanted(self) -> None:
        recorder, feed = self._recorder, self._feed
        groups: dict[Record | int, list[int]] = defaultdict(list)
        for position, (_, tensor) in self._wanted.items():
            groups[position if type(tensor) is Number else recorder.record_of(tensor).root].append(position)
        for root, positions in groups.items():
            base = feed.roots.get(root) if isinstance(root, Record) else None
            is_outside = base in feed.outside and feed.outside[base].record is root
            if isinstance(root, int) or (len(positions) == 1 and not is_outside):
                self._add_made(positions[0])
                continue
            shadows = {each: recorder.record_of(self._wanted[each][1]).geometry() for each in positions}
            if not is_outside:
                base = self._add_base(root, positions, shadows)
            for position, shadow in shadows.items():
                if position != base:
                    self._add_alias(position, base, shadow, root.shadow)  # type: ignore[arg-type]

    def _add_made(self, position: int, strides: tuple[int, ...] | None = None) -> None:
        name, tensor = self._wanted[position]
        if (pause := self._pause_with(position, tensor)) is not None:
            output, strides = (
                pause - 1,
                strides or self._recorder.record_of(tensor).shadow.contiguous().stride(),
            )
        elif position in self._results:
            output = self._builder.add_result(name, tensor, position == self._loss)
        else:
            output = self._builder.add_output(name, self._recorder.data_of(tensor))
        self.outcome.made.append(
            Made(position, output, None if type(tensor) is Number else tensor.device, strides)
        )

    def _pause_with(self, position: int, tensor: Tensor) -> int | None:
        """One that has brought it from the GPU already. To fetch it again would wait for the whole step."""
        may_be_averaged = position in self._results and self._recorder.replication.count > 1
        if type(tensor) is Number or tensor.device == self._feed.device or may_be_averaged:
            return None
        reads = self._builder.markers.reads
        return reads.paused.get(reads.value_of(tensor))

    def _add_base(self, root: Record, positions: list[int], shadows: Mapping[int, Tensor | None]) -> int:
        """The output that holds the memory of several tensors."""
        records = {each: self._recorder.record_of(self._wanted[each][1]) for each in positions}
        base = next((each for each, record in records.items() if record is root), None)
        if base is None and not any(record.shadow.requires_grad for record in records.values()):
            base = next((each for each in positions if shadows[each] is root.shadow), None)
        if base is None:
            name, first = self._wanted[positions[0]]
            known = self._feed.values.get(self._feed.roots.get(root, -1))
            is_known = known is not None and known.record is root
            base = self._want(name, known if is_known else self._recorder.wrap(root, first.device))  # type: ignore[arg-type]
        self._add_made(base, None if root.shadow.is_contiguous() else root.shadow.stride())
        return base

    def _add_alias(self, position: int, base: int, shadow: Tensor | None, root: Tensor) -> None:
        record = self._recorder.record_of(self._wanted[position][1])
        if shadow is not None:
            offset = int(shadow.storage_offset() - root.storage_offset())
            has_gradient = not record.shadow.is_leaf
            self.outcome.aliases.append(
                Alias(position, base, shadow.shape, shadow.stride(), offset, has_gradient)
            )
        elif views := self._feed.views_to(position, self._feed.roots.get(record.root, -1)):
            self.outcome.aliases.append(Alias(position, base, (), (), 0, not record.shadow.is_leaf, views))
        elif self._is_exact:
            refuse(
                "aliasing",
                "the step keeps a view whose place in its tensor changes from call to call",
                "Keep a clone of it",
            )
        else:
            self._add_made(position)

    def _add_write(self, outside: Outside, is_copied: bool) -> None:
        if not outside.record.version:
            return
        source, value = outside.source, outside.record.value
        is_trained = source.role not in ("buffer", INPUT) or outside.traits.requires_grad
        source.is_versioned = is_trained or internals.version_of(outside.record.shadow) > 0
        if not is_copied:
            source.final = value
        else:
            output = self._builder.add_output(f"new.{source.name}", value)
            self.outcome.copies.append(
                Copy(self._feed.positions[id(outside.tensor)], output, source.is_versioned)
            )

    def _find_histories(self) -> None:
        recorder, outcome = self._recorder, self.outcome
        shadows = {
            position: recorder.record_of(tensor).shadow
            for position, (_, tensor) in self._wanted.items()
            if type(tensor) is not Number and position in self._feed.values
        }
        outcome.leaves = [each for each, shadow in shadows.items() if shadow.requires_grad and shadow.is_leaf]
        outcome.retained = [each for each, shadow in shadows.items() if shadow.retains_grad]
        nodes = {
            each.position: shadows[each.position].grad_fn for each in outcome.made if each.position in shadows
        }
        written = [
            each for each in self._feed.outside.values() if each.record.shadow.grad_fn and self._is_exact
        ]
        if not written and all(each is None or each in recorder.gradients.spent for each in nodes.values()):
            return
        spent = {each for each in nodes_from(recorder.gradients.spent) if each.next_functions}
        for position, node in nodes.items():
            if node is not None and node not in spent:
                outcome.computed.append(position)
                if spent and not spent.isdisjoint(nodes_from([node])):
                    outcome.spent.add(position)
        if (lookups := recorder.gradients.lookups) and any(
            each in lookups
            for each in nodes_from([nodes[each] for each in {*outcome.computed} - outcome.spent])
        ):
            refuse_sparse("leave to a later backward pass")
        if len(outcome.computed) > 1:
            outcome.parents = parents_among({each: shadows[each] for each in outcome.computed})
        if outcome.computed and not spent:
            outcome.unsaved = unsaved_among(self._feed.outside, [nodes[each] for each in outcome.computed])
        for outside in written:
            if spent.isdisjoint(nodes_from([outside.record.shadow.grad_fn])):
                refuse(
                    "autograd",
                    f"the step writes to '{outside.source.name}' what eager code could differentiate",
                    "Detach it, or write under torch.no_grad()",
                )


def _copy_of(fetch: Fetch, bindings: Bindings) -> Tensor:
    return fetch(bindings).detach().clone()


def conclude(
    escaped: Sequence[int], results: Mapping[int, str], loss: int | None, expect: Expect, tracer: Tracer
) -> tuple[Trace, Outcome]:
    """`escaped` are the positions of the proxies that Python holds. `results` names those it returned."""
    concluder = _Concluder(tracer, results, loss)
    return concluder.conclude(escaped, expect), concluder.outcome
