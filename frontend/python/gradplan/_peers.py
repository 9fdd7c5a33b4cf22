"""A step's dealings with the other ranks, apart from the collectives of its plans."""

import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ._caller import find_caller
from ._capture import Captured, Replicas
from ._engine import Engine
from ._errors import Error
from ._shards import is_sharded

# Odd, so that no two ranks' multiples of it agree in their low bits.
_SEED_STRIDE = 0x1E3779B97F4A7C15


def seed_mask(replicas: Replicas) -> int:
    """Gives each rank random numbers of its own, even if all have seeded PyTorch alike."""
    if replicas.count == 1 or not dist.is_initialized():
        return 0
    return dist.get_rank(replicas.group) * _SEED_STRIDE % 2**63


class Peers:
    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._has_started = False

    def engine(self, replicas: Replicas, tensors: Sequence[Tensor]) -> Engine:
        """For a call on these tensors."""
        count = replicas.count
        if not dist.is_initialized():
            raise Error(
                f"{find_caller()}: the step is for {count} replicas, but there is no process group. Start it "
                f"with torchrun --nproc-per-node={count}, and call torch.distributed.init_process_group first"
            )
        group = replicas.group or dist.group.WORLD
        if self._engine is None or self._engine.group is not group:
            self._engine = Engine(group)
        if (size := self._engine.size) != count:
            raise Error(
                f"{find_caller()}: the step is for {count} replicas, but the process group has {size} "
                f"rank{'s' * (size != 1)}"
            )
        self._engine.gpu = next((each.device for each in tensors if each.is_cuda), self._engine.gpu)
        return self._engine

    def start_alike(self, engine: Engine, captured: Captured, state: Sequence[Tensor]) -> None:
        """Before the step first trains, gives every rank the state of rank 0."""
        if self._has_started or not captured.replicas.first_shared:
            return
        pairs = zip(captured.state, state, strict=True)
        shared = [(slot, tensor) for slot, tensor in pairs if slot.name in captured.replicas.first_shared]
        _expect_same(
            engine, [(slot.name, slot.dtype, slot.shape, is_sharded(tensor)) for slot, tensor in shared]
        )
        for _, tensor in shared:
            if not is_sharded(tensor):
                carrier = engine.carrier(tensor.detach()).contiguous()
                dist.broadcast(carrier.view(-1).view(torch.uint8), group_src=0, group=engine.group)
                tensor.data.copy_(carrier)
        self._has_started = True


def _expect_same(engine: Engine, description: object) -> None:
    """It gathers as many bytes as the runtime does before a call, so a rank that is there instead notices."""
    digest = hashlib.sha256(repr(description).encode()).digest()[:8]
    everyone = engine.all_gather(torch.tensor(list(digest), dtype=torch.uint8, device="cpu"))
    for rank, row in enumerate(everyone):
        if not torch.equal(row, everyone[0]):
            raise Error(
                f"{find_caller()}: rank {rank} has another plan than rank 0; every rank needs the same "
                "model, shapes and options"
            )
