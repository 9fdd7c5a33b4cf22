"""The inputs and the state of the plan, and where each call finds their tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.traits import Traits
from .nodes import DATA, SETTINGS, Graph, Type, Value, require_supported

INPUT = "input"


class Bindings:
    """What differs between two calls along one path. Each list is in the order in which Python met them."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []  # those from outside, among the proxies
        self.numbers: list[Any] = []  # ints, floats, and the bytes of data such as a list of indices
        self.seeds: list[int] = []
        self.objects: list[Any] = []  # optimizers and random generators
        self.values_read: list[Tensor] = []  # one for each pause
        self.sizes: Any = None  # if they change from call to call
        self.cotangents: list[Tensor] = []  # of the results, for a backward pass after the call


Fetch = Callable[[Bindings], Tensor]


class Setting(NamedTuple):
    """A number that each call gives anew."""

    read: Callable[[Bindings], float]
    example: float


@dataclass(eq=False)
class Source:
    name: str
    role: str  # INPUT, or the role of state
    value: Value  # at the start of the call
    fetch: Fetch
    after: int  # the pauses that come before Python first uses it
    traits: Traits | None = None  # None for a row-major tensor on the CPU
    setting: Setting | None = None
    final: Value | None = None  # what is written to it
    fresh: float = 0.0  # the elements of optimizer state before any step
    is_refilled: bool = False
    is_versioned: bool = True  # whether autograd is told of the write, as it is not of a batch norm's

    def increment(self) -> float | None:
        """The whole number that the step adds to it, if it is a scalar and nothing else happens to it."""
        node = self.final.node if self.final and not self.value.shape and not self.value.active else None
        if node is None or not node.op.startswith("aten.add.") or node.args["self"] is not self.value:
            return None
        other = node.args["other"]
        return other if type(other) is int and node.args["alpha"] == 1 else None


class NumberCell:
    """A 0-d tensor that is quick to fill."""

    def __init__(self, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.zeros((), dtype=dtype, device="cpu")
        self._array = self.tensor.numpy()

    def fill(self, number: float) -> Tensor:
        self._array[()] = number
        return self.tensor


class UniqueNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


class Sources:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._input_names, self._state_names = UniqueNames(), UniqueNames()
        self.by_value: dict[Value, Source] = {}
        self.pauses = 0  # so far

    def add(
        self,
        name: str,
        role: str,
        kind: Type,
        fetch: Fetch,
        *,
        active: bool = False,
        setting: Setting | None = None,
    ) -> Source:
        require_supported(kind[0], f"'{name}'")
        name = (self._input_names if role == INPUT else self._state_names).claim(name)
        args: dict[str, Any] = {"name" if role == INPUT else "state": name}
        if self.pauses:
            args["after"] = self.pauses
        op, depends_on = "input" if role == INPUT else "read", SETTINGS if setting else DATA
        value = self._graph.add_source(op, args, kind, depends_on, active)
        source = self.by_value[value] = Source(name, role, value, fetch, self.pauses, setting=setting)
        return source

    def add_setting(self, name: str, role: str, cell: NumberCell, setting: Setting) -> Source:
        read, kind = setting.read, (cell.tensor.dtype, ())
        return self.add(name, role, kind, lambda bindings: cell.fill(read(bindings)), setting=setting)
