"""Notices, while a path is being recorded, the code that proxies would mislead."""

import dis
import sys
import threading
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from torch import nn

from .._capture.base import internals
from .._capture.base.locations import is_model_code
from .extensions import is_extension
from .tree import Cause

SUBCLASS = "a plan cannot make a subclass of Tensor. Make it outside the step"


@cache
def _line_that_tests_for_tensor(code: CodeType) -> int | None:
    """`type(x) is torch.Tensor` is false for a proxy."""
    if "Tensor" not in code.co_names or not is_model_code(code.co_filename):
        return None
    pairs = pairwise(dis.get_instructions(code))
    found = next((b for a, b in pairs if a.argval == "Tensor" and b.opname == "IS_OP"), None)
    if found is None:
        return None
    return next(line for start, end, line in code.co_lines() if start <= found.offset < end)


class Watch:
    """It takes the place of any profiler of Python code on this thread, until it is stopped."""

    def __init__(self, leave: Callable[[Cause], None], on_builtin: Callable[[Any], None] | None) -> None:
        self._leave, self._on_builtin, self._previous = leave, on_builtin, sys.getprofile()
        self.thread = threading.get_ident()  # only that one can stop it
        self.resume()

    def resume(self) -> None:
        sys.setprofile(self._on_event)

    def pause(self) -> None:
        """Our own code runs much faster without it."""
        if self._previous is None or callable(self._previous):
            sys.setprofile(self._previous)
        else:
            self._previous.enable()  # cProfile's

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if argument is internals.TO_DLPACK or is_extension(argument):
                self._leave(Cause.address())
            elif argument is internals.MAKE_SUBCLASS and frame.f_code is not nn.Parameter.__new__.__code__:
                self._leave(Cause.here("dtype", SUBCLASS))
            if self._on_builtin is not None:
                self._on_builtin(argument)
        elif event == "call" and (line := _line_that_tests_for_tensor(frame.f_code)) is not None:
            why = "a tensor that a plan has yet to compute fails `is torch.Tensor`. Use isinstance"
            self._leave(Cause(f"{frame.f_code.co_filename}:{line}", why, "usage"))
