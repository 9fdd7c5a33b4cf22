"""A log as a tree, in which a backward pass holds the entries of its callbacks."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..log.entries import UNANSWERED, Callback, Entry, Marker


@dataclass(eq=False)
class Segment:
    callback: Callback
    steps: list["Step"] = field(default_factory=list)
    returned: Entry | None = None  # None while Python is still in the callback


@dataclass(eq=False)
class Step:
    entry: Entry
    segments: dict[Hashable, Segment] = field(default_factory=dict)
    result: Any = UNANSWERED  # until its last callback has returned

    def entries(self) -> Iterator[Entry]:
        yield self.entry
        for segment in self.segments.values():
            for step in segment.steps:
                yield from step.entries()
            if segment.returned is not None:
                yield segment.returned


def nest(path: Iterable[Entry]) -> list[Step]:
    steps: list[Step] = []
    running: list[tuple[Step, Segment]] = []
    for entry in path:
        if entry.function is Marker.RETURN:
            step, segment = running.pop()
            segment.returned = entry
        else:
            step = Step(entry)
            (running[-1][1].steps if running else steps).append(step)
        if type(entry.result) is Callback:
            step.segments[entry.result.key] = Segment(entry.result)
            running.append((step, step.segments[entry.result.key]))
        else:
            step.result = entry.result
    return steps
