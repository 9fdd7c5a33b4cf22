"""Adds to a call's plan the backward pass that eager code is expected to make through its results.

The plan then pauses when the call ends, with all that it has saved in its arena. Their cotangents come late.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.traits import Traits
from ..graph.nodes import type_of
from ..graph.sources import INPUT, Bindings
from .builder import TraceBuilder


class Expected(NamedTuple):
    """By position."""

    results: Sequence[int]  # those that get a cotangent
    sources: Sequence[int]


@dataclass(frozen=True)
class SecondHalf:
    pause: int  # at which the call ends
    results: Sequence[int]
    gradients: list[int | None]  # for each source, the output that holds its gradient


def _cotangent(index: int, bindings: Bindings) -> Tensor:
    return bindings.cotangents[index].resolve_neg().resolve_conj().contiguous()


def can_add(builder: TraceBuilder, expected: Expected) -> bool:
    """The sources must still be to autograd what they were at the start."""
    for outside in (builder.feed.outside.get(each) for each in expected.sources):
        if outside is not None:
            record, is_tracked = outside.record, outside.traits.requires_grad
            is_changed = record.version or outside.stand_in.record is not record
            if record.shadow.requires_grad != is_tracked or (is_tracked and is_changed):
                return False
    return True


def add(builder: TraceBuilder, expected: Expected) -> SecondHalf:
    """All the outputs so far come before it."""
    recorder, values = builder.recorder, builder.feed.values
    pause = builder.pause_at_outputs()
    results, cotangents = [values[each] for each in expected.results], []
    for index, result in enumerate(results):
        source = recorder.sources.add(
            f"cotangent.{index}", INPUT, type_of(result), partial(_cotangent, index)
        )
        cotangents.append(cotangent := recorder.new_tensor(source.value))
        source.traits = Traits(result.dtype, result.shape, cotangent.stride(), result.device, False, 0)
    records = {each: recorder.record_of(values[each]) for each in expected.sources}
    tracked = {position: each for position, each in records.items() if each.shadow.requires_grad}
    with torch.no_grad():
        found = recorder.gradients.grad(
            results, cotangents, [*tracked.values()], False, True, is_partial=True
        )
    outputs = {
        position: builder.add_output(f"grad.{position}", recorder.data_of(each))
        for position, each in zip(tracked, found, strict=True)
        if each is not None
    }
    return SecondHalf(pause, expected.results, [outputs.get(each) for each in expected.sources])
