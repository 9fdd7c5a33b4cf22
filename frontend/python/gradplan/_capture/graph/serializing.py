"""Writes a graph as an entry of the trace, without the nodes that nothing needs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.locations import refuse
from ..base.trees import items_of
from .nodes import DTYPE_NAMES, Node, Value, declaration_of
from .planes import split_into_planes

Json = dict[str, Any]


def _defined_in(nodes: Iterable[Node]) -> Iterator[Value]:
    for node in nodes:
        yield from _defined_in(node.body) if node.body else filter(None, node.out)


def _has_effect(node: Node) -> bool:
    return not node.out or (
        bool(node.branches) and any(_has_effect(n) for b in node.branches for n in b.nodes)
    )


class Pruner:
    """Walks the nodes backward, and keeps those with an effect or a result in use."""

    def __init__(self) -> None:
        self.live: set[Value] = set()
        self.differentiated: set[Value] = set()  # what gradients are taken with respect to

    def prune(self, nodes: list[Node]) -> list[Node]:
        kept: list[Node] = []
        for node in reversed(nodes):
            if node.body is not None:
                kept += reversed(self._checkpoint(node, node.body))
            elif _has_effect(node) or not self.live.isdisjoint(node.out):
                kept.append(self._keep(node))
        return kept[::-1]

    def _keep(self, node: Node) -> Node:
        self.live.update(items_of(Value, node.args))
        if node.op == "grad":
            self.differentiated.update(node.args["inputs"], node.args.get("cuts", ()))
        if node.branches:
            return replace(node, branches=tuple(replace(b, nodes=self.prune(b.nodes)) for b in node.branches))
        if node.backward is None:
            return node
        self.live.update(filter(None, node.backward.gradients))
        return replace(node, backward=replace(node.backward, nodes=self.prune(node.backward.nodes)))

    def _checkpoint(self, node: Node, body: list[Node]) -> list[Node]:
        """A gradient cannot be taken across a region's edge. A checkpoint is only a hint, so it gives way."""
        results = [value for value in _defined_in(body) if value in self.live]
        is_crossed = not self.differentiated.isdisjoint(results)
        body = self.prune(body)
        if is_crossed or not body or any(each.op in ("grad", "pause") for each in body):
            return body
        return [replace(node, args={"results": results}, body=body)]


class _Writer:
    def __init__(self, differentiated: set[Value]) -> None:
        self.files: dict[str, int] = {}
        self._differentiated = differentiated
        self._numbers: dict[Value, int] = {}
        self._count = 0

    def nodes(self, nodes: list[Node]) -> list[Json]:
        written = []
        for node in nodes:
            file, line = node.location
            location = [self.files.setdefault(file, len(self.files)), line]
            args = {} if node.body is None else {"nodes": self.nodes(node.body)}
            args |= self._cond(node) if node.branches else self._argument(node.args, node)
            if node.backward is not None:
                args |= self._backward(node, location)
            out = [value and self._define(value) for value in node.out]
            written.append({"op": node.op, "args": args, "out": out, "loc": location})
            if node.module:
                written[-1]["module"] = node.module
            if node.op not in ("input", "read", "variable"):
                written += self._identities(node.out, location)
        return written

    def _define(self, value: Value) -> Json:
        self._numbers[value] = self._count
        self._count += 1
        return {"v": self._count - 1, **declaration_of(*value.type)}

    def _identities(self, values: Iterable[Value | None], location: list[int]) -> list[Json]:
        """The compiler merges equal values, such as a tensor and its clone, whose gradients still differ."""
        return [
            {"op": "variable", "args": {"value": {"v": self._numbers[value]}}}
            | {"out": [self._define(value)], "loc": location}
            for value in values
            if value is not None and value in self._differentiated
        ]

    def _cond(self, node: Node) -> Json:
        args = {"condition": self._argument(node.args["condition"], node)}
        for name, branch in zip(("if_true", "if_false"), node.branches, strict=True):
            args[name] = {"nodes": self.nodes(branch.nodes), "results": self._argument(node.args[name], node)}
            for value in _defined_in(branch.nodes):
                del self._numbers[value]
        return args

    def _backward(self, node: Node, location: list[int]) -> Json:
        region = node.backward
        assert region is not None
        outer = len(self._numbers)
        results = [self._define(value) for value in region.results.values()]
        cotangents = [self._define(value) for value in region.cotangents]
        nodes = self._identities([*region.results.values(), *region.cotangents], location)
        nodes += self.nodes(region.nodes)
        gradients = self._argument(region.gradients, node)
        while len(self._numbers) > outer:
            self._numbers.popitem()
        return {
            "backward": {"results": results, "cotangents": cotangents, "nodes": nodes, "gradients": gradients}
        }

    def _argument(self, argument: Any, node: Node) -> Any:
        if isinstance(argument, Value):
            if argument.region is not None and argument not in self._numbers:
                argument.region.refuse_escape("{}:{}".format(*node.location))
            return {"v": self._numbers[argument]}
        if argument is None or isinstance(argument, (int, str)):
            return argument
        if isinstance(argument, Tensor):
            return self._argument(argument.flatten().tolist(), node)
        if isinstance(argument, float):
            return argument if math.isfinite(argument) else {"float": repr(argument)}
        if isinstance(argument, (list, tuple)):
            return [self._argument(item, node) for item in argument]
        if isinstance(argument, dict):
            return {name: self._argument(item, node) for name, item in argument.items()}
        if isinstance(argument, torch.dtype) and argument in DTYPE_NAMES:
            return DTYPE_NAMES[argument]
        return refuse(
            "dtype",
            f"{node.op} cannot be compiled with the argument {argument!r}",
            "Use real numbers and the supported dtypes",
            "{}:{}".format(*node.location),
        )


def write_entry(nodes: list[Node], pruner: Pruner) -> Json:
    """`nodes` are what the pruner kept."""
    if any(each.dtype.is_complex for each in pruner.live):
        nodes = split_into_planes(nodes, pruner.differentiated)
    writer = _Writer(pruner.differentiated)
    written = writer.nodes(nodes)
    return {"files": list(writer.files), "nodes": written}
