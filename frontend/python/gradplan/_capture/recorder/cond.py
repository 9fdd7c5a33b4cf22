"""Records `torch.cond` as a `cond` node, which holds both branches."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.locations import refuse
from ..graph.nodes import Region, Value, is_inexact
from .recording import Recording


class _Branch(NamedTuple):
    region: Region
    values: list[Value]
    shadows: list[Tensor]


def _shadow_of_result(like: Value, sources: list[Tensor]) -> Tensor:
    """As in eager, whatever either branch could have used gets a gradient, if only zeros."""
    shadow = torch.empty(like.shape, dtype=like.dtype, device="meta")
    for source in sources:
        if source.requires_grad and is_inexact(like.dtype):
            shadow = shadow + source.sum().real.to(like.dtype)
    return shadow


class Cond:
    """It begins the first branch."""

    def __init__(self, recorder: Recording, condition: Value, operands: Sequence[Tensor]) -> None:
        region = recorder.graph.region
        while region is not None and region.is_branch:
            region = region.outer
        if region is not None:
            refuse("autograd", "torch.cond is not supported in a custom backward", "Choose with torch.where")
        self._recorder, self._condition = recorder, condition
        self._given = [recorder.record_of(each) for each in operands]
        for record in self._given:
            recorder.memory.read(record)  # a stale view is rebuilt here, where both branches can see it
        self._within = ExitStack()
        self._begin()

    def _begin(self) -> None:
        self._region = self._recorder.graph.new_branch()
        self._within.enter_context(self._recorder.graph.within(self._region))

    def _end(self, results: Sequence[Tensor]) -> _Branch:
        memory, records = self._recorder.memory, [self._recorder.record_of(each) for each in results]
        read = memory.read_tracked if torch.is_grad_enabled() else memory.read_untracked
        with self._within:
            return _Branch(self._region, list(map(read, records)), [each.shadow for each in records])

    def otherwise(self, results: Sequence[Tensor]) -> None:
        """Ends the first branch, and begins the second."""
        self._first = self._end(results)
        self._begin()

    def join(self, results: Sequence[Tensor]) -> list[Tensor]:
        recorder, first, second = self._recorder, self._first, self._end(results)
        if [each.type for each in first.values] != [each.type for each in second.values]:
            refuse(
                "data_dependence",
                "the branches of torch.cond return tensors of different shapes or dtypes",
                "Pad or convert one of them",
            )
        graph, given = recorder.graph, [each.shadow for each in self._given]
        flag = graph.as_flag(self._condition)
        values = graph.add_cond(flag, (first.region, second.region), first.values, second.values)
        return [
            recorder.new_tensor(value, _shadow_of_result(value, [a, b, *given]))
            for value, a, b in zip(values, first.shadows, second.shadows, strict=True)
        ]
