"""One call of a step, and its end, which runs a plan."""

import gc
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._caller import find_caller
from .._capture.base import trees
from .._capture.eager.history import History
from .._capture.graph.trace import Trace
from .._capture.log import proxies
from .._capture.log.proxies import Proxy
from .._capture.tracing.second_half import Expected
from .._errors import BudgetError, CaptureError
from .._execution import shards
from . import committing, resuming
from .endings import Ending
from .matcher import InEager
from .novelty import Novelty
from .paths import Paths
from .rehearsal import Rehearsal
from .resizing import Resizing
from .sizes.families import Sample
from .tree import Cause, Node, PathPlan, pauses_among

_KEEPS_OTHERS = Novelty("other tensors that Python keeps")
_SPARE_PLANS = 32  # beyond max_plans, for the paths that do not count towards it


class _Thread(threading.local):
    call: "Call | None" = None
    is_plain = False  # whether steps only call their functions, as `compare` needs


thread = _Thread()
"""Has the call whose Python this thread is running."""


def name_results(result: Any, first_name: str | None, is_whole: bool = True) -> list[tuple[str, Any]]:
    """Its tensors and run-time numbers, each with the name of its output."""
    leaves: list[Any] = []
    names: list[str] = []
    for path in trees.leaf_paths((trees.flatten if is_whole else trees.outline)(result, leaves, False)):
        name = ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
        names.append(first_name if first_name and not names else "output" if name == "output.0" else name)
    return list(zip(names, leaves, strict=True))


class Call(Resizing):
    def __init__(
        self, paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any], rehearsal: Rehearsal | None = None
    ) -> None:
        super().__init__(paths, args, kwargs, rehearsal)
        self.mode: Any = None  # that gets its torch functions
        self.consumed: set[Hashable] = set()  # the callbacks of graphs that a backward pass has freed
        self.after_pass: list[Callable[[], Any]] = []  # what its hooks have asked the engine to run
        self.native_apply: bool | None = None  # the grad mode, once PyTorch's own Function.apply has begun
        self.skips: Tensor | None = None  # within GradScaler.step: whether the gradients have overflowed
        self.has_wrapper = False  # whether DistributedDataParallel has been called
        self.undo: list[Callable[[], None]] = []  # what takes back Python's own effects, if the call fails
        self.has_ended = False
        self.plan: PathPlan | None = None  # that ends it

    def claim_thread(self) -> None:
        thread.call = self

    def finish(self, result: Any) -> None:
        """Runs what Python has left to do, and makes the proxies that it holds real."""
        with self.lock:
            try:
                if self.failure is not None:
                    raise self.failure
                if self.is_eager:
                    self.adopt_values()
                else:
                    self._finish_compiled(result)
            except InEager:
                return

    def _finish_compiled(self, result: Any) -> None:
        if self.shared:
            mask = self.node.written
            roots = [x.root for x in self.shared.values() if x.first is None or mask >> x.root & 1]
            self.log_changes(self.shared.changed(roots))
            if self.is_eager:
                return
        self.require_no_overlap()
        escaped = self.kept_proxies(result)
        plan = self._ending(escaped) or self._other_ending(escaped, result)
        run = self._run_of(plan) if plan.executable else None
        is_alone = self.paths.is_strict and not (run and run.transport)
        if (self.node.exchanges or (run and run.executable.moved.sharded)) and not is_alone:
            figures = self.replicas.figures_in(result, plan)
            self._run = self.votes.await_end(run, self.bound(), len(figures))
        self.plan = plan
        sources = committing.history_sources(plan, self, self.bound())
        end = plan.outcome.second_half.pause if plan.outcome.second_half else 0
        try:
            if plan.executable is not None:
                self._advance(plan, end)
        finally:
            # Ctrl-C lets the plan run to its end, and then the step's other effects must follow.
            if plan.executable is None or (
                self._running is plan and self._run and self._run.has_reached(end)
            ):
                self._commit(plan, sources, escaped)

    def _other_ending(self, escaped: list[int], result: Any) -> PathPlan:
        paths, node = self.paths, self.node
        if node.is_loose and not self.has_family(escaped):
            self.choose_to_sample(True)
        if (plan := self.padded_ending(escaped, partial(self._ending_for, result))) is not None:
            return plan
        is_small = paths.is_small(node.eager_bytes, self.argument_bytes())
        if self.is_sample and paths.may_run_eagerly and is_small and not paths.is_replicated:
            self.leave_for_new_path(
                self.first_new_line or node.line, lambda: (self.novelty or _KEEPS_OTHERS).why
            )
        node.attach()
        if not self.is_sample and self.rehearsal is None:
            paths.families.add_sample(Sample(node, frozenset(escaped)))
        return self._new_ending(escaped, result)

    def pad_ahead(self, escaped: list[int], result: Any, is_last: bool) -> str | None:
        """For dry runs at several sizes, of which the last are the bounds. Gives what keeps one plan from
        serving them all."""
        families, sample = self.paths.families, Sample(self.node, frozenset(escaped))
        if not is_last:
            families.add_sample(sample)
            return None
        return self.derive_ahead(sample, partial(self._ending_for, result))

    def _new_ending(self, escaped: list[int], result: Any) -> PathPlan:
        plan, trace = self.conclude(escaped, result)
        if plan.outcome.second_half is not None:
            self.close_tracer()
            start = time.perf_counter()
            try:
                plan.executable = self.paths.compile(trace)
            except (CaptureError, BudgetError):  # the backward pass may never come
                resuming.give_up(self.node)
                plan, trace = self.conclude(escaped, result)
            self.note_compiling(start)
        return self.install(plan, trace)

    def _commit(self, plan: PathPlan, sources: Mapping[int, Tensor], escaped: list[int]) -> None:
        outputs = self._run.outputs if self._run and plan.executable else []
        self.has_ended, pull_back = True, plan.pull_back
        if (half := plan.outcome.second_half) is not None:
            outputs = [each.detach() for each in outputs[: half.pause]]  # the run keeps its own
        if plan.is_resumable:
            pull_back = resuming.Resumption(self.paths, plan, self._run if half else None)
        for each in self.shared.values():
            if each.first is not None and self.node.written >> each.root & 1:
                each.live.copy_(each.first)
        committing.commit(plan, self, outputs, sources, self.callbacks.get, escaped, pull_back)
        if self.shared:
            self.shared.join([self.tensors[each] for each in (*escaped, *dict(plan.outcome.rebound))])
        for index, output in plan.outcome.skipped.items() if self.born else ():
            if outputs[output].item():  # to ask waits for the device, so it asks only while state is new
                self.unbear(each for each in self.born if each[0] is self.objects[index])
        if plan.executable is not None and self._run and self._run.executable.moved.names:
            for optimizer in (x for x in self.objects if isinstance(x, Optimizer)):
                self.paths.sharded[optimizer] = None
                shards.guard_state_dict(optimizer)
        counted = plan.shared or plan
        counted.calls, counted.epoch = counted.calls + 1, self.paths.epoch
        for node in plan.pauses:
            node.plan = None if plan.shared else plan

    def kept_proxies(self, result: Any) -> list[int]:
        """The positions of those that Python still holds."""
        for key in self.consumed:
            self.callbacks.pop(key, None)
        escaped = self.escaped()
        for generation in (1, 2):  # garbage may hold some
            if (
                self._ending(escaped) is not None
                or self.has_family(escaped)
                or self._are_results(escaped, result)
            ):
                break
            gc.collect(generation)
            escaped = self.escaped()
        return escaped

    def _ending(self, escaped: list[int]) -> PathPlan | None:
        serving = [each for each in self.node.endings or () if each.escaped.issuperset(escaped)]
        return self._running if self._running in serving else serving[0] if serving else None

    def _are_results(self, escaped: list[int], result: Any) -> bool:
        named = name_results(result, None, self.paths.is_strict)
        return {self.position_of(each) for _, each in named}.issuperset(escaped)

    def _ending_for(self, result: Any, end: Node, escaped: list[int]) -> Ending:
        paths = self.paths
        named = name_results(result, paths.program.first_output, paths.is_strict)
        results: dict[int, str] = {}
        for name, each in named:
            if (position := self.position_of(each)) is not None:
                results.setdefault(position, name)
        loss = self.position_of(named[0][1]) if named and paths.program.first_output else None

        def expect(history: History) -> tuple[bool, Expected | None]:
            if not resuming.may_have_second_half(paths, end, history):
                return False, None
            ranking = sorted(
                history.results, key=lambda each: each not in results or bool(self.tensors[each].ndim)
            )
            return True, resuming.expected_pass(paths, end, history, ranking)

        return Ending(escaped, results, loss, expect)

    def conclude(self, escaped: list[int], result: Any) -> tuple[PathPlan, Trace]:
        """The plan is yet to be compiled."""
        paths, node = self.paths, self.node
        novelty = self.novelty or Novelty(
            "other tensors that Python keeps"
            if node.endings
            else "a backward pass after the call"
            if node.revisions
            else "a path that came again"
        )
        if paths.may_run_eagerly and len(paths.plans) >= paths.options.max_plans:
            self.leave(self.too_many_paths(novelty.why, node))
        path = node.path()
        try:
            conclude = partial(self._ending_for(result, node, escaped).conclude, path)
            trace, outcome, history, is_resumable = self.ask(conclude)
        except (CaptureError, RuntimeError) as error:
            if resuming.give_up(node):
                return self.conclude(escaped, result)
            if not isinstance(error, CaptureError):
                raise
            self.leave_from_now_on(Cause.of(error))
            raise InEager from None
        trace.moved = shards.moved_in(trace, self)
        paths.note_size(node.eager_bytes, self.argument_bytes())
        is_known = any(each.executable and each.executable.trace.body == trace.body for each in paths.plans)
        plan = PathPlan(
            node,
            outcome,
            history,
            frozenset(escaped),
            pauses_among(path),
            novelty.why,
            is_counted=novelty.is_counted and not is_known and not trace.does_nothing and not node.endings,
            is_resumable=is_resumable,
        )
        if plan.history is not None and not node.is_replicated:
            plan.pull_back = Paths.compile_pull_back(paths.options)
        return plan, trace

    def install(self, plan: PathPlan, trace: Trace) -> PathPlan:
        """Compiles it, and adds it to the tree."""
        self.close_tracer()
        self._require_room(plan)
        plan.end.attach()  # in case the plan that made room had the same path
        plan.epoch = self.paths.epoch
        if plan.executable is None and not trace.does_nothing:
            plan.executable = self._compile(trace)
        plan.seconds = self.compile_seconds
        plan.end.endings = [*(plan.end.endings or ()), plan]
        self.paths.plans.append(plan)
        for node in plan.pauses:
            node.plan, node.prefix, node.detour = plan, None, None
        return plan

    def _require_room(self, plan: PathPlan) -> None:
        if not self.paths.is_strict:
            self.paths.make_room()
        plans, limit = self.paths.plans, self.paths.options.max_plans
        if (
            sum(each.is_counted for each in plans) + plan.is_counted > limit
            or len(plans) >= limit + _SPARE_PLANS
        ):
            self.leave(self.too_many_paths(plan.why, self.node)._replace(where=find_caller()))

    def forget_proxies(self) -> None:
        """After a dry run, so that only what Python has kept stays alive."""
        self.tensors, self.held, self.leaves, self.refs, self.callbacks = [], [], [], {}, {}
        self.args, self.kwargs = (), {}

    def abandon(self, error: BaseException) -> None:
        """The tensors stay as they were, and so the proxies that Python holds will never have values."""
        if self.has_ended or self.is_eager:
            return
        while self.undo:
            self.undo.pop()()
        self.unbear(self.born)
        self.callbacks.clear()
        for position in self.escaped():
            if type(self.tensors[position]) is Proxy:
                proxies.lose(self.tensors[position], error)
        self.tensors.clear()  # the traceback holds this call, and the next call uses the other proxies again
