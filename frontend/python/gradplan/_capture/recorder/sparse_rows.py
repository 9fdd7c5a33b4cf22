"""Which rows a sparse gradient has.

In the graph an embedding's gradient is always dense, and the compiler finds that few of its rows are needed.
Eager's is sparse if nothing but lookups with `sparse=True` have added to it, and has the rows that they name.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..base.locations import refuse
from ..graph.nodes import Value
from .tensors import Tensors


class Lookup(NamedTuple):
    indices: Value
    padding: int | None  # a row that gets no gradient


Lookups = tuple[Lookup, ...]


def refuse_sparse(what: str) -> NoReturn:
    refuse(
        "dtype",
        f"a plan cannot {what} a sparse gradient",
        "Leave it to SparseAdam, Adagrad or SGD with no momentum, or ask for a dense one",
    )


def sparse_leaves(nodes: Iterable[Any], lookups: dict[Any, Lookup]) -> dict[int, Lookups]:
    """By the ids of their shadows, the leaves that only `lookups` reach, among a pass's autograd nodes."""
    users: dict[int, list[Any]] = defaultdict(list)
    for node in nodes:
        for following, _ in node.next_functions:
            if hasattr(following, "variable"):
                users[id(following.variable)].append(node)
    return {
        leaf: tuple(lookup for node, lookup in lookups.items() if node in own)
        for leaf, own in users.items()
        if all(node in lookups for node in own)
    }


def _terms(recorder: Tensors, lookups: Lookups) -> Sequence[tuple[Tensor, Tensor]]:
    """Each lookup's rows, and whether each counts."""
    tensors = [recorder.new_tensor(each.indices) for each in lookups]
    with recorder.interception.resume():
        flat = [each.reshape(-1) for each in tensors]
        return [
            (x, x != (-1 if each.padding is None else each.padding))
            for x, each in zip(flat, lookups, strict=True)
        ]


def touched_rows(recorder: Tensors, grad: Tensor, lookups: Lookups) -> Tensor:
    """A column that tells which rows the gradient has."""
    terms = _terms(recorder, lookups)
    with recorder.interception.resume(), torch.no_grad():
        counts = grad.new_zeros(len(grad), dtype=torch.float32)
        for rows, is_counted in terms:
            counts = counts.index_add(0, rows, is_counted.float())
        return counts.bool()[:, None]


def sparse_parts(recorder: Tensors, grad: Tensor, lookups: Lookups) -> tuple[Tensor, Tensor]:
    """The rows, with -1 for padding, and their values. Of a repeated row's, all but the last are zeros."""
    terms = _terms(recorder, lookups)
    with recorder.interception.resume(), torch.no_grad():
        rows, is_counted = (torch.cat(each) for each in zip(*terms, strict=True))
        rows, turns = rows.long(), torch.arange(1, len(rows) + 1, dtype=torch.int32, device=rows.device)
        last = turns.new_zeros(len(grad)).scatter_reduce(0, rows, turns * is_counted, "amax")
        values = torch.where((last.index_select(0, rows) == turns)[:, None], grad.index_select(0, rows), 0)
        return torch.where(is_counted, rows, -1), values
