"""What an operator's schema says about it."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch

from . import internals
from .internals import Overload

Arguments = dict[str, Any]
"""Every argument of an operator, under its name in the schema."""

_PLACEMENT_TYPES = ("Device", "Layout", "MemoryFormat", "Generator")
_FUNCTIONAL_NAMES = {"normal_": "normal_functional"}


class Operator:
    def __init__(self, overload: Overload) -> None:
        self.overload = overload
        self.name = str(overload)
        self.namespace, self.family, _ = self.name.split(".")
        self.parameters = internals.parameters_of(overload)
        self.written = [each.name for each in self.parameters if each.written]
        self.tensor_parameters = {each.name for each in self.parameters if "Tensor" in each.type}
        self.placement = {
            each.name
            for each in self.parameters
            if each.name == "pin_memory" or any(kind in each.type for kind in _PLACEMENT_TYPES)
        }
        self.results = internals.result_types_of(overload)
        self.returns_tensors = any("Tensor" in each for each in self.results)
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.changes_layout = torch.Tag.inplace_view in overload.tags
        self._defaults = {each.name: each.default for each in self.parameters}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        arguments = self._defaults.copy()
        arguments.update(zip(self._defaults, args, strict=False))
        arguments.update(kwargs)
        return arguments

    def unbind(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """Leaves out the keywords that have their defaults."""
        args, kwargs = [], {}
        for name, _, default, keyword_only, _ in self.parameters:
            value = arguments[name]
            if not keyword_only:
                args.append(value)
            elif (value is not None and value is not default) or name == "generator":  # which has none
                kwargs[name] = value
        return args, kwargs

    def run_on(self, device: str, arguments: Arguments) -> Any:
        if self.placement:
            places = {"device": torch.device(device), "pin_memory": None}
            arguments = arguments | {name: places[name] for name in self.placement & places.keys()}
        args, kwargs = self.unbind(arguments)
        return self.overload(*args, **kwargs)

    @cached_property
    def functional(self) -> "Operator | None":
        """For an in-place or `out=` overload, the one that returns what it would write."""
        family = _FUNCTIONAL_NAMES.get(self.family)
        if family is None and self.family.startswith("__i"):
            family = "__" + self.family.removeprefix("__i")
        family = family or self.family.removesuffix("_")
        packet = getattr(getattr(torch.ops, self.namespace), family, None)
        wanted = [each[:2] for each in self.parameters if not (each.written and each.keyword_only)]
        for name in packet.overloads() if packet else ():
            other = operator_for(getattr(packet, name))
            offered = [each[:2] for each in other.parameters]
            extra = [each for each in other.parameters if each[:2] not in wanted]
            fits = all(each in offered for each in wanted) and all(each.keyword_only for each in extra)
            if fits and not other.written and other.returns_tensors:
                return other
        return None


@cache
def operator_for(overload: Overload) -> Operator:
    return Operator(overload)
