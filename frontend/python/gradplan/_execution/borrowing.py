"""Lets a rank run another's prefix, whose gathers it could not foresee.

Only this rank's parts of the sharded state matter to the other, unless the prefix also averages.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._capture.graph.trace import Moved, Slot, StateSlot, Supply, Trace
from .shards import MOVABLE_ROLES


def lend(prefix: Trace) -> dict[str, Any]:
    """As JSON."""

    def described(slot: Slot) -> list[Any]:
        return [slot.name, str(slot.dtype).removeprefix("torch."), slot.shape]

    return {
        "body": prefix.body,
        "inputs": list(map(described, prefix.inputs)),
        "state": [[*described(each), each.role, each.fresh] for each in prefix.state],
        "outputs": list(map(described, prefix.outputs)),
    }


def borrow(lent: dict[str, Any], own: Trace, averages: bool) -> Trace | None:
    """The lent prefix on the tensors of this rank's own trace. None if that lacks one that matters."""
    supplies = {
        (isinstance(slot, StateSlot), slot.name, slot.dtype, slot.shape): replace(supply, after=0)
        for slot, supply in (own.inputs | own.state).items()
    }
    lacking: list[Slot] = []

    def supply_for(slot: Slot) -> Supply:
        def zeros(_: object) -> Tensor:
            return torch.zeros(slot.shape, dtype=slot.dtype, device="cpu")

        found = supplies.get((isinstance(slot, StateSlot), slot.name, slot.dtype, slot.shape))
        if found is None and (averages or (isinstance(slot, StateSlot) and slot.role in MOVABLE_ROLES)):
            lacking.append(slot)
        return found or Supply(zeros, 0, None)

    inputs, outputs = (
        [Slot(name, getattr(torch, dtype), tuple(shape)) for name, dtype, shape in lent[key]]
        for key in ("inputs", "outputs")
    )
    state = [
        StateSlot(name, getattr(torch, dtype), tuple(shape), role, False, fresh)
        for name, dtype, shape, role, fresh in lent["state"]
    ]
    trace = replace(
        own,
        body=lent["body"],
        inputs={each: supply_for(each) for each in inputs},
        state={each: supply_for(each) for each in state},
        outputs=outputs,
        pauses=1,
        is_prefix=True,
        on_device=frozenset(),
        moved=Moved(),
    )
    return None if lacking else trace
