"""Judges what the captured code did to Python's state, and finds the line that did it."""

import enum
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor, nn

from . import host_random, trees
from .locations import describe_here, is_model_code, refuse
from .snapshots import Change
from .tensors import StandIn


class Verdict(enum.Enum):
    REPEATED = enum.auto()  # by each call: an assignment of tensors, or train() or eval()
    CACHE = enum.auto()  # harmless, if a second run bears that out
    REFUSED = enum.auto()


def judge(change: Change) -> Verdict:
    if change.put is None:
        return Verdict.REFUSED
    if change.name.rpartition(".")[2] == "training" and type(change.new) is bool:
        return Verdict.REPEATED
    tensors: list[Tensor] = []
    structure = trees.flatten(change.new, tensors, floats=False)
    constants = [end.value for _, end in trees.walk(structure) if isinstance(end, trees.Constant)]
    is_parameter = any(isinstance(each, nn.Parameter) for each in (change.old, *tensors))
    if tensors and not is_parameter and all(each is None for each in constants):
        return Verdict.REPEATED
    holds_stand_in = any(isinstance(each, StandIn) for each in tensors)
    fills_default = change.old is None and type(change.new) in (str, int, float, bool)
    return Verdict.CACHE if (change.is_new_key and not holds_stand_in) or fills_default else Verdict.REFUSED


class SideEffect(Exception):
    """A change that cannot be allowed, made at a line that is not known yet."""

    def __init__(self, change: Change) -> None:
        self.name, self._is_draw = change.name, change.is_draw

    def refuse(self, where: str | None = None) -> NoReturn:
        if self._is_draw:
            is_global = self.name in host_random.GLOBAL_GENERATORS
            host_random.refuse_draw(self.name if is_global else f"the random generator '{self.name}'", where)
        refuse(
            "side_effect",
            f"this changes '{self.name}' in Python, which a plan cannot do at each call",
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
