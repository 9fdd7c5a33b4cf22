"""Runs a step's Python dry at every size in its ranges, to find where it branches on one."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from .._dry_run.ahead import compile_for_ranges
from .._dry_run.stage import Stage
from .._ranges import Ranges
from .._replay.paths import Paths
from .._replay.sizes.deriving import Point

_MOST_POINTS = 4096  # on one line
_MOST_COMBINATIONS = 1024
_MOST_UNUSUAL = 16


def _lines(lows: Point, highs: Point) -> Iterator[tuple[int, list[Point]]]:
    """Along each size in turn. The other sizes are at their largest, or, if there are few, at each value."""
    sizes = [range(high, low - 1, -1) for low, high in zip(lows, highs, strict=True)]
    is_small = math.prod(map(len, sizes)) <= _MOST_COMBINATIONS
    for axis, own in enumerate(sizes):
        others = [each if is_small else each[:1] for each in sizes[:axis] + sizes[axis + 1 :]]
        along = own[:: -(-len(own) // _MOST_POINTS)]
        for rest in itertools.product(*others):
            yield axis, [(*rest[:axis], size, *rest[axis:]) for size in along]


def _numbers_at(paths: Paths, ranges: Ranges, point: Point) -> list[Any] | None:
    """Those that Python passes to torch. None if it makes other calls than the padded plan stands for."""
    example = ranges.example_at(point)
    with Stage(paths, *example, is_symbolic=False, is_pure=False, is_first=False) as stage:
        call = (run := stage.run(follows_families=True)).call
        numbers = list(call.numbers) if call.has_family(run.escaped) else None
        stage.end(run)
    return numbers


def _turn_in(series: Sequence[Any]) -> int | None:
    """Where a number stops following the size, as `n`, `1 / n` and `sqrt(n)` never do."""
    changes = [i for i in range(1, len(series)) if series[i] != series[i - 1]]
    if not changes or not all(type(each) in (int, float) for each in series):
        return None
    rises = series[changes[0]] > series[changes[0] - 1]
    return next((i for i in changes if (series[i] > series[i - 1]) != rises), None)


def _unusual_points(paths: Paths, ranges: Ranges) -> Iterator[Point]:
    numbers_at, turned = cache(partial(_numbers_at, paths, ranges)), set[tuple[int, int]]()
    for axis, line in _lines(*ranges.corners):
        yield from (point for point in line if numbers_at(point) is None)
        rows = {point: numbers for point in line if (numbers := numbers_at(point)) is not None}
        for index, series in enumerate(zip(*rows.values(), strict=True)):
            if (axis, index) not in turned and (turn := _turn_in(series)) is not None:
                turned.add((axis, index))
                yield from list(rows)[turn - 1 : turn + 1]


def unusual_points(paths: Paths, ranges: Ranges) -> list[Point]:
    """A sample at each shows whether one plan can still serve."""
    if _numbers_at(paths, ranges, ranges.corners[1]) is None:  # the modules have been switched since
        compile_for_ranges(paths, ranges)
    points: dict[Point, None] = {}
    for point in _unusual_points(paths, ranges):
        points[point] = None
        if len(points) == _MOST_UNUSUAL:
            break
    return list(points)
