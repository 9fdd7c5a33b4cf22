"""The state in the form that torch.distributed.checkpoint saves, and loads in place."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._caller import find_caller
from .._capture.base import internals
from .._capture.graph.optimizer_state import map_settings
from .._errors import Error
from .._execution import shards
from .._execution.transport import Transport
from .._program import Modules, Optimizers
from .._replay import optimizers as stock
from .loading import leave_meta
from .naming import State

Index = tuple[int, ...]


def _boxes(shape: Index, start: int, end: int) -> Iterator[tuple[Index, Index]]:
    """The offsets and sizes of boxes that hold those row-major elements, in order."""
    row = math.prod(shape[1:])
    while start < end:
        index, within = divmod(start, row)
        if within == 0 and (rows := (end - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
            continue
        stop = min(end, (index + 1) * row)
        for offsets, sizes in _boxes(shape[1:], within, stop - index * row):
            yield (index, *offsets), (1, *sizes)
        start = stop


class Sharded(Tensor):
    """Has the whole tensor's shape, and shows this rank's elements through the protocol of checkpoints."""

    __torch_function__ = internals.NO_TORCH_FUNCTION
    boxes: dict[Index, Tensor]  # by their offsets

    @staticmethod
    def of(tensor: Tensor, part: shards.Part) -> "Sharded":
        if tensor.is_complex():
            raise Error(f"{find_caller()}: a complex tensor is sharded. Save it with gradplan.save_state")
        shown = Tensor._make_wrapper_subclass(
            Sharded, tensor.shape, dtype=tensor.dtype, device=part.values.device
        )
        boxes = list(
            _boxes(tuple(tensor.shape), part.start, min(part.start + len(part.values), tensor.numel()))
        )
        counts = [math.prod(sizes) for _, sizes in boxes]
        pieces = torch.split(part.values[: sum(counts)], counts) if boxes else ()
        shown.boxes = {
            offsets: each.view(sizes) for (offsets, sizes), each in zip(boxes, pieces, strict=True)
        }
        return shown

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "this tensor is sharded, and serves only torch.distributed.checkpoint's save and load"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded {self.dtype} tensor of shape {tuple(self.shape)}>"

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata  # slow to import

        return [ChunkStorageMetadata(torch.Size(offsets), each.shape) for offsets, each in self.boxes.items()]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(name, each.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(each, TensorProperties(self.dtype), self.shape),
            )
            for each in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.boxes[tuple(index.offset)]


def _shown(tensor: Tensor, transport: Transport | None) -> Tensor:
    if callable(shards.held_by(tensor)):
        if transport is None:
            shards.make_whole([tensor])
        else:
            shards.part_of(tensor, transport, None)
    if not isinstance(held := shards.held_by(tensor), shards.Part):
        return tensor.detach()
    return Sharded.of(tensor, held) if held.transport else held.values.view(tensor.dtype).view(tensor.shape)


def _make_first_state(optimizer: Optimizer) -> None:
    """So that a checkpoint has somewhere to load it into."""
    if optimizer.state or (kind := stock.stock_class(type(optimizer))) is None:
        return
    for number, group in enumerate(optimizer.param_groups):
        options = map_settings(
            number, {key: group[key] for key in optimizer.defaults if key in group}, lambda _, x: float(x)
        )
        for parameter in (each for each in group["params"] if each.requires_grad):
            may_move = shards.held_by(parameter) is not None
            if state := stock.first_state(kind, options, stock.switches_of(options), parameter):
                optimizer.state[parameter] = {
                    key: shards.first_zeros(x, may_move) for key, x in state.items()
                }
    shards.guard_state_dict(optimizer)


def state_dict(
    model: Modules, optimizer: Optimizers | None = None, *, device: torch.device | str | None = None
) -> dict[str, Any]:
    """Gives the tensors by name, for `torch.distributed.checkpoint` to save, or to load in place.

    Every rank must call it. An optimizer of `torch.optim` that has not stepped yet gets its state as zeros.

    Args:
        model: A module, or a list or dict of modules.
        optimizer: One or several. Their hyperparameters are not included.
        device: To load into a model on the meta device, the device where it is to live. Its parameters then
            start as shards of zeros.
    """
    state = State(model, optimizer)
    for tensor in state.model.values() if device is not None else ():
        if tensor.is_meta:
            leave_meta(tensor, torch.device(device or "cpu"))
            if isinstance(tensor, nn.Parameter) and tensor.numel() >= shards.MIN_ELEMENTS:
                shards.replace_memory(tensor, lambda _, out: out.zero_())
    for each in state.optimizers.values():
        _make_first_state(each)
    transport = state.transport()
    return {name: _shown(each, transport) for name, each in state.tensors().items()}
