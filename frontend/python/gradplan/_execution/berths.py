"""Arenas for the runs that wait, after their call has ended, for its backward pass."""

import weakref

from .arena import Arena
from .executable import Executable, Run
from .peers import Peers


class Berths:
    """Hold the first arena to use it. When all are taken, the latest run loses its own."""

    def __init__(self, first: Arena, limit: int) -> None:
        self._arenas, self._limit = [first], limit
        self._runs: dict[int, weakref.ref[Run]] = {}

    def _is_free(self, berth: int) -> bool:
        run = self._runs[berth]() if berth in self._runs else None
        return run is None or not run.is_intact

    def new_run(self, executable: Executable, peers: Peers) -> Run:
        berth = next(filter(self._is_free, range(self._limit)), self._limit - 1)
        if berth == len(self._arenas):
            self._arenas.append(Arena())
        run = Run(executable.twin(berth), self._arenas[berth], peers, is_voted=True)
        self._runs[berth] = weakref.ref(run)
        return run
