"""What becomes of a torch call that the compiler lacks."""

from typing import Any

import torch
from torch import Tensor

from .._capture.log.entries import fill, parts_of
from . import hosting
from .call import Call
from .handlers import inside
from .tree import Cause

_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


def _is_size(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and tensor.dtype in (torch.int64, torch.int32)


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dim() > 0 and index.dtype in (torch.bool, torch.uint8)


def _with_sizes_read(args: Any) -> Any:
    return fill(args, lambda each: int(each) if _is_size(each) else each, Tensor)


def _with_data_read(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Its arguments, if the shape depends only on a mask or a size among them. The rest stays in the plan."""
    if function not in _INDEXING:
        has_sizes = any(map(_is_size, parts_of((args[1:], kwargs), Tensor)))
        return ((*args[:1], *_with_sizes_read(args[1:])), _with_sizes_read(kwargs)) if has_sizes else None
    tensor, index, *value = args
    parts = index if type(index) is tuple else (index,)
    if not any(_is_mask(each) or (type(each) is slice and parts_of(each, Tensor)) for each in parts):
        return None
    known: list[Any] = []
    for each in parts:
        if _is_mask(each):
            known += each.nonzero().unbind(1)
        else:
            known.append(_with_sizes_read(each) if type(each) is slice else each)
    return (tensor, tuple(known), *value), kwargs


def run(call: Call, function: Any, args: Any, kwargs: dict[str, Any], cause: Cause) -> Any:
    if cause.reason == "data_dependence":
        with inside(call):
            if (known := _with_data_read(function, args, kwargs)) is not None:
                return function(*known[0], **known[1])
    return hosting.run(call, function, args, kwargs, cause)
