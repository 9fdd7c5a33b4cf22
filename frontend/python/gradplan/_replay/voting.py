"""A call's votes, by which the ranks run plans that fit together, go on in eager together, or fail together.

A call votes if its log communicates, which eager's rules make true on all ranks or on none. It does so before
each part of a plan that has a collective, before each collective in eager, and once at its end.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from .._caller import find_caller
from .._capture.base import internals
from .._capture.graph.sources import Bindings
from .._capture.graph.trace import Trace
from .._capture.recorder.replication import names_within
from .._capture.tracing.builder import TraceBuilder
from .._capture.tracing.tracer import Tracer
from .._errors import DataError, Error
from .._execution import shards
from .._execution.borrowing import borrow, lend
from .._execution.exchanges import NO_EXCHANGES, Naming, digest_of, without_pauses
from .._execution.executable import Executable, Run
from .._execution.peers import OTHER_STEP
from .._execution.transport import Transport, interrupts_deferred
from .._execution.votes import Ballot, Intent, Verdict, asker_among, is_short, verdict_of
from .matcher import InEager, Matcher
from .tree import Cause, Node


def _helping_trace(names: Sequence[str], tracer: Tracer) -> Trace:
    recorder = tracer.feed.recorder
    recorder.gradients.finish_averaging()
    return TraceBuilder(tracer).build_prefix(recorder.replication.witness_of(set(names)))


class Voting:
    def __init__(self, call: Matcher) -> None:
        self._call, self._peers = call, call.paths.peers
        self.group: Any = None  # the log's, where None is the default one
        self.expects_others = False  # whether they are sure to vote, though the log does not communicate yet
        self.wrappers: dict[Any, None] = {}  # in the order in which the call has first trained them
        self.finds_unused = False  # whether a wrapper lets the ranks use different parameters
        self.is_over = False
        self.has_failed = False
        self.is_left_to_pytorch = False
        self.figures = 0  # of the result, once every rank is known to have as many
        self._used: dict[Transport, None] = {}
        self._has_voted_in_eager = False
        self._deferring: ExitStack | None = None
        self._usage = 0
        self._wrapped_names: dict[int, str] = {}
        self._named_wrappers = 0

    @property
    def transport(self) -> Transport:
        """The first that the call has voted on."""
        return next(iter(self._used))

    @property
    def has_voted(self) -> bool:
        return bool(self._used)

    def _cast(self, transport: Transport, ballot: Ballot, error: BaseException | None = None) -> list[Ballot]:
        """Raises if the ranks fail together, unless this one has an `error` of its own to raise."""
        call, peers, start = self._call, self._peers, time.perf_counter()
        if not self._used:  # from now on the others count on this rank
            self._deferring = ExitStack()
            self._deferring.enter_context(interrupts_deferred())
        self._used[transport] = None
        try:
            rows = transport.gather_numbers([*ballot[:-1], peers.always_votes])
            ballots = [Ballot(*row) for row in rows]
            peers.lockstep = transport if all(each.always_votes for each in ballots) else None
            if verdict_of(ballots) is Verdict.FAIL:
                self._fail(transport, ballots, error)
        except Error as failure:
            self.is_over = self.has_failed = True
            call.failure = call.failure or error or failure
            if error is None:
                raise
            return []
        finally:
            call.waiting_seconds += time.perf_counter() - start
        return ballots

    def _fail(self, transport: Transport, ballots: Sequence[Ballot], error: BaseException | None) -> NoReturn:
        errors = transport.gather_json(
            error and [isinstance(error, DataError), type(error).__name__, str(error)]
        )
        short = [rank for rank, each in enumerate(ballots) if is_short(each, ballots)]
        for rank in (each for each in short if errors[each]):
            is_of_data, kind, message = errors[rank]
            if is_of_data:
                raise DataError(f"{message}, on rank {rank}")
            raise Error(
                f"{find_caller()}: the step cannot go on, since rank {rank} has raised {kind}: {message}"
            )
        problem = (
            f"rank {short[0]} has ended the step without an exchange that another rank waits for"
            if short
            else f"rank {_first_unlike(ballots)} is about to exchange something else than rank 0"
        )
        raise Error(
            f"{find_caller()}: {problem}. Every rank must make the same collectives and backward passes"
        )

    # Plans

    def allows_pause(self, run: Run, pause: int, bindings: Bindings) -> bool:
        """Whether the run may go on to that pause. If not, the call needs a prefix."""
        if not run.communicates(pause):
            return True
        # The plan may send early what Python has yet to ask for, and the others need not ever vote on that.
        is_due = self._call.node.exchanges or run.executable.moved.sharded
        return bool(is_due) and self._agree(Intent.PAUSE, run, pause, bindings)

    def await_prefix(self, run: Run, bindings: Bindings) -> None:
        if run.transport is not None and run.communicates(1):
            self._agree(Intent.PREFIX, run, 1, bindings)

    def await_usage(self, start: Node, bindings: Bindings) -> None:
        """After a backward pass, since a parameter that it has missed may get another rank's gradient."""
        call, naming, averaged = self._call, self._naming(), list[int]()
        node: Node | None = call.node
        while node is not None and node is not start:
            averaged += node.averaged
            node = node.parent
        if not averaged:
            return
        self._usage = digest_of(sorted(naming.name_of(call.tensors[each]) or "" for each in averaged))
        with suppress(InEager), internals.no_operator_modes():
            self._agree(Intent.USAGE, None, 0, bindings)

    def await_end(self, run: Run | None, bindings: Bindings, figures: int) -> Run | None:
        """Gives the run that is to end the call."""
        self.figures = figures
        if not self._agree(Intent.END, run, 0, bindings):
            assert run is not None
            executable = run.executable
            run = self._spare_run(executable, lambda: without_pauses(executable.trace))
            self._agree(Intent.END, run, 0, bindings)
        self.is_over = True
        return run

    def _spare_run(self, key: Any, build: Callable[[], Trace]) -> Run:
        paths, known = self._call.paths, self._peers.spare_plans
        if key not in known:
            trace, start = build(), time.perf_counter()
            trace.moved = shards.moved_in(trace, self._call)
            known[key] = paths.compile(trace)
            self._call.note_compiling(start)
        executable: Executable = known[key].serving(self._call, self._peers)
        return Run(executable, paths.arena, self._peers, is_voted=True)

    def _ballot(self, intent: Intent, run: Run | None, pause: int) -> Ballot:
        call = self._call
        if intent is Intent.USAGE:
            return Ballot(intent, self._usage, self._usage, call.node.exchanges)
        now, from_top = (NO_EXCHANGES,) * 2 if run is None else run.fingerprints(pause, self._naming())
        if intent is not Intent.END:
            return Ballot(intent, now, from_top, call.node.exchanges)
        rest = run.executable.exchanges.shapes_and_options if run and call.paths.is_strict else 0
        pauses = run.executable.trace.pauses if run else 0
        return Ballot(
            intent, now ^ rest, from_top ^ rest, call.node.exchanges, self._updates(), pauses, self.figures
        )

    def _naming(self) -> Naming:
        return Naming(self._call, self._name_of)

    def _name_of(self, tensor: Tensor) -> str | None:
        for wrapper in list(self.wrappers)[self._named_wrappers :]:
            self._wrapped_names |= names_within(wrapper, self._named_wrappers)
            self._named_wrappers += 1
        if (wrapped := self._wrapped_names.get(id(tensor))) is not None:
            return wrapped
        return None if (name := self._call.names().get(tensor)) is None else name.text

    def _updates(self) -> int:
        refs, written = self._call.refs, self._call.node.written
        return sum(written >> refs[id(each)].index & 1 for each in self._call.leaves)

    def _agree(self, intent: Intent, run: Run | None, pause: int, bindings: Bindings) -> bool:
        """False if this rank must come back with a plainer plan. It may leave for eager instead."""
        transport = (run and run.transport) or self._peers.over(self.group, self._call.node.device)
        while True:
            if run is not None:
                run.prepare(bindings, pause)  # first, since the others would wait for a rank that fails here
            ballots = self._cast(transport, own := self._ballot(intent, run, pause))
            match verdict_of(ballots):
                case Verdict.GO | Verdict.RESTART as verdict:
                    if run is not None and verdict is Verdict.RESTART:
                        run.restart()
                    self._count_figures(ballots)
                    return True
                case Verdict.USE_PREFIXES if intent is Intent.PAUSE:
                    return False
                case Verdict.DROP_PAUSES if own.pauses:
                    return False
                case Verdict.HELP:
                    asker = asker_among(ballots)
                    names = transport.gather_json(
                        run and asker == transport.rank and run.executable.exchanges.names(self._naming())
                    )
                    gathers = run and asker == transport.rank and run.executable.moved.sharded
                    lent = transport.gather_json(lend(run.executable.trace) if run and gathers else None)[
                        asker
                    ]
                    if own.fingerprint == ballots[asker].fingerprint:
                        continue
                    if lent and run and (trace := borrow(lent, run.executable.trace, bool(names[asker]))):
                        self._run_borrowed(trace, bindings)
                    else:
                        self._help(names[asker], bindings)
                case Verdict.LEAVE:
                    self._call.leave(self._cause(ballots))

    def _help(self, names: list[str], bindings: Bindings) -> None:
        """Another rank reads something that depends on all of them."""
        call = self._call

        def build() -> Trace:
            trace: Trace = call.ask(partial(_helping_trace, names))
            call.close_tracer()
            return trace

        run = self._spare_run((call.node, *names), build)
        self._agree(Intent.HELP, run, 1, bindings)
        run.advance(bindings, 1)

    def _run_borrowed(self, trace: Trace, bindings: Bindings) -> None:
        run = self._spare_run((self._call.node, digest_of(trace.body)), lambda: trace)
        self._agree(Intent.HELP, run, 1, bindings)
        with suppress(DataError):  # its own plan will find that, if the data is its own
            run.advance(bindings, 1)

    def _cause(self, ballots: Sequence[Ballot]) -> Cause:
        eager = [rank for rank, each in enumerate(ballots) if each.intent == Intent.EAGER]
        why = (
            f"rank {eager[0]} has gone on in eager"
            if eager
            else f"rank {_first_unlike(ballots)} {OTHER_STEP}, and exchange the same tensors in one order"
        )
        return Cause(find_caller(), why, "replicas")

    def _count_figures(self, ballots: Sequence[Ballot]) -> None:
        self.figures *= all(each.figures == self.figures for each in ballots)

    # Eager

    def await_eager(self, transport: Transport, fingerprint: int) -> None:
        """Returns once every rank is about to make the same collective."""
        if self.has_failed:
            assert self._call.failure is not None
            raise self._call.failure
        while not self.is_over:
            self._has_voted_in_eager = True
            ballots = self._cast(transport, Ballot(Intent.EAGER, fingerprint, exchanges=1))
            if verdict_of(ballots) is Verdict.GO:
                return

    def end_in_eager(self, figures: int, error: BaseException | None = None) -> None:
        self.figures = figures
        for transport in self._waiting() if self._has_voted_in_eager or error else ():
            self._count_figures(self._cast(transport, Ballot(Intent.EAGER_END, figures=figures), error))
        self.figures *= self._has_voted_in_eager and not self.is_over
        self.is_over = True

    def leave_to_pytorch(self) -> None:
        """For when its own C++ is to communicate. Every rank comes here, or else has joined."""
        self.is_over = self.is_left_to_pytorch = True
        self._peers.always_votes, self._peers.lockstep = False, None

    # Errors

    def _waiting(self) -> list[Transport]:
        """The groups whose ranks are going to vote in this call, as far as this rank can know."""
        if self.is_over or not (dist.is_available() and dist.is_initialized()):
            return []
        if self._used:
            return list(self._used)
        if self._call.node.exchanges or self.expects_others:
            return [self._peers.over(self.group)]
        return [] if self._peers.lockstep is None else [self._peers.lockstep]

    def allows_finishing_after(self, error: BaseException) -> bool:
        """What came before an exception happens only if that keeps the ranks in step."""
        call = self._call
        if call.is_eager:
            self.end_in_eager(0, error)
        for transport in self._waiting():
            ballot = Ballot(Intent.RAISED, exchanges=call.node.exchanges, updates=self._updates())
            self._cast(transport, ballot, error)
            self.is_over |= not call.node.exchanges
        return not self.has_failed

    def give_up(self, error: BaseException) -> None:
        for transport in self._waiting():
            self._cast(transport, Ballot(Intent.FAILED), error)

    def allow_interrupts(self) -> None:
        """It may raise a KeyboardInterrupt."""
        if self._deferring is not None:
            self._deferring.close()

    def close(self) -> None:
        self._peers.always_votes &= bool(self._used) or self._call.rehearsal is not None
        self._call.paths.is_replicated |= bool(self._used)
        self.is_over, self.has_failed = True, False
        del self._call


def _first_unlike(ballots: Sequence[Ballot]) -> int:
    return next(rank for rank, each in enumerate(ballots) if each.fingerprint != ballots[0].fingerprint)
