"""One torch call on one path. Its tensors and numbers are references into a call's Bindings."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.locations import Line
from ..base.modes import Modes
from ..base.traits import Traits
from ..base.trees import Length
from ..graph.sources import Bindings


@dataclass(eq=False, slots=True)
class Ref:
    index: int


class TensorRef(Ref):
    __slots__ = ()


class NumberRef(Ref):
    __slots__ = ()


class ObjectRef(Ref):
    __slots__ = ()


class Contents(bytearray):
    """A tensor's bytes, as one of a call's numbers."""

    shape: tuple[int, ...]


@dataclass(eq=False, slots=True)
class DataRef(Ref):
    """A tensor whose bytes are among the numbers."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def tensor(self, bindings: Bindings) -> Tensor:
        """It shares their memory."""
        if not (data := bindings.numbers[self.index]):
            return torch.empty(data.shape, dtype=self.dtype, device="cpu")
        return torch.frombuffer(data, dtype=self.dtype).view(data.shape)


def fill(template: Any, value_of: Callable[[Any], Any], kind: Any = Ref) -> Any:
    """Replaces whatever is of that kind."""
    if isinstance(template, kind):
        return value_of(template)
    if isinstance(template, (tuple, list)) and type(template) is not torch.Size:
        items = [fill(item, value_of, kind) for item in template]
        return type(template)(*items) if hasattr(template, "_make") else type(template)(items)
    if type(template) is slice:
        start, stop, step = fill((template.start, template.stop, template.step), value_of, kind)
        return slice(start, start + stop if type(stop) is Length and type(start) is int else stop, step)
    if type(template) is dict:
        return {key: fill(item, value_of, kind) for key, item in template.items()}
    return template


def parts_of(template: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    fill(template, found.append, kind)
    return found


class Marker(enum.Enum):
    """What is logged where Python does more than call a torch function. Comments give the arguments."""

    DATA = enum.auto()  # tensor, device: one that Python's data makes
    READ = enum.auto()  # tensor, whether its value stays on its device
    CHECK = enum.auto()  # condition, passes_if, message, shown
    SYMBOL = enum.auto()  # number, name or (optimizer, place)
    NODE_NAME = enum.auto()  # tensor: the class of its grad_fn
    FIND_GRADIENTS = enum.auto()  # tensors, what each has in `.grad` or ... if that has been told
    GET_GRADIENT = enum.auto()  # tensor, what it has in `.grad` or ...
    SPARSE_GRADIENTS = enum.auto()  # tensors: each one's as a dense tensor, and a mask of its rows
    SET_GRADIENTS = enum.auto()  # tensors, gradient
    BACKWARD = enum.auto()  # outputs, cotangents, inputs, retain_graph, create_graph
    HOOK = enum.auto()  # tensor, key
    RETURN = enum.auto()  # what a callback has returned
    BEGIN_FUNCTION = enum.auto()  # key, name, arguments
    END_FUNCTION = enum.auto()  # key, arguments, outputs, *Marks
    BEGIN_CHECKPOINT = enum.auto()
    END_CHECKPOINT = enum.auto()
    BEGIN_COND = enum.auto()  # predicate, operands
    OTHERWISE = enum.auto()  # the first branch's results
    END_COND = enum.auto()  # predicate, the results of each branch
    STEP = enum.auto()  # optimizer, class, groups, skips, scale
    OWN_STEP = enum.auto()  # optimizer, groups, skips, closure's result: any optimizer, in a dry run
    AVERAGE = enum.auto()  # function, averaged model, model, their tensors: in a dry run
    JOIN = enum.auto()  # process group
    WRAPPER = enum.auto()  # DistributedDataParallel, whether it syncs
    EXCHANGE = enum.auto()  # process group, op, tensor, whether the code asked for it, options

    __hash__ = object.__hash__  # Enum's own is Python code


class Callback(NamedTuple):
    """The result of an entry in whose backward pass the user's code must run. A RETURN ends it."""

    key: Hashable  # ("function", number), ("hook", number), ("leaf", position) or ("accumulated", position)
    arguments: Any
    has_gradients: bool


class Layout(NamedTuple):
    """Of a proxy. One that stands for a Python number has no device."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device | None
    requires_grad: bool
    offset: int


@dataclass(frozen=True, eq=False)
class StateLayout:
    """The keys of what an optimizer keeps for a parameter. There is one object for each."""

    names: tuple[str, ...]


UNANSWERED: Any = object()


@dataclass(eq=False, slots=True, repr=False)
class Entry:
    function: Any  # or a Marker
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes
    line: Line
    admitted: list[tuple[int, Traits]]  # the outside tensors that it is the first to use
    first_made: int  # the position of its first new tensor
    varies: bool = False  # whether its numbers are inputs of the plan
    is_beneath: bool = False  # it came from beneath the torch functions, as under torch.func
    must_pause: bool = False  # for a READ whose operand follows sizes that change, as no evaluation can

    # What recording it has shown.
    result: Any = UNANSWERED
    made: list[Layout] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)  # for each of those, the first tensor in its memory
    updates: list[tuple[int, Layout]] = field(default_factory=list)
    touches: frozenset[int] = frozenset()  # its operands and their roots
    needs: frozenset[int] = (
        frozenset()
    )  # the same, but an outside tensor stands for what its `.data` was set to
    writes: frozenset[int] = frozenset()
    changes: frozenset[int] = frozenset()  # those, and the roots whose part in autograd it changes
    first_seed: int = 0
    draws: int = 0
    device: torch.device | None = None
    is_replicated: bool = False
    exchanges: int = 0  # how many of the path's entries so far need the other ranks
    averaged: tuple[int, ...] = ()  # the parameters whose gradients it averages over the ranks
    guards: list[Any] = field(default_factory=list)  # Assumptions about its numbers
    reading: Any = None  # for a READ
    # A bit for each outside tensor that the path has so far...
    written: int = 0  # written to,
    graded: int = 0  # given another `.grad`,
    told: int = 0  # told what its `.grad` was.

    def positions(self) -> list[int]:
        """Of its operands."""
        return [each.index for each in parts_of((self.args, self.kwargs), TensorRef)]
