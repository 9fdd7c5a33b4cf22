"""Records `as_strided` as a chain of ordinary views of the memory that it looks at."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..base.locations import refuse
from .recording import Recording

Ints = Sequence[int]


def _span(shape: Ints, strides: Ints) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _outermost_first(strides: Ints) -> list[int]:
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def _is_dense(shadow: Tensor) -> bool:
    return shadow.detach().permute(_outermost_first(shadow.stride())).is_contiguous()


def _windows(line: Tensor, shape: Ints, strides: Ints) -> Tensor:
    """Each axis, from the outermost on, cuts the last one into windows that span the axes within it."""
    order = _outermost_first(strides)
    span = line.numel()
    for axis in order:
        span -= (shape[axis] - 1) * strides[axis]
        is_single = shape[axis] == 1 or not strides[axis]
        if is_single:
            line = line.unsqueeze(-2)
        elif span == strides[axis]:
            line = torch.unflatten(line, -1, (shape[axis], span))
        else:
            line = line.unfold(-1, span, strides[axis])
    return line.squeeze(-1).permute([order.index(axis) for axis in range(len(order))]).expand(shape)


def _lies_within(shadow: Tensor, root: Tensor, shape: Ints, strides: Ints, offset: int) -> bool:
    places = torch.zeros(int(root.storage_offset()) + root.numel(), dtype=torch.bool, device="cpu")
    places[shadow.storage_offset() :].as_strided(
        [1 if stride == 0 else size for size, stride in zip(shadow.shape, shadow.stride(), strict=True)],
        shadow.stride(),
    ).fill_(True)
    return bool(places.as_strided(shape, strides, offset).all())


def _refuse(problem: str) -> NoReturn:
    refuse("aliasing", f"this as_strided {problem}", "Call it on a contiguous clone of the tensor")


def view(recorder: Recording, tensor: Tensor, shape: Ints, strides: Ints, offset: int | None) -> Tensor:
    record = recorder.record_of(tensor)
    shadow, root = record.shadow, record.root
    if len(shape) != len(strides) or min([*shape, *strides, offset or 0]) < 0:
        shadow.detach().as_strided(shape, strides, offset)  # for eager's error
    if 0 in shape:
        with recorder.interception.resume():
            return tensor.flatten()[:0].view(shape)
    if offset is not None and (not root.serial or record.geometry() is None):
        _refuse("gives an offset into memory whose start may differ from call to call")
    offset = int(shadow.storage_offset()) if offset is None else offset
    span = _span(shape, strides)

    def covers(memory: Tensor) -> bool:
        return _is_dense(memory) and 0 <= offset - memory.storage_offset() <= memory.numel() - span

    if not covers(shadow):
        if record.geometry() is None or not covers(root.shadow):
            _refuse("looks at memory beyond that of its tensor")
        step = record
        while step.parent is not None and not step.detached:
            step = step.parent
        is_tracked = torch.is_grad_enabled() and shadow.requires_grad
        # Eager gives no gradient to what lies outside the tensor.
        if is_tracked and (step.detached or not _lies_within(shadow, root.shadow, shape, strides, offset)):
            _refuse("looks beyond a view that needs a gradient")
        whole = recorder.wrap(root, tensor.device)
        tensor, shadow = whole if is_tracked else recorder.detach(whole), root.shadow
    with recorder.interception.resume():
        line = tensor.permute(_outermost_first(shadow.stride())).view(-1)
        return _windows(line.narrow(0, offset - int(shadow.storage_offset()), span), shape, strides)
