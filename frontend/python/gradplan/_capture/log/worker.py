"""A thread that takes turns with its owner.

PyTorch's engine calls back in the middle of a backward pass, but the code for that is the user's, who is
already running it. So the engine waits on a thread of its own, while the user's calls are fed to it.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch


class _Closed(BaseException):
    pass


class Worker:
    def __init__(self, body: Callable[[], Any]) -> None:
        """`body` starts with the first `send`. What it returns or raises is its last reply."""
        self._body = body
        # What "cuda" means is a thread's own, and a new thread starts with the first GPU.
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        self._messages: SimpleQueue[Any] = SimpleQueue()
        self._replies: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="gradplan log", daemon=True)

    def _run(self) -> None:
        try:
            if self._gpu is not None:
                torch.cuda.set_device(self._gpu)
            self._replies.put((self._body(), None))
        except BaseException as error:
            self._replies.put((None, error))
        finally:
            del self._body

    def send(self, message: Any = None) -> Any:
        """For the owner."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._messages.put(message)
        reply, error = self._replies.get()
        if error is not None:
            raise error
        return reply

    def reply(self, value: Any = None) -> Any:
        """For the body. Returns the next message."""
        self._replies.put((value, None))
        if (message := self._messages.get()) is _Closed:
            raise _Closed
        return message

    def close(self) -> None:
        """Unwinds the body, once that asks for its next message."""
        if self._thread.is_alive():
            self._messages.put(_Closed)
            self._thread.join()
        while not self._replies.empty():  # a traceback would keep the body's objects alive
            self._replies.get()
