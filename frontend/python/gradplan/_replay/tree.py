"""The paths that a step's calls have taken, as a tree of their entries."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from .._capture.base.locations import describe_here, describe_origin, with_library_advice
from .._capture.eager.history import History, PullBack, pull_back_in_eager
from .._capture.log.entries import Entry, Layout, TensorRef
from .._capture.log.proxies import Proxy
from .._capture.tracing.outcome import Outcome
from .._errors import CaptureError, Reason
from .._execution.executable import Executable

Site = tuple[Any, ...]
"""A call's line and function, and how many such calls came before it. Paths share it."""


class Cause(NamedTuple):
    """Why a call cannot go on compiled."""

    where: str
    why: str
    reason: Reason

    @staticmethod
    def here(reason: Reason, why: str) -> "Cause":
        return Cause(describe_here(), why, reason)

    @staticmethod
    def of(error: CaptureError) -> "Cause":
        parts = re.fullmatch(r"(?s)(.*?:\d+\)?): (.*)", str(error))
        return Cause(parts[1], parts[2], error.reason) if parts else Cause.here(error.reason, str(error))

    @staticmethod
    def address(error: BaseException | None = None) -> "Cause":
        return Cause(
            describe_here() if error is None else describe_origin(error),
            "this takes the address of a tensor's data, as a compiled extension does, which a plan cannot "
            "call. Name a PyTorch equivalent with replace={function: equivalent}",
            "native_code",
        )

    @property
    def advice(self) -> str:
        return with_library_advice(*self)

    def error(self, forbidding_eager: Sequence[str] = ()) -> CaptureError:
        """With the options but for which the call would have gone on in eager."""
        way_out = f". Or leave out {' and '.join(forbidding_eager)}, so that the call can run in eager"
        return CaptureError(f"{self.where}: {self.advice}" + way_out * bool(forbidding_eager), self.reason)


@dataclass(eq=False)
class PathPlan:
    """The plan of one path, for the proxies that Python keeps at its end."""

    end: "Node"
    outcome: Outcome
    history: History | None
    escaped: frozenset[int]
    pauses: list["Node"]
    why: str
    is_counted: bool  # towards max_plans
    executable: Executable | None = None  # None if the path computes nothing
    seconds: float = 0.0  # to record and to compile
    calls: int = 0
    epoch: int = 0  # of its latest call
    pull_back: PullBack = pull_back_in_eager  # for a backward pass through its results, after the call
    is_resumable: bool = False  # whether such a pass could be the second half of a plan
    shared: "PathPlan | None" = None  # if this serves one call: the padded plan that it was made from


@dataclass(eq=False, slots=True, repr=False)
class Node(Entry):
    parent: "Node | None" = None
    depth: int = 0
    is_loose: bool = False  # a family has made it for one call, and its parent has no edge to it
    key: Hashable = None
    site: Site = ()
    edges: dict[Hashable, "Node"] = field(default_factory=dict)
    latest: "Node | None" = None  # the edge that the last call took
    exits: dict[Hashable, Cause | int] | None = (
        None  # why an entry was not logged, or the epoch it was new in
    )
    leaves: Cause | None = None  # why Python must go on in eager from here

    numbers: list[Any] | None = None  # those that are compiled in
    is_checked: bool = False  # whether it has such numbers, or guards
    other: "Node | None" = None  # has the same key, for numbers that this one does not serve
    counts: tuple[int, int, int] = (0, 0, 0)  # of the call's tensors, numbers and objects after it
    eager_bytes: int = 0  # of all the tensors that the path has made

    # Proxies serve call after call, until Python keeps or changes one.
    is_simple: bool = False  # its result is one new tensor, and it has no other effect
    is_reusable: bool = True
    proxy: Proxy | None = None  # if it is simple
    pool: list[Any] | None = None  # otherwise

    plan: PathPlan | None = None  # at a pause: the latest through it
    prefix: Executable | None = None  # at a pause that has no plan
    detour: Cause | None = None  # at such a pause: why its path has gone to eager
    visits: int = 0
    endings: list[PathPlan] | None = None
    differentiated: tuple[int, ...] | None = None  # the results that a later backward pass is expected from
    revisions: int = 0  # of that
    census: Any = None
    overlaps: Any = None

    def sum_up(self) -> None:
        """Once it is recorded."""
        assert self.parent is not None
        if self.is_beneath and getattr(self.function, "is_view", False):
            # PyTorch's autograd makes views of the results, and must be the first to mark them.
            self.made = [each._replace(requires_grad=False) for each in self.made]
        self.is_checked = bool(self.numbers or self.guards)
        self.eager_bytes = self.parent.eager_bytes + self.own_bytes(self.made)
        self.is_reusable = not self.is_beneath and all(each.device is not None for each in self.made)
        has_effects = self.draws or self.updates or self.writes
        self.is_simple = type(self.result) is TensorRef and len(self.made) == 1 and not has_effects

    def own_bytes(self, made: Sequence[Layout]) -> int:
        """Of those of its tensors that are no views, with these layouts."""
        total = 0
        for position, layout in enumerate(made, self.first_made):
            if self.roots[position - self.first_made] == position:
                total += prod(layout.shape) * layout.dtype.itemsize
        return total

    def attach(self) -> None:
        """Adds the loose end of its path to the tree."""
        node = self
        while node.is_loose and node.parent is not None:
            node.is_loose = False
            node.parent.add(node)
            node = node.parent

    def path(self) -> list["Node"]:
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def subtree(self) -> Iterator["Node"]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            for child in node.edges.values():
                variant: Node | None = child
                while variant is not None:
                    waiting.append(variant)
                    variant = variant.other

    def add(self, child: "Node") -> None:
        child.other, self.edges[child.key] = self.edges.get(child.key), child
        self.latest = None

    def remove(self, child: "Node") -> None:
        self.latest = None
        if (first := self.edges[child.key]) is not child:
            while first.other is not child:
                first = first.other  # type: ignore[assignment]
            first.other = child.other
        elif child.other is None:
            del self.edges[child.key]
        else:
            self.edges[child.key] = child.other

    def exit_to(self, key: Hashable, cause: Cause | int) -> None:
        if self.exits is None:
            self.exits = {}
        if len(self.exits) >= _MOST_EXITS:
            del self.exits[next(iter(self.exits))]
        self.exits[key] = cause

    def give_up_proxies(self, held: list[Any]) -> None:
        held += [each for each in (self.proxy, *(self.pool or ())) if each is not None]
        self.proxy = self.pool = None


def pauses_among(nodes: Sequence[Node]) -> list[Node]:
    return [each for each in nodes if each.reading is not None and each.reading.pause]


_MOST_EXITS = 1024  # so that shapes which never repeat do not pile up
