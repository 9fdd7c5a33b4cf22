"""What the shadows' autograd graph tells of a backward pass that eager code may make after the call."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..base import internals
from ..recorder.gradients import nodes_from
from ..recorder.tensors import Outside

_MOST_COPIED_BYTES = 4 << 20  # a later write to a larger tensor makes the backward pass raise


def unsaved_among(outside: Mapping[int, Outside], nodes: Sequence[Any]) -> set[int]:
    """The small ones that no node has saved, and that eager therefore lets change."""
    small = {
        position: each.record.shadow
        for position, each in outside.items()
        if not isinstance(each.tensor, nn.Parameter) and each.traits.span <= _MOST_COPIED_BYTES
        if not each.record.version
    }
    saved = {
        each for node in nodes_from(nodes if small else []) for each in internals.storages_saved_by(node)
    }
    return {position for position, shadow in small.items() if internals.storage_id(shadow) not in saved}


def parents_among(shadows: Mapping[int, Tensor]) -> dict[int, list[int]]:
    """Each comes after its own."""
    positions = {(each.grad_fn, each.output_nr): position for position, each in shadows.items()}
    nearest: dict[Any, frozenset[int]] = {None: frozenset()}
    waiting: list[Any] = [node for node, _ in positions]
    while waiting:
        edges = waiting[-1].next_functions
        if unknown := [each for each, _ in edges if each not in nearest]:
            waiting += unknown
            continue
        found = ({positions[edge]} if edge in positions else nearest[edge[0]] for edge in edges)
        nearest.setdefault(waiting.pop(), frozenset().union(*found))
    order = {node: index for index, node in enumerate(nearest)}
    edges = sorted(positions, key=lambda edge: order[edge[0]])
    return {positions[node, number]: sorted(nearest[node]) for node, number in edges if nearest[node]}
