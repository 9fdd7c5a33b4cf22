"""A finished capture: its trace, and how a call is checked, bound and completed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .assumptions import Assumption
from .call import Call
from .graph import DTYPE_NAMES
from .guards import Guard
from .leftovers import Leftover
from .modes import Modes
from .replication import Replicas
from .sources import Fetch, Source
from .tf32 import Tf32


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

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "role": self.role,
            "fresh": self.fresh,
            "dtype": DTYPE_NAMES[self.dtype],
            "shape": list(self.shape),
        }


@dataclass
class Binding:
    """The tensors of one call, in the order of `Captured.inputs` and `Captured.state`.

    They are the user's own tensors, so they may be non-contiguous, require grad, or lie on another device
    (Adam's `step`, hyperparameters and float arguments are 0-d CPU tensors). Optimizer state that does not
    exist yet is made here, as zeros, and only `finish` puts it in the optimizer: `bind` changes nothing
    that the user sees, so `save` can use it too. Optimizer state and hyperparameter tensors keep their
    identity across calls and across captures, so identity tells which state two steps share.
    """

    inputs: list[Tensor]
    state: list[Tensor]
    call: Call
    originals: dict[Fetch, Tensor] = field(default_factory=dict)  # copies of state that the code replaces


Effect = Callable[[Binding, Sequence[Tensor]], Any]
"""Something to do after a run, given its outputs."""


class Captured:
    def __init__(
        self,
        *,
        entry: dict[str, Any],
        inputs: list[Source],
        state: list[Source],
        outputs: list[Slot],
        guards: list[Guard],
        replaced: list[Fetch],
        effects: list[Effect],
        result: Effect,
        assumptions: list[Assumption],
        leftovers: list[Leftover],
        left_gradients: list[Leftover],
        stepped: list[Optimizer],
        modes: Modes,
        replicas: Replicas,
        tf32: Tf32,
        scales_gradients: bool,
        splits_scaling: bool,
    ) -> None:
        self.inputs = [Slot(each.name, *each.value.type) for each in inputs]
        """Every tensor and float argument in call order, then any `grad.NAME` left by an earlier call."""
        self.outputs = outputs
        """The results, then `grad.NAME`, then written arguments and assigned attributes."""
        self.state = [
            StateSlot(
                s.name, *s.value.type, s.role, s.final is not None, s.fresh, s.increment(), s.is_refilled
            )
            for s in state
        ]
        """What the entry touches, and the modules' other parameters and persistent buffers."""
        self.assumptions = assumptions
        self.leftovers = leftovers
        """What the code assigns, but the plan does not keep as state."""
        self.left_gradients = left_gradients
        """Each `.grad` that the code looked for in vain, and then left behind."""
        self.stepped = stepped
        self.modes = modes
        self.replicas = replicas
        self.tf32 = tf32
        """Where PyTorch's flags allowed it throughout the step."""
        self.scales_gradients = scales_gradients
        self.splits_scaling = splits_scaling
        """Whether it has only a part of the way from a GradScaler's `unscale_` to its `update`."""
        self._entry, self._guards, self._replaced = entry, guards, replaced
        self._effects, self._result = effects, result
        self._fetch_inputs = [each.fetch for each in inputs]
        self._fetch_state = [each.fetch for each in state]
        self._peek_state = {index: each.peek for index, each in enumerate(state) if each.peek}
        self._settings = {each.name: each.setting for each in state if each.setting}
        self._written = [index for index, slot in enumerate(self.state) if slot.written]

    def entry(self, name: str) -> dict[str, Any]:
        """One element of the trace's "entries"."""
        return {"name": name, **self._entry}

    def hyperparameters(self, call: Call) -> dict[str, float]:
        return {name: setting.read(call) for name, setting in self._settings.items()}

    def mismatch(self, call: Call) -> str | None:
        """None if this capture serves the call now; otherwise what changed ("the shape of x")."""
        for guard in self._guards:
            if (change := guard(call)) is not None:
                return change
        return None

    def existing_state(self, call: Call) -> dict[int, Tensor]:
        """The user's tensors by their place in `state`. Unlike `bind`, this allocates no optimizer state."""
        found = ((index, peek(call)) for index, peek in self._peek_state.items())
        return {index: tensor for index, tensor in found if tensor is not None}

    def bind(self, call: Call) -> Binding:
        """The capture must serve the call."""
        binding = Binding([f(call) for f in self._fetch_inputs], [f(call) for f in self._fetch_state], call)
        for fetch in self._replaced:
            binding.originals[fetch] = fetch(call).detach().clone()
        return binding

    def finish(self, binding: Binding, outputs: Sequence[Tensor]) -> Any:
        """Applies the effects (`.grad`, new optimizer state, version counters) and builds the result.

        It keeps `outputs`, which must be fresh tensors.
        """
        torch.autograd.graph.increment_version([binding.state[index] for index in self._written])
        for effect in self._effects:
            effect(binding, outputs)
        return self._result(binding, outputs)
