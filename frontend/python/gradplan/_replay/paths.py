"""All that a step has learnt from its calls."""

import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from .._capture.base.locations import Line
from .._capture.base.modes import Modes, Tf32
from .._capture.eager.history import PullBack
from .._capture.graph.trace import Trace
from .._execution.arena import Arena
from .._execution.executable import Executable
from .._execution.peers import Peers
from .._options import Options
from .._program import Program
from .tree import Cause, Node, PathPlan, Site

_SMALL_BYTES = 1 << 30
_RECORDINGS_PER_PLAN = 4  # a path may be recorded and then turn out not to compile


@dataclass
class Tally:
    calls: int = 0
    timed_calls: int = 0  # those that found their plan ready
    python_seconds: float = 0.0  # in them
    compile_seconds: float = 0.0
    eager_calls: Counter[Cause] = field(default_factory=Counter)


_everyone: "weakref.WeakSet[Paths]" = weakref.WeakSet()


def _forget_other_threads() -> None:
    for each in _everyone:
        each.lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


class Paths:
    """Hold `lock` to use it. A strict step never runs in eager."""

    compile_pull_back: ClassVar[Callable[[Options], PullBack]]

    def __init__(self, program: Program, options: Options, is_strict: bool) -> None:
        self.program, self.options, self.is_strict = program, options, is_strict
        self.lock = threading.RLock()
        self.arena, self.peers, self.tally = Arena(), Peers(), Tally()
        self.plans: list[PathPlan] = []
        self.varying: set[Site] = set()  # whose numbers have changed, and so are inputs
        self.pinned: set[Site] = set()  # whose numbers cannot be inputs
        self.last_numbers: dict[Site, list[Any]] = {}
        self.recordings = 0
        self.is_replicated = False
        self.may_run_eagerly = not is_strict and options.allows_eager
        self.has_logged = self._has_warned = False
        self.example_aliases: Hashable = None
        self.replacing: Any = None  # the Patches for `replace=`
        self._largest = (0, 1)  # the bytes of a path in eager, and of its outside tensors that train nothing
        self._roots: dict[Tf32, Node] = {}
        _everyone.add(self)

    @property
    def is_full(self) -> bool:
        limit = self.options.max_plans
        return len(self.plans) >= limit or self.recordings >= _RECORDINGS_PER_PLAN * limit

    def warn(self, problem: str) -> None:
        """Once, of paths that will stay uncompiled."""
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem}. Calls on new paths run in eager", stacklevel=2)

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

    def compile(self, trace: Trace) -> Executable:
        return Executable(trace, self.options.settings_for(trace))

    def device_for(self, leaves: list[Any]) -> torch.device | None:
        """In a strict step, every device means the plan's."""
        if not self.is_strict:
            return None
        tensors = (*self.program.tensors(), *leaves)
        gpus = (each.device for each in tensors if isinstance(each, torch.Tensor) and each.is_cuda)
        return next(gpus, torch.device("cpu"))
