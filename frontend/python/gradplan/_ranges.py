"""The ranges of sizes that `dynamic_shapes` gives a step's inputs."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._capture.base.arguments import FlatArguments

Example = tuple[Sequence[Any], Mapping[str, Any]]

_MOST_SIZES, _LARGEST = 6, 1 << 48


class Range(NamedTuple):
    name: str
    least: int
    most: int


def _range_of(dim: Any) -> Range:
    try:
        found = Range(dim.__name__, max(1, int(dim.min)), int(min(dim.max, _LARGEST)))
    except AttributeError:
        raise TypeError(
            f"dynamic_shapes takes a torch.export.Dim or None for each axis, not {dim!r}"
        ) from None
    if hasattr(dim, "root"):
        raise TypeError(
            f"dynamic_shapes cannot take the derived size '{found.name}'. Give it a Dim of its own"
        )
    if not max(2, found.least) < found.most < _LARGEST:
        raise ValueError(f"the size '{found.name}' needs a max, above both its min and 2")
    return found


class Ranges:
    """`shapes` is as torch.export takes it: a tuple like the arguments, or a dict by their names."""

    def __init__(self, shapes: Any, example: Example, signature: inspect.Signature | None) -> None:
        args, kwargs = self._example = example
        self.ranges: list[Range] = []
        self._axes: dict[int, dict[int, int]] = {}  # by a tensor's id and an axis, the index of its range
        if isinstance(shapes, Mapping):
            named = {**dict(zip(signature.parameters if signature else (), args, strict=False)), **kwargs}
            self._add(named, shapes, "the arguments")
        else:
            self._add([*args, *kwargs.values()], shapes, "the arguments")
        if not 0 < len(self.ranges) <= _MOST_SIZES:
            raise ValueError(f"dynamic_shapes must name from 1 to {_MOST_SIZES} sizes")

    def _add(self, value: Any, shapes: Any, place: str) -> None:
        if shapes is None:
            return
        if not isinstance(shapes, (Mapping, tuple, list)):
            raise TypeError(f"dynamic_shapes needs a dict, a tuple or None for {place}, not {shapes!r}")
        for key, part in shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes):
            try:
                item = value.shape[key] if isinstance(value, Tensor) else value[key]
            except (LookupError, TypeError):
                raise ValueError(
                    f"dynamic_shapes names {key!r} of {place}, which the example lacks"
                ) from None
            if not isinstance(value, Tensor):
                self._add(item, part, f"{key!r}")
            elif part is not None:
                self._add_axis(value, key % value.dim(), _range_of(part))

    def _add_axis(self, tensor: Tensor, axis: int, found: Range) -> None:
        if any(each.name == found.name and each != found for each in self.ranges):
            raise ValueError(f"dynamic_shapes gives the size '{found.name}' two ranges")
        self.ranges += [] if found in self.ranges else [found]
        self._axes.setdefault(id(tensor), {})[axis] = self.ranges.index(found)

    @property
    def corners(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """An axis of 1 takes shortcuts in PyTorch, so the first has none."""
        return tuple(max(2, each.least) for each in self.ranges), tuple(each.most for each in self.ranges)

    def example_at(self, sizes: Sequence[int]) -> Example:
        """Its new tensors' memory is never touched."""
        arguments, resized = FlatArguments(*self._example), dict[int, Tensor]()
        for each in arguments.leaves:
            if axes := self._axes.get(id(each)):
                shape = [
                    sizes[axes[axis]] if axis in axes else length for axis, length in enumerate(each.shape)
                ]
                resized[id(each)] = each.detach().new_empty(shape).requires_grad_(each.requires_grad)
        return arguments.with_leaves([resized.get(id(each), each) for each in arguments.leaves])
