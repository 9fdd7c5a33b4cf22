"""Chooses the bounds of a family's plans. It counts work and never time, so that a seeded run repeats."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from operator import ge

from ..tree import PathPlan
from .family import Family

Bounds = tuple[int, ...]

_STEPS_PER_DOUBLING = 4
# To compile takes as long, for each entry, as a step takes for so many bytes of eager's tensors.
_BYTES_PER_ENTRY = {"cpu": 16 << 20, "cuda": 1 << 30}
_LEAST_ENTRIES = 100
_CALLS_PER_COMPILE = 64  # room for growth may make a call cost this share of a compilation
_CALLS_BETWEEN_REVIEWS = 16
_CALLS_TO_SETTLE = 32  # at one size in a row, which then gets a plan of its own


def round_up(size: int) -> int:
    step = max(1, (1 << size.bit_length()) // (2 * _STEPS_PER_DOUBLING))
    return -(-size // step) * step


def covers(bounds: Bounds, sizes: Sequence[int]) -> bool:
    """The last sizes may be unknown."""
    return all(map(ge, bounds, sizes))


class Buckets:
    def __init__(self, family: Family, form: Hashable, escaped: frozenset[int]) -> None:
        self.family, self.form, self.escaped = family, form, escaped
        self.plans: dict[Bounds, PathPlan] = {}  # the latest to have run is the last
        self.refused: set[Bounds] = set()
        target = family.first.conclusion.trace.device.type
        self._price = _BYTES_PER_ENTRY[target] * max(_LEAST_ENTRIES, len(family.steps))
        self._largest = tuple(
            max(x.seen) // y.unit for x, y in zip(family.guess.variables, family.ranges, strict=True)
        )
        self._demand: Counter[Bounds] = Counter()  # the tightest bounds of the calls since the last plan
        self._last: Bounds = ()
        self._streak = 0

    def _rounded(self, sizes: Sequence[int]) -> Bounds:
        pairs = zip(sizes, self.family.ranges, strict=True)
        return tuple(min(round_up(size), each.high) for size, each in pairs)

    def best(self, sizes: Sequence[int]) -> Bounds | None:
        """While some sizes are unknown, it is the latest to have run."""
        fitting = [each for each in reversed(self.plans) if covers(each, sizes)]
        is_known = len(sizes) == len(self.family.ranges)
        return min(fitting, key=self.family.work, default=None) if is_known else next(iter(fitting), None)

    def has_settled(self, sizes: Sequence[int]) -> bool:
        return self._streak >= _CALLS_TO_SETTLE and bool(sizes) and tuple(sizes) == self._last[: len(sizes)]

    def note_call(self, sizes: Bounds, bounds: Bounds) -> bool:
        """Tells whether the sizes have changed."""
        self._streak, self._last = self._streak + 1 if sizes == self._last else 1, sizes
        self._largest = tuple(map(max, self._largest, sizes))
        self._demand[self._rounded(sizes)] += 1
        self.plans[bounds] = self.plans.pop(bounds)
        return self._streak == 1

    def to_cover(self, sizes: Bounds) -> Iterator[Bounds]:
        """For sizes that no plan serves. They get ever tighter, since a budget may refuse some."""
        largest = tuple(map(max, self._largest, sizes))
        roomy = [
            self._rounded([factor * each for each in largest]) for factor in ((4, 2) if self.plans else (2,))
        ]
        cheap = [each for each in roomy if self.family.work(each) * _CALLS_PER_COMPILE <= self._price]
        # Two equal bounds may let PyTorch skip an operator.
        apart = tuple(
            max(size, bound - i - 1)
            for i, (size, bound) in enumerate(zip(sizes, self._rounded(sizes), strict=True))
        )
        choices = dict.fromkeys([*cheap[:1], self._rounded(largest), self._rounded(sizes), apart, sizes])
        return (each for each in choices if each not in self.refused)

    def worth_adding(self) -> Bounds | None:
        """Tighter bounds, once they would have saved the time that it takes to compile them."""
        if not self._demand or self._demand.total() % _CALLS_BETWEEN_REVIEWS:
            return None
        work = self.family.work
        paid = {each: work(served) for each in self._demand if (served := self.best(each)) is not None}

        def saving(bounds: Bounds) -> int:
            served = [each for each in paid if covers(bounds, each)]
            return sum(self._demand[each] * max(0, paid[each] - work(bounds)) for each in served)

        bounds = max(paid.keys() - self.refused, key=lambda each: (saving(each), each), default=None)
        if bounds is None or saving(bounds) < self._price:
            return None
        self._demand.clear()
        return bounds
