"""`torch.compile(backend="gradplan")`, which finds this by an entry point."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from ._jit import Jitted
from ._options import Keywords

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _called_from(file: str, line: int, target: Any) -> Callable[..., Any]:
    """The target is a function, or the name of a method."""
    function = partial(_call_method, target) if isinstance(target, str) else target

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=max(0, line - 1))
    return call


def _call_from_own_lines(graph: GraphModule) -> None:
    """So that errors and reports name the user's lines, and not those of the graph's generated code."""
    for node in graph.graph.nodes:
        if node.op in ("call_function", "call_method") and (frames := _FRAME.findall(node.stack_trace or "")):
            file, line = frames[-1]
            node.op, node.target = "call_function", _called_from(file, int(line), node.target)
    graph.recompile()


def compile_graph(
    graph: GraphModule, _: Sequence[Any], options: Keywords | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `jit`. Each `mode` is a choice among Inductor's ways, and means nothing here."""
    for each in graph.modules():
        if isinstance(each, GraphModule):
            _call_from_own_lines(each)
    return Jitted(graph.forward, options or {}, expects_backward=lambda: True)
