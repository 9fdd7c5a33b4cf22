"""The recorded operators and the values between them."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..base.internals import Overload
from ..base.locations import Location, here, module_here, refuse
from ..base.operators import Arguments, Operator, operator_for
from ..base.trees import items_of, map_items

DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "bool",
}
DTYPES = dict.fromkeys((*DTYPE_NAMES, torch.complex64, torch.complex128))

# What a value depends on: constants alone; also float arguments or hyperparameters; or tensors.
CONSTANTS, SETTINGS, DATA = range(3)

Shape = tuple[int, ...]
Type = tuple[torch.dtype, Shape]


def type_of(tensor: Tensor) -> Type:
    return tensor.dtype, tuple(tensor.shape)


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether it can have a gradient."""
    return dtype.is_floating_point or dtype.is_complex


def declaration_of(dtype: torch.dtype, shape: Shape) -> dict[str, Any]:
    """The type in a trace, where a complex number is a pair of real ones."""
    if dtype.is_complex:
        return {"dtype": DTYPE_NAMES[dtype.to_real()], "shape": [*shape, 2]}
    return {"dtype": DTYPE_NAMES[dtype], "shape": list(shape)}


def require_supported(dtype: torch.dtype, what: str) -> None:
    if dtype not in DTYPES:
        names = ", ".join(str(each).removeprefix("torch.") for each in DTYPES)
        refuse("dtype", f"{what} has the dtype {dtype}, which is not supported", f"Use one of {names}")


@dataclass(eq=False, slots=True, repr=False)
class Value:
    dtype: torch.dtype
    shape: Shape
    serial: int  # 0 for what is there before any operator
    region: "Region | None"
    node: "Node | None"  # None for a region's argument, and for a placeholder
    depends_on: int
    active: bool  # whether a gradient could flow into it

    @property
    def type(self) -> Type:
        return self.dtype, self.shape


@dataclass(eq=False, slots=True, repr=False)
class Node:
    op: str
    args: Arguments
    location: Location
    operator: Operator | None = None  # None for a structural node
    out: list[Value | None] = field(default_factory=list)
    body: "list[Node] | None" = None  # of a checkpoint
    backward: "Region | None" = None  # of a custom_vjp
    branches: "tuple[Region, ...]" = ()  # of a cond
    module: str = field(default_factory=module_here)

    @property
    def value(self) -> Value:
        assert self.out[0] is not None
        return self.out[0]


@dataclass(eq=False, repr=False)
class Region:
    """A branch of a cond, or a custom backward. Its values cannot be used outside it.

    A backward is recorded whenever a backward pass reaches it, but belongs at its forward. A later pass
    reuses the nodes that it has in common with an earlier one.
    """

    outer: "Region | None"
    horizon: int  # it cannot use outer values from this serial on
    results: dict[Value, Value]  # what stands for each result of the custom_vjp
    cotangents: list[Value]
    gradients: list[Value | None]
    nodes: list[Node] = field(default_factory=list)
    recorded: dict[Hashable, Node] = field(default_factory=dict)
    repeats: Counter[Hashable] = field(default_factory=Counter)
    is_branch: bool = False
    on_escape: Callable[[], None] | None = None

    def refuse_escape(self, where: str | None = None) -> NoReturn:
        """One of its values is used outside it."""
        if self.on_escape is not None:
            self.on_escape()
        place, advice = (
            ("a branch of torch.cond", "Return it from both branches")
            if self.is_branch
            else ("a custom backward", "Keep none there, or use gradplan.jit")
        )
        refuse("side_effect", f"this uses a tensor that {place} left behind", advice, where)


_OWN_KEYS = frozenset((int, str, type(None), torch.dtype, Value))


def frozen(argument: Any) -> Hashable:
    """A key that tells arguments apart as the trace does: 1 from 1.0, and 0.0 from -0.0."""
    if isinstance(argument, (list, tuple, dict)):
        items = argument.values() if isinstance(argument, dict) else argument
        return tuple([item if type(item) in _OWN_KEYS else frozen(item) for item in items])
    if isinstance(argument, (float, bool, complex)):
        return repr(argument)
    if isinstance(argument, Tensor):
        return (*type_of(argument), repr(argument.tolist()))
    key: Hashable = argument
    return key


class Graph:
    def __init__(self) -> None:
        self.prologue: list[Node] = []
        self.nodes: list[Node] = []
        self.region: Region | None = None
        self._block = self.nodes
        self._serials = itertools.count(1)

    def next_serial(self) -> int:
        return next(self._serials)

    def add_source(self, op: str, args: Arguments, kind: Type, depends_on: int, active: bool) -> Value:
        """An `input` or a `read`."""
        node = Node(op, args, here())
        node.out.append(Value(*kind, 0, None, node, depends_on, active))
        self.prologue.append(node)
        return node.value

    def add(self, op: str | Operator, args: Arguments, types: Sequence[Type | None]) -> Node:
        name, operator = (op, None) if isinstance(op, str) else (op.name, op)
        region = self.region
        if region is not None:
            args = map_items(Value, self.localize, args)
            call = (name, frozen(args), tuple(types))
            key = (call, region.repeats[call])
            region.repeats[call] += 1
            if key in region.recorded:
                return region.recorded[key]

        operands = items_of(Value, args)
        depends_on = max([each.depends_on for each in operands], default=CONSTANTS)
        if name in ("grad", "custom_vjp") or "replicas" in args or (operator and operator.is_random):
            depends_on = DATA
        active = name == "variable" or (name != "stop_gradient" and any(each.active for each in operands))
        node = Node(name, args, here(), operator)
        serial = self.next_serial()
        for kind in types:
            if kind is None:
                node.out.append(None)
                continue
            require_supported(kind[0], f"the result of {name}")
            flows = active and is_inexact(kind[0])
            node.out.append(Value(*kind, serial, region, node, depends_on, flows))
        self._block.append(node)
        if region is not None:
            region.recorded[key] = node
        return node

    def add_like(self, node: Node, args: Arguments, shapes: dict[Shape, Shape]) -> Node:
        """For operands like those of `node`, outside any region. Its results trade the given shapes."""
        copy, serial = Node(node.op, args, node.location, node.operator), self.next_serial()
        copy.out = [
            old
            and Value(
                old.dtype, shapes.get(old.shape, old.shape), serial, None, copy, old.depends_on, old.active
            )
            for old in node.out
        ]
        self._block.append(copy)
        return copy

    def placeholder(self, kind: Type, active: bool = False) -> Value:
        """Data of which nothing is known. What is computed from it can only serve as a template."""
        return Value(*kind, self.next_serial(), None, None, DATA, active)

    def apply(self, overload: Overload, kind: Type, *args: Any) -> Value:
        operator = operator_for(overload)
        arguments = operator.bind(args, {}) | dict.fromkeys(operator.placement)
        return self.add(operator, arguments, [kind]).value

    def constant(self, values: Tensor | float, kind: Type) -> Value:
        return self.add("constant", {"values": values}, [kind]).value

    def convert(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self.apply(torch.ops.aten.to.dtype, (dtype, value.shape), value, dtype)

    def as_flag(self, value: Value) -> Value:
        """A scalar boolean, of a value with one element."""
        flag = self.convert(value, torch.bool)
        return self.apply(torch.ops.aten.reshape.default, (torch.bool, ()), flag, []) if flag.shape else flag

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return self.apply(torch.ops.aten.where.self, if_true.type, condition, if_true, if_false)

    def require(self, holds: Value, message: str, shown: Value | None = None) -> None:
        """The call raises DataError and changes nothing, unless the booleans `holds` are all true.

        `shown` has their shape. The message's last "{}" becomes its element at the first that is false.
        """
        self.add("require", {"holds": holds, "message": message, "shown": shown}, [])

    def stop_gradient(self, value: Value) -> Value:
        return self.add("stop_gradient", {"value": value}, [value.type]).value if value.active else value

    def is_outermost(self) -> bool:
        """Whether the next node is in no checkpoint and no region."""
        return self._block is self.nodes

    def is_within(self, region: Region | None) -> bool:
        current = self.region
        while current is not None and current is not region:
            current = current.outer
        return current is region

    def sees(self, value: Value) -> bool:
        """Whether the next node may use the value."""
        region = self.region
        while value.region is not region:
            if region is None or (value.serial >= region.horizon and value not in region.results):
                return False
            region = region.outer
        return True

    def localize(self, value: Value) -> Value:
        """What stands for the value in the region that is being recorded."""
        if not self.sees(value):
            if value.region is not None and not self.is_within(value.region):
                value.region.refuse_escape()
            refuse(
                "autograd",
                "a custom backward uses a tensor that was made or changed after its forward",
                "Pass the tensor to the forward, and keep it with ctx.save_for_backward",
            )
        region = self.region
        while region is not None and value not in region.results:
            region = region.outer
        return value if region is None else region.results[value]

    def add_backward(self, node: Node) -> Region:
        """Gives a custom_vjp its region, which at first yields no gradient."""
        if node.backward is None:
            outs = [each for each in node.out if each is not None]
            region = node.backward = Region(self.region, outs[0].serial, {}, [], [])
            for out in outs:
                region.results[out] = Value(*out.type, self.next_serial(), region, None, DATA, True)
                region.cotangents.append(Value(*out.type, self.next_serial(), region, None, DATA, True))
            region.gradients = [None] * len(node.args["inputs"])
        return node.backward

    def new_branch(self) -> Region:
        return Region(self.region, self.next_serial(), {}, [], [], is_branch=True)

    def add_cond(
        self, flag: Value, branches: tuple[Region, Region], if_true: list[Value], if_false: list[Value]
    ) -> list[Value]:
        node = self.add("cond", {"condition": flag}, [each.type for each in if_true])
        node.args |= {"if_true": if_true, "if_false": if_false}
        node.branches = branches
        results = [each for each in node.out if each is not None]
        for result, a, b in zip(results, if_true, if_false, strict=True):
            result.depends_on, result.active = DATA, a.active or b.active
        return results

    @contextmanager
    def within(self, region: Region) -> Iterator[None]:
        before = self.region, self._block
        self.region, self._block = region, region.nodes
        region.repeats.clear()
        try:
            yield
        finally:
            self.region, self._block = before

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        outer, self._block = self._block, []
        outer.append(Node("checkpoint", {}, here(), body=self._block))
        try:
            yield
        finally:
            self._block = outer
