"""Conditions on data, which the plan checks at each call."""

import inspect
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributions import Distribution

from . import internals
from .graph import CONSTANTS, DATA, Graph, Node, Value
from .internals import aten
from .locations import is_model_code, refuse
from .raising import Assertion, assertion_at
from .trees import items_of

if TYPE_CHECKING:
    from .recorder import Recorder

_FOLDER = str(Path(__file__).parent)
_NO_MESSAGE = "the data fails this check"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite")
_REDUCTIONS = {True: ("all", "_is_all_true"), False: ("any", "_is_any_true")}


def require(graph: Graph, holds: Value, message: str, shown: Value | None = None) -> Node:
    """The call raises DataError and changes nothing, unless the booleans `holds` are all true.

    `shown` has their shape. The message's last "{}" becomes its element at the first that is false.
    """
    return graph.add("require", {"holds": holds, "message": message, "shown": shown}, [])


def is_on_trial(recorder: "Recorder") -> bool:
    """Whether what is recorded may turn out not to count, as on one way through an optimizer's branches."""
    return recorder.assumptions.choose is not None


def truth(recorder: "Recorder", condition: Value) -> bool:
    """For Python's `if`. Where one way only raises, the code takes the other, and the plan checks that."""
    frame = _asking_frame()
    assertion = assertion_at(frame) if condition.depends_on == DATA else None
    if assertion is None or (is_on_trial(recorder) and is_model_code(frame.f_code.co_filename)):
        return recorder.assumptions.truth(condition)
    if not is_on_trial(recorder):
        _require_assertion(recorder, condition, assertion, frame)
    return assertion.passes_if


def assert_true(recorder: "Recorder", condition: Value, message: str | None) -> None:
    if is_on_trial(recorder):
        refuse("optimizer", "an update cannot assert on data", "Assert before the update, or after it")
    _require_truth(recorder.graph, condition, message or _NO_MESSAGE, True)


def _asking_frame() -> FrameType:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_FOLDER):
        frame = frame.f_back
    assert frame is not None
    return frame


def _require_assertion(
    recorder: "Recorder", condition: Value, assertion: Assertion, frame: FrameType
) -> None:
    rule = _rule_of_distribution(frame)
    if rule is not None:
        valid, value = frame.f_locals["valid"], frame.f_locals["value"]
        if valid.shape == value.shape and not any(map(internals.is_transformed, (valid, value))):
            require(recorder.graph, recorder.data_of(valid), rule + ", but is {}", recorder.data_of(value))
            return
    message = rule or (assertion.texts[0] if len(assertion.texts) == 1 else _NO_MESSAGE)
    _require_truth(recorder.graph, condition, message, assertion.passes_if)


def _rule_of_distribution(frame: FrameType) -> str | None:
    """PyTorch's own messages print whole tensors."""
    if frame.f_globals["__name__"] != Distribution.__module__:
        return None
    names = frame.f_locals
    if not isinstance(names["value"], Tensor):
        return None
    kind = type(names["self"]).__name__
    if "param" in names:
        return f"the '{names['param']}' of {kind} must satisfy {names['constraint']}"
    return f"a value of {kind} must satisfy {names['support']}"


def _family(value: Value) -> str | None:
    return value.node.operator.family if value.node and value.node.operator else None


def _operands(value: Value) -> list[Value]:
    return items_of(Value, value.node.args) if value.node else []


def _require_truth(graph: Graph, condition: Value, message: str, expected: bool) -> None:
    """Of one element. If that sums up a comparison of a tensor, the error names the element at fault."""
    while _family(condition) in ("reshape", *_REDUCTIONS[expected]):
        condition = _operands(condition)[0]
    compared = _operands(condition) if _family(condition) in _COMPARISONS else []
    shown = [each for each in compared if each.depends_on != CONSTANTS and each.shape == condition.shape]
    holds = graph.convert(condition, torch.bool)
    if not expected:
        holds = graph.apply(aten.logical_not.default, holds.type, holds)
    if len(shown) == 1 and shown[0].dtype != torch.bool:
        require(graph, holds, message + ": found {}", shown[0])
    else:
        require(graph, holds, message)
