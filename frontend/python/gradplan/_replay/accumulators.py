"""Which leaves have hooks on the autograd node that accumulates their gradient.

To ask a leaf is slow. So it is asked again only after some hook has been registered, anywhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._capture.base import internals

_MOST_REMEMBERED = 100_000

plain: set[int] = set()
"""The ids of those that have none."""
_handles_seen = 0


def refresh() -> None:
    global _handles_seen
    if _handles_seen != RemovableHandle.next_id or len(plain) > _MOST_REMEMBERED:
        _handles_seen = RemovableHandle.next_id
        plain.clear()


@contextmanager
def own_handles() -> Iterator[None]:
    """Those made within are known to be for no such hook."""
    global _handles_seen
    before = RemovableHandle.next_id
    yield
    _handles_seen += RemovableHandle.next_id - before


def is_hooked(leaf: Tensor) -> bool:
    with own_handles():
        # PyTorch cannot reach the node of a sharded leaf, so no hook can have come since it was whole.
        found = internals.has_memory(leaf) and internals.has_hooked_accumulator(leaf)
    if not found:
        plain.add(id(leaf))
    return found
