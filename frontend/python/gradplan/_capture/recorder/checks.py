"""Conditions on data, which the plan checks at each call."""

import torch

from ..base.internals import aten
from ..base.locations import is_model_code, refuse
from ..base.raising import NO_MESSAGE, asking_frame, assertion_at
from ..base.trees import items_of
from ..graph.nodes import CONSTANTS, DATA, Graph, Value
from .tensors import Tensors

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite")
_REDUCTIONS = {True: ("all", "_is_all_true"), False: ("any", "_is_any_true")}


def is_on_trial(recorder: Tensors) -> bool:
    """Whether what is recorded may turn out not to count, as on one way through an optimizer's branches."""
    return recorder.assumptions.choose is not None


def truth(recorder: Tensors, condition: Value) -> bool:
    """For an `if` within a call. Where one way only raises, it takes the other, and the plan checks that."""
    frame = asking_frame()
    assertion = assertion_at(frame) if frame is not None and condition.depends_on == DATA else None
    if (
        frame is None
        or assertion is None
        or (is_on_trial(recorder) and is_model_code(frame.f_code.co_filename))
    ):
        return recorder.assumptions.truth(condition)
    if not is_on_trial(recorder):
        require_truth(recorder.graph, condition, assertion.message, assertion.passes_if)
    return assertion.passes_if


def assert_true(recorder: Tensors, condition: Value, message: str | None) -> None:
    if is_on_trial(recorder):
        refuse("optimizer", "an update cannot assert on data", "Assert before the update, or after it")
    require_truth(recorder.graph, condition, message or NO_MESSAGE, True)


def _family(value: Value) -> str | None:
    return value.node.operator.family if value.node and value.node.operator else None


def _operands(value: Value) -> list[Value]:
    return items_of(Value, value.node.args) if value.node else []


def require_truth(graph: Graph, condition: Value, message: str, expected: bool) -> None:
    """Of one element. If that sums up a comparison of a tensor, the error names the element at fault."""
    while _family(condition) in ("reshape", *_REDUCTIONS[expected]):
        condition = _operands(condition)[0]
    compared = _operands(condition) if _family(condition) in _COMPARISONS else []
    shown = [each for each in compared if each.depends_on != CONSTANTS and each.shape == condition.shape]
    holds = graph.convert(condition, torch.bool)
    if not expected:
        holds = graph.apply(aten.logical_not.default, holds.type, holds)
    if len(shown) == 1 and shown[0].dtype != torch.bool:
        graph.require(holds, message + ": found {}", shown[0])
    else:
        graph.require(holds, message)
