"""A call's reads, which run a plan up to a pause, and the memory that it shares with NumPy."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._capture.base import internals
from .._capture.graph.sources import Bindings
from .._capture.graph.trace import Trace
from .._capture.log.entries import Marker
from .._capture.log.proxies import Proxy
from .._capture.tracing.builder import TraceBuilder
from .._capture.tracing.prefixes import Prefixes
from .._capture.tracing.tracer import Tracer
from .._errors import BudgetError, CaptureError
from .._execution import shards
from .._execution.executable import Executable, Run
from .aliasing import PathOverlaps, PendingWrites
from .catching_up import CatchingUp
from .escapes import Census
from .keys import Data
from .matcher import InEager
from .paths import Paths
from .rehearsal import Rehearsal
from .tree import Cause, Node, PathPlan

_WHOLE_PREFIXES = 2  # most steps read no more, and so never hold what a later prefix would go on from
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_IMPLICIT_WRITERS = (*Marker, torch.nn.functional.batch_norm)  # theirs land when the call ends


class Pausing(CatchingUp):
    def __init__(
        self, paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any], rehearsal: Rehearsal | None
    ) -> None:
        super().__init__(paths, args, kwargs, rehearsal)
        self._run: Run | None = None
        self._running: PathPlan | None = None
        self._pending = PendingWrites()
        self._is_syncing = False
        self._prefix_count = 0

    def position_of(self, tensor: Any) -> int | None:
        ref = self.refs.get(id(tensor))
        return None if ref is None else ref.index

    def has_bit(self, mask: int, tensor: Tensor) -> bool:
        return bool(mask) and (ref := self.refs.get(id(tensor))) is not None and bool(mask >> ref.index & 1)

    # Shared memory

    def on_foreign_memory(self, position: int, tensor: Tensor) -> None:
        # Sharding takes the memory of state away, even of state that lies in a mapped file.
        may_move = self.paths.options.may_move(tensor.device) and (
            isinstance(tensor, torch.nn.Parameter)
            or any(shards.is_state_of(each, tensor) for each in self.objects)
        )
        if self.rehearsal is None and not may_move:
            self.shared.add_outside(position, tensor)

    def share_outside(self, position: int) -> None:
        if position not in self.shared:
            self.shared.add_outside(position, self.tensors[position])
            self._run = None  # it has the tensor's own memory, which Python may now change

    def log_changes(self, positions: list[int]) -> None:
        contents = [(each, self.shared.look_again(each)) for each in positions]
        self._is_syncing = True
        try:
            for position, data in contents:
                target = self.emit(_DATA, (self.tensors[position],))  # autograd notices no such change
                self.emit(Tensor.copy_, (target, self.emit(Marker.DATA, (Data(data), target.device))))
        finally:
            self._is_syncing = False

    def land_writes(self, node: Node) -> None:
        if self._is_syncing:
            return
        for position in self.shared.in_roots(node.writes):
            self.shared[position].is_torch_written = True
        if node.function in _IMPLICIT_WRITERS:
            return
        try:
            for position in self.shared.in_roots(node.writes):
                if node.function == Tensor.data.__set__:  # type: ignore[attr-defined]
                    self.leave(Cause(str(node.line), "this takes a tensor out of NumPy's memory", "aliasing"))
                self.shared.land(position, self.read(self.tensors[position]))
        except InEager:
            return  # the write itself is in the log, and has happened there

    def bound(self) -> Bindings:
        """With copies in the place of shared memory."""
        if not self.shared:
            return self
        bindings = Bindings()
        vars(bindings).update(
            {name: getattr(self, name) for name in vars(bindings)}, tensors=list(self.tensors)
        )
        for position, each in self.shared.items():
            bindings.tensors[position] = bindings.tensors[position] if each.first is None else each.first
        return bindings

    # Reads

    def read(self, tensor: Tensor, stays_on_device: bool = False) -> Tensor:
        """The tensor itself, if it is real and up to date, or else what it holds by now."""
        with self.lock:
            if self.is_eager:
                return self.emit(Tensor.detach, (tensor,))  # type: ignore[no-any-return]
            if type(tensor) is not Proxy and not self.has_bit(self.node.written, tensor):
                self._require_apart(tensor, None)
                return tensor
            self.emit(Marker.READ, (tensor, stays_on_device))
            if self.is_eager:
                raise InEager
            node = self.node
            with internals.no_operator_modes():
                if (evaluation := node.reading.evaluation) is None:
                    self.values_read.append(self._pause(node))
                    return self.values_read[-1]
                for position in evaluation.outside:
                    self._require_apart(self.tensors[position], self.tensors[position])
                return evaluation(self.bound())  # type: ignore[no-any-return]

    def _require_apart(self, tensor: Tensor, own: Tensor | None) -> None:
        ignored = {id(own)}
        if self.shared.is_entangled and self.position_of(tensor) in self.shared:
            ignored.update(id(self.tensors[each]) for each in self.shared.only_python_changes())
        if (written := self._pending.covering(tensor, self.node, self.tensors, ignored)) is not None:
            self._leave_for_overlap(written, tensor)

    def require_no_overlap(self) -> None:
        node = self.node
        node.overlaps = node.overlaps or PathOverlaps(node)
        if (found := node.overlaps.find(self.shared.apart(self.tensors))) is not None:
            self._leave_for_overlap(*found)

    def _leave_for_overlap(self, written: Tensor, other: Tensor) -> NoReturn:
        first, second = (
            (name.text if (name := self.names().get(x)) else "a tensor") for x in (written, other)
        )
        position = self.position_of(written)
        writer = next((each for each in self.node.path() if position in each.writes), self.node)
        self.leave(
            Cause(
                str(writer.line),
                f"the step writes to '{first}', which shares its memory with '{second}'. Clone one of them, "
                "or take the view inside the step",
                "aliasing",
            )
        )

    @abstractmethod
    def padded_plan_at(self, node: Node) -> PathPlan | None:
        """One that leads through that pause, and serves the sizes so far."""

    def _pause(self, node: Node) -> Tensor:
        pause: int = node.reading.pause
        plan = self._running
        if self.rehearsal is not None:  # any value leads the same way, as the symbolic run has shown
            like = self.tensors[node.args[0].index]
            return torch.ones(like.shape, dtype=like.dtype, device="cpu")
        self.require_no_overlap()
        if plan is None or len(plan.pauses) < pause or plan.pauses[pause - 1] is not node:
            plan = node.plan or self.padded_plan_at(node)
        if plan is not None and self.votes.allows_pause(self._run_of(plan), pause, self.bound()):
            return self._advance(plan, pause).outputs[pause - 1]
        self._run = self._running = None
        node.visits += 1
        if node.detour is not None and self.novelty is None and node.visits & (node.visits - 1):
            self.leave(node.detour)  # but it looks now and then whether Python goes another way from here
        self._prefix_count += 1
        if node.prefix is None and self._prefix_count > _WHOLE_PREFIXES and not node.is_replicated:
            return self._run_next_prefix(node)
        if node.prefix is None:
            node.prefix = self._compile(self.ask(lambda tracer: TraceBuilder(tracer).build_prefix()))
        return self._run_prefix(node.prefix)[0]

    def _run_prefix(self, executable: Executable) -> list[Tensor]:
        executable = executable.serving(self, self.paths.peers)
        run = Run(executable, self.paths.arena, self.paths.peers, is_voted=True)
        self.votes.await_prefix(run, self.bound())
        self._launch(run, executable.trace.pauses)
        return run.outputs

    def _run_next_prefix(self, node: Node) -> Tensor:
        live = Census(node).escaped(self.tensors, self.held)

        def build(carries: bool, tracer: Tracer) -> tuple[Prefixes, Trace]:
            prefixes = tracer.prefixes = tracer.prefixes or Prefixes(tracer)
            return prefixes, prefixes.build(live, carries)

        try:
            prefixes, trace = self.ask(partial(build, True))
            executable = self._compile(trace)
        except BudgetError:
            self.failure = None
            prefixes, trace = self.ask(partial(build, False))
            executable = self._compile(trace)
        value, *others = self._run_prefix(executable)
        prefixes.take(others)
        return value

    def _compile(self, trace: Trace) -> Executable:
        start = time.perf_counter()
        try:
            if trace.is_prefix:
                trace.moved = shards.moved_in(trace, self)
            return self.paths.compile(trace)
        except CaptureError as error:
            self.leave_from_now_on(Cause.of(error))
            raise InEager from None
        except BaseException as error:  # after Ctrl-C too, which must not lead to more compiling
            self.failure = error
            raise
        finally:
            self.note_compiling(start)

    def _run_of(self, plan: PathPlan) -> Run:
        assert plan.executable is not None
        if self._run is None or self._running is None or plan.executable is not self._running.executable:
            self._run = None  # first, so that the two runs' outputs never exist together
            executable = plan.executable.serving(self, self.paths.peers)
            if plan.outcome.second_half is None:
                self._run = Run(executable, self.paths.arena, self.paths.peers, is_voted=True)
            else:
                self._run = self.paths.berths.new_run(executable, self.paths.peers)
        self._running = plan
        return self._run

    def _advance(self, plan: PathPlan, pause: int) -> Run:
        self._launch(run := self._run_of(plan), pause)
        return run

    def _launch(self, run: Run, pause: int) -> None:
        start = time.perf_counter()
        try:
            run.advance(self.bound(), pause)
        except Exception as error:
            self.failure = error
            raise
        finally:
            self.waiting_seconds += time.perf_counter() - start
