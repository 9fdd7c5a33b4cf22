"""Runs the recorder on a thread of its own, where none of the step's modes and contexts are in force."""

import gc
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ..base.internals import aten
from ..base.locations import collected_refusals
from ..base.patching import Patches
from ..graph.sources import Bindings
from ..log.entries import Callback, Entry, Marker, fill
from ..log.worker import Worker
from ..recorder import numbers as numbers
from ..recorder.failures import blame
from .devices import MOVES, device_of_results
from .feed import Feed, Request
from .markers import Markers

_Result = TypeVar("_Result")

# Nearly all that a recording allocates lives until its end, so each collection would scan it in vain.
NO_COLLECTIONS = Patches()
NO_COLLECTIONS.setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable(), False)


class Tracer:
    """It must be closed, and is of no more use once it has raised."""

    feed: Feed
    markers: Markers

    def __init__(self, bindings: Bindings, request: Request) -> None:
        self.count = 0  # of the entries that it has been given
        self.prefixes: Any = None  # what its reads have in common, if they are many
        self._bindings, self._request = bindings, request
        self._pending: deque[Entry] = deque()
        self._worker = Worker(self._run)
        self._worker.send()

    def record(self, entries: Iterable[Entry]) -> None:
        self._pending.extend(entries)
        self.count += len(self._pending)
        default_dtype = torch.get_default_dtype()  # which, unlike the other modes, all threads share
        try:
            self._worker.send()
        finally:
            torch.set_default_dtype(default_dtype)

    def ask(self, job: Callable[["Tracer"], _Result]) -> _Result:
        """Runs it on the recorder's thread, with the interception suspended."""
        result: _Result = self._worker.send(job)
        return result

    def close(self) -> None:
        self._pending.clear()
        self._worker.close()
        self.prefixes = None

    def _run(self) -> None:
        feed = self.feed = Feed(self._bindings, self._request)
        self.markers, feed.call_back = Markers(feed), self._call_back
        try:
            with (
                NO_COLLECTIONS,
                collected_refusals() as self._refusals,
                torch.autograd.set_multithreading_enabled(False),
                torch.autocast("cpu", enabled=False, cache_enabled=False),  # its cache would keep stand-ins
                feed.recorder.interception.start(),
            ):
                self._serve()
        except Exception as error:
            if self._refusals:  # which PyTorch's code may have caught, or turned into another error
                raise self._refusals[0] from None
            blame(error)
        finally:
            feed.recorder.close()
            vars(feed).clear()
            del self.feed, self.markers, self._bindings

    def _call_back(self, callback: Callback) -> Any:
        recorder = self.feed.recorder
        device = recorder.device
        self._settle(callback)
        returned = self._serve()
        recorder.device = device
        torch.set_grad_enabled(callback.has_gradients)
        return returned

    def _settle(self, result: Any) -> None:
        if self._refusals:
            raise self._refusals[0]
        with self.feed.recorder.suspended():
            self.feed.recorder.scalars.require_none_pending()
            self.feed.settle(result)

    def _next(self) -> Entry:
        reply = None
        while not self._pending:
            job = self._worker.reply(reply)
            with self.feed.recorder.suspended():
                reply = job and job(self)
        return self._pending.popleft()

    def _serve(self) -> Any:
        """Until a callback returns."""
        feed, markers = self.feed, self.markers
        recorder = feed.recorder
        while True:
            entry = self._next()
            function, is_marker = entry.function, type(entry.function) is Marker
            feed.begin(entry)
            with recorder.suspended():
                markers.prepare(entry)
                feed.admit()
                args = markers.operands(entry) if is_marker else fill(entry.args, feed.value_of)
                kwargs = fill(entry.kwargs, feed.value_of)
                if function is Marker.RETURN:
                    return args[0]
                recorder.device = feed.use_device(
                    self._request.device or device_of_results(function, args, kwargs)
                )
                result = markers.perform(function, args) if is_marker else None
            if not is_marker:
                result = function(*args, **kwargs)
                if function in MOVES and result is args[0]:
                    with recorder.suspended():
                        is_moved = result.device != recorder.device
                        result = recorder.call(aten.clone.default, result) if is_moved else result
            self._settle(result)
