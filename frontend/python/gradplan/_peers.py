"""A step's dealings with the other ranks, apart from the collectives of its plans."""

import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._caller import find_caller
from ._capture import Captured, Replicas
from ._errors import Error
from ._shards import is_sharded
from ._transport import Transport

# Odd, so that no two ranks' multiples of it agree in their low bits.
_SEED_STRIDE = 0x1E3779B97F4A7C15


def seed_mask(replicas: Replicas) -> int:
    """Gives each rank random numbers of its own, even if all have seeded PyTorch alike."""
    if replicas.count == 1 or not dist.is_initialized():
        return 0
    return dist.get_rank(replicas.group) * _SEED_STRIDE % 2**63


class Peers:
    def __init__(self) -> None:
        self._transport: Transport | None = None
        self._has_started = False

    def transport(self, replicas: Replicas, tensors: Sequence[Tensor]) -> Transport:
        """For a call on these tensors."""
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
        self._transport.gpu = next((each.device for each in tensors if each.is_cuda), self._transport.gpu)
        return self._transport

    def start_alike(self, transport: Transport, captured: Captured, state: Sequence[Tensor]) -> None:
        """Before the step first trains, gives every rank the state of rank 0."""
        if self._has_started or not captured.replicas.first_shared:
            return
        pairs = zip(captured.state, state, strict=True)
        shared = [(slot, tensor) for slot, tensor in pairs if slot.name in captured.replicas.first_shared]
        _expect_same(
            transport, [(slot.name, slot.dtype, slot.shape, is_sharded(tensor)) for slot, tensor in shared]
        )
        for _, tensor in shared:
            if not is_sharded(tensor):
                carrier = transport.carrier(tensor.detach()).contiguous()
                dist.broadcast(carrier.view(-1).view(torch.uint8), group_src=0, group=transport.group)
                tensor.data.copy_(carrier)
        self._has_started = True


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
