"""Waits for a long native call, so that Ctrl-C works meanwhile and a terminal shows what is going on."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")

_QUIET_SECONDS = 5.0
_REFRESH_SECONDS = 0.25
_CLEAR_LINE = "\r\x1b[K"


def run_watched(work: Callable[[], Result], doing: Callable[[], str], cancel: Callable[[], None]) -> Result:
    """Runs `work` on a thread of its own. After Ctrl-C that thread is cancelled, and ends unawaited."""
    future: Future[Result] = Future()

    def serve() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    start, is_shown = time.monotonic(), False
    thread = threading.Thread(target=serve, name="gradplan compile", daemon=False)
    try:
        thread.start()
        while not wait([future], _REFRESH_SECONDS).done:
            seconds = time.monotonic() - start
            if seconds >= _QUIET_SECONDS and sys.stderr is not None and sys.stderr.isatty():
                line = f"gradplan: compiling for {seconds:.0f} s: {doing()}"
                print(_CLEAR_LINE + line[:79], end="", file=sys.stderr, flush=True)
                is_shown = True
        thread.join()
        return future.result()
    finally:
        cancel()
        if is_shown:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
