"""What a call notes, when it is a dry run, of the effects that it has outside its log."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._capture.base.reachable import Reachable


@dataclass(eq=False)
class Rehearsal:
    is_symbolic: bool  # whether Python gets run-time numbers where a real call gets floats and data
    is_first: bool  # of the runs that one compilation makes
    reachable: Reachable  # before the first of those that share its stage
    on_new_tensor: Callable[[Tensor], None]
    on_builtin: Callable[[Any], None]  # before each call of a function in C, while a Watch is on
    follows_families: bool = False  # as a call does, in place of recording each size anew
    undo: list[Callable[[], Any]] = field(default_factory=list)
    # These three are by the id of the tensor.
    gradients_found: dict[int, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    gradients_set: dict[int, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    flags_set: dict[int, tuple[Tensor, bool]] = field(default_factory=dict)
    from_numpy: dict[int, int] = field(default_factory=dict)  # the address of its data, by position
    differs_from_calls: bool = False  # whether a real call would log something else
