"""Tensors whose memory Python can also reach with no torch call, as through a NumPy array.

A plan runs later than the call that it stands for. So it is given a copy, and each use first looks whether
the memory has changed since.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._capture.base import internals


def _are_same(a: Tensor, b: Tensor) -> bool:
    return (
        internals.bytes_of(a) == internals.bytes_of(b)
        if a.nbytes < 4096
        else torch.equal(*map(internals.as_bytes, (a, b)))
    )


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    first, second = sorted((a.untyped_storage(), b.untyped_storage()), key=lambda each: each.data_ptr())
    return second.data_ptr() < first.data_ptr() + first.nbytes()


def _covers(whole: Tensor, part: Tensor) -> bool:
    offset = part.data_ptr() - whole.data_ptr()
    return whole.is_contiguous() and part.is_contiguous() and 0 <= offset <= whole.nbytes - part.nbytes


@dataclass(eq=False)
class Shared:
    live: Tensor  # what Python can change
    seen: Tensor  # as the log has it now
    first: Tensor | None  # for an outside tensor: as the log first had it
    root: int
    proxy: Tensor | None = None  # for one that the step has made
    is_torch_written: bool = False  # since it was shared


class SharedMemory(dict[int, Shared]):
    """By the position of the tensor."""

    is_entangled = False  # whether two of them may lie in one array, so that to use one is to use both

    def add_outside(self, position: int, tensor: Tensor) -> None:
        with internals.no_operator_modes():
            self.is_entangled |= any(_may_overlap(tensor, each.live) for each in self.values())
            copy = tensor.detach().clone()
            self[position] = Shared(tensor.data, copy, copy, position)

    def add_made(self, position: int, root: int, proxy: Tensor, value: Tensor) -> Tensor:
        """Gives the memory for Python."""
        if position not in self:
            with internals.no_operator_modes():
                live = value.clone()
                self[position] = Shared(live, value.clone(), None, root, proxy)
        return self[position].live

    def changed(self, roots: Collection[int] | None) -> list[int]:
        with internals.no_operator_modes():
            pairs = [pair for pair in self.items() if roots is None or pair[1].root in roots]
            return [position for position, each in pairs if not _are_same(each.live, each.seen)]

    def look_again(self, position: int) -> Tensor:
        with internals.no_operator_modes():
            seen = self[position].seen = self[position].live.clone()
        return seen

    def land(self, position: int, value: Tensor) -> None:
        with internals.no_operator_modes():
            self[position].live.data.copy_(value)
        self.look_again(position)

    def in_roots(self, roots: Iterable[int]) -> list[int]:
        return [position for position, each in self.items() if each.root in roots]

    def only_python_changes(self) -> dict[int, Shared]:
        """The outside ones whose memory is ahead of the log, and never behind it."""
        return {at: each for at, each in self.items() if each.first is not None and not each.is_torch_written}

    def apart(self, tensors: list[Any]) -> list[Any]:
        """Has the copy of each that only repeats an earlier one, as `torch.from_numpy(x.numpy())` does."""
        if not self.is_entangled:
            return tensors
        tensors, earlier = list(tensors), list[Tensor]()
        for position, each in self.only_python_changes().items():
            if not tensors[position].requires_grad and any(_covers(x, each.live) for x in earlier):
                tensors[position] = each.first
            earlier.append(each.live)
        return tensors

    def put_back(self) -> list[tuple[Tensor, Tensor]]:
        """Before the log runs in eager. Gives what Python has changed since the log's last look."""
        later = [(self[each].live, self[each].live.clone()) for each in self.changed(None)]
        for each in reversed(self.values()):  # two may lie in one array
            if each.first is not None and not _are_same(each.live, each.first):
                each.live.data.copy_(each.first)
        return later

    def join(self, tensors: Sequence[Any]) -> None:
        """Once the proxies are real, they move into the memory that Python has been given for them."""
        for each in self.values():
            if (made := each.proxy) is None or type(made) is not Tensor:
                continue
            with internals.no_operator_modes():
                if not _are_same(each.live, each.seen):
                    made.data.copy_(each.live)
                sharers = [x for x in tensors if isinstance(x, Tensor) and internals.is_alias(x, made)]
                if all(x.is_set_to(made) for x in sharers):
                    for sharer in sharers:
                        sharer.data = each.live
