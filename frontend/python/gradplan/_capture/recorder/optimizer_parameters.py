"""One of an optimizer's parameters, with the stand-ins for its state, while a step is being recorded."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..graph.memory import Record
from ..graph.nodes import Value
from ..graph.optimizer_state import Kind, Layout
from .recording import Recording


@dataclass(eq=False)
class Parameter:
    tensor: Tensor
    group: int
    layout: Layout = field(default_factory=dict)
    may_be_new: bool = False  # whether a call may find it with no state
    entries: dict[str, Any] = field(default_factory=dict)  # the stand-ins for its state, as they are now
    is_updated: bool = False
    started: Value | None = None  # whether it has had its first step, if that one differs
    is_sample: bool = False  # it stands for all of a kind, and its values are placeholders


def entry_for(recorder: Recording, kind: Kind, value: Value) -> Tensor:
    return recorder.new_tensor(value) if isinstance(kind, tuple) else recorder.new_number(value)


def records_of(recorder: Recording, parameter: Parameter) -> list[Record]:
    """Its own, and its gradient's if it has one."""
    tensors = (parameter.tensor, recorder.gradients.get(parameter.tensor))
    return [recorder.record_of(each) for each in tensors if each is not None]
