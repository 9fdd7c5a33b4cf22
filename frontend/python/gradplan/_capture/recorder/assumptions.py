"""Gives Python the values that it asks for, where no tensor's data decides them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import NoReturn

import torch
from torch import Tensor

from ..base.internals import aten, no_operator_modes
from ..base.locations import here, refuse
from ..graph.evaluating import Fingerprints, evaluate, nodes_behind
from ..graph.nodes import DATA, SETTINGS, Graph, Value
from ..graph.serializing import Json, Pruner, write_entry
from ..graph.sources import Bindings, Source, Sources


class Assumption:
    """What the code made of some run-time numbers is still what it was."""

    def __init__(self, value: Value, sources: Sources) -> None:
        self.value = value
        behind = [sources.by_value[node.value] for node in nodes_behind(value) if node.value.serial == 0]
        self.sources = behind
        self._settings = {each.value: each.setting for each in behind if each.setting}
        self._verified = [each.example for each in self._settings.values()]
        self.result = self._evaluate(self._verified)
        self._location = here()

    def _evaluate(self, numbers: list[float]) -> Tensor:
        return evaluate(self.value, dict(zip(self._settings, numbers, strict=True)))

    def holds_for(self, numbers: list[float]) -> bool:
        """Takes a number for each of its sources."""
        with no_operator_modes():
            return torch.equal(self._evaluate(numbers), self.result)

    def holds(self, bindings: Bindings) -> bool:
        numbers = [each.read(bindings) for each in self._settings.values()]
        if numbers != self._verified:
            if not self.holds_for(numbers):
                return False
            self._verified = numbers
        return True

    def outcome(self, bindings: Bindings) -> str:
        """What the code makes of this call's numbers."""
        with no_operator_modes():
            return repr(self._evaluate([each.read(bindings) for each in self._settings.values()]).tolist())

    def as_check(self, settable: list[Source]) -> Json:
        """This guard as an entry of the trace. Its other sources keep the values that it last held for."""
        graph, flag = Graph(), (torch.bool, ())
        numbers = dict(zip(self._settings, self._verified, strict=True))
        expected = graph.constant(self.result, self.value.type)
        alike = graph.apply(aten.eq.Tensor, (torch.bool, expected.shape), self.value, expected)
        holds = graph.apply(aten.all.default, flag, alike)
        # The plan may round otherwise than PyTorch did, so numbers that are known to be right always pass.
        known = [graph.apply(aten.eq.Scalar, flag, each.value, numbers[each.value]) for each in settable]
        is_known = reduce(partial(graph.apply, aten.logical_and.default, flag), known)
        holds = graph.apply(aten.logical_or.default, flag, holds, is_known)

        examples = " and ".join(f"{each.name}={numbers[each.value]}" for each in settable)
        message = f"this line was compiled for {examples}, and would do otherwise for "
        message += "{}" if len(settable) == 1 else "these values"
        shown = settable[0].value if len(settable) == 1 else None
        graph.require(holds, message + "; save a plan from such an example", shown)

        fixed = {each.value for each in self.sources if each not in settable}
        nodes = [
            replace(node, op="constant", args={"values": numbers[node.value]})
            if node.out[0] in fixed
            else node
            for node in nodes_behind(self.value)
        ]
        return write_entry(nodes + [replace(node, location=self._location) for node in graph.nodes], Pruner())


def refuse_data(use: str) -> NoReturn:
    refuse(
        "data_dependence",
        f"{use} depends on a tensor's data, which is not known while compiling",
        "Keep it a tensor: choose with torch.where, mask instead of selecting, or return it from the step",
    )


class Assumptions:
    def __init__(self, sources: Sources, fingerprints: Fingerprints) -> None:
        self._sources, self._fingerprints = sources, fingerprints
        self._known: dict[int, Assumption] = {}
        self.made: dict[Assumption, None] = {}
        self.choose: Callable[[Value], bool] | None = None
        """If set, it picks a way at a branch on data."""

    def tensor(self, value: Value, use: str) -> Tensor:
        if value.depends_on == DATA:
            refuse_data(use)
        key = self._fingerprints[value]
        if key not in self._known:
            self._known[key] = Assumption(value, self._sources)
        if value.depends_on == SETTINGS:
            self.made[self._known[key]] = None
        return self._known[key].result

    def truth(self, value: Value) -> bool:
        if value.depends_on == DATA and self.choose is not None:
            return self.choose(value)
        return bool(self.tensor(value, "this condition"))

    @contextmanager
    def set_aside(self) -> Iterator[dict[Assumption, None]]:
        """Those made within go to the dict instead."""
        outer, self.made = self.made, {}
        try:
            yield self.made
        finally:
            self.made = outer
