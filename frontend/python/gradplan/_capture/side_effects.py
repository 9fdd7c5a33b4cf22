"""Judges what the captured code did to Python's state, and finds the line that did it."""

import enum
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor, nn

from . import trees
from .locations import describe_here, is_model_code, refuse
from .tensors import StandIn
from .watcher import Change


class Verdict(enum.Enum):
    TENSORS = enum.auto()  # each call assigns its own
    FLAG = enum.auto()  # train() or eval(), which each call repeats
    CACHE = enum.auto()  # harmless, if a second run adds nothing and records the same
    REFUSED = enum.auto()


def judge(change: Change) -> Verdict:
    tensors: list[Tensor] = []
    structure = trees.flatten(change.new, tensors, floats=False)
    if change.put is None:
        return Verdict.REFUSED
    if change.name.rpartition(".")[2] == "training" and type(change.new) is bool:
        return Verdict.FLAG
    constants = [end.value for _, end in trees.walk(structure) if isinstance(end, trees.Constant)]
    is_parameter = any(isinstance(each, nn.Parameter) for each in (change.old, *tensors))
    if tensors and not is_parameter and all(each is None for each in constants):
        return Verdict.TENSORS
    holds_stand_in = any(isinstance(each, StandIn) for each in tensors)
    return Verdict.CACHE if change.is_cache_entry and not holds_stand_in else Verdict.REFUSED


def refuse_change(name: str, where: str | None = None) -> NoReturn:
    refuse(
        f"this changes '{name}' in Python, which a plan cannot do at each call",
        "Make the change outside the step, return the value, or keep it in a registered buffer",
        where,
    )


@contextmanager
def stopping_when(has_happened: Callable[[], bool], refuse_at: Callable[[str], NoReturn]) -> Iterator[None]:
    """Refuses at the first line of the model after which the thing has happened."""
    where = describe_here()

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal where
        if has_happened():
            refuse_at(where)
        where = describe_here(frame.f_back if event == "return" else frame)
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if is_model_code(frame.f_code.co_filename) else None)
    try:
        yield
    finally:
        sys.settrace(previous)
