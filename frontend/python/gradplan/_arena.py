"""One arena and one lock for all the steps that have a tensor in common."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

from torch import Tensor

from . import _gpu
from ._native import Block

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Group:
    """Hold `lock` to use the memory or the tensors. A group that has a `successor` was merged into it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.successor: _Group | None = None
        self.block: Block | None = None
        self.gpu_blocks: dict[int, _gpu.Block] = {}  # by device
        # A reused id can only merge two groups for nothing. Weak references would stop swap_tensors.
        self.tensor_ids: set[int] = set()

    def latest(self) -> "_Group":
        group = self
        while group.successor is not None:
            group = group.successor
        return group


_groups: weakref.WeakSet[_Group] = weakref.WeakSet()
_groups_lock = threading.Lock()


def _forget_other_threads() -> None:
    global _groups_lock
    _groups_lock = threading.Lock()
    for group in _groups:
        group.lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


class Arena:
    """A step's handle on the arena and the lock that it shares with other steps."""

    def __init__(self) -> None:
        self._group = _Group()
        with _groups_lock:
            _groups.add(self._group)

    def exclusively(
        self, action: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """Calls `action` while no other thread uses the arena or its tensors."""
        while True:
            group = self._group = self._group.latest()
            with group.lock:
                if group.successor is None:
                    return action(*args, **kwargs)

    def address(self, size: int) -> int:
        """Of at least `size` bytes, for use within `exclusively`."""
        group = self._group.latest()
        if group.block is None or group.block.size < size:
            group.block = None  # first, so that the two never exist together
            group.block = Block(size)
        return group.block.address

    def gpu_block(self, size: int, device: int) -> _gpu.Block:
        """The same on a GPU."""
        blocks = self._group.latest().gpu_blocks
        if device in blocks and blocks[device].size < size:
            blocks.pop(device).stream()  # so that the next step still follows the last, on any stream
        if device not in blocks:
            blocks[device] = _gpu.Block(size, device)
        return blocks[device]

    def claim(self, tensors: Iterable[Tensor]) -> None:
        """Merges with the arenas that serve any of the tensors. Not for use within `exclusively`."""
        ids = set(map(id, tensors))
        with _groups_lock:
            ours = self._group.latest()
            ours.tensor_ids |= ids
            for other in list(_groups):
                if other is ours or other.successor is not None or ids.isdisjoint(other.tensor_ids):
                    continue
                ours.tensor_ids |= other.tensor_ids
                with other.lock:
                    other.successor, block, other.block = ours, other.block, None
                    gpu_blocks, other.gpu_blocks = other.gpu_blocks, {}
                with ours.lock:
                    ours.gpu_blocks = gpu_blocks | ours.gpu_blocks
                    if block is not None and (ours.block is None or ours.block.size < block.size):
                        ours.block = block
