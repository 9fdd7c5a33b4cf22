"""Gives Python the values that it asks for, where no tensor's data decides them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from .call import Call
from .evaluating import Fingerprints, evaluate, nodes_behind
from .graph import DATA, SETTINGS, Value
from .locations import describe_here, refuse
from .sources import INPUT, Sources


class Assumption:
    """A guard: what the code made of some float arguments or hyperparameters is still what it was."""

    def __init__(self, value: Value, sources: Sources) -> None:
        self._value = value
        behind = [sources.by_value[node.value] for node in nodes_behind(value) if node.value.serial == 0]
        self._readers = {each.value: each.setting.read for each in behind if each.setting}
        self._verified = [each.setting.example for each in behind if each.setting]
        self.result = self._evaluate(self._verified)
        names, where = " or ".join(each.name for each in behind), describe_here()
        self._change = f"the value of {names}, which {where} needs while compiling"
        is_argument = any(each.role == INPUT for each in behind)
        self.caveat = f"keeps what {where} made of the example's {names}" if is_argument else None

    def _evaluate(self, numbers: list[float]) -> Tensor:
        return evaluate(self._value, dict(zip(self._readers, numbers, strict=True)))

    def __call__(self, call: Call) -> str | None:
        numbers = [read(call) for read in self._readers.values()]
        if numbers != self._verified:
            if not torch.equal(self._evaluate(numbers), self.result):
                return self._change
            self._verified = numbers
        return None


def refuse_data(use: str) -> NoReturn:
    refuse(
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
