"""What a step knows of its changing sizes."""

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from ..tree import Node
from .buckets import Buckets
from .templates import integers_in, outline

_RECENT_CALLS = 8  # within which two new sizes mean that more will come, unlike an epoch's short last batch
_MOST_SAMPLES, _MOST_SAMPLES_IN_VAIN, _MOST_FAILURES = 64, 8, 2


@dataclass(eq=False)
class Sample:
    end: Node
    escaped: frozenset[int]

    @cached_property
    def form(self) -> Hashable:
        path = self.end.path()
        return path[0].parent if path else None, outline([each.key for each in path], []), self.escaped

    @cached_property
    def integers(self) -> list[int]:
        return integers_in([each.key for each in self.end.path()])


class Families:
    def __init__(self) -> None:
        self.buckets: list[Buckets] = []  # the newest family's are first
        self.obstacle: str | None = None  # why the last attempt at a family has failed
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._changes: deque[int] = deque(maxlen=2)  # the epochs of the latest calls with new sizes
        self._failures: Counter[Hashable] = Counter()
        self._in_vain = 0

    def note_change(self, epoch: int) -> None:
        self._changes.append(epoch)

    def wants_sample(self, epoch: int) -> bool:
        """Of a call whose sizes have no plan."""
        keep_changing = len(self._changes) == 2 and self._changes[0] >= epoch - _RECENT_CALLS
        if is_wanted := keep_changing and self._in_vain < _MOST_SAMPLES_IN_VAIN:
            self._in_vain += 1
        return is_wanted

    def add_sample(self, sample: Sample) -> None:
        self._samples.append(sample)

    def are_all_like(self, sample: Sample) -> bool:
        return all(each.form == sample.form for each in self._samples)

    def samples_like(self, sample: Sample) -> list[Sample]:
        """Each with other sizes. It is the last of them."""
        if self._failures[sample.form] >= _MOST_FAILURES:
            return [sample]
        alike = [
            each for each in self._samples if each.end.depth == sample.end.depth and each.form == sample.form
        ]
        distinct = {tuple(each.integers): each for each in alike if each.integers != sample.integers}
        return [*distinct.values(), sample]

    def add(self, buckets: Buckets) -> None:
        self.buckets.insert(0, buckets)
        self._in_vain = 0

    def note_failure(self, sample: Sample, why: str) -> None:
        self._failures[sample.form] += 1
        self.obstacle = why
        if self._failures[sample.form] >= _MOST_FAILURES:
            self._in_vain += _MOST_SAMPLES_IN_VAIN // 2
