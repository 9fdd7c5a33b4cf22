"""What a step is compiled from: a function, with the modules and optimizers that it is known to use."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ._capture.base.arguments import ArgumentNames

Modules = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


@dataclass(frozen=True)
class Program:
    function: Callable[..., Any]
    modules: Mapping[str, nn.Module]
    optimizers: Sequence[Optimizer] | Mapping[str, Optimizer]
    signature: Callable[[int, Mapping[str, Any]], inspect.Signature | None]
    """Names the inputs of a call with so many positional arguments and these keywords."""
    first_output: str | None = None

    def each_optimizer(self) -> Sequence[Optimizer]:
        return list(self.optimizers.values()) if isinstance(self.optimizers, Mapping) else self.optimizers

    def prefixed_optimizers(self) -> dict[str, Optimizer]:
        """By the prefix of their state's names. Several in a list are told apart by their positions."""
        named = self.optimizers
        if not isinstance(named, Mapping):
            named = {str(index) if len(named) > 1 else "": each for index, each in enumerate(named)}
        return {key and f"{key}.": each for key, each in named.items()}

    def roots(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """From where, besides the modules, a call can reach Python's state."""
        names = ArgumentNames(self.signature(len(args), kwargs))
        given = [(names[(key,)], each) for key, each in (*enumerate(args), *kwargs.items())]
        optimizers = [(f"{prefix}optimizer", each) for prefix, each in self.prefixed_optimizers().items()]
        return [("", self.function), *given, *optimizers]

    def tensors(self) -> Iterator[Tensor]:
        yield from self.parameters()
        for module in self.modules.values():
            yield from module.buffers()

    def parameters(self) -> Iterator[Tensor]:
        for module in self.modules.values():
            yield from module.parameters()
        for optimizer in self.each_optimizer():
            for group in optimizer.param_groups:
                yield from group["params"]


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """That of a module is its `forward`'s. Compiled functions may have none."""
    while isinstance(function, nn.DataParallel | nn.parallel.DistributedDataParallel):
        function = function.module
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:
        return None


def _check_each(items: Any, kind: type, keyword: str) -> None:
    named = items.items() if isinstance(items, Mapping) else (("", item) for item in items)
    for name, item in named:
        if not isinstance(name, str):
            raise TypeError(f"the keys of {keyword} must be text, not {name!r}")
        if not isinstance(item, kind):
            raise TypeError(f"{keyword} takes {kind.__name__} objects, not {type(item).__name__}")


def named_modules(modules: Modules | None) -> dict[str, nn.Module]:
    """One module keeps its own state names. Those of a list get their position in front."""
    if modules is None:
        return {}
    if not isinstance(modules, Mapping):
        listed = list(modules) if isinstance(modules, Sequence) else [modules]
        modules = {"": listed[0]} if len(listed) == 1 else {str(i): each for i, each in enumerate(listed)}
    _check_each(modules, nn.Module, "modules")
    return dict(modules)


def listed_optimizers(optimizers: Optimizers | None, keyword: str) -> list[Optimizer] | dict[str, Optimizer]:
    if optimizers is None:
        return []
    if not isinstance(optimizers, Mapping | Sequence):
        optimizers = [optimizers]
    _check_each(optimizers, Optimizer, keyword)
    return dict(optimizers) if isinstance(optimizers, Mapping) else list(optimizers)
