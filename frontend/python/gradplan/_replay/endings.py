"""Makes a trace of a path that has been recorded to its end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._capture.eager.history import History, history_of
from .._capture.graph.trace import Trace
from .._capture.log.entries import Entry
from .._capture.tracing import outcome as outcomes
from .._capture.tracing.outcome import Outcome
from .._capture.tracing.second_half import Expected
from .._capture.tracing.tracer import Tracer


class Conclusion(NamedTuple):
    trace: Trace
    outcome: Outcome
    history: History | None
    is_resumable: bool


def history_for(path: Sequence[Entry], outcome: Outcome) -> History | None:
    return history_of(path, outcome.computed, outcome.spent, outcome.leaves, outcome.parents)


class Ending(NamedTuple):
    """What Python has left, by position."""

    escaped: list[int]
    results: dict[int, str]
    loss: int | None
    expect: Callable[[History], tuple[bool, Expected | None]]  # whether it is resumable, and for which pass

    def conclude(self, path: Sequence[Entry], tracer: Tracer) -> Conclusion:
        history, is_resumable = None, False

        def expect(outcome: Outcome) -> Expected | None:
            nonlocal history, is_resumable
            history = history_for(path, outcome)
            is_resumable, expected = (False, None) if history is None else self.expect(history)
            return expected

        trace, outcome = outcomes.conclude(self.escaped, self.results, self.loss, expect, tracer)
        return Conclusion(trace, outcome, history, is_resumable)
