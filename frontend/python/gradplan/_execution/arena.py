"""One arena and one lock for all the steps that have a tensor in common."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable

from torch import Tensor

from .. import _gpu
from .._native import Block

_turns = itertools.count()


class _Group:
    """Hold `lock` to use the memory or the tensors. A group that has a `successor` was merged into it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.successor: _Group | None = None
        self.turn = next(_turns)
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


class _Held(threading.local):
    def __init__(self) -> None:
        self.groups: list[_Group] = []


class Arena:
    """A step's handle on the arena and the lock that it shares with other steps."""

    def __init__(self) -> None:
        self._group, self._held = _Group(), _Held()
        with _groups_lock:
            _groups.add(self._group)

    def __enter__(self) -> None:
        """No other thread uses the arena or its tensors within."""
        while True:
            group = self._group.latest()
            group.lock.acquire()
            if group.successor is None:
                self._group = group
                self._held.groups.append(group)
                return
            group.lock.release()

    def __exit__(self, *_: object) -> None:
        self._held.groups.pop().lock.release()

    def turn(self) -> int:
        """It changes whenever a plan runs in the arena."""
        return self._group.latest().turn

    def take_turn(self) -> int:
        self._group.latest().turn = next(_turns)
        return self.turn()

    def address(self, size: int) -> int:
        """Of at least `size` bytes, for use within `with`."""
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
        """Merges with the arenas that serve any of the tensors."""
        ids = set(map(id, tensors))
        if ids <= self._group.latest().tensor_ids:
            return
        depth = len(self._held.groups)
        for _ in range(depth):  # or two threads could each wait for the other's lock
            self.__exit__()
        try:
            self._merge(ids)
        finally:
            for _ in range(depth):
                self.__enter__()

    def _merge(self, ids: set[int]) -> None:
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
                    ours.turn = next(_turns)
                    ours.gpu_blocks = gpu_blocks | ours.gpu_blocks
                    if block is not None and (ours.block is None or ours.block.size < block.size):
                        ours.block = block
