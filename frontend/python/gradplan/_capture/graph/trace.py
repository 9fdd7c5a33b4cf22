"""What the compiler is given for one path, and how a call finds the tensors for its plan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..base.modes import Tf32
from ..base.traits import Traits
from .nodes import declaration_of
from .sources import Fetch, Source


@dataclass(frozen=True)
class Slot:
    """An input or an output of the entry."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class StateSlot(Slot):
    """Roles: parameter, buffer, optimizer, hyperparameter (f64[]: `lr`, `betas.0`; `lr.1` for group 1)."""

    role: str
    written: bool
    fresh: float = 0.0
    increment: float | None = None  # for a counter: the constant that each call adds
    is_refilled: bool = False  # each call fills it anew, so nobody needs what the plan writes to it
    is_versioned: bool = True

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "role": self.role,
            "fresh": self.fresh,
            **declaration_of(self.dtype, self.shape),
        }


@dataclass(frozen=True)
class Supply:
    """Where a slot's tensor comes from. It keeps no graph alive, as its Source would."""

    fetch: Fetch
    after: int
    traits: Traits | None

    @staticmethod
    def of(source: Source) -> "Supply":
        return Supply(source.fetch, source.after, source.traits)


@dataclass(frozen=True)
class Replicas:
    count: int = 1
    group: Any = None  # None for the default process group
    has_own_calls: bool = False  # the code calls torch.distributed, so it may well depend on its rank
    first_shared: frozenset[str] = frozenset()  # the state that is rank 0's when training starts
    # By an exchange's name: the part of it before its tensor's name, and that tensor.
    subjects: dict[str, tuple[str, Fetch]] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Moved:
    """The state that does not lie whole in its own tensor, by name."""

    sharded: frozenset[str] = frozenset()
    on_host: frozenset[str] = frozenset()
    ranks: tuple[int, Any] | None = field(
        default=None, compare=False
    )  # how many have shards, and their group

    @property
    def names(self) -> frozenset[str]:
        return self.sharded | self.on_host

    def __or__(self, other: "Moved") -> "Moved":
        return Moved(self.sharded | other.sharded, self.on_host | other.on_host, self.ranks or other.ranks)

    def covers(self, other: "Moved") -> bool:
        return other.sharded <= self.sharded and other.on_host <= self.on_host


@dataclass(frozen=True)
class Padding:
    """For a trace that serves all sizes up to its own."""

    sizes: list[dict[str, Any]]  # as frontend/python/native/sizes.h has them
    samples: list[dict[str, Any]]  # its body at other sizes
    output_shape: Callable[[Any, int], tuple[int, ...]]  # takes a call's sizes and the output's index


@dataclass(eq=False)
class Trace:
    body: dict[str, Any]  # the files and the nodes
    inputs: dict[Slot, Supply]
    state: dict[StateSlot, Supply]
    outputs: list[Slot]  # those of the pauses come first
    pauses: int
    device: torch.device  # a GPU, if the step uses one
    tf32: Tf32  # where PyTorch's flags allowed it throughout the step
    replicas: Replicas = field(default_factory=Replicas)
    scales_gradients: bool = False
    is_prefix: bool = False  # its one output is what Python reads
    on_device: frozenset[int] = frozenset()  # the outputs of pauses that need not come to the host
    moved: Moved = field(default_factory=Moved)  # already, so the plan must take it so
    padding: Padding | None = None

    def is_read(self, output: int) -> bool:
        """Whether it is wanted on the host."""
        return self.is_prefix or (output < self.pauses and output not in self.on_device)

    def entry(self, name: str) -> dict[str, Any]:
        """One element of the "entries" that the compiler reads."""
        return {"name": name, **self.body}

    def entries(self, name: str) -> list[dict[str, Any]]:
        """That, with its samples if it is padded."""
        if self.padding is None:
            return [self.entry(name)]
        return [
            self.entry(name) | {"sizes": self.padding.sizes},
            *({"name": name, **x} for x in self.padding.samples),
        ]

    @property
    def does_nothing(self) -> bool:
        return all(node["op"] in ("input", "read") for node in self.body["nodes"])
