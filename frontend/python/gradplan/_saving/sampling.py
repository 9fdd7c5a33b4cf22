"""The samples from which a saved entry comes to serve ranges of sizes."""

from collections.abc import Callable
from typing import Any

from .. import _native
from .._caller import find_caller
from .._errors import CaptureError
from .._ranges import Example, Ranges
from .._replay.sizes.deriving import Point, points_between
from .._replay.sizes.probing import operators_of
from .draft import Draft, map_values

_MOST_SAMPLES = 48


def _lengths(draft: Draft) -> list[int]:
    lengths: list[int] = []
    map_values(draft.saved.trace.body["nodes"], lambda value: lengths.extend(value.get("shape", ())))
    return lengths


def sample(
    ranges: Ranges, unusual: list[Point], draft_for: Callable[[Example], Draft]
) -> tuple[list[Draft], list[dict[str, Any]]]:
    """The step's Python runs dry for each. Also gives the sizes, as the compiler takes them."""
    lows, highs = ranges.corners
    points, drafts = [*dict.fromkeys([*points_between(highs, lows, highs), *unusual])], list[Draft]()

    def draft_at(point: tuple[int, ...]) -> Draft:
        draft = draft_for(ranges.example_at(point))
        if drafts and operators_of(draft.saved.trace) != operators_of(drafts[0].saved.trace):
            sizes = " and ".join(f"{x.name}={y}" for x, y in zip(ranges.ranges, point, strict=True))
            raise CaptureError(
                f"{find_caller()}: the step runs other operators for {sizes} than for the largest sizes, so "
                "one plan cannot serve both. Narrow the range",
                "usage",
            )
        return draft

    while len(drafts) < len(points) <= _MOST_SAMPLES:
        for point in points[len(drafts) :]:
            drafts.append(draft_at(point))
        series = [(True, each) for each in zip(*points, strict=True)]
        lengths = dict.fromkeys(zip(*map(_lengths, drafts), strict=False))
        _, doubt = _native.fit_series([*series, *((False, each) for each in lengths)], False)
        points += [tuple(doubt[: len(highs)])] if doubt and tuple(doubt[: len(highs)]) not in points else []
    if (least := tuple(each.least for each in ranges.ranges)) != lows:
        draft_at(least)
    columns = zip(ranges.ranges, zip(*points[: len(drafts)], strict=True), strict=True)
    return drafts, [{"name": x.name, "series": series, "after": 0, "least": x.least} for x, series in columns]
