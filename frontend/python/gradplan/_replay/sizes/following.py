"""Finds, for one call, the family that has its entries."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..._capture.graph.sources import Bindings
from ..tree import Cause, Node
from .buckets import Buckets
from .families import Families
from .family import Fitting

_Found = TypeVar("_Found")


class Follower:
    def __init__(self, families: Families, root: Node) -> None:
        self._families, self._root = families, root
        self._fittings: dict[Buckets, Fitting] | None = None  # those that may still fit
        self.current: tuple[Buckets, Fitting] | None = None
        self.is_settled = False  # whether a family has left the call's sizes to a plan of their own

    def _candidates(self, node: Node, bindings: Bindings) -> Iterator[tuple[Buckets, Fitting]]:
        if self._fittings is None:
            self._fittings = {
                each: Fitting(each.family)
                for each in self._families.buckets
                if each.family.guess.path[0].parent is self._root
            }
        for buckets, fitting in list(self._fittings.items()):
            if fitting.reaches(node, bindings):
                yield buckets, fitting
            else:
                del self._fittings[buckets]

    def find(
        self, node: Node, bindings: Bindings, ask: Callable[[Buckets, Fitting], _Found | None]
    ) -> _Found | None:
        """The first answer of a family that has the entries up to that node. It becomes the current one."""
        for pair in self._candidates(node, bindings):
            if (found := ask(*pair)) is not None:
                self.follow(*pair, bindings)
                return found
        return None

    def follow(self, buckets: Buckets, fitting: Fitting, bindings: Bindings) -> None:
        self.current, bindings.sizes = (buckets, fitting), fitting.sizes

    def next(self, parent: Node, key: Any, bindings: Bindings) -> Node | None:
        if parent.is_loose and self.current is not None:
            fitting = self.current[1]
            fitting.note(parent)
            if (node := fitting.next(parent, key, bindings)) is not None:
                return node

        def ask(buckets: Buckets, fitting: Fitting) -> Node | None:
            node = fitting.next(parent, key, bindings)
            if node is not None and not parent.is_loose and buckets.has_settled(fitting.sizes.known):
                self.is_settled = True
                return None
            return node

        return self.find(parent, bindings, ask)

    def lacks(self, parent: Node, key: Any, bindings: Bindings) -> Cause | None:
        return self.find(parent, bindings, lambda _, fitting: fitting.lacks(parent, key))
