"""Tells from a frame's bytecode whether a condition only guards a `raise`, or an error may be caught."""

import dis
import inspect
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from .locations import is_model_code

NO_MESSAGE = "the data fails this check"
_PACKAGE = str(Path(__file__).parents[2])
_RAISES = ("RAISE_VARARGS", "RERAISE")
_LEAVES = ("RETURN_", "YIELD_")
_BEFORE_JUMP = ("TO_BOOL", "EXTENDED_ARG")


@dataclass(frozen=True)
class Assertion:
    """`assert condition`, `if condition: raise` or the like."""

    passes_if: bool
    message: str  # the one string on the way to the `raise`, if there is only one


def asking_frame() -> FrameType | None:
    """The innermost that is not ours."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def is_within_try(frame: FrameType | None) -> bool:
    """Whether it is, or a caller of it within the step. PyTorch's own code does not count."""
    while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
        if is_model_code(frame.f_code.co_filename) and _is_within_try(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=256)
def _is_within_try(code: CodeType, offset: int) -> bool:
    """It follows an exception from handler to handler, through those of `with`."""
    bytecode: Any = dis.Bytecode(code)
    if sys.version_info < (3, 11):  # it has no table of handlers, and a block's handler follows the block
        return any(each.opname == "SETUP_FINALLY" and each.offset < offset < each.argval for each in bytecode)
    names = {each.offset: each.opname for each in bytecode}
    for _ in bytecode.exception_entries:
        offset = next(
            (each.target for each in bytecode.exception_entries if each.start <= offset < each.end), -1
        )
        if names.get(offset) == "PUSH_EXC_INFO" and names[offset + 2] != "WITH_EXCEPT_START":
            return True
    return False


def assertion_at(frame: FrameType) -> Assertion | None:
    return _assertion_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _assertion_at(code: CodeType, offset: int) -> Assertion | None:
    instructions = list(dis.get_instructions(code))
    indices = {each.offset: index for index, each in enumerate(instructions)}
    index = max(index for start, index in indices.items() if start <= offset)
    # From Python 3.13 on, a comparison asks for its result's truth itself.
    if instructions[index].opname == "COMPARE_OP" and instructions[index].argrepr.startswith("bool("):
        index += 1
    while instructions[index].opname in _BEFORE_JUMP:
        index += 1
    jump = instructions[index]
    if not (jump.opname.startswith("POP_JUMP_") and jump.opname.endswith(("_IF_TRUE", "_IF_FALSE"))):
        return None

    def way_to_raise(start: int) -> list[dis.Instruction] | None:
        """What can run from there on, if that cannot end without an exception."""
        seen, waiting = set(), [start]
        while waiting:
            at = waiting.pop()
            each = instructions[at]
            if at == index or each.opname.startswith(_LEAVES):
                return None
            if at in seen:
                continue
            seen.add(at)
            if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
                waiting.append(indices[each.argval])
            if each.opname not in _RAISES and not (
                each.opname.startswith("JUMP") and "_IF_" not in each.opname
            ):
                waiting.append(at + 1)
        return [instructions[at] for at in sorted(seen)]

    taken, not_taken = way_to_raise(indices[jump.argval]), way_to_raise(index + 1)
    if (taken is None) == (not_taken is None):
        return None
    way = taken or not_taken or []
    texts = tuple(each.argval for each in way if each.opname == "LOAD_CONST" and isinstance(each.argval, str))
    passes_if = jump.opname.endswith("_IF_TRUE") == (taken is None)
    return Assertion(passes_if, texts[0] if len(texts) == 1 else NO_MESSAGE)
