"""The stand-ins that recorded calls compute with, and what the recorder knows of each."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base import internals
from ..base.internals import Overload, aten
from ..base.locations import refuse
from ..base.operators import Arguments, Operator, operator_for
from ..base.traits import Traits
from ..graph.evaluating import Fingerprints
from ..graph.memory import Memory, Record
from ..graph.nodes import Graph, Value, is_inexact, type_of
from ..graph.sources import Source, Sources
from .assumptions import Assumptions


class StandIn(Tensor):
    recorder: "Tensors"

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only outside a recording, by what an optimizer has kept."""
        refuse(
            "side_effect",
            "this tensor holds no data, because it was made while a step was being compiled",
            "Use gradplan.jit, which runs the optimizer's own code in every call",
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} tensor of shape {tuple(self.shape)}, being compiled>"


class Traced(StandIn):
    """A tensor."""

    record: Record


class Number(StandIn):
    """A Python number that is known only at run time. numbers.py gives it its arithmetic.

    It is a 0-d tensor, since PyTorch takes one wherever it takes a number. But it promotes, computes and
    passes `isinstance` as the number would. Its dtype is float64, int64 or bool.
    """

    value: Value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    @property
    def example(self) -> float:
        """Some number of its type."""
        dtype = self.value.dtype
        return 0.5 if dtype.is_floating_point else True if dtype == torch.bool else 1


@dataclass(eq=False)
class Outside:
    """A tensor that was there before the step: an argument, or state."""

    source: Source
    tensor: Tensor  # the user's own
    traits: Traits
    stand_in: Traced
    record: Record  # its first; `tensor.data = ...` gives the stand-in another


class Tensors(ABC):
    """The lowest part of the recorder. Its methods run with the interception suspended, as handlers do."""

    interception: internals.Interception

    def __init__(self, admit_unknown: Callable[[Tensor], Outside]) -> None:
        """`admit_unknown` is for a tensor that is no operand, but that code within a call has found."""
        self.device = torch.device("cpu")  # that new stand-ins claim to be on
        self.graph = Graph()
        self.memory = Memory(self.graph)
        self.sources = Sources(self.graph)
        self.fingerprints = Fingerprints()
        self.assumptions = Assumptions(self.sources, self.fingerprints)
        self.outside: dict[int, Outside] = {}  # by the id of the user's tensor
        self.native_autograd = False  # whether PyTorch's autograd is running above the recorder
        self._admit_unknown = admit_unknown
        self._stand_ins: set[int] = set()  # the ids of those for outside tensors

    @abstractmethod
    def apply(self, operator: Operator, arguments: Arguments, under_autocast: bool = False) -> Any:
        """Records the operator in whatever way suits it."""

    def call(self, overload: Overload, *args: Any, **kwargs: Any) -> Any:
        operator = operator_for(overload)
        return self.apply(operator, operator.bind(args, kwargs))

    def suspended(self) -> AbstractContextManager[None]:
        return self.interception.suspend()

    def wrap(self, record: Record, device: torch.device | None = None) -> Traced:
        shadow = record.shadow
        flag = shadow.requires_grad and not self.native_autograd  # which sets its own
        tensor: Traced = internals.tensor_without_data(
            Traced, shadow.dtype, shadow.shape, shadow.stride(), device or self.device, flag
        )
        tensor.recorder, tensor.record = self, record
        return tensor

    def new_tensor(self, value: Value, shadow: Tensor | None = None) -> Traced:
        if shadow is None:
            shadow = torch.empty(value.shape, dtype=value.dtype, device="meta")
        return self.wrap(self.memory.new(shadow, value))

    def new_number(self, value: Value) -> Number:
        if value.dtype.is_complex:
            refuse("dtype", "a plan cannot make a complex Python number", "Keep it a tensor")
        if value.dtype != torch.bool:
            value = self.graph.convert(value, torch.float64 if value.dtype.is_floating_point else torch.int64)
        if value.shape:
            value = self.graph.apply(aten.reshape.default, (value.dtype, ()), value, [])
        number: Number = internals.tensor_without_data(Number, value.dtype, (), (), self.device)
        number.recorder, number.value = self, self.graph.stop_gradient(value)
        return number

    def admit(self, tensor: Tensor, traits: Traits, source: Source, device: torch.device) -> Outside:
        """`traits` are those that it had when Python first used it."""
        shadow = torch.empty_strided(traits.shape, traits.strides, dtype=traits.dtype, device="meta")
        record = self.memory.new_outside(shadow.requires_grad_(traits.requires_grad), source.value)
        source.traits = traits
        outside = self.outside[id(tensor)] = Outside(
            source, tensor, traits, self.wrap(record, device), record
        )
        self._stand_ins.add(id(outside.stand_in))
        return outside

    def stand_in_for(self, tensor: Tensor) -> Traced:
        if type(tensor) is Traced:
            return tensor
        if type(tensor) is Number:
            return self.new_tensor(tensor.value)
        return (self.outside.get(id(tensor)) or self._admit_unknown(tensor)).stand_in

    def record_of(self, tensor: Tensor) -> Record:
        return (tensor if type(tensor) is Traced else self.stand_in_for(tensor)).record

    def rebind(self, tensor: Tensor, record: Record) -> None:
        """From now on the tensor is what `record` describes."""
        stand_in = self.stand_in_for(tensor)
        old, new = stand_in.record.shadow, record.shadow
        is_alike = type_of(old) == type_of(new)
        if type(tensor) is Number or (id(stand_in) in self._stand_ins and not is_alike):
            refuse(
                "side_effect",
                "this changes the shape or dtype of a parameter, buffer or argument in place",
                "Use the out-of-place form, or make the change outside the step",
            )
        if not is_alike or old.stride() != new.stride():
            internals.take_layout(stand_in, self.wrap(record, stand_in.device))
        stand_in.record = record

    def data_of(self, tensor: Tensor) -> Value:
        return tensor.value if type(tensor) is Number else self.memory.read(self.record_of(tensor))

    def detach(self, tensor: Tensor) -> Traced:
        record = self.record_of(tensor)
        return self.wrap(self.memory.new_detached(record.shadow.detach(), record))

    def assign(self, target: Tensor, source: Tensor) -> None:
        """Writes in place what has the target's shape."""
        if type(target) is Number:
            refuse(
                "side_effect",
                "this writes to a hyperparameter or a float",
                "Set it outside the step, before the call",
            )
        to, new = self.record_of(target), self.record_of(source)
        if any(
            stride == 0 and size > 1 for size, stride in zip(target.shape, to.shadow.stride(), strict=True)
        ):
            raise RuntimeError("more than one element of the written-to tensor refers to a single location")
        is_float = is_inexact(to.shadow.dtype)
        tracked = (
            is_float and torch.is_grad_enabled() and (to.shadow.requires_grad or new.shadow.requires_grad)
        )
        value = self.memory.read_tracked(new) if tracked else self.memory.read(new)
        self.memory.write(to, self.graph.convert(value, to.shadow.dtype), tracked)
        if tracked:
            to.shadow.copy_(new.shadow)
            if type(target) is Traced and target.is_leaf:
                target.requires_grad_()
        else:
            torch.autograd.graph.increment_version(to.shadow)
