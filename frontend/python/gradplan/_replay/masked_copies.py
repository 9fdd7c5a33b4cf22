"""`a[m] = b[m]`, with no shape that depends on the mask.

Where the bytecode shows that a selection goes straight into a tensor, Python gets a token in its place. Only
the assignment ever sees that.
"""

import dis
import inspect
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._capture.base.internals import aten
from .._capture.base.raising import asking_frame

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_IN_A_MASK = (*_LOADS, "LOAD_ATTR", "LOAD_CONST", "LOAD_SMALL_INT", "UNARY_INVERT", "COMPARE_OP", "BINARY_")


class Selection:
    def __init__(self, tensor: Tensor, mask: Tensor) -> None:
        self.tensor, self.mask = tensor, mask

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        """For a call that has gone on in eager since."""
        target, index, selection = args
        target[index] = selection.tensor[selection.mask]


class _Target(NamedTuple):
    name: str
    attributes: tuple[str, ...]


@lru_cache(maxsize=256)
def _target_after(code: CodeType, offset: int) -> _Target | None:
    """What is assigned to, if the subscript at that offset is the whole of the value in `target[...] =`."""
    instructions = [each for each in dis.get_instructions(code) if each.offset >= offset]
    subscript, *rest = (each for each in instructions if each.opname != "EXTENDED_ARG")
    if (subscript.opname != "BINARY_SUBSCR" and subscript.argrepr != "[]") or not rest[0].opname.startswith(
        _LOADS
    ):
        return None
    name = rest[0].argval[0] if isinstance(rest[0].argval, tuple) else rest[0].argval  # it may load two
    attributes: list[str] = []
    depth = 0  # of the stack, above the selection
    for each in rest:
        if each.opname == "STORE_SUBSCR" and depth == 2:
            return _Target(name, tuple(attributes))
        if not each.opname.startswith(_IN_A_MASK):
            break
        depth += dis.stack_effect(each.opcode, each.arg)
        if depth == 1 and each.opname == "LOAD_ATTR":
            attributes.append(each.argval)
        elif depth < 2 and each is not rest[0]:
            break
    return None


def _look_up(frame: FrameType, target: _Target) -> Any:
    """None for what only code of the user's could tell."""
    found = frame.f_locals.get(target.name, frame.f_globals.get(target.name))
    for name in target.attributes:
        is_data = isinstance(found, Tensor) and name == "data"
        if isinstance(found, torch.nn.Module) and not hasattr(type(found), name):
            found = getattr(found, name, None)
        elif not is_data:
            found = inspect.getattr_static(found, name, None)
    return found


def _is_mask_of(tensor: Tensor, index: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() > 0
    return is_mask and index.shape == tensor.shape[: index.dim()] and index.numel() > 0


def put_off(tensor: Tensor, index: Any) -> Selection | None:
    """For `tensor[index]`, if that is about to be assigned."""
    if not _is_mask_of(tensor, index) or (frame := asking_frame()) is None:
        return None
    target = _target_after(frame.f_code, frame.f_lasti)
    is_plain = target and type(_look_up(frame, target)) in (Tensor, torch.nn.Parameter)
    return Selection(tensor, index) if is_plain else None


def _moved(source: Tensor, taken: Tensor, placed: Tensor) -> Tensor:
    """The rows where `taken` holds, in order, where `placed` does. A single row goes to all."""
    count = taken.sum()
    fits = (count == placed.sum()) | (count == 1)
    aten._assert_async.msg(fits, "the two masks must select equally many places")
    rows = torch.nonzero_static(taken.flatten(), size=taken.numel(), fill_value=0).squeeze(1)
    ranks = torch.minimum(placed.flatten().cumsum(0), count).sub(1).clamp(min=0)
    return source.flatten(0, taken.dim() - 1)[rows[ranks]].view(*placed.shape, *source.shape[taken.dim() :])


def assign(target: Tensor, index: Any, selection: Selection) -> None:
    """Its torch calls must be the step's."""
    source, mask = selection.tensor, selection.mask
    is_alike = (source.dtype, source.device) == (target.dtype, target.device) and _is_mask_of(target, index)
    is_alike = is_alike and index.device == mask.device == target.device
    if not is_alike or source.shape[mask.dim() :] != target.shape[index.dim() :]:
        target[index] = source[mask]
        return
    rows = source if index is mask else _moved(source, mask, index)
    target.copy_(torch.where(index.view(*index.shape, *[1] * (target.dim() - index.dim())), rows, target))
