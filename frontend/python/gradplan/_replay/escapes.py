"""Finds the proxies that Python still holds."""

import sys
import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from .tree import Node

_attributes_of = attrgetter("__dict__")


def _references_of_our_own() -> int:
    """The call's list holds each proxy, and so does its node or the call's `held`."""
    tensors: list[Any] = [object()]
    _held = list(tensors)
    return max(map(sys.getrefcount, [tensors[0]]))


_OURS = _references_of_our_own()


class Census:
    """For the calls that have come to one node."""

    def __init__(self, end: Node) -> None:
        self._owners = {node.first_made + i: node for node in end.path() for i in range(len(node.made))}
        self._positions = list(self._owners)
        self._beneath = [each for each, node in reversed(self._owners.items()) if node.is_beneath]

    def escaped(self, tensors: list[Any], held: list[Any]) -> list[int]:
        """Their positions. Nodes give up those, and any other that Python has left its mark on."""
        if self._beneath:
            self._drop_native_graphs(tensors, held)
        proxies = [tensors[each] for each in self._positions]
        counts = list(map(sys.getrefcount, proxies))
        if any(map(_attributes_of, proxies)) or any(map(weakref.getweakrefcount, proxies)):
            counts = self._clear_marks(proxies, held)
        if max(counts, default=0) <= _OURS:
            return []
        found = [each for each, count in zip(self._positions, counts, strict=True) if count > _OURS]
        for position in found:
            self._owners[position].give_up_proxies(held)
        return found

    def _clear_marks(self, proxies: Sequence[Any], held: list[Any]) -> list[int]:
        """An attribute of a proxy that nobody holds keeps no other alive."""
        marked = [i for i in range(len(proxies)) if vars(proxies[i]) or weakref.getweakrefcount(proxies[i])]
        for index in marked:
            self._owners[self._positions[index]].give_up_proxies(held)
        for index in reversed(marked):
            if sys.getrefcount(proxies[index]) <= _OURS:
                vars(proxies[index]).clear()
        return list(map(sys.getrefcount, proxies))

    def _drop_native_graphs(self, tensors: list[Any], held: list[Any]) -> None:
        """Beneath the torch functions PyTorch's autograd has run too, and its nodes hold what they saved."""
        places = {id(each): index for index, each in enumerate(held)}
        for position in self._beneath:
            if sys.getrefcount(tensors[position]) < _OURS and id(tensors[position]) in places:
                index = places.pop(id(tensors[position]))
                tensors[position] = held[index] = _Gone()


class _Gone:
    pass
