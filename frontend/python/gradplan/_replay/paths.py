"""All that a step has learnt from its calls."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._caller import warn
from .._capture.base.locations import Line
from .._capture.base.modes import Modes, Tf32
from .._capture.eager.history import PullBack
from .._capture.graph.trace import Trace
from .._execution import shards
from .._execution.arena import Arena
from .._execution.berths import Berths
from .._execution.executable import Executable
from .._execution.peers import Peers
from .._options import Options
from .._program import Program
from .sizes.buckets import Buckets
from .sizes.families import Families
from .tree import Cause, Node, PathPlan, Site

NEW_PATH = "its path was new, and is compiled if it comes again"
_MOST_NEW_PATHS, _MOST_REFUSALS = 8, 3  # in a row, after which a step's modules are compiled in its place
_NO_MODULES = ("autograd", "replicas", "side_effect")  # such code may look into a module's graph or ranks
_MOST_WAITING_RUNS = 4  # each has an arena. A GAN's critic runs two or three times before its backward pass
_SMALL_BYTES = 1 << 30
_RECORDINGS_PER_PLAN = 4  # a path may be recorded and then turn out not to compile


@dataclass
class Tally:
    calls: int = 0
    timed_calls: int = 0  # those that found their plan ready
    python_seconds: float = 0.0  # in them
    compile_seconds: float = 0.0
    eager_calls: Counter[Cause] = field(default_factory=Counter)


active: set[Any] = set()
"""The calls whose Python is running, on all threads."""

_everyone: "weakref.WeakSet[Paths]" = weakref.WeakSet()


def _forget_other_threads() -> None:
    for each in _everyone:
        each.lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


class Paths:
    """Hold `lock` to use it. A strict step never runs in eager."""

    compile_pull_back: ClassVar[Callable[[Options], PullBack]]

    def __init__(
        self, program: Program, options: Options, is_strict: bool, owner: "Paths | None" = None
    ) -> None:
        """The `owner` is a step that runs in eager, and calls this one as a module."""
        self.program, self.options, self.is_strict = program, options, is_strict
        self.owner: Paths | None = owner and weakref.proxy(owner)
        self.modules: MutableMapping[nn.Module, Paths] = WeakIdKeyDictionary()
        self.expects_backward: Callable[[], bool] | None = None  # after the call, before one has been seen
        self.lock = threading.RLock()
        self.arena, self.peers, self.tally = Arena(), Peers(), Tally()
        self.berths = Berths(self.arena, _MOST_WAITING_RUNS if options.allows_eager else 1)
        self.plans: list[PathPlan] = []
        self.trail = bytearray()  # see frontend/python/matching/trail.h
        self.families = Families()
        self.varying: set[Site] = set()  # whose numbers have changed, and so are inputs
        self.pinned: set[Site] = set()  # whose numbers cannot be inputs
        self.last_numbers: dict[Site, list[Any]] = {}
        self.inlined = {"OnHost"}  # the autograd Functions whose backward is no pure function
        self.native: set[str] = set()  # and those that have been seen to call native code
        self.sharded: dict[Optimizer, None] = {}  # in the order of their first steps
        self.recordings = 0
        self.is_replicated = False
        self.reaches_modules = True
        self.may_run_eagerly = not is_strict and options.allows_eager
        self.has_logged = self._has_warned = owner is not None
        self._streak = self._epoch = 0  # the epochs in a row that have ended in eager, and the latest
        self._cause: Cause | None = None
        self.example_aliases: Hashable = None
        self.replacing: Any = None  # the Patches for `replace=`
        self._largest = (0, 1)  # the bytes of a path in eager, and of its outside tensors that train nothing
        self._roots: dict[Tf32, Node] = {}
        _everyone.add(self)

    @property
    def is_full(self) -> bool:
        limit = self.options.max_plans
        return len(self.plans) >= limit or self.recordings >= _RECORDINGS_PER_PLAN * limit

    @property
    def epoch(self) -> int:
        """A path has come again only in another, since a module may meet a new length many times at once."""
        return self.tally.calls if self.owner is None else self.owner.epoch

    @property
    def _patience(self) -> int:
        is_new = self._cause is None or self._cause.why == NEW_PATH or self._cause.reason == "too_many_plans"
        return min(_MOST_NEW_PATHS if is_new else _MOST_REFUSALS, self.options.max_plans + 1)

    @property
    def is_last_try(self) -> bool:
        return self._streak + 1 == self._patience

    def count_call(self, cause: Cause | None) -> None:
        """With the cause for which it ran in eager."""
        self.tally.calls += 1
        if cause is None:
            self._streak = 0
            return
        self.tally.eager_calls[cause] += 1
        if self.owner is None or self._epoch != self.epoch:
            self._streak += 1
        self._cause, self._epoch = cause, self.epoch

    def cause_to_use_modules(self) -> Cause | None:
        """Now and then the whole step is tried again, since its paths may have begun to repeat."""
        streak, cause = self._streak, self._cause
        if cause is None or streak < self._patience or cause.reason in _NO_MODULES:
            return None
        # The other ranks count on this one's votes, which only a call that sees its collectives can cast.
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_ranks or self.is_replicated or not self.reaches_modules:
            return None
        is_tried = (
            streak > self._patience + 1 and (streak // 2).bit_count() == 1
        )  # twice, so that a path can repeat
        return None if is_tried else cause

    def warn(self, problem: str) -> None:
        """Once, of paths that will stay uncompiled."""
        if not self._has_warned:
            self._has_warned = True
            warn(f"{problem}. Calls on new paths run in eager, with their modules compiled if that goes on")

    def root(self) -> Node:
        if (root := self._roots.get(tf32 := Tf32.now())) is None:
            root = self._roots[tf32] = Node(None, (), {}, Modes.now(), Line(("<unknown>", 0)), [], 0)
        return root

    def note_size(self, eager_bytes: int, argument_bytes: int) -> None:
        self._largest = max(self._largest, (eager_bytes, max(1, argument_bytes)))

    def is_small(self, eager_bytes: int, argument_bytes: int) -> bool:
        """Whether a call that has made so much may finish in eager. A model may fit only when compiled."""
        known, its_arguments = self._largest
        expected = max(eager_bytes, known * max(1.0, argument_bytes / its_arguments))
        return expected < max([_SMALL_BYTES, *(p.executable.peak_bytes for p in self.plans if p.executable)])

    def forget(self, node: Node) -> None:
        assert node.parent is not None
        node.parent.remove(node)
        stale = {plan for each in node.subtree() for plan in each.endings or ()}
        self.plans = [each for each in self.plans if each not in stale]
        for each in node.parent.path():
            each.plan = None if each.plan in stale else each.plan

    def add_family(self, buckets: Buckets) -> None:
        if buckets.family.serves_all_samples:
            for old in [each for each in self.families.buckets if each.form == buckets.form]:
                self.drop_family(old)
        self.families.add(buckets)

    def drop_family(self, buckets: Buckets) -> None:
        self.families.buckets.remove(buckets)
        self.plans = [each for each in self.plans if each not in buckets.plans.values()]

    def make_room(self) -> bool:
        """Evicts, if there are `max_plans`, the one that has gone unused for longest."""
        if len(self.plans) < self.options.max_plans:
            return True
        padded = {plan: each for each in self.families.buckets for plan in each.plans.values()}
        plan = min(self.plans if not self.is_strict else padded, key=lambda each: each.epoch, default=None)
        if plan is None:
            return False
        self.plans.remove(plan)
        if (buckets := padded.get(plan)) is None:
            self._forget_ending(plan)
            return True
        buckets.plans = {bounds: each for bounds, each in buckets.plans.items() if each is not plan}
        if not buckets.plans:
            self.drop_family(buckets)
        return True

    def _forget_ending(self, plan: PathPlan) -> None:
        """And the nodes that lead to no other."""
        node = plan.end
        node.endings = [each for each in node.endings or () if each is not plan]
        for each in plan.pauses:
            each.plan = None if each.plan is plan else each.plan
        while node.parent is not None and not node.edges and not node.endings:
            node.parent.remove(node)
            node.is_loose, node = True, node.parent

    def gather_optimizer_state(self) -> None:
        with self.arena:
            for optimizer in (*self.program.each_optimizer(), *self.sharded):
                shards.make_whole(shards.state_of(optimizer))

    def compile(self, trace: Trace) -> Executable:
        return Executable(trace, self.options.settings_for(trace))

    def device_for(self, leaves: list[Any]) -> torch.device | None:
        """In a strict step, every device means the plan's."""
        if not self.is_strict:
            return None
        tensors = (*self.program.tensors(), *leaves)
        gpus = (each.device for each in tensors if isinstance(each, torch.Tensor) and each.is_cuda)
        return next(gpus, torch.device("cpu"))
