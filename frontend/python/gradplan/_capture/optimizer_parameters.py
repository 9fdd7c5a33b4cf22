"""One of an optimizer's parameters, with the stand-ins for its state, while a step is being recorded."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .graph import Value
from .memory import Record
from .optimizer_state import Kind, ParameterState
from .recorder import Recorder
from .sources import Source


@dataclass(eq=False)
class Parameter:
    tensor: Tensor
    group: int
    state: ParameterState
    sources: dict[str, Source] = field(default_factory=dict)
    entries: dict[str, Any] = field(default_factory=dict)  # the stand-ins for its state, as they are now
    is_updated: bool = False
    started: Value | None = None  # whether it has had its first step, if that one differs
    is_sample: bool = False  # it stands for all of a kind, and its values are placeholders


def entry_for(recorder: Recorder, kind: Kind, value: Value) -> Tensor:
    return recorder.new_tensor(value) if isinstance(kind, tuple) else recorder.new_number(value)


def records_of(recorder: Recorder, parameter: Parameter) -> list[Record]:
    """Its own, and its gradient's if it has one."""
    tensors = (parameter.tensor, recorder.gradients.get(parameter.tensor))
    return [recorder.record_of(each) for each in tensors if each is not None]
