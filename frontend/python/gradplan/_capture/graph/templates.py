"""Records a computation again on other values, without running the code that made it."""

from collections.abc import Sequence

from ..base.trees import items_of, map_items
from .evaluating import nodes_behind
from .nodes import DATA, Graph, Node, Shape, Value


def _is_shared(node: Node) -> bool:
    """Whether every copy can use it as it is: it is there from the start, or is arithmetic on settings."""
    outs = [each for each in node.out if each is not None]
    return all(each.serial == 0 or (each.depends_on != DATA and not each.shape) for each in outs)


class Template:
    """The nodes that lead from some placeholders to some results."""

    def __init__(self, placeholders: Sequence[Value], results: Sequence[Value]) -> None:
        self._placeholders, self._results = placeholders, results
        self._nodes = [
            (node, [name for name, argument in node.args.items() if items_of(Value, argument)])
            for node in nodes_behind(*results)
            if not _is_shared(node)
        ]

    def apply(self, graph: Graph, operands: Sequence[Value], shapes: dict[Shape, Shape]) -> list[Value]:
        """Gives the results for these operands. Elementwise nodes may trade their shape for another."""
        values = dict(zip(self._placeholders, operands, strict=True))

        def copied(value: Value) -> Value:
            return values.get(value, value)

        for node, operand_names in self._nodes:
            args = node.args.copy()
            for name in operand_names:
                args[name] = map_items(Value, copied, args[name])
            for old, new in zip(node.out, graph.add_like(node, args, shapes).out, strict=True):
                if old is not None and new is not None:
                    values[old] = new
        return list(map(copied, self._results))
