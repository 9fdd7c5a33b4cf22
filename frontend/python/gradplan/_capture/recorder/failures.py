"""Tells whose fault an exception is: the user's, PyTorch's lack of a way to run without data, or ours."""

import dis
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import torch
from torch import Tensor

from ..._errors import Error, InternalError
from ..base.locations import Author, author_of, describe_origin, refuse, stop_capture
from ..base.operators import Arguments, Operator
from ..base.trees import items_of, map_items
from .tensors import Number

_PACKAGE = Path(__file__).parents[2]
_MOST_TRIED_ELEMENTS = 1 << 24
_ABOUT_META = re.compile(
    r"meta tensor|'Meta' backend|device meta|device type:? meta|meta device", re.IGNORECASE
)
_WAY_OUT = "Write it with other operators, or name a PyTorch equivalent with replace={function: equivalent}"


def _entries(trace: TracebackType | None) -> Iterator[TracebackType]:
    while trace is not None:
        yield trace
        trace = trace.tb_next


def is_our_bug(error: Exception) -> bool:
    """Our code also fails on the user's behalf: in PyTorch's native checks, which raise RuntimeError, with a
    `raise` where eager has one, and where it passes the user's arguments on."""
    entries = [
        each
        for each in _entries(error.__traceback__)
        if author_of(each.tb_frame.f_code.co_filename) is not Author.PYTHON
    ]
    code, offset = entries[-1].tb_frame.f_code, entries[-1].tb_lasti
    if isinstance(error, (Error, MemoryError)) or not Path(code.co_filename).is_relative_to(_PACKAGE):
        return False
    if isinstance(error, (AssertionError, RecursionError)):
        return True
    instruction = dis.opname[code.co_code[offset]]
    return not isinstance(error, RuntimeError) and instruction not in ("RAISE_VARARGS", "CALL_FUNCTION_EX")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def refuse_if_data_was_needed(error: Exception) -> None:
    """Some of PyTorch's kernels and derivatives cannot run on the shadows, though they run in eager."""
    *_, innermost = _entries(error.__traceback__)
    is_pytorchs = author_of(innermost.tb_frame.f_code.co_filename) is Author.FRAMEWORK
    if is_pytorchs and isinstance(error, RuntimeError) and _ABOUT_META.search(str(error)):
        cause = _first_line(error).partition(". ")[0]
        problem = f"PyTorch cannot run this, or its derivative, on tensors without data ({cause})"
        refuse("operator", problem, _WAY_OUT, describe_origin(error))


def blame(error: Exception) -> NoReturn:
    """Raises the error again, or a CaptureError for a limit of ours, or an InternalError for a bug."""
    refuse_if_data_was_needed(error)
    if not is_our_bug(error):
        raise error
    summary = traceback.format_exception_only(error)[0].strip()
    bug = InternalError(f"{describe_origin(error)}: the capture failed with {summary}")
    bug.__cause__ = error
    stop_capture(bug)


def _eager_error(operator: Operator, arguments: Arguments, error: Exception) -> Exception | None:
    """What eager raises on such arguments. For those that are too large to try, `error` has to tell."""
    if sum(each.numel() for each in items_of(Tensor, arguments)) > _MOST_TRIED_ELEMENTS:
        return None if isinstance(error, NotImplementedError) else error

    def like(tensor: Tensor) -> Tensor | float:
        if type(tensor) is Number:
            return tensor.example
        return torch.full(tensor.shape, int(tensor.is_floating_point()), dtype=tensor.dtype, device="cpu")

    seed = torch.default_generator.get_state()
    try:
        with torch.no_grad():
            operator.run_on("cpu", map_items(Tensor, like, arguments))
    except Exception as eagers:
        return eagers
    finally:
        torch.default_generator.set_state(seed)
    return None


def judge_by_eager(error: Exception, operator: Operator, arguments: Arguments) -> NoReturn:
    """For a failure of PyTorch's code for an operator on tensors without data, which eager may not share."""
    if isinstance(error, Error) or is_our_bug(error):
        blame(error)
    if (eagers := _eager_error(operator, arguments, error)) is not None:
        raise eagers from None
    refuse(
        "operator",
        f"the operator {operator.name} is not supported with these arguments ({_first_line(error)})",
        _WAY_OUT,
    )
