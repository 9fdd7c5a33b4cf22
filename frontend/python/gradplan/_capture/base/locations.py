"""Finds the user's line, and words the errors that name it."""

import enum
import inspect
import os
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from ..._errors import CaptureError, Error, Reason

Location = tuple[str, int]


class Author(enum.Enum):
    """Whose code a file holds."""

    PYTHON = enum.auto()
    FRAMEWORK = enum.auto()  # PyTorch, NumPy and gradplan
    LIBRARY = enum.auto()  # any other installed package
    USER = enum.auto()


def _folders(*paths: str | Path) -> tuple[str, ...]:
    return tuple(f"{path}{os.sep}" for path in paths)


_FRAMEWORK = _folders(Path(torch.__file__).parent, Path(np.__file__).parent, Path(__file__).parents[2])
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_PYTHON = (*_folders(sysconfig.get_path("stdlib")), "<frozen ")
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_UNNAMED = (Author.PYTHON, Author.FRAMEWORK)
_MENDED_BY_CALLER = ("usage", "too_many_plans")


@cache
def author_of(file: str) -> Author:
    if file.startswith(_FRAMEWORK):
        return Author.FRAMEWORK
    if not _LIBRARY_FOLDERS.isdisjoint(Path(file).parts):
        return Author.LIBRARY
    return Author.PYTHON if file.startswith(_PYTHON) else Author.USER


@cache
def is_model_code(file: str) -> bool:
    return author_of(file) not in _UNNAMED


class Line(NamedTuple):
    """A line that is not Python's, PyTorch's or ours."""

    location: Location
    caller: Location | None = None  # for a line in a library: the user's line that led there
    module: int = 0  # the id of the innermost module that was running

    def __str__(self) -> str:
        text = "{}:{}".format(*self.location)
        return text if self.caller is None else "{} (called from {}:{})".format(text, *self.caller)


_thread = threading.local()
_UNKNOWN = Line(("<unknown>", 0))


def act_for(line: Line, module: str = "") -> None:
    """The line to name while this thread runs no code of the model's, and the name of its module."""
    _thread.line, _thread.module = line, module


def module_here() -> str:
    return getattr(_thread, "module", "")


def _line_of(frames: Iterable[tuple[FrameType, int]]) -> Line:
    """The frames come innermost first."""
    first = None
    for frame, number in frames:
        if is_model_code(file := frame.f_code.co_filename):
            if author_of(file) is Author.USER:
                return Line((file, number)) if first is None else Line(first, (file, number))
            first = first or (file, number)
    return getattr(_thread, "line", _UNKNOWN) if first is None else Line(first)


def line_here(frame: FrameType | None = None) -> Line:
    return _line_of(traceback.walk_stack(frame or inspect.currentframe()))


def line_in_module() -> Line:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return line_here()._replace(module=id(frame.f_locals["self"]) if frame else 0)


def here() -> Location:
    """The innermost line that is not Python's, PyTorch's or ours."""
    frame = inspect.currentframe()
    while frame is not None:
        if is_model_code(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return getattr(_thread, "line", _UNKNOWN).location


def describe_here(frame: FrameType | None = None) -> str:
    return str(line_here(frame))


def describe_origin(error: BaseException) -> str:
    raised = reversed(list(traceback.walk_tb(error.__traceback__)))
    return str(_line_of([*raised, *traceback.walk_stack(inspect.currentframe())]))


def stop_capture(error: Error) -> NoReturn:
    """Raises an error that ends the capture even if the code catches it."""
    getattr(_thread, "refusals", []).append(error)
    raise error


def with_library_advice(where: str, why: str, reason: Reason) -> str:
    """Most advice is to edit the line, which a user cannot do in an installed package."""
    is_in_library = author_of(where.partition(":")[0]) is Author.LIBRARY
    if not is_in_library or reason in _MENDED_BY_CALLER or "replace=" in why:
        return why
    return f"{why}. That line is in a library, so pass the edited function as replace={{function: edited}}"


def refuse(reason: Reason, problem: str, way_out: str, where: str | None = None) -> NoReturn:
    where = where or describe_here()
    why = with_library_advice(where, f"{problem}. {way_out}", reason)
    stop_capture(CaptureError(f"{where}: {why}", reason))


@contextmanager
def collected_refusals() -> Iterator[list[Error]]:
    """Lists the refusals within, even those that an `except` clause swallows."""
    outer = getattr(_thread, "refusals", [])
    _thread.refusals = []
    try:
        yield _thread.refusals
    finally:
        _thread.refusals = outer
