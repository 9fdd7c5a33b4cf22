"""Keeps a plan's results differentiable by eager's autograd.

Unless the plan has paused for that very pass, the part of the log that the results come from runs again, and
is differentiated.
"""

import copy
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._errors import Error
from ..base import internals
from ..graph.sources import Bindings
from ..log.entries import Entry, Marker
from . import chaining
from .interpreter import Callbacks, Interpreter
from .steps import Step, nest
from .unchanged import Unchanged

_UNREPEATABLE = frozenset(
    (
        Marker.BACKWARD,
        Marker.GET_GRADIENT,
        Marker.SPARSE_GRADIENTS,
        Marker.STEP,
        Marker.OWN_STEP,
        Marker.AVERAGE,
    )
)


@dataclass(frozen=True)
class History:
    results: list[int]
    steps: list[Step]
    sources: list[int]  # outside tensors, and leaves that the step has made and Python has kept
    overwritten: list[int]  # the sources whose old values the steps need
    frozen: list[int]  # the outside tensors that required no gradient when the step first used them
    obstacle: Entry | None  # what keeps the steps from running again
    parents: Mapping[int, list[int]] = field(
        default_factory=dict
    )  # of a result, the nearest among the others
    stretch_to: Callable[[int], "History"] | None = None  # a result, from its parents


@dataclass(frozen=True)
class _Effects:
    touches: frozenset[int]
    writes: frozenset[int]
    changes: frozenset[int]
    made: frozenset[int]

    @staticmethod
    def of(step: Step) -> "_Effects":
        entries = list(step.entries())
        return _Effects(
            frozenset().union(*(each.needs for each in entries)),
            frozenset().union(*(each.writes for each in entries)),
            frozenset().union(*(each.changes for each in entries)),
            frozenset(each.first_made + i for each in entries for i in range(len(each.made))),
        )


def _is_repeatable(entry: Entry) -> bool:
    """An exchange is if it has a derivative, since every rank's backward pass then communicates anyway."""
    return not entry.args[3] if entry.function is Marker.EXCHANGE else entry.function not in _UNREPEATABLE


def _trace_back(
    path: Sequence[Entry], results: list[int], leaves: Collection[int], with_later_writes: bool
) -> History:
    """A write after a tensor's use leaves the results as they are, but eager's backward pass may see it."""
    steps = [(step, _Effects.of(step)) for step in nest(path)]
    outside = {position: traits for entry in path for position, traits in entry.admitted}
    roots = {entry.first_made + i: root for entry in path for i, root in enumerate(entry.roots)}
    # An outside tensor serves as it is now, unless a step has used it before its last write.
    overwritten: set[int] = set()
    wanted = {*results, *(roots[each] for each in results)}
    while True:
        needed, written, taken = set(wanted), dict[int, Entry](), []
        fixed = (outside.keys() - overwritten) | set(leaves)
        for step, effects in reversed(steps):
            writes = effects.writes & outside.keys()
            written |= dict.fromkeys(writes, step.entry)
            flags = (effects.changes - effects.writes) & needed - set(leaves)
            if flags or not needed.isdisjoint((effects.changes | effects.made) - fixed):
                taken.append(step)
                needed |= effects.touches
                overwritten |= effects.touches & written.keys()
        obstacles = [step.entry for step in taken if not _is_repeatable(step.entry)]
        if obstacles or (fixed.isdisjoint(overwritten) and (needed == wanted or not with_later_writes)):
            break
        wanted = needed if with_later_writes else wanted
    if not with_later_writes:
        obstacles += [written[each] for each in overwritten if outside[each].requires_grad]
    sources = sorted(needed & (outside.keys() | set(leaves)))
    frozen = [each for each in sources if each in outside and not outside[each].requires_grad]
    obstacle = next(iter(obstacles), None)
    return History(results, taken[::-1], sources, [] if obstacle else sorted(overwritten), frozen, obstacle)


def _stretch(
    path: Sequence[Entry], parents: Mapping[int, list[int]], leaves: Collection[int], result: int
) -> History:
    history = _trace_back(path, [result], [*leaves, *parents[result]], False)
    used = set[int]()
    for entry in path:  # a parent serves as the call has left it
        if not used.isdisjoint(entry.writes):
            return replace(history, obstacle=entry)
        if not entry.writes and not entry.touches.issuperset(entry.roots):
            used |= entry.touches.intersection(parents[result])
    return history


def history_of(
    path: Sequence[Entry],
    results: list[int],
    spent: Collection[int],
    leaves: Collection[int],
    parents: Mapping[int, list[int]],
) -> History | None:
    """The `spent` results lead through a graph that eager has freed."""
    if not results:
        return None
    if (history := _trace_back(path, results, leaves, True)).obstacle is not None:
        history = _trace_back(path, results, leaves, False)
    if history.obstacle is not None and spent:  # eager could not differentiate them
        return history_of(path, [each for each in results if each not in spent], (), leaves, {})
    return replace(history, parents=parents, stretch_to=cache(partial(_stretch, path, parents, leaves)))


class Rerun:
    """One call's history, with the numbers and the callbacks of that call."""

    def __init__(
        self, history: History, bindings: Bindings, callbacks: Callbacks, unchanged: Unchanged
    ) -> None:
        self.history, self.callbacks, self.bindings = history, callbacks, Bindings()
        self.unchanged = unchanged
        self.wanted: Sequence[bool] | None = None  # for each source, unless the pass needs all gradients
        for name in ("numbers", "seeds", "objects"):
            setattr(self.bindings, name, getattr(bindings, name))

    def require_unchanged(self, sources: Sequence[Tensor]) -> None:
        self.unchanged.require(dict(zip(self.history.sources, sources, strict=True)))


PullBack = Callable[[Rerun, Sequence[Tensor], Sequence[Tensor | None]], list[Tensor | None]]
"""Takes the sources and the results' cotangents, and gives the sources' gradients."""


def pull_back(
    rerun: Rerun,
    saved: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    interpreter: type[Interpreter] = Interpreter,
) -> list[Tensor | None]:
    history, create_graph = rerun.history, torch.is_grad_enabled()
    with torch.enable_grad():
        # Through aliases, a source that was computed from another is not counted twice.
        sources = [each.view_as(each) for each in saved]
        values = dict(zip(history.sources, sources, strict=True))
        for position in history.overwritten:
            values[position] = values[position].clone()  # which the steps may write to
        runner = interpreter(rerun.bindings, values, rerun.callbacks)
        runner.stand_in({position: position not in history.frozen for position in history.sources})
        runner.run(history.steps, history.results)
        pairs = [
            (values[each], cotangent)
            for each, cotangent in zip(history.results, cotangents, strict=True)
            if cotangent is not None and values[each].requires_grad
        ]
        flags = rerun.wanted or [each.requires_grad for each in sources]
        wanted = list(compress(sources, flags))
        if not pairs or not wanted:
            return [None] * len(sources)
        outputs, weights = zip(*pairs, strict=True)
        grads = iter(
            torch.autograd.grad(outputs, wanted, weights, create_graph=create_graph, allow_unused=True)
        )
    return [next(grads) if each else None for each in flags]


def pull_back_in_eager(
    rerun: Rerun, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    rerun.require_unchanged(saved)
    return pull_back(rerun, saved, cotangents)


class _WayBack:
    """Of one call."""

    def __init__(self, rerun: Rerun, pull: PullBack) -> None:
        self.rerun, self._pull = rerun, pull
        self.node: Callable[[], Any]  # that has saved the sources
        self._early: dict[
            int, list[dict[int, Tensor | None]]
        ] = {}  # by pass: what stretches gave the sources

    def _run(self, rerun: Rerun, sources: Sequence[Tensor], cotangents: Sequence[Any]) -> list[Tensor | None]:
        if (obstacle := rerun.history.obstacle) is not None:
            raise Error(
                f"{obstacle.line}: this has changed what a result of the step was computed from, so "
                "that result cannot be differentiated after the call. Do its backward pass inside the step"
            )
        create_graph = torch.is_grad_enabled()
        with internals.plain_pytorch(), torch.set_grad_enabled(create_graph):
            return self._pull(rerun, sources, cotangents)

    def stretch(self, result: int, parents: Mapping[int, Tensor], cotangent: Tensor) -> list[Tensor | None]:
        whole = self.rerun.history
        assert whole.stretch_to is not None
        history = whole if whole.obstacle is not None else whole.stretch_to(result)
        tensors = dict(zip(whole.sources, self.node().saved_tensors, strict=False)) | dict(parents)
        rerun = Rerun(history, self.rerun.bindings, self.rerun.callbacks, self.rerun.unchanged)
        sources = [] if history.obstacle is not None else [tensors[each] for each in history.sources]
        gradients = dict(zip(history.sources, self._run(rerun, sources, [cotangent]), strict=True))
        self._early = {(current := internals.backward_pass_id()): self._early.get(current, [])}
        self._early[current].append(gradients)
        return [gradients.pop(each, None) for each in parents]

    def whole(self, sources: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        positions = self.rerun.history.sources
        totals: list[Tensor | None] = [None] * len(positions)
        if any(each is not None for each in cotangents):
            rerun = copy.copy(self.rerun)
            if chaining.is_selective():
                edges = self.node().next_functions
                rerun.wanted = [each is not None and internals.backward_needs(each) for each, _ in edges]
            totals = self._run(rerun, sources, cotangents)
        for early in self._early.pop(internals.backward_pass_id(), ()):
            parts = zip(totals, map(early.get, positions), strict=True)
            totals = [b if a is None else a if b is None else a + b for a, b in parts]
        return totals


class CompiledStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way_back: _WayBack, results: list[Tensor], *sources: Tensor) -> Any:
        ctx.way_back, way_back.node = way_back, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        if way_back.rerun.history.obstacle is None:
            ctx.save_for_backward(*(each.clone() if each.is_inference() else each for each in sources))
        return tuple(results)

    @staticmethod
    @internals.hidden_from_dynamo
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, None, *ctx.way_back.whole(ctx.saved_tensors, cotangents)


def attach(
    rerun: Rerun, pull: PullBack, tensors: Mapping[int, Tensor], results: list[Tensor]
) -> dict[int, Tensor]:
    """`tensors` has the sources, as they were before the call where that matters."""
    history, way_back = rerun.history, _WayBack(rerun, pull)
    sources = [tensors[each] for each in history.sources]
    with torch.enable_grad():
        outputs = internals.apply_natively(CompiledStep, way_back, results, *sources)
        attached = dict(zip(history.results, outputs, strict=True))
        chaining.chain(attached, history.parents, way_back.stretch)
    return attached
