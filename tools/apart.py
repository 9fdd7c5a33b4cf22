"""Runs checks in processes of their own, so that a crash or a hang is one more verdict."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Outcome = TypeVar("_Outcome")


def each_apart(
    check: Callable[[_Item], _Outcome],
    items: Iterable[_Item],
    failure: Callable[[_Item, str], _Outcome],
    jobs: int = 1,
    seconds: float | None = None,
) -> Iterator[tuple[_Item, _Outcome]]:
    """In the order in which they end. If none has ended for `seconds`, the oldest is stopped."""

    def work(item: _Item, sender: Connection) -> None:
        sender.send(check(item))

    context, waiting = multiprocessing.get_context("fork"), deque(items)
    running: dict[Any, tuple[_Item, Any]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(item := waiting.popleft(), sender))
            process.start()
            sender.close()
            running[receiver] = item, process
        ready: list[Any] = wait(list(running), seconds)
        item, process = running.pop(ready[0] if ready else next(iter(running)))
        try:
            outcome = ready[0].recv() if ready else failure(item, f"no answer in {seconds} s")
        except EOFError:
            outcome = failure(item, "its process died")
        process.kill()
        process.join()
        yield item, outcome
