"""Keeps what a dry run prints and logs from misleading the reader.

The first run shows its output, with no values in it. The others would repeat it, and one of them has made-up
values. Their text is still formatted, since that is a read in a real call.
"""

import builtins
import io
import logging
from collections.abc import Callable
from typing import Any

from .._capture.base import trees
from .._capture.base.patching import Patches
from .._replay.call import thread
from .._replay.rehearsal import Rehearsal


def _rehearsal() -> Rehearsal | None:
    return None if thread.call is None else thread.call.rehearsal


def _print(original: Callable[..., None], *values: Any, **options: Any) -> None:
    is_shown = (rehearsal := _rehearsal()) is None or rehearsal.is_first
    original(*values, **options if is_shown else options | {"file": io.StringIO()})


def _handle(original: Callable[..., Any], handler: logging.Handler, record: logging.LogRecord) -> Any:
    """A record of values is dropped: a handler may keep it, and a log must not have a step too many."""
    if (rehearsal := _rehearsal()) is None:
        return original(handler, record)
    values: list[Any] = []
    trees.flatten([record.msg, record.args], values, floats=False)
    if not rehearsal.is_symbolic:
        record.getMessage()
    elif values:
        rehearsal.differs_from_calls = True
    elif rehearsal.is_first:
        return original(handler, record)
    return False


PATCHES = Patches()
PATCHES.function(builtins, "print", _print)
PATCHES.function(logging.Handler, "handle", _handle)
