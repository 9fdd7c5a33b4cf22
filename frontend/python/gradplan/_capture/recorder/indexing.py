"""`x[i]` and `x[i:i + n]`, where `i` is a 0-d tensor or a run-time int. PyTorch would read it."""

from typing import Any

import torch
from torch import Tensor

from ..base.internals import aten
from ..base.trees import Length
from ..graph.memory import View
from ..graph.nodes import CONSTANTS, Graph, Value
from .recording import Recording
from .tensors import Number


class _Rows(View):
    """One, or several that follow each other."""

    is_fixed = conjugates = False

    def __init__(self, dim: int, index: Value) -> None:
        self._dim = dim
        self._indices: list[Any] = [*[None] * dim, index]

    def take(self, graph: Graph, parent: Value) -> Value:
        shape = (*parent.shape[: self._dim], *self._indices[-1].shape, *parent.shape[self._dim + 1 :])
        return graph.apply(aten.index.Tensor, (parent.dtype, shape), parent, self._indices)

    def put(self, graph: Graph, parent: Value, value: Value) -> Value:
        return graph.apply(aten.index_put.default, parent.type, parent, self._indices, value)


def _is_run_time(recorder: Recording, index: Any) -> bool:
    if type(index) is slice:
        return type(index.stop) is Length
    is_int = isinstance(index, Tensor) and index.dim() == 0 and index.dtype in (torch.int64, torch.int32)
    return is_int and recorder.data_of(index).depends_on != CONSTANTS


def _dims_taken(index: Any) -> int:
    if isinstance(index, Tensor):
        return index.dim() if index.dtype in (torch.bool, torch.uint8) else 1
    return 0 if index is None or index is ... or isinstance(index, bool) else 1


def _select_rows(recorder: Recording, tensor: Tensor, key: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Applies the run-time ints of the key, if it has any, and returns the rest of it."""
    indices = key if isinstance(key, tuple) else (key,)
    if not any(_is_run_time(recorder, index) for index in indices):
        return None
    skipped = tensor.dim() - sum(map(_dims_taken, indices))
    dim, rest = 0, []
    for index in indices:
        if not _is_run_time(recorder, index):
            dim += skipped if index is ... else _dims_taken(index)
            rest.append(index)
            continue
        parent, memory = recorder.record_of(tensor), recorder.memory
        shadow = parent.shadow if torch.is_grad_enabled() else parent.shadow.detach()
        if type(index) is slice:
            shadow = shadow.narrow(dim, 0, index.stop)
            offsets = recorder.call(aten.arange.default, int(index.stop))
            row = _Rows(dim, recorder.data_of(recorder.call(aten.add.Tensor, offsets, index.start)))
            rest.append(slice(None))
            dim += 1
        else:
            shadow = shadow.select(dim, 0)
            row = _Rows(dim, recorder.graph.convert(recorder.data_of(index), torch.int64))
        whole = memory.read_tracked(parent) if shadow.requires_grad else memory.read(parent)
        tensor = recorder.wrap(memory.new_view(shadow, row.take(recorder.graph, whole), parent, row))
    return tensor, tuple(rest)


def get_item(recorder: Recording, tensor: Tensor, key: Any) -> Any:
    if (selected := _select_rows(recorder, tensor, key)) is None:
        return NotImplemented
    with recorder.interception.resume():
        return selected[0][selected[1]] if selected[1] else selected[0]


def set_item(recorder: Recording, tensor: Tensor, key: Any, value: Any) -> Any:
    selected = _select_rows(recorder, tensor, key)
    if type(value) is Number:
        value = recorder.new_tensor(recorder.graph.convert(value.value, tensor.dtype))
    elif selected is None:
        return NotImplemented
    target, rest = selected or (tensor, key)
    with recorder.interception.resume():
        target[rest] = value
    return None
