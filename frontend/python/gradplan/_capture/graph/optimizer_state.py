"""An optimizer's hyperparameters and state as the plan's state, from one call to the next."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..base import trees
from ..base.traits import Traits, traits_of
from .nodes import Type, type_of
from .sources import NumberCell

Kind = Type | type[int] | type[float]
Layout = dict[str, Kind]
"""What an optimizer keeps for one parameter: tensors of some type, and Python numbers."""

_kept: "WeakKeyDictionary[Optimizer, dict[Any, Any]]" = WeakKeyDictionary()
_steps: "WeakKeyDictionary[Optimizer, int]" = WeakKeyDictionary()


def steps_taken(optimizer: Optimizer) -> int:
    """The calls of compiled steps that have stepped it."""
    return _steps.get(optimizer, 0)


def count_step(optimizer: Optimizer) -> None:
    _steps[optimizer] = steps_taken(optimizer) + 1


def kept_for(optimizer: Optimizer) -> dict[Any, Any]:
    """The tensors that are ours, not the optimizer's. Every step over the optimizer shares them."""
    return _kept.setdefault(optimizer, {})


def cell_for(optimizer: Optimizer, key: Any, dtype: torch.dtype) -> NumberCell:
    kept = kept_for(optimizer)
    if (key, dtype) not in kept:
        kept[key, dtype] = NumberCell(dtype)
    cell: NumberCell = kept[key, dtype]
    return cell


def kind_of(value: Any) -> Kind | None:
    if isinstance(value, int):
        return int
    if isinstance(value, trees.FLOATS):
        return float
    return type_of(value) if isinstance(value, Tensor) else None


def dtype_for(kind: Kind) -> Type:
    return kind if isinstance(kind, tuple) else (torch.int64 if kind is int else torch.float64, ())


def entries_of(state: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (state or {}).items() if value is not None}


def fresh_value(optimizer: Optimizer, key: str) -> float:
    """Of PyTorch's optimizers only Adagrad makes its state when it is built, and not in its first step."""
    if isinstance(optimizer, torch.optim.Adagrad) and key == "sum":
        return float(optimizer.defaults["initial_accumulator_value"])
    return 0.0


def is_setting(key: str, value: Any) -> bool:
    """Ints and flags shape the update, so they select the plan instead."""
    if type(value) is float:
        return True
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, trees.FLOATS) or (key == "lr" and isinstance(value, int))


Place = tuple[int, str, int | None]
"""Of a hyperparameter: its group, its key, and its index in a tuple such as `betas`."""


def name_of_place(place: Place) -> str:
    group, key, index = place
    return ".".join(str(part) for part in (key, index, group or None) if part is not None)


def read_place(optimizer: Optimizer, place: Place) -> float:
    group, key, index = place
    value = optimizer.param_groups[group][key]
    return float(value if index is None else value[index])


def map_settings(
    number: int, group: Mapping[str, Any], change: Callable[[Place, Any], Any]
) -> dict[str, Any]:
    """A group's options, with each hyperparameter changed."""
    options = {}
    for key, value in group.items():
        if type(value) in (tuple, list) and key != "params":
            options[key] = type(value)(
                [change((number, key, i), x) if is_setting(key, x) else x for i, x in enumerate(value)]
            )
        elif key != "params":
            options[key] = change((number, key, None), value) if is_setting(key, value) else value
    return options


def unborn(optimizer: Optimizer, parameter: Tensor, key: str, traits: Traits) -> Tensor:
    """Zeros for state that the optimizer has yet to make. Every saved entry gets the same tensor."""
    kept = kept_for(optimizer)
    tensor: Tensor | None = kept.get((id(parameter), key))
    if tensor is None or traits_of(tensor) != traits:
        tensor = kept[id(parameter), key] = zeros_with(traits)
    return tensor


def zeros_with(traits: Traits) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty_strided(
            traits.shape, traits.strides, dtype=traits.dtype, device=traits.device
        ).zero_()
