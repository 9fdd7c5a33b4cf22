"""A step's dealings with the other ranks, apart from the collectives of its plans."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._caller import find_caller
from .._capture.graph.trace import Moved, Replicas, StateSlot
from .._errors import Error
from .exchanges import digest_of
from .shards import Part, held_by, is_sharded
from .transport import Transport

# Odd, so that no two ranks' multiples of it agree in their low bits.
_SEED_STRIDE = 0x1E3779B97F4A7C15
_OTHER_MODEL = "has another plan than rank 0; every rank needs the same model, shapes and options"
OTHER_STEP = "is about to run another plan than rank 0; every rank must take the same step"


def seed_mask() -> int:
    """Gives each rank random numbers of its own, even if all have seeded PyTorch alike."""
    return dist.get_rank() * _SEED_STRIDE % 2**63 if dist.is_initialized() else 0


class Peers:
    def __init__(self) -> None:
        self.has_started = False  # whether all the state that could be found beforehand is rank 0's
        self.always_votes = True  # whether each of this rank's calls has
        self.lockstep: Transport | None = None  # if that held for all of its ranks at their latest vote
        self.spare_plans: dict[Hashable, Any] = {}  # those that only another rank's path has called for
        self.moved = Moved()  # by the plans that have run
        self._transports: dict[Any, Transport] = {}
        self._started: set[str] = set()  # the state that every rank has from rank 0

    def over(self, group: Any, device: torch.device | None = None) -> Transport:
        """None stands for the default process group."""
        group = group or dist.group.WORLD
        if (transport := self._transports.get(group)) is None:
            transport = self._transports[group] = Transport(group)
        if device is not None and device.type == "cuda":
            transport.gpu = device
        return transport

    def transport(self, replicas: Replicas, device: torch.device | None) -> Transport:
        count = replicas.count
        if not dist.is_initialized():
            raise Error(
                f"{find_caller()}: the step is for {count} replicas, but there is no process group. Start it "
                f"with torchrun --nproc-per-node={count}, and call torch.distributed.init_process_group first"
            )
        transport = self.over(replicas.group, device)
        if (size := transport.size) != count:
            raise Error(
                f"{find_caller()}: the step is for {count} replicas, but the process group has {size} "
                f"rank{'s' * (size != 1)}"
            )
        return transport

    def start(self, transport: Transport, state: Mapping[str, Tensor]) -> None:
        """Before the step's Python first runs, since that may read."""
        self._started.update(share(transport, state))
        self.has_started, self.lockstep = True, transport if self.always_votes else None

    def is_unstarted(self, slot: StateSlot, replicas: Replicas) -> bool:
        """Whether it has yet to take rank 0's value, before a plan trains it."""
        is_due = slot.role == "parameter" or not self.has_started
        return is_due and slot.name in replicas.first_shared and slot.name not in self._started

    def start_alike(self, transport: Transport, state: Mapping[str, Tensor]) -> None:
        """For what `start` has not covered."""
        expect_same(transport, digest_of(_describe(state)), _OTHER_MODEL)
        for tensor in state.values():
            _broadcast(transport, tensor)
        self._started.update(state)


def _broadcast(transport: Transport, tensor: Tensor) -> None:
    """Each rank has its own part of a sharded tensor, and reads for itself what is yet to load."""
    if (held := held_by(tensor)) is None:
        transport.broadcast(tensor)
    elif isinstance(held, Part) and held.transport is None:
        transport.broadcast(held.values)


def _describe(state: Mapping[str, Tensor]) -> dict[str, str]:
    return {
        name: f"{each.dtype} {tuple(each.shape)} {is_sharded(each)} {callable(held_by(each))}"
        for name, each in state.items()
    }


def share(transport: Transport, state: Mapping[str, Tensor]) -> list[str]:
    """Gives rank 0's values to the tensors that every rank has, and returns their names."""
    first, *others = transport.gather_json(_describe(state))
    names = [name for name in first if all(name in each for each in others)]
    for rank, each in enumerate(others, 1):
        if any(each[name] != first[name] for name in names):
            raise Error(f"{find_caller()}: rank {rank} {_OTHER_MODEL}")
    for name in names:
        _broadcast(transport, state[name])
    return names


def expect_same(transport: Transport, digest: int, difference: str) -> None:
    """A digest is as long as the runtime's fingerprint, so a rank that is already in a call fails too."""
    everyone = transport.gather_numbers([digest])
    for rank, row in enumerate(everyone):
        if row != everyone[0]:
            raise Error(f"{find_caller()}: rank {rank} {difference}")
