"""What every check is told, and how checks run: each in a process of its own, since GPU faults are sticky."""

import json
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers import Case

from .results import Results

Figures = dict[str, Any]  # for Results.add

_FOOTPRINTS = json.loads((Path(__file__).parents[1] / "workloads/footprints.json").read_text())
_BYTES_FOR_A_PROCESS = 2**30
_USABLE_SHARE = 0.8


class Check(NamedTuple):
    """`function(session, *arguments)` gives the figures."""

    kind: str
    function: Callable[..., Figures]
    arguments: tuple[str, ...]


def each(kind: str, function: Callable[..., Figures], cases: Iterable[tuple[str, ...]]) -> list[Check]:
    return [Check(kind, function, tuple(case)) for case in cases]


def failure_of(error: BaseException) -> Figures:
    message = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return {"failed": message, "traceback": traceback.format_exception(error)}


def _report(pipe: Connection, session: "Session", check: Check) -> None:
    try:
        figures = check.function(session, *check.arguments)
    except Exception as error:
        figures = failure_of(error)
    pipe.send(figures)


@dataclass(frozen=True)
class Session:
    results: Results
    folder: Path  # for temporary files
    data: Path  # has Fashion-MNIST
    is_rehearsal: bool
    gpus: int
    gpu_bytes: int
    deadline: float  # of time.monotonic

    @property
    def device(self) -> str:
        """PyTorch cannot use the simulator, so a rehearsal keeps its tensors on the CPU."""
        return "cpu" if self.is_rehearsal else "cuda"

    def size(self, wanted: str) -> str:
        return "tiny" if self.is_rehearsal else wanted

    def waves(self, cases: Sequence[Case], processes: int, footprints: float) -> Iterator[list[Case]]:
        """Groups of cases that fit the machine together, if each takes so many times eager's memory."""

        def bytes_of(case: Case) -> float:
            eager_bytes = _FOOTPRINTS[case.name]["eager_bytes"]
            return float(footprints * eager_bytes + processes * _BYTES_FOR_A_PROCESS)

        waiting = list(cases)
        while waiting:
            wave = [waiting.pop(0)]
            for case in list(waiting):
                fits = sum(map(bytes_of, [*wave, case])) <= _USABLE_SHARE * self.gpu_bytes
                if fits and (len(wave) + 1) * processes <= _cores() + _cores() // 4:
                    wave.append(waiting.pop(waiting.index(case)))
            yield wave

    def run(self, checks: Iterable[Check]) -> None:
        """Side by side, and started in order."""

        def record(check: Check) -> None:
            self.results.add(check.kind, " ".join(check.arguments), **self._figures_of(check))

        fitting = int(_USABLE_SHARE * self.gpu_bytes) // (2 * _BYTES_FOR_A_PROCESS)
        with ThreadPoolExecutor(max(min(_cores(), fitting), 1)) as threads:
            list(threads.map(record, checks))

    def _figures_of(self, check: Check) -> Figures:
        start = time.monotonic()
        if start >= self.deadline:
            return {"failed": "there was no time left to start it"}
        ours, theirs = forkserver().Pipe()
        process = forkserver().Process(target=_report, args=(theirs, self, check))
        process.start()
        theirs.close()
        try:
            has_answered = ours.poll(max(self.deadline - time.monotonic(), 0))
            figures = ours.recv() if has_answered else {"failed": "it did not end in time"}
        except (EOFError, OSError):
            process.join(1)
            figures = {"failed": f"its process died with status {process.exitcode}"}
        process.kill()
        return figures | {"seconds": round(time.monotonic() - start)}


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def forkserver() -> Any:
    """It imports PyTorch once for all, and never touches the GPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "benchmarks.gpu_check.parts"])
    return context
