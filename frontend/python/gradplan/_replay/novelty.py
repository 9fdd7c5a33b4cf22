"""Says why a path is new."""

import traceback
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from .._capture.base import internals
from .._capture.base.arguments import FlatArguments
from .._capture.log.entries import Marker
from .._capture.tracing.names import Names
from .paths import Paths
from .tree import Node

_OWN_BRANCHES = (internals.HOOKED_STEP, AveragedModel.update_parameters.__code__)


@dataclass
class Novelty:
    why: str
    is_revision: bool = False  # it replaces a path that had a number compiled in
    is_counted: bool = True  # towards a strict step's max_plans


class _Call(Protocol):
    paths: Paths
    args: Any
    kwargs: Any
    tensors: list[Any]

    def names(self) -> Names: ...


def aliases_among(args: Any, kwargs: Any) -> Hashable:
    ids = [id(each) for each in FlatArguments(args, kwargs).leaves if isinstance(each, Tensor)]
    return tuple(map(ids.index, ids))


def _name_of(function: Any) -> str:
    if function is Marker.STEP:
        return "the optimizer's step"
    if function in (Marker.FIND_GRADIENTS, Marker.GET_GRADIENT):
        return "this use of .grad"
    return "this call" if type(function) is Marker else getattr(function, "__name__", "this call").strip("_")


def _difference(node: Node, other: Node, call: _Call) -> str | None:
    if other.function != node.function:
        return None
    if other.modes != node.modes:
        return f"the grad mode or autocast at {node.line}"
    for (position, traits), (_, known) in zip(node.admitted, other.admitted, strict=False):
        if traits != known:
            name = call.names().get(call.tensors[position])
            return f"the {traits.difference(known)} of {name.text if name else f'a tensor at {node.line}'}"
    return f"the arguments of {_name_of(node.function)} at {node.line}"


def describe_novelty(node: Node, call: _Call) -> Novelty:
    """`node` is the path's first new one."""
    assert node.parent is not None
    if not call.paths.recordings:
        return Novelty("the first call")
    differences = (_difference(node, other, call) for other in reversed(node.parent.edges.values()))
    why = next(filter(None, differences), f"another branch of the code, which leads to {node.line}")
    # A frozen or saved step needs no other plan for these, so max_plans is not about them.
    is_in_update = node.function not in (Marker.STEP, Marker.FIND_GRADIENTS) and any(
        frame.f_code in _OWN_BRANCHES for frame, _ in traceback.walk_stack(None)
    )
    known = call.paths.example_aliases
    has_other_aliases = known is not None and known != aliases_among(call.args, call.kwargs)
    return Novelty(why, is_counted=not (is_in_update or has_other_aliases))
