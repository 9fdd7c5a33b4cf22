"""Keeps a plan's results differentiable by eager's autograd.

A plan saves nothing for a backward pass that it does not hold. So that pass runs again, in PyTorch, the part
of the log that the results come from, and differentiates that.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._errors import Error
from ..base import internals
from ..graph.sources import Bindings
from ..log.entries import Entry, Marker
from .interpreter import Callbacks, Interpreter
from .steps import Step, nest

_UNREPEATABLE = frozenset(
    (Marker.BACKWARD, Marker.GET_GRADIENT, Marker.STEP, Marker.OWN_STEP, Marker.AVERAGE)
)


@dataclass(frozen=True)
class History:
    results: list[int]
    steps: list[Step]
    sources: list[int]  # outside tensors, and leaves that the step has made and Python has kept
    overwritten: list[int]  # the sources whose old values the steps need
    obstacle: Entry | None  # what keeps the steps from running again


@dataclass(frozen=True)
class _Effects:
    touches: frozenset[int]
    changes: frozenset[int]
    made: frozenset[int]

    @staticmethod
    def of(step: Step) -> "_Effects":
        entries = list(step.entries())
        return _Effects(
            frozenset().union(*(each.needs for each in entries)),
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
            writes = step.entry.writes & outside.keys()
            written |= dict.fromkeys(writes, step.entry)
            flags = (effects.changes - step.entry.writes) & needed - set(leaves)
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
    return History(
        results, taken[::-1], sources, [] if obstacles else sorted(overwritten), next(iter(obstacles), None)
    )


def history_of(
    path: Sequence[Entry], results: list[int], spent: Collection[int], leaves: Collection[int]
) -> History | None:
    """The `spent` results lead through a graph that eager has freed."""
    if not results:
        return None
    if (history := _trace_back(path, results, leaves, True)).obstacle is not None:
        history = _trace_back(path, results, leaves, False)
    if history.obstacle is not None and spent:  # eager could not differentiate them
        return history_of(path, [each for each in results if each not in spent], (), leaves)
    return history


class CompiledStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rerun: tuple[History, Bindings, Callbacks], results: list[Tensor], *sources: Tensor
    ) -> Any:
        ctx.rerun = rerun
        ctx.set_materialize_grads(False)
        if rerun[0].obstacle is None:
            ctx.save_for_backward(*(each.clone() if each.is_inference() else each for each in sources))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        history, bindings, callbacks = ctx.rerun
        if history.obstacle is not None:
            raise Error(
                f"{history.obstacle.line}: this has changed what a result of the step was computed from, so "
                "that result cannot be differentiated after the call. Do its backward pass inside the step"
            )
        create_graph = torch.is_grad_enabled()
        with internals.plain_pytorch(), torch.enable_grad():
            # Through aliases, a source that was computed from another is not counted twice.
            sources = [each.view_as(each) for each in ctx.saved_tensors]
            values = dict(zip(history.sources, sources, strict=True))
            _prepare(history, values)
            Interpreter(bindings, values, callbacks).run(history.steps, history.results)
            pairs = [
                (values[each], cotangent) for each, cotangent in zip(history.results, cotangents, strict=True)
            ]
            pairs = [
                (result, cotangent)
                for result, cotangent in pairs
                if cotangent is not None and result.requires_grad
            ]
            wanted = [each for each in sources if each.requires_grad]
            if not pairs or not wanted:
                return (None,) * (2 + len(sources))
            outputs, weights = zip(*pairs, strict=True)
            grads = iter(
                torch.autograd.grad(outputs, wanted, weights, create_graph=create_graph, allow_unused=True)
            )
        return None, None, *(next(grads) if each.requires_grad else None for each in sources)


def _prepare(history: History, values: dict[int, Tensor]) -> None:
    """Gives each outside tensor the flag that it had in the call, and keeps the old values from a write."""
    for step in history.steps:
        for entry in step.entries():
            for position, traits in entry.admitted:
                if position in values and traits.requires_grad and not values[position].requires_grad:
                    values[position] = values[position].detach().requires_grad_()
    for position in history.overwritten:
        values[position] = values[position].clone()


def attach(
    history: History,
    bindings: Bindings,
    callbacks: Callbacks,
    tensors: Mapping[int, Tensor],
    results: list[Tensor],
) -> Sequence[Tensor]:
    """`tensors` has the sources, as they were before the call where that matters."""
    kept = Bindings()
    kept.numbers, kept.seeds, kept.objects = bindings.numbers, bindings.seeds, bindings.objects
    sources = [tensors[each] for each in history.sources]
    with torch.enable_grad():
        attached: Sequence[Tensor] = internals.apply_natively(
            CompiledStep, (history, kept, callbacks), results, *sources
        )
    return attached
