"""What the ranks tell each other before they communicate, and what they conclude from it.

Each rank comes to the same verdict, since that depends on the ballots alone.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Intent(enum.IntEnum):
    PAUSE = enum.auto()  # to run the plan of a known path as far as a read
    PREFIX = enum.auto()  # to run a plan that only computes a read
    HELP = enum.auto()  # to run a plan that only makes the exchanges of another rank's prefix
    USAGE = enum.auto()  # to go on after a backward pass, if that has reached the same parameters everywhere
    END = enum.auto()  # to run a plan to its end, and commit
    EAGER = enum.auto()  # to make one collective in eager
    EAGER_END = enum.auto()  # it has finished the call in eager, or raised there
    RAISED = enum.auto()  # its Python has raised, and it would finish what came before
    FAILED = enum.auto()  # it cannot finish the call


class Ballot(NamedTuple):
    intent: int
    fingerprint: int = 0  # of what it would exchange
    from_top: int = 0  # the same, if its plan started again
    exchanges: int = 0  # how many entries of its log communicate
    updates: int = 0  # how many parameters its log writes to
    pauses: int = 0  # of the plan that it would end
    figures: int = 0  # how many numbers of its result it would average after the call
    always_votes: int = 0  # whether every call of the step has voted so far


class Verdict(enum.Enum):
    GO = enum.auto()
    RESTART = enum.auto()  # go, but from the top
    FAIL = enum.auto()  # no rank finishes the call
    LEAVE = enum.auto()  # all go on in eager
    # After these, the ranks vote again.
    LET_FINISH = enum.auto()  # those that have raised finish what came before
    USE_PREFIXES = enum.auto()  # in the place of plans that pause
    HELP = enum.auto()  # the others make the exchanges of the asker's prefix
    DROP_PAUSES = enum.auto()  # from the plans that end the call


def is_short(ballot: Ballot, ballots: Sequence[Ballot]) -> bool:
    """Whether its call is over without something that another rank needs it to do."""
    if ballot.intent == Intent.EAGER_END:
        return any(each.intent != Intent.EAGER_END and each.exchanges for each in ballots)
    if ballot.intent == Intent.RAISED and any(
        each.intent == Intent.END and each.updates > ballot.updates for each in ballots
    ):
        return True
    has_ended = ballot.intent in (Intent.END, Intent.RAISED)
    return ballot.intent == Intent.FAILED or (
        has_ended and any(each.exchanges > ballot.exchanges for each in ballots)
    )


def asker_among(ballots: Sequence[Ballot]) -> int:
    """The rank whose read comes first, so that every log has what it needs."""
    return min((each.exchanges, rank) for rank, each in enumerate(ballots) if each.intent == Intent.PREFIX)[1]


def verdict_of(ballots: Sequence[Ballot]) -> Verdict:
    intents = {each.intent for each in ballots}
    are_alike = len({each.fingerprint for each in ballots}) == 1
    if any(is_short(each, ballots) for each in ballots):
        return Verdict.FAIL
    if Intent.EAGER_END in intents:
        return Verdict.GO
    if Intent.RAISED in intents:
        return Verdict.LET_FINISH
    if intents == {Intent.EAGER}:
        return Verdict.GO if are_alike else Verdict.FAIL
    if Intent.EAGER in intents:
        return Verdict.LEAVE
    if are_alike:
        return Verdict.GO
    if Intent.HELP in intents:
        return Verdict.LEAVE
    if len({each.from_top for each in ballots}) == 1:
        return Verdict.RESTART
    if Intent.PAUSE in intents:
        return Verdict.USE_PREFIXES
    if Intent.PREFIX in intents:
        return Verdict.HELP
    return Verdict.DROP_PAUSES if any(each.pauses for each in ballots) else Verdict.LEAVE
