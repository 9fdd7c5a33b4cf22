"""Computes values while capturing, and tells whether two values are computed alike."""

from collections.abc import Container, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from .graph import Node, Value, frozen
from .operators import Arguments, Operator
from .trees import items_of, map_items

_SAME_VALUE = ("stop_gradient", "variable", "with_gradient_of")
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


def evaluate(value: Value, settings: Mapping[Value, float]) -> Tensor:
    """For a value that depends on nothing but constants and these settings."""
    tensors = {each: torch.tensor(n, dtype=each.dtype, device="cpu") for each, n in settings.items()}
    for node in nodes_behind(value, known=tensors):
        results = _compute(node, map_items(Value, tensors.__getitem__, node.args))
        # Operators that only look at layouts were recorded without them.
        tensors.update(zip(filter(None, node.out), [each.contiguous() for each in results], strict=False))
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
