"""The inputs and the state of the plan, and where each call finds their tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .call import Call
from .graph import DATA, SETTINGS, Graph, Type, Value, require_supported
from .memory import Record

INPUT = "input"
Fetch = Callable[[Call], Tensor]


class Setting(NamedTuple):
    """A float argument or a hyperparameter."""

    read: Callable[[Call], float]
    example: float


@dataclass(eq=False)
class Source:
    name: str
    role: str  # INPUT, or the role of state
    value: Value  # at the start of the call
    fetch: Fetch
    setting: Setting | None = None
    final: Value | None = None  # what is written to it
    fresh: float = 0.0  # the elements of optimizer state before any step
    is_refilled: bool = False
    peek: Callable[[Call], Tensor | None] | None = None  # like `fetch` for the user's state, but makes none

    def increment(self) -> float | None:
        """The whole number that the step adds to it, if it is a scalar and nothing else happens to it."""
        node = self.final.node if self.final and not self.value.shape and not self.value.active else None
        if node is None or not node.op.startswith("aten.add.") or node.args["self"] is not self.value:
            return None
        other = node.args["other"]
        return other if type(other) is int and node.args["alpha"] == 1 else None


class Held:
    """One of the user's tensors. Another one like it may take its place without a new plan."""

    __slots__ = ("is_used", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.is_used = False

    def fetch(self, call: Call) -> Tensor:
        return self.tensor


@dataclass(eq=False)
class Outside:
    """A tensor from outside the step: an argument, or state."""

    source: Source
    example: Tensor
    tensor: Tensor  # what the code sees: the example itself, or an argument's stand-in
    record: Record  # its first; `tensor.data = ...` gives the tensor another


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
        op, args = ("input", {"name": name}) if role == INPUT else ("read", {"state": name})
        value = self._graph.add_source(op, args, kind, SETTINGS if setting else DATA, active)
        source = self.by_value[value] = Source(name, role, value, fetch, setting)
        return source

    def add_setting(self, name: str, role: str, cell: NumberCell, setting: Setting) -> Source:
        read = setting.read
        return self.add(name, role, (torch.float64, ()), lambda call: cell.fill(read(call)), setting=setting)
