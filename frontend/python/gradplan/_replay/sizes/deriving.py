"""Finds the range of sizes over which a path keeps its form, and the formulas for its integers there.

Shapes are sums, products, quotients and clamps of sizes. A clamp shows at a range's corners, and a quotient
at points between them, so those are the probes. More are added until only one formula fits each integer.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from operator import floordiv

from ... import _native
from ..._errors import CaptureError
from .buckets import round_up
from .family import Family, Range
from .probing import Guess, Probe, Unpaddable
from .templates import parse_formula

Point = tuple[int, ...]

_INNER_PROBES, _MOST_PROBES = 3, 48
_LOCAL = 2  # the narrowest of the widths that are tried
_WIDE = 1024  # the range reaches at least this far, if the path allows


def _doublings(first: int, last: int) -> list[int]:
    """The powers of two from the one that holds `first` to the one that holds `last`."""
    return [1 << bits for bits in range((first - 1).bit_length(), (last - 1).bit_length() + 1)]


def _ends(least: int, most: int) -> list[tuple[list[int], list[int]]]:
    """For ever narrower ranges around these sizes: the ends to try, from the furthest on."""
    lows = sorted({*_doublings(2, least)[:-1], max(2, least * 3 // 4), least})
    # PyTorch skips a slice that takes all, so a model's own limit may make another path.
    highs = [each - less for each in reversed(_doublings(most, max(_WIDE, 8 * most))) for less in (0, 1)]
    highs = [each for each in (*highs, round_up(most), most) if each >= most]
    return [(lows, highs), (lows[-2:], highs[-4:])]


def _lengths(probe: Probe) -> list[int]:
    return [length for node in probe.nodes for layout in node.made for length in layout.shape]


def points_between(first: Point, lows: Point, highs: Point) -> list[Point]:
    points, chance = [first, lows, highs], random.Random(0)
    for i in range(len(lows)):
        points += [(*a[:i], b[i], *a[i + 1 :]) for a, b in ((lows, highs), (highs, lows))]
    for turn in range(_INNER_PROBES + len(lows) - 1):
        # A step that needs even sizes must meet an odd one.
        inner = [(chance.randint(low, high), high) for low, high in zip(lows, highs, strict=True)]
        points.append(tuple(min(high, size + (size + turn + 1) % 2) for size, high in inner))
    return list(dict.fromkeys(points))


class Deriver:
    def __init__(self, guess: Guess, record: Callable[[Sequence[int]], Probe]) -> None:
        """The last sample's sizes must be served."""
        self._guess, self._record = guess, record
        self._own = tuple(each.seen[-1] for each in guess.variables)
        self._probes: dict[tuple[int, ...], Probe | str] = {}

    def families(self) -> Iterator[Family]:
        """Ever narrower. Raises Unpaddable after the last."""
        variables, tried = self._guess.variables, []
        units = [(1,) * len(variables), tuple(math.gcd(*each.seen) for each in variables)]
        failure = Unpaddable()
        for width, unit in itertools.product(range(_LOCAL + 1), units):
            try:
                ranges = [self._range(index, unit[index], width) for index in range(len(variables))]
                if ranges not in tried:
                    tried.append(ranges)
                    yield self._fit(ranges)
            except Unpaddable as error:
                failure = error
        raise failure

    def _probe(self, values: tuple[int, ...]) -> Probe:
        if values not in self._probes:
            if len(self._probes) == _MOST_PROBES:
                raise Unpaddable("it runs the same operators over no range of sizes")
            try:
                self._probes[values] = self._record(values)
            except Exception as error:  # the log may not even fit, as when a split gives fewer parts
                self._probes[values] = f"it fails at other sizes: {error}"
        if isinstance(probe := self._probes[values], str):
            raise Unpaddable(probe)
        if values != self._own and probe.split[0] != self._probe(self._own).split[0]:
            raise Unpaddable("PyTorch runs other operators at other sizes")
        return probe

    def _may_end_at(self, values: Point) -> bool:
        try:
            own, probe = self._probe(self._own), self._probe(values)
            if any(new < 2 <= old for old, new in zip(_lengths(own), _lengths(probe), strict=True)):
                return False  # an axis of 1 takes shortcuts
            traces = own.conclusion.trace, probe.conclusion.trace
            _native.compare_samples([x.to_json() for x in traces[0].state], [x.entry("") for x in traces])
        except (Unpaddable, CaptureError):
            return False
        return True

    def _range(self, index: int, unit: int, width: int) -> Range:
        """The narrowest need only hold the last sample."""
        seen = [max(2, each // unit) for each in self._guess.variables[index].seen]
        ends = _ends(min(seen), max(seen))[width] if width < _LOCAL else _ends(seen[-1], seen[-1])[-1]

        def is_allowed(size: int) -> bool:
            return self._may_end_at((*self._own[:index], size * unit, *self._own[index + 1 :]))

        low, high = (next(filter(is_allowed, sizes), seen[-1]) for sizes in ends)
        if low >= high:
            raise Unpaddable("it runs other operators at every size nearby")
        return Range(unit, low, high)

    def _fit(self, ranges: Sequence[Range]) -> Family:
        units, lows, highs = zip(*ranges, strict=True)
        points = points_between(tuple(map(floordiv, self._own, units)), lows, highs)
        while len(points) <= _MOST_PROBES:
            probes = [self._probe(tuple(x * y.unit for x, y in zip(p, ranges, strict=True))) for p in points]
            columns = list(zip(*(each.split[1] for each in probes), strict=True))
            numbers = {x: i for i, x in enumerate(x for x in dict.fromkeys(columns) if len(set(x)) > 1)}
            sizes = [(True, each) for each in zip(*points, strict=True)]
            texts, doubt = _native.fit_series([*sizes, *((False, each) for each in numbers)], False)
            formulas = [parse_formula(each) for each in texts if each is not None]
            if len(formulas) < len(numbers):
                raise Unpaddable("a shape follows no known formula of the sizes")
            if not doubt:
                return Family(self._guess, ranges, probes, formulas, list(map(numbers.get, columns)))
            points.append(tuple(doubt))
        raise Unpaddable("several formulas fit a shape")
