"""Makes a key of a torch call's arguments, and turns a key back into a template of them.

A tensor that the call has met is in the key by its position, and a new one from outside by its traits. A
float is not in the key but among the call's numbers, and so is an int where an operator can take it at run
time. The loop over the arguments is in frontend/python/matching/keys.cpp.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._capture.base import internals
from .._capture.base.modes import modes_key
from .._capture.base.traits import HAS_HOOKED_ACCUMULATOR, IS_LAZY, NOT_LEAF, Traits, traits_of
from .._capture.base.trees import Length, RunTimeNumber
from .._capture.graph.sources import Bindings
from .._capture.log.entries import Contents, DataRef, NumberRef, ObjectRef, Ref, StateLayout, TensorRef
from .._native import matching
from . import accumulators
from .tree import Cause

_PLAIN = (
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    StateLayout,
)
_FLOAT, _INT, _DATA, _OBJECT, _WINDOW = object(), object(), object(), object(), object()
_NEGATIVE_ZERO = (float, "-0.0")

REFS: list[TensorRef] = []
"""One for each position, so that keys compare them by identity."""

_ARITHMETIC = "add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow"
_COMPARISONS = "eq ne lt le gt ge"
_OTHERS = "clamp clip clamp_min clamp_max fill masked_fill full full_like new_full where scalar_tensor"
_OPERATORS = "add sub mul truediv floordiv mod pow"
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_TAKES_INTS = frozenset(
    (
        *(
            function
            for name in f"{_ARITHMETIC} {_COMPARISONS} {_OTHERS}".split()
            for owner, suffix in ((torch, ""), (Tensor, ""), (Tensor, "_"))
            if (function := getattr(owner, name + suffix, None))
        ),
        *(getattr(Tensor, f"__{kind}{name}__") for name in _OPERATORS.split() for kind in ("", "r", "i")),
        *(getattr(Tensor, f"__{name}__") for name in _COMPARISONS.split()),
        *_INDEXING,
        internals.UPDATE_SCALE,
    )
)


class Diversion(Exception):
    """A torch call takes another way than into the log."""

    cause: Cause | None = None


class Beneath(Diversion):
    """The call cannot be an entry, but the operators that it runs can."""


class Unborn(Exception):
    """An argument is a run-time number that needs an entry of its own first."""

    def __init__(self, number: Any) -> None:
        self.number = number


class Data(NamedTuple):
    """An argument that is logged by its contents."""

    tensor: Tensor


class Opaque:
    """An argument that is compared by identity, whatever it is."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Opaque and (other.value is self.value)

    def __hash__(self) -> int:
        return id(self.value)


def ref_at(position: int) -> TensorRef:
    while len(REFS) <= position:  # a race between threads is settled by the assignment
        count = len(REFS)
        REFS[count : count + 1] = REFS[count : count + 1] or [TensorRef(count)]
    return REFS[position]


matching().bound.update(
    Parameter=nn.Parameter,
    Tensor=Tensor,
    int64=np.int64,
    array=np.array,
    plain_types=frozenset(_PLAIN),
    marked_types=frozenset((bool, torch.Size, Opaque)),
    float_mark=_FLOAT,
    int_mark=_INT,
    window_mark=_WINDOW,
    takes_ints=_TAKES_INTS,
    refs=REFS,
    Diversion=Diversion,
    Unborn=Unborn,
    is_grad_enabled=torch.is_grad_enabled,
    is_any_autocast_enabled=internals.is_any_autocast_enabled,
    saved_tensors_hooks=internals.saved_tensors_hooks,
    default_dtype=torch.get_default_dtype,
    modes_key=modes_key,
)


if TYPE_CHECKING:

    class NativeCall:
        def key(self, values: Iterable[Any], takes_ints: bool, /) -> tuple[Any, ...]:
            """Adds what it meets to the bindings."""

        def emit(
            self,
            function: Any,
            args: Any,
            kwargs: Any = None,
            is_indexing: bool = False,
            may_lack: bool = False,
            /,
        ) -> Any:
            """Adds an entry to the path, and gives its result. `may_lack` if the caller handles Lacking."""

else:
    NativeCall = matching().NativeCall


class Keys(Bindings, NativeCall, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.refs: dict[int, Ref] = {}  # by the id of each tensor and object
        self.leaves: list[Tensor] = []  # the outside tensors that require a gradient

    @abstractmethod
    def on_foreign_memory(self, position: int, tensor: Tensor) -> None:
        """For a new outside tensor whose memory NumPy or the like may share."""

    def add(self, tensor: Any) -> None:
        self.refs[id(tensor)] = ref_at(len(self.tensors))
        self.tensors.append(tensor)

    def _key_of_other(self, value: Any, takes_ints: bool) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._admit_other(value)
        if issubclass(kind, RunTimeNumber):
            raise Unborn(value)
        if issubclass(kind, (float, np.floating)):
            if value == 0 and math.copysign(1, value) < 0:
                return _NEGATIVE_ZERO
            self.numbers.append(float(value))
            return _FLOAT
        if kind is Data:
            data = value.tensor
            self.numbers.append(contents := Contents(internals.bytes_of(data)))
            contents.shape = tuple(data.shape)
            return _DATA, data.dtype, contents.shape
        if issubclass(kind, np.ndarray) and value.ndim:
            with internals.no_operator_modes():
                return self._key_of_other(
                    Data(torch.tensor(np.ascontiguousarray(value), device="cpu")), False
                )
        if issubclass(kind, (np.generic, np.ndarray)):
            return self.key((value.item(),), takes_ints)[0]
        if issubclass(kind, (Optimizer, torch.Generator)):
            self.refs[id(value)] = _object_ref(len(self.objects))
            self.objects.append(value)
            return _OBJECT, kind
        if issubclass(kind, (tuple, list)):
            return tuple, self.key(value, False)
        if issubclass(kind, (type, int, str, complex, range)):
            return type(value), value
        raise Beneath  # such as a function, which could do something else in each call

    def _admit_other(self, tensor: Tensor) -> tuple[Any, ...]:
        if internals.is_transform_wrapper(tensor):
            raise Beneath
        traits = self._admit(tensor)
        if not traits[4] and traits[5] < IS_LAZY and tensor.is_cpu and internals.has_foreign_memory(tensor):
            self.on_foreign_memory(len(self.tensors) - 1, tensor)
        return traits

    def _admit(self, tensor: Tensor) -> tuple[Any, ...]:
        traits, position = traits_of(tensor), len(self.tensors)
        self.refs[id(tensor)] = REFS[position] if position < len(REFS) else ref_at(position)
        self.tensors.append(tensor)
        if traits[4]:
            self.leaves.append(tensor)
            if (
                id(tensor) not in accumulators.plain
                and not traits[5] & NOT_LEAF
                and accumulators.is_hooked(tensor)
            ):
                return (*traits[:5], traits[5] | HAS_HOOKED_ACCUMULATOR)
        return traits

    def rewind(self, counts: tuple[int, int, int]) -> None:
        """Drops what a key has added."""
        tensors, numbers, objects = counts
        for each in (*self.tensors[tensors:], *self.objects[objects:]):
            del self.refs[id(each)]
        del self.tensors[tensors:], self.numbers[numbers:], self.objects[objects:]
        while self.leaves and id(self.leaves[-1]) not in self.refs:
            self.leaves.pop()


_OBJECT_REFS: dict[int, ObjectRef] = {}


def _object_ref(index: int) -> ObjectRef:
    return _OBJECT_REFS.setdefault(index, ObjectRef(index))


class Decoder:
    """Reads the keys of one call in the order in which they were made."""

    def __init__(self, counts: tuple[int, int, int]) -> None:
        self._tensors, self._numbers, self._objects = map(itertools.count, counts)
        self.admitted: list[tuple[int, Traits]] = []

    def arguments(self, key: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Of an entry's whole key."""
        args, keywords = self(key[2]), key[3]
        return args, dict(zip(keywords[0], self(keywords[1]), strict=True)) if type(keywords) is tuple else {}

    def __call__(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(self._part, key))

    def _part(self, part: Any) -> Any:
        if part is _FLOAT or part is _INT:
            return NumberRef(next(self._numbers))
        if type(part) is not tuple:
            return part
        kind = part[0]
        if isinstance(kind, torch.dtype):
            self.admitted.append((next(self._tensors), Traits(*part)))
            return ref_at(self.admitted[-1][0])
        if kind is _DATA:
            return DataRef(next(self._numbers), *part[1:])
        if kind is _OBJECT:
            return _object_ref(next(self._objects))
        if kind is _WINDOW:
            return slice(NumberRef(next(self._numbers)), Length(part[1]))
        if kind is slice:
            return slice(*self(part[1]))
        if kind is tuple or kind is list:
            return kind(self(part[1]))
        return -0.0 if kind is float else part[1].value if kind is Opaque else part[1]
