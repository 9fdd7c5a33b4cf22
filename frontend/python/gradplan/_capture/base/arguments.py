"""The arguments of a call, and their names."""

import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

from . import trees


class FlatArguments:
    """The arguments of one call, flattened. Its leaves are the tensors and the floats."""

    __slots__ = ("leaves", "structure")

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_whole: bool = True) -> None:
        self.leaves: list[Any] = []
        arguments, flatten = (*args, *kwargs.values()), trees.flatten if is_whole else trees.outline
        children = tuple([flatten(argument, self.leaves) for argument in arguments])
        self.structure = trees.Branch(dict, (*range(len(args)), *kwargs), children)

    def with_leaves(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        arguments = trees.unflatten(self.structure, iter(leaves)).items()
        positional = [value for key, value in arguments if isinstance(key, int)]
        return positional, {key: value for key, value in arguments if isinstance(key, str)}


class ArgumentNames:
    """Names a part of the arguments after the function's parameter: `batch.image`, `noises.0`."""

    def __init__(self, signature: inspect.Signature | None) -> None:
        parameters = list(signature.parameters.values()) if signature else []
        named = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self._positional = [each.name for each in parameters if each.kind in named]
        self._rest = next((p.name for p in parameters if p.kind is Parameter.VAR_POSITIONAL), "inputs")

    def __getitem__(self, path: tuple[Any, ...]) -> str:
        first, count = path[0], len(self._positional)
        if isinstance(first, int):
            first = self._positional[first] if first < count else f"{self._rest}.{first - count}"
        return ".".join(map(str, (first, *path[1:])))
