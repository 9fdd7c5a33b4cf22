"""State that does not lie whole in its own tensor: sharded over the ranks, moved to the host, or yet to load.

The module or the optimizer keeps its tensor, but with no memory, so that PyTorch refuses to read or write it.
What this rank has of the values is an attribute of that tensor. Elements count in row-major order, and a
complex one as two.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._caller import find_caller
from .._capture.base import internals
from .._capture.base.traits import Traits
from .._capture.graph.optimizer_state import zeros_with
from .._capture.graph.sources import Bindings
from .._capture.graph.trace import Moved, Trace
from .._errors import Error
from .._native import PinnedBlock
from .transport import Transport

MIN_ELEMENTS = 256  # the compiler leaves a smaller tensor where it is
MOVABLE_ROLES = ("parameter", "optimizer")

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ATTRIBUTE = "_gradplan_held"
_WAYS_OUT = (
    "Save it with gradplan.save_state, or first make it whole on every rank, with "
    "gradplan.gather_state(model, optimizer) or, for the optimizer alone, step.gather_optimizer_state()"
)
_MOVED = f"this tensor is sharded over the ranks, or has moved to host memory. {_WAYS_OUT}"
_PENDING = f"this tensor gets its values when a compiled step first uses it. {_WAYS_OUT}"
_STALE = "this tensor shared its memory with a parameter that has since been sharded, or moved to host memory"

Reader = Callable[[int, Tensor], object]
"""Fills a flat tensor with the elements from that one on."""


@dataclass
class Part:
    values: Tensor  # flat, with zeros past the end of the whole
    transport: Transport | None  # None if it is all of the tensor
    is_on_host: bool
    checksum: int | None = None  # of the whole, until the ranks have compared theirs

    @property
    def start(self) -> int:
        return self.transport.rank * len(self.values) if self.transport else 0


has_moved_any = False
"""Until then, no call needs to look."""


def held_by(tensor: Tensor) -> Part | Reader | None:
    """None again once something has been assigned to its `.data`."""
    held: Part | Reader | None = getattr(tensor, _ATTRIBUTE, None)
    return None if held is None or internals.has_memory(tensor) else held


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(held := held_by(tensor), Part) and held.transport is not None


def count_of(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def flat(tensor: Tensor) -> Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    return (torch.view_as_real(plain) if tensor.is_complex() else plain).reshape(-1)


def pinned(shape: tuple[int, ...], dtype: torch.dtype, gpu: int) -> Tensor:
    """PyTorch's own pinned memory would round each size up to a power of two."""
    size = torch.Size(shape).numel() * dtype.itemsize
    block = PinnedBlock(size, gpu)
    memory = (ctypes.c_char * size).from_address(block.address)
    memory.owner = block  # type: ignore[attr-defined]
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=dtype).view(shape)


def _hold(tensor: Tensor, held: Part | Reader) -> None:
    global has_moved_any
    has_moved_any |= isinstance(held, Part)
    internals.release_memory(tensor, _MOVED if isinstance(held, Part) else _PENDING)
    setattr(tensor, _ATTRIBUTE, held)


def replace_memory(tensor: Tensor, held: Part | Reader) -> None:
    """A reader gives the values once a plan says which of them this rank needs."""
    # A view of a parameter, as in an earlier `state_dict()`, must not go on showing the old values.
    is_viewed = isinstance(tensor, torch.nn.Parameter) and internals.has_memory(tensor)
    storage = tensor.untyped_storage() if is_viewed else None
    _hold(tensor, held)
    if storage is not None and storage.resizable() and storage.nbytes() == tensor.nbytes:
        internals.release_storage(storage, _STALE)


def first_zeros(traits: Traits, may_move: bool) -> Tensor:
    """New optimizer state. That which may move takes no memory until its plan has placed it."""
    if not may_move or torch.Size(traits.shape).numel() < MIN_ELEMENTS or traits.device.type == "meta":
        return zeros_with(traits)
    with torch.inference_mode(False):
        tensor = torch.empty_strided(traits.shape, traits.strides, dtype=traits.dtype, device=traits.device)
    _hold(tensor, lambda _, out: out.zero_())
    return tensor


def reader_of(tensor: Tensor) -> Reader:
    """Of the elements that this rank has."""
    held = held_by(tensor)
    if held is not None and not isinstance(held, Part):
        return held
    values, offset = (held.values, held.start) if held else (flat(tensor), 0)
    return lambda start, out: out.copy_(values[start - offset :][: len(out)])


def part_of(
    tensor: Tensor, transport: Transport | None, pinned_for: int | None, checks: bool = False
) -> Part:
    """Moves it, unless it is there already: into shards with a `transport`, and to the host for a GPU.

    If `checks`, the ranks must later show that they have cut the same whole.
    """
    held, is_on_host = held_by(tensor), pinned_for is not None
    if isinstance(held, Part):
        if held.transport and (transport is None or transport.group is not held.transport.group):
            require_whole([tensor])
        if (held.transport is None, held.is_on_host) == (transport is None, is_on_host):
            return held
    count, dtype = count_of(tensor), tensor.dtype.to_real()
    length = -(-count // transport.size) if transport else count
    with torch.inference_mode(False):
        if pinned_for is None:
            values = torch.empty(length, dtype=dtype, device=tensor.device)
        else:
            values = pinned((length,), dtype, pinned_for)
        part = Part(values, transport, is_on_host)
        own = max(0, min(length, count - part.start))
        reader_of(tensor)(part.start, values[:own])
        values[own:] = 0
        if checks and transport and held is None:
            bits = _BITS[dtype.itemsize]
            part.checksum = int(flat(tensor).view(bits).sum(dtype=bits))
    replace_memory(tensor, part)
    return part


def make_whole(tensors: Iterable[Tensor]) -> None:
    """Gives each its memory back. Every rank must call it, if any is sharded."""
    for tensor in tensors:
        if (held := held_by(tensor)) is None:
            continue
        with torch.inference_mode(False):
            if isinstance(held, Part):
                values = held.transport.all_gather(held.values) if held.transport else held.values
                values = values.view(-1)[: count_of(tensor)].to(tensor.device, copy=held.is_on_host)
            else:
                values = torch.empty(count_of(tensor), dtype=tensor.dtype.to_real(), device=tensor.device)
                held(0, values)
            whole = values.view(tensor.dtype).view(tensor.shape)
            if not tensor.is_contiguous():
                whole = whole.new_empty_strided(tensor.shape, tensor.stride()).copy_(whole)
        tensor.data = whole
        delattr(tensor, _ATTRIBUTE)


def moved_in(trace: Trace, bindings: Bindings, earlier: Moved | None = None) -> Moved:
    """Where the call's tensors are. For one that Python has yet to name, it goes by the `earlier` calls."""
    sharded, on_host, ranks = set(), set(), None
    for slot, supply in trace.state.items() if has_moved_any else ():
        if slot.role not in MOVABLE_ROLES and slot.role != "buffer":
            continue
        if supply.after > len(bindings.values_read):
            sharded |= {slot.name} & earlier.sharded if earlier else set()
            on_host |= {slot.name} & earlier.on_host if earlier else set()
        elif isinstance(held := held_by(supply.fetch(bindings)), Part):
            if held.transport is not None:
                sharded.add(slot.name)
                ranks = held.transport.size, held.transport.group
            if held.is_on_host:
                on_host.add(slot.name)
    return Moved(
        frozenset(sharded), frozenset(on_host), ranks or (earlier.ranks if earlier and sharded else None)
    )


def state_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """In the same order on every rank."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            entries = sorted(optimizer.state.get(parameter, {}).items())
            yield from (value for _, value in entries if isinstance(value, Tensor))


def is_state_of(owner: object, tensor: Tensor) -> bool:
    return isinstance(owner, Optimizer) and any(each is tensor for each in state_of(owner))


def require_whole(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if (held := held_by(tensor)) is not None:
            raise Error(f"{find_caller()}: {_MOVED if isinstance(held, Part) else _PENDING}")


def _require_whole_state(optimizer: Optimizer) -> None:
    require_whole(state_of(optimizer))


def guard_state_dict(optimizer: Optimizer) -> None:
    if _require_whole_state not in optimizer._optimizer_state_dict_pre_hooks.values():
        optimizer.register_state_dict_pre_hook(_require_whole_state)
