"""A write reaches only the tensor that the code wrote to, so no other may share its memory."""

from torch import Tensor

from .call import Call
from .internals import has_memory
from .sources import INPUT, Source


def _extent(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_meta or not tensor.numel() or not has_memory(tensor):
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class OverlapGuard:
    def __init__(self, sources: list[Source], written: set[Source]) -> None:
        self._tensors = [(each.fetch, each.name, each in written) for each in sources]
        self._state = [each.fetch for each in sources if each.role != INPUT]
        self._arguments = [each.fetch for each in sources if each.role == INPUT]
        self._writes_arguments = any(each.role == INPUT for each in written)
        # Of the state, when it was last found to be apart.
        self._addresses: list[int] | None = None
        self._storages: set[int] = set()

    def find(self, call: Call) -> tuple[str, str] | None:
        """The names of a written tensor and of another in its memory."""
        extents = sorted((_extent(fetch(call)), name, written) for fetch, name, written in self._tensors)
        furthest = {True: (0, ""), False: (0, "")}
        for (start, end), name, is_written in extents:
            if start < furthest[True][0]:
                return furthest[True][1], name
            if is_written and start < furthest[False][0]:
                return name, furthest[False][1]
            furthest[is_written] = max(furthest[is_written], (end, name))
        return None

    def __call__(self, call: Call) -> str | None:
        state = list(filter(has_memory, [fetch(call) for fetch in self._state]))  # a sharded tensor has none
        addresses = list(map(Tensor.data_ptr, state))
        storages = [fetch(call).untyped_storage().data_ptr() for fetch in self._arguments]
        if (
            addresses == self._addresses
            and not self._writes_arguments
            and self._storages.isdisjoint(storages)
        ):
            return None
        if (names := self.find(call)) is not None:
            return "whether {} shares memory with {}".format(*names)
        self._addresses = addresses
        self._storages = {tensor.untyped_storage().data_ptr() for tensor in state}
        return None
