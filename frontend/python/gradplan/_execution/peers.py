"""A step's dealings with the other ranks, apart from the collectives of its plans."""

import hashlib
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from .._caller import find_caller
from .._capture.graph.trace import Replicas, StateSlot
from .._errors import Error
from .shards import is_sharded
from .transport import Transport

# Odd, so that no two ranks' multiples of it agree in their low bits.
_SEED_STRIDE = 0x1E3779B97F4A7C15


def seed_mask() -> int:
    """Gives each rank random numbers of its own, even if all have seeded PyTorch alike."""
    return dist.get_rank() * _SEED_STRIDE % 2**63 if dist.is_initialized() else 0


class Peers:
    def __init__(self) -> None:
        self._transport: Transport | None = None
        self._started: set[str] = set()  # the state that every rank has from rank 0

    def transport(self, replicas: Replicas, device: torch.device) -> Transport:
        count = replicas.count
        if not dist.is_initialized():
            raise Error(
                f"{find_caller()}: the step is for {count} replicas, but there is no process group. Start it "
                f"with torchrun --nproc-per-node={count}, and call torch.distributed.init_process_group first"
            )
        group = replicas.group or dist.group.WORLD
        if self._transport is None or self._transport.group is not group:
            self._transport = Transport(group)
        if (size := self._transport.size) != count:
            raise Error(
                f"{find_caller()}: the step is for {count} replicas, but the process group has {size} "
                f"rank{'s' * (size != 1)}"
            )
        self._transport.gpu = device if device.type == "cuda" else self._transport.gpu
        return self._transport

    def start_alike(
        self, transport: Transport, replicas: Replicas, state: Mapping[StateSlot, Tensor]
    ) -> None:
        """Before the step first trains, gives every rank the state of rank 0."""
        names = replicas.first_shared - self._started
        if not (shared := [(slot, tensor) for slot, tensor in state.items() if slot.name in names]):
            return
        _expect_same(
            transport, [(slot.name, slot.dtype, slot.shape, is_sharded(tensor)) for slot, tensor in shared]
        )
        for _, tensor in shared:
            if not is_sharded(tensor):
                carrier = transport.carrier(tensor.detach()).contiguous()
                dist.broadcast(carrier.view(-1).view(torch.uint8), group_src=0, group=transport.group)
                tensor.data.copy_(carrier)
        self._started.update(slot.name for slot, _ in shared)


def _expect_same(transport: Transport, description: object) -> None:
    """The digest is as long as the runtime's fingerprint, so a rank that is already in a call fails too."""
    digest = hashlib.sha256(repr(description).encode()).digest()[:8]
    everyone = transport.all_gather(torch.tensor(list(digest), dtype=torch.uint8, device="cpu"))
    for rank, row in enumerate(everyone):
        if not torch.equal(row, everyone[0]):
            raise Error(
                f"{find_caller()}: rank {rank} has another plan than rank 0; every rank needs the same "
                "model, shapes and options"
            )
