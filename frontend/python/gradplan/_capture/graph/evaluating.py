"""Computes values while capturing, and tells whether two values are computed alike."""

import math
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.operators import Arguments, Operator
from ..base.trees import items_of, map_items
from .nodes import Node, Value, frozen

_SAME_VALUE = ("stop_gradient", "variable", "with_gradient_of")
_PLAIN = (*_SAME_VALUE, "constant", "view_scatter")
_MOST_QUICK_NODES, _MOST_QUICK_ELEMENTS = 32, 64
_ZEROS = ("aten.zeros.default", "aten.zeros_like.default", "aten.new_zeros.default")


def nodes_behind(*values: Value, known: Container[Value] = ()) -> list[Node]:
    """The nodes that compute the values from known ones, in the order of their recording."""
    found: dict[Node, int] = {}
    waiting = list(values)
    while waiting:
        each = waiting.pop()
        if each not in known and each.node is not None and each.node not in found:
            found[each.node] = each.serial
            waiting += items_of(Value, each.node.args)
    return sorted(found, key=found.__getitem__)


def _run(operator: Operator, arguments: Arguments) -> list[Any]:
    for name, argument in arguments.items():
        if isinstance(argument, Tensor) and name not in operator.tensor_parameters:
            arguments[name] = argument.item()
    results = operator.run_on("cpu", arguments)
    return items_of(Tensor, results)


def _compute(node: Node, args: Arguments) -> list[Any]:
    if node.operator is not None:
        return _run(node.operator, args)
    if node.op == "constant":
        dtype, shape = node.value.type
        return [torch.as_tensor(args["values"], dtype=dtype, device="cpu").expand(shape).contiguous()]
    if node.op == "view_scatter":
        (view,) = args["view"]
        operator = view["op"].operator
        base = args["base"].clone(memory_format=torch.contiguous_format)
        part = _run(operator, view["args"] | {operator.parameters[0].name: base})[view.get("result", 0)]
        part.copy_(args["value"])
        return [base]
    assert node.op in _SAME_VALUE, node.op
    return [args["value"]]


def _is_light(operator: Operator, operand_count: int) -> bool:
    """A model's layers stay in the plan, so that Python reads the very values that the plan goes on with."""
    if operator.family.endswith("_norm"):  # their nodes have more results than their operators
        return False
    return operand_count <= 1 or torch.Tag.pointwise in operator.overload.tags


def is_quick(value: Value, known: Container[Value]) -> bool:
    """Whether PyTorch computes it in a few small steps from sources and known values, as a counter."""
    waiting, seen = [value], set[Node]()
    while waiting:
        each = waiting.pop()
        if (node := each.node) is None:
            return False
        if each in known or each.serial == 0 or node in seen:
            continue
        seen.add(node)
        is_plain = node.op in _PLAIN or (node.operator is not None and not node.operator.is_random)
        operands = items_of(Value, node.args)
        sizes = [math.prod(x.shape) for x in (each, *operands)] if node.op not in _SAME_VALUE else []
        if not is_plain or len(seen) > _MOST_QUICK_NODES or max(sizes, default=0) > _MOST_QUICK_ELEMENTS:
            return False
        if node.operator is not None and not _is_light(node.operator, len(operands)):
            return False
        waiting += operands
    return True


def compute(nodes: Iterable[Node], tensors: dict[Value, Tensor]) -> None:
    """Adds their results to `tensors`, which has their operands."""
    for node in nodes:
        results = _compute(node, map_items(Value, tensors.__getitem__, node.args))
        # Operators that only look at layouts were recorded without them.
        plain = [each.resolve_conj().resolve_neg().contiguous() for each in results]
        tensors.update(zip(filter(None, node.out), plain, strict=False))


def evaluate(value: Value, settings: Mapping[Value, float]) -> Tensor:
    """For a value that depends on nothing but constants and these settings."""
    tensors = {each: torch.tensor(n, dtype=each.dtype, device="cpu") for each, n in settings.items()}
    compute(nodes_behind(value, known=tensors), tensors)
    return tensors[value]


class Fingerprints:
    """Numbers values so that those with the same number are equal. Their gradients may differ."""

    def __init__(self) -> None:
        self._of: dict[Value, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def __getitem__(self, value: Value) -> int:
        for node in nodes_behind(value, known=self._of):
            call = self._number((node.op, frozen(map_items(Value, self._name, node.args))))
            for index, out in enumerate(node.out):
                if out is not None:
                    self._of[out] = self._compute(node, call, index, out)
        return self._known(value)

    def _known(self, value: Value) -> int:
        return self._number(value) if value.node is None else self._of[value]

    def _name(self, value: Value) -> str:
        return f"%{self._known(value)}"

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _compute(self, node: Node, call: int, index: int, out: Value) -> int:
        if node.op in _SAME_VALUE:
            return self._known(node.args["value"])
        if node.op == "custom_vjp":
            return self._known(node.args["outputs"][index])
        if out.serial == 0 or (node.operator and node.operator.is_random):
            return self._number(out)
        if node.op in _ZEROS or (node.op == "constant" and _is_zero(node.args["values"])):
            return self._number(("zeros", out.type))
        return self._number((call, index, out.type))


def _is_zero(values: Tensor | float) -> bool:
    return not (values.any() if isinstance(values, Tensor) else values)
