"""Runs a CUDA plan on tensors that lie on one GPU, on the host, or some on each."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _gpu
from .._caller import find_caller
from .._capture.base.internals import add_to_each
from .._capture.graph.trace import Slot, StateSlot
from .._errors import Error
from .._native import Placement, Plan, ReplicaGroup, Runner, RunnerCall
from .arena import Arena

HOST = -1  # what Tensor.get_device() gives
_ALLOCATING_CALLS = 2  # the first loads kernels and joins the replicas, and the second makes the graphs


def _placement(slot: StateSlot | None, device: int) -> Placement:
    """The call must wait for the whole step if anything comes back to the host."""
    if device != HOST:
        return Placement.DEVICE
    comes_back = slot is not None and not slot.is_refilled and slot.increment is None
    return Placement.HOST if comes_back else Placement.HOST_ONE_WAY


class GpuRunner:
    """`devices` are those of the state, then of the inputs. The outputs that are read go to the host."""

    def __init__(
        self,
        plan: Plan,
        group: ReplicaGroup,
        state: Sequence[StateSlot],
        devices: Sequence[int],
        are_read: Sequence[bool],
        gpu: torch.device,
    ) -> None:
        gpus = sorted({*devices, gpu.index if gpu.type == "cuda" else HOST} - {HOST})
        if len(gpus) > 1:
            names = " and ".join(f"cuda:{index}" for index in gpus)
            raise Error(f"{find_caller()}: a step runs on one GPU, but its tensors are on {names}")
        self._device = gpus[0] if gpus else HOST
        slots = [*state, *[None] * (len(devices) - len(state))]
        placements = [
            *map(_placement, slots, devices),
            *(Placement.DEVICE if gpus and not is_read else Placement.HOST for is_read in are_read),
        ]
        own_gpu = int(os.environ.get("LOCAL_RANK", "0")) if group.communicator else 0
        self._arrivals: Counter[int] = Counter()  # at each pause, and at the end
        if gpus:
            _gpu.release_cached_memory()
        self.gpu = gpus[0] if gpus else own_gpu
        self._runner = Runner(plan, group, self.gpu, placements, _gpu.is_deterministic())
        self.tuning = self._runner.tuning

        self._counters: dict[float, list[int]] = defaultdict(list)
        for index, slot in enumerate(state):
            if slot.increment is not None and devices[index] == HOST:
                self._counters[slot.increment].append(index)

    def new_output(self, slot: Slot, is_read: bool) -> Tensor:
        if is_read or self._device == HOST:
            return torch.empty(slot.shape, dtype=slot.dtype, device="cpu")
        return _gpu.empty(slot.shape, slot.dtype, self._device)

    def new_call(self, arena: Arena, tensors: int) -> RunnerCall:
        if self._device == HOST:
            return RunnerCall(None, tensors)
        block = arena.gpu_block(self._runner.block_bytes, self._device)
        return RunnerCall(block.address, tensors, block.stream())

    def run(self, call: RunnerCall) -> None:
        if self._device != HOST and self._arrivals[call.to_pause] < _ALLOCATING_CALLS:
            self._arrivals[call.to_pause] += 1
            _gpu.release_cached_memory()
        self._runner.run(call)

    def finish(self, state: Sequence[Tensor]) -> None:
        """Advances the counters on the host, such as Adam's `step`, as the plan has advanced its copies."""
        for increment, indices in self._counters.items():
            add_to_each([state[index] for index in indices], increment)
