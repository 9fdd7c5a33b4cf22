"""Rewrites a graph's complex values as real ones, so that the compiler and its derivatives stay real.

Between operators a complex value is two *planes*, its real and its imaginary part. Everywhere else, as in
memory and where a gradient is taken, it is *pairs*: a real tensor with a last axis of 2. The gradient by the
pairs is PyTorch's complex gradient.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..base.operators import Arguments
from ..base.trees import items_of, map_items
from .nodes import Node, Region, Value

_REAL_VALUED = ("ones", "ones_like", "new_ones", "eye")
_CONVERSIONS = ("to", "_to_copy", "type_as")
_MOVES = """
    alias alias_copy clone contiguous lift_fresh lift_fresh_copy _lazy_clone view _unsafe_view _reshape_alias
    view_copy reshape flatten unflatten unsqueeze unsqueeze_copy squeeze squeeze_copy expand expand_copy
    broadcast_to permute permute_copy transpose transpose_copy t t_copy select select_copy slice slice_copy
    diagonal diagonal_copy narrow narrow_copy unfold unfold_copy unbind unbind_copy chunk unsafe_chunk split
    unsafe_split split_copy split_with_sizes unsafe_split_with_sizes split_with_sizes_copy select_scatter
    slice_scatter diagonal_scatter cat stack repeat repeat_interleave flip roll tril triu diag_embed
    pixel_shuffle pixel_unshuffle channel_shuffle im2col pad constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d _pad_circular gather index_select
    index _unsafe_index take where masked_fill masked_scatter index_copy index_fill nan_to_num
"""
_SUMS = (
    "add sub rsub neg sum mean cumsum col2im put index_put _unsafe_index_put scatter scatter_add index_add"
)
_FILLS = """
    zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted
    _efficientzerotensor full full_like new_full fill scalar_tensor
"""
PLANEWISE = frozenset((*_REAL_VALUED, *_CONVERSIONS, *f"{_MOVES} {_SUMS} {_FILLS}".split()))
"""The compiler's operators that treat the two planes apart."""

OF_PLANES = frozenset(("complex", "real", "imag", "_conj", "view_as_real", "view_as_complex"))
"""The operators that only exchange planes."""

ELEMENTS = frozenset(
    ("self", "other", "tensors", "src", "source", "values", "value", "fill_value", "s", "base")
)
"""The parameters of such operators that have planes."""

Planes = tuple[Any, Any]


def _is_complex(value: Value | None) -> bool:
    return value is not None and value.dtype.is_complex


def _plane_of(value: Value) -> Value:
    return replace(value, dtype=value.dtype.to_real())


class _Splitter:
    def __init__(self, differentiated: set[Value]) -> None:
        self._differentiated = differentiated
        self._planes: dict[Value, Planes] = {}  # of the values that have no pairs
        self._nodes: list[Node] = []
        self._node: Node

    def block(self, nodes: list[Node], results: Any = None) -> tuple[list[Node], Any]:
        """The results come as pairs."""
        outer, self._nodes = self._nodes, []
        for node in nodes:
            self._node = node
            self._split(node)
        results = map_items(Value, self._pairs, results)
        block, self._nodes = self._nodes, outer
        return block, results

    def _add(self, op: str, args: Arguments, out: Value) -> Value:
        self._nodes.append(Node(op, args, self._node.location, out=[out]))
        return out

    def _zeros(self, like: Value) -> Value:
        return self._add("constant", {"values": 0}, replace(like))

    def _stack(self, planes: Planes, out: Value) -> Value:
        return self._add("aten.stack.default", {"tensors": list(planes), "dim": -1}, out)

    def _pairs(self, value: Value) -> Value:
        return self._stack(self._planes[value], replace(value)) if value in self._planes else value

    def _plane(self, index: int, argument: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return [self._plane(index, each) for each in argument]
        if isinstance(argument, Tensor):
            return argument.imag if index else argument.real
        if not isinstance(argument, Value):
            return argument and (argument.imag if index else argument.real)
        if argument in self._planes:
            return self._planes[argument][index]
        if _is_complex(argument):
            return self._add(
                "aten.select.int", {"self": argument, "dim": -1, "index": index}, _plane_of(argument)
            )
        return self._zeros(argument) if index else argument

    def _define(self, value: Value, planes: Planes) -> None:
        if value in self._differentiated:
            self._stack(planes, value)
        else:
            self._planes[value] = planes

    def _join(self, real: Value, imaginary: Value, out: Value) -> None:
        """The planes are new values, since a checkpoint that yields one takes over its name."""
        size = list(out.shape)
        real, imaginary = (
            self._add("aten.expand.default", {"self": each, "size": size}, _plane_of(out))
            for each in (real, imaginary)
        )
        self._define(out, (real, imaginary))

    def _split(self, node: Node) -> None:
        family = node.operator.family if node.operator else node.op
        if node.body is not None:
            body, _ = self.block(node.body)
            results = [self._planes.get(each, each) for each in node.args["results"]]
            self._nodes.append(replace(node, args={"results": items_of(Value, results)}, body=body))
        elif node.branches:
            self._split_cond(node)
        elif not node.backward and not any(map(_is_complex, [*node.out, *items_of(Value, node.args)])):
            self._nodes.append(node)
        elif family in OF_PLANES:
            self._exchange(family, node.args, node.value)
        elif family == "view_scatter" and node.args["view"][0]["op"].operator.family in OF_PLANES:
            self._put_back(node.args["view"][0]["op"].operator.family, node)
        elif family in _CONVERSIONS and node.value.dtype == torch.bool:
            real, imaginary = (self._plane(index, node.args["self"]) for index in (0, 1))
            self._add("aten.logical_or.default", {"self": real, "other": imaginary}, node.value)
        elif node.operator or family in ("constant", "view_scatter") or self._keeps_planes(node):
            assert not node.operator or family in PLANEWISE, node.op
            self._for_each_plane(node, family)
        else:
            args = map_items(Value, self._pairs, node.args)
            backward = node.backward and self._split_backward(node.backward)
            self._nodes.append(replace(node, args=args, backward=backward))

    def _keeps_planes(self, node: Node) -> bool:
        return node.op in ("stop_gradient", "variable") and node.args["value"] in self._planes

    def _split_cond(self, node: Node) -> None:
        args, branches = dict(node.args), []
        for name, branch in zip(("if_true", "if_false"), node.branches, strict=True):
            nodes, args[name] = self.block(branch.nodes, args[name])
            branches.append(replace(branch, nodes=nodes))
        self._nodes.append(replace(node, args=args, branches=tuple(branches)))

    def _split_backward(self, region: Region) -> Region:
        nodes, gradients = self.block(region.nodes, region.gradients)
        return replace(region, nodes=nodes, gradients=gradients)

    def _exchange(self, family: str, args: Arguments, out: Value) -> None:
        if family == "complex":
            self._join(args["real"], args["imag"], out)
        elif family == "_conj":
            negated = self._add("aten.neg.default", {"self": self._plane(1, args["self"])}, _plane_of(out))
            self._join(self._plane(0, args["self"]), negated, out)
        elif family in ("real", "imag"):
            self._add("aten.alias.default", {"self": self._plane(int(family == "imag"), args["self"])}, out)
        else:
            self._add("aten.alias.default", {"self": self._pairs(args["self"])}, out)

    def _put_back(self, family: str, node: Node) -> None:
        base, value = node.args["base"], node.args["value"]
        if family == "real":
            self._join(value, self._plane(1, base), node.value)
        elif family == "imag":
            self._join(self._plane(0, base), value, node.value)
        else:  # each of the others has its inverse among them
            self._exchange(family, {"self": value}, node.value)

    def _for_each_plane(self, node: Node, family: str) -> None:
        def add(index: int, out_for: Callable[[Value], Value]) -> list[Value | None]:
            args = {
                name: self._plane(index, each) if name in ELEMENTS else each
                for name, each in node.args.items()
            }
            out = [each and out_for(each) for each in node.out]
            args = map_items(torch.dtype, torch.dtype.to_real, args)
            self._nodes.append(replace(node, args=args, out=out))
            return out

        if not _is_complex(node.out[0]):
            add(0, lambda each: each)
            return
        real = add(0, _plane_of)
        imaginary = [self._zeros(_plane_of(node.value))] if family in _REAL_VALUED else add(1, _plane_of)
        for value, *planes in zip(node.out, real, imaginary, strict=True):
            if value is not None:
                self._define(value, (planes[0], planes[1]))


def split_into_planes(nodes: list[Node], differentiated: set[Value]) -> list[Node]:
    """The complex values that are left stand for their pairs."""
    return _Splitter(differentiated).block(nodes)[0]
