"""An optimizer's hyperparameters and state as the plan's state, from one call to the next."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import internals, trees
from .call import Call
from .graph import Type, type_of
from .sources import NumberCell

Kind = Type | type[int] | type[float]
Layout = dict[str, Kind]
"""What an optimizer keeps for one parameter: tensors of some type, and Python numbers."""

KERNEL_CHOICES = ("foreach", "fused", "capturable")
"""Options that choose among PyTorch's kernels, and mean nothing to a plan."""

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
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, trees.FLOATS) or (key == "lr" and isinstance(value, int))


class GroupsGuard:
    """The optimizer has the same parameters, and differs only in its hyperparameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._has_hooks = optimizer, internals.has_step_hooks(optimizer)
        self._groups = [(list(group["params"]), self._options(group)) for group in optimizer.param_groups]

    @staticmethod
    def _options(group: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in group.items() if key not in ("params", *KERNEL_CHOICES)}

    @staticmethod
    def _fits(key: str, old: Any, new: Any) -> bool:
        if isinstance(old, (tuple, list)):
            is_alike = isinstance(new, (tuple, list)) and len(old) == len(new)
            return is_alike and all(GroupsGuard._fits(key, a, b) for a, b in zip(old, new, strict=True))
        if is_setting(key, old):
            return is_setting("lr", new)
        return old is new or trees.is_same_plain(old, new)

    def __call__(self, call: Call) -> str | None:
        if internals.has_step_hooks(self._optimizer) != self._has_hooks:
            return "the optimizer's hooks"
        groups = self._optimizer.param_groups
        if len(groups) != len(self._groups):
            return "the optimizer's parameter groups"
        for group, (parameters, options) in zip(groups, self._groups, strict=True):
            if list(map(id, group["params"])) != list(map(id, parameters)):
                return "the optimizer's parameters"
            for key, old in options.items():
                if (new := group.get(key)) is not old and not self._fits(key, old, new):
                    return f"the optimizer's {key}"
        return None


class ParameterState:
    """What an optimizer keeps for one parameter. A call may find it all there or, if `may_be_new`, none."""

    def __init__(self, optimizer: Optimizer, parameter: Tensor, name: str, is_on_device: bool) -> None:
        self.optimizer, self.parameter, self.name = optimizer, parameter, name
        self.layout: Layout = {}
        self.may_be_new = False
        self.numbers: dict[str, NumberCell] = {}
        self._is_on_device = is_on_device

    def cell(self, key: str, dtype: torch.dtype) -> NumberCell:
        return cell_for(self.optimizer, (id(self.parameter), key), dtype)

    def is_started(self) -> bool:
        return bool(entries_of(self.optimizer.state.get(self.parameter)))

    def __call__(self, call: Call) -> str | None:
        state = self.optimizer.state.get(self.parameter) or {}
        if len(state) == len(self.layout):
            for key, kind in self.layout.items():
                value = state.get(key)
                if ((value.dtype, value.shape) if isinstance(value, Tensor) else kind_of(value)) != kind:
                    break
            else:
                return None
        found = {key: kind_of(value) for key, value in entries_of(state).items()}
        if found == self.layout or (not found and self.may_be_new):
            return None
        return f"what the optimizer keeps for {self.name}"

    def fetch(self, key: str, call: Call) -> Tensor:
        state = self.optimizer.state.get(self.parameter)
        value = state.get(key) if state else None
        if key in self.numbers:
            return self.numbers[key].fill(value or 0)
        return self._unborn(key) if value is None else value

    def peek(self, key: str, call: Call) -> Tensor | None:
        value = self.optimizer.state.get(self.parameter, {}).get(key)
        return value if isinstance(value, Tensor) else None

    def _unborn(self, key: str) -> Tensor:
        """Zeros that become the optimizer's once a call has updated them."""
        dtype, shape = dtype_for(self.layout[key])
        is_counter = not shape and (key == "step" or self.parameter.dim() > 0)
        device = torch.device("cpu") if is_counter and not self._is_on_device else self.parameter.device
        kept = kept_for(self.optimizer)
        tensor: Tensor | None = kept.get((id(self.parameter), key))
        if tensor is None or (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device):
            with torch.inference_mode(False):
                tensor = kept[id(self.parameter), key] = torch.zeros(shape, dtype=dtype, device=device)
        return tensor

    def commit(self) -> None:
        """After a call that updated the parameter."""
        state = self.optimizer.state[self.parameter]
        for key in self.layout:
            if key in self.numbers:
                state[key] = self.numbers[key].tensor.item()
            elif state.get(key) is None:
                state[key] = kept_for(self.optimizer).pop((id(self.parameter), key))
