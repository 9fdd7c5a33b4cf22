"""What the operators that made some integers say of their size."""

import math

from .nodes import Value

_MOVES = """
    alias clone contiguous expand flatten gather index index_select narrow permute reshape select slice
    squeeze t transpose unsqueeze view
"""
_SELECTIONS = ("topk", "sort", "max", "min", "kthvalue")  # they give values and positions


def bound_of(value: Value) -> float:
    """A number that all of its elements are below."""
    while (node := value.node) is not None and node.operator is not None:
        family, source = node.operator.family, node.args.get("self")
        if not isinstance(source, Value):
            break
        is_position = family in _SELECTIONS and len(node.out) == 2 and value is node.out[1]
        if is_position or family in ("argmax", "argmin", "argsort"):
            dim = node.args["dim"]
            return math.prod(source.shape) if dim is None or not source.shape else source.shape[dim]
        is_widened = family == "to" and value.dtype.itemsize >= 4 and not value.dtype.is_floating_point
        if not (family in _MOVES.split() or is_widened or family in ("topk", "sort")):
            break
        value = source
    return math.inf
