"""Checks, before each call, that what a capture relied on still holds. A guard names what changed."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

import torch
from torch import Tensor, nn

from . import internals, trees
from .call import ArgumentNames, Call
from .gradients import Accumulator
from .sources import Fetch, Held
from .tf32 import Tf32
from .watcher import Watcher

Guard = Callable[[Call], str | None]

_TRAITS = {"shape": "shape", "dtype": "dtype", "device": "device", "requires_grad": "requires_grad flag"}
_traits_of = attrgetter(*_TRAITS, "layout")


def _changed_trait(before: Sequence[Any], now: Sequence[Any], name: str) -> str:
    changed = (word for word, a, b in zip(_TRAITS.values(), before, now, strict=False) if a != b)
    return f"the {next(changed, 'layout')} of {name}"


class ArgumentGuard:
    def __init__(self, example: Call, names: ArgumentNames, with_strides: bool) -> None:
        self._structure, self._names = example.structure, names
        paths = trees.leaf_paths(example.structure)
        self._tensors = [
            (index, _traits_of(leaf), leaf.stride() if with_strides else None, names[paths[index]])
            for index, leaf in enumerate(example.leaves)
            if isinstance(leaf, Tensor)
        ]

    def __call__(self, call: Call) -> str | None:
        if call.structure != self._structure:
            path = trees.first_difference(self._structure, call.structure)
            return f"the argument {self._names[path]}" if path else "the number or names of the arguments"
        for index, traits, strides, name in self._tensors:
            tensor = call.leaves[index]
            if _traits_of(tensor) != traits:
                return _changed_trait(traits, _traits_of(tensor), name)
            if type(tensor) is not Tensor and internals.computes_its_own_way(tensor):
                return f"the class of {name}"
            if strides is not None and tensor.stride() != strides:
                return f"the strides of {name}"
        return None


def _modes() -> tuple[Any, ...]:
    casts = [torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    return torch.is_grad_enabled(), torch.get_default_dtype(), casts, Tf32.now()


class ModeGuard:
    _NAMES = ("whether gradients are enabled", "the default dtype", "autocast", "the TF32 flags")

    def __init__(self) -> None:
        self._modes = _modes()

    def __call__(self, call: Call) -> str | None:
        if (now := _modes()) == self._modes:
            return None
        return next(name for name, a, b in zip(self._NAMES, self._modes, now, strict=True) if a != b)


class GradientGuard:
    """Tensors that get a gradient have no hooks. Those whose `.grad` is read have one, or none, as before."""

    def __init__(self, accumulators: Iterable[Accumulator]) -> None:
        self._reached: list[tuple[Fetch, str, bool]] = []
        self._read: list[tuple[Fetch, str, bool]] = []
        for each in accumulators:
            if each.outside is not None:
                source = each.outside.source
                if each.was_reached:
                    self._reached.append((source.fetch, source.name, each.outside.example.is_leaf))
                if each.found is not None:
                    self._read.append((source.fetch, source.name, each.found))

    def __call__(self, call: Call) -> str | None:
        for fetch, name, is_leaf in self._reached:
            if internals.has_hooks(tensor := fetch(call)) or tensor.is_leaf != is_leaf:
                return f"the hooks or history of {name}"
        for fetch, name, found in self._read:
            if (fetch(call).grad is not None) != found:
                return f"whether {name} has a gradient"
        return None


def _is_equal(old: Any, new: Any) -> bool:
    if old is new or trees.is_same_plain(old, new):
        return True
    if type(old) is not type(new) or not isinstance(old, (tuple, list, dict)) or len(old) != len(new):
        return False
    if isinstance(old, dict):
        return all(map(_is_equal, old.items(), new.items()))
    return all(map(_is_equal, old, new))


class StateGuard:
    """For the Python state that the code read, and the tensors in it. It is made once that is put back."""

    def __init__(self, watcher: Watcher) -> None:
        places = list(watcher.places.values())
        self._getters = [place.get for place in places]
        self._names = [place.name for place in places]
        self._views: list[Any] = []
        self._view_names: list[str] = []
        for snapshot in watcher.containers:
            views, names = snapshot.views()
            self._views += views
            self._names += names
            self._view_names += [snapshot.name or "the module"] * len(views)
        self._lengths = list(map(len, self._views))
        self._expected = self._values()
        self._arrays = watcher.arrays

        self._held = [held for held, _ in watcher.tensors.values()]
        self._tensor_names = [name for _, name in watcher.tensors.values()]
        self._traits = list(map(self._traits_of, self._held))
        self._mentions = Counter(map(id, self._flattened(self._expected)))

    @staticmethod
    def _flattened(values: Sequence[Any]) -> list[Any]:
        return [
            x for each in values for x in (StateGuard._flattened(each) if type(each) is tuple else [each])
        ]

    @staticmethod
    def _traits_of(held: Held) -> tuple[Any, ...]:
        """Of a tensor that no operator used, the code can have seen little."""
        tensor = held.tensor
        if nn.parameter.is_lazy(tensor):
            return ()
        return _traits_of(tensor) if held.is_used else (tensor.shape, tensor.dtype)

    def _values(self) -> list[Any]:
        return [*map(call, self._getters), *chain.from_iterable(self._views)]

    def __call__(self, call: Call) -> str | None:
        if (lengths := list(map(len, self._views))) != self._lengths:
            changed = zip(self._view_names, self._lengths, lengths, strict=True)
            return next(f"the contents or hooks of {name}" for name, a, b in changed if a != b)
        values = self._values()
        if not all(map(is_, values, self._expected)) and (change := self._compare(values)):
            return change
        for index, held in enumerate(self._held):
            tensor, traits = held.tensor, self._traits[index]
            if (_traits_of(tensor) if held.is_used else self._traits_of(held)) != traits:
                return _changed_trait(traits, self._traits_of(held), self._tensor_names[index])
        for array in self._arrays:
            if array.has_changed():
                return f"the contents of {array.name}"
        return None

    def _compare(self, values: list[Any]) -> str | None:
        for index, (old, new) in enumerate(zip(self._expected, values, strict=True)):
            if old is not new and not _is_equal(old, new):
                if not self._swap(old, new):
                    return f"the value of {self._names[index]}"
                self._expected[index] = new
        return None

    def _swap(self, old: Any, new: Any) -> bool:
        """Lets tensors stand in for others like them, unless that could change which are the same."""
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            pairs = [(a, b) for a, b in zip(old, new, strict=True) if not _is_equal(a, b)]
        else:
            pairs = [(old, new)]
        holders = {id(held.tensor): index for index, held in enumerate(self._held)}
        if len({id(b) for _, b in pairs}) < len(pairs):
            return False
        for a, b in pairs:
            if (
                type(b) is not Tensor
                or id(a) not in holders
                or id(b) in holders
                or self._mentions[id(a)] != 1
            ):
                return False
            if self._held[holders[id(a)]].is_used and (a.requires_grad or b.requires_grad):
                return False
        for a, b in pairs:
            self._held[holders[id(a)]].tensor = b
            self._mentions[id(b)] = self._mentions.pop(id(a))
        return True
