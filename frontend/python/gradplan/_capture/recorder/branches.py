"""Records code along every way through its branches on data, and joins the outcomes with selects."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from ..base.locations import refuse
from ..graph.nodes import Value
from .recording import Recording

Outcome = dict[Hashable, Value]
"""The values that some code left in the places that it changed."""

_MOST_BRANCHES = 4
_MOST_QUESTIONS = 100_000


def run_along(
    recorder: Recording, run: Callable[[], Outcome], ways: list[bool]
) -> tuple[Outcome, list[Value]]:
    """Takes these ways at the first branches and the true way after them. Also returns the conditions."""
    conditions: list[Value] = []
    questions = itertools.count()
    positions: dict[int, int] = {}

    def choose(condition: Value) -> bool:
        position = positions.setdefault(recorder.fingerprints[condition], len(positions))
        if position == len(conditions):
            conditions.append(condition)
        if next(questions) > _MOST_QUESTIONS:
            refuse("data_dependence", "this loop ends on a condition on data", "Loop a fixed number of times")
        return position >= len(ways) or ways[position]

    outer, recorder.assumptions.choose = recorder.assumptions.choose, choose
    try:
        return run(), conditions
    finally:
        recorder.assumptions.choose = outer


def join(
    recorder: Recording,
    condition: Value,
    if_true: Outcome,
    if_false: Outcome,
    unchanged: Callable[[Hashable], Value],
) -> Outcome:
    graph, fingerprints = recorder.graph, recorder.fingerprints
    condition = graph.as_flag(condition)
    joined = {}
    for key in if_true | if_false:
        a, b = if_true.get(key) or unchanged(key), if_false.get(key) or unchanged(key)
        if a.type != b.type:
            refuse(
                "data_dependence",
                "the two ways of a branch on data leave tensors of different types",
                "Choose with torch.where",
            )
        joined[key] = a if fingerprints[a] == fingerprints[b] else graph.select(condition, a, b)
    return joined


def explore(
    recorder: Recording,
    run: Callable[[], Outcome],
    unchanged: Callable[[Hashable], Value],
    ways: tuple[bool, ...] = (),
) -> Outcome:
    """`run` must leave nothing changed."""
    outcome, conditions = run_along(recorder, run, list(ways))
    if len(conditions) > _MOST_BRANCHES:
        refuse("data_dependence", "this update branches on data too often", "Choose with torch.where")
    for depth in reversed(range(len(ways), len(conditions))):
        other_way = (*ways, *[True] * (depth - len(ways)), False)
        outcome = join(
            recorder, conditions[depth], outcome, explore(recorder, run, unchanged, other_way), unchanged
        )
    return outcome


def call_both_ways(recorder: Recording, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """For a function whose only effects are untracked writes to tensors."""
    memory: Any = recorder.memory

    def run() -> Outcome:
        with memory.trial() as written, recorder.interception.resume():
            function(*args, **kwargs)
        return dict(written)

    with recorder.suspended():
        for record, value in explore(recorder, run, memory.read).items():
            memory.write(record, value, tracked=False)
