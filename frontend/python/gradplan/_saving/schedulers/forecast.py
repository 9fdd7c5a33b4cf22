"""Steps a copy of a scheduler, to see what it will do."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._capture.graph.optimizer_state import is_setting
from .finding import KEEP_NONE, refuse
from .stock import Key, Options


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """Shares other objects, since a function of the user's may lead to the whole model."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, LRScheduler):
        twin = copies[id(value)] = copy.copy(value)
        vars(twin).update(_copy_of(vars(value), copies))
        return twin
    if type(value) in (list, tuple):
        return type(value)(_copy_of(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copy_of(item, copies) for key, item in value.items()}
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _with_own_groups(optimizer: Optimizer) -> Optimizer:
    twin = object.__new__(type(optimizer))
    groups = [
        _copy_of(group | {"params": []}, {}) | {"params": group["params"]} for group in optimizer.param_groups
    ]
    vars(twin).update(vars(optimizer), param_groups=groups)
    return twin


def twin_of(scheduler: LRScheduler) -> LRScheduler:
    """It has an optimizer's groups to itself, and numbers in place of tensors."""
    twin: LRScheduler = _copy_of(scheduler, {id(scheduler.optimizer): _with_own_groups(scheduler.optimizer)})
    return twin


def _require_same_switches(scheduler: LRScheduler, twin: LRScheduler) -> None:
    for before, after in zip(scheduler.optimizer.param_groups, twin.optimizer.param_groups, strict=True):
        for name, value in before.items():
            if isinstance(value, int) and not is_setting(name, value) and after.get(name) != value:
                refuse(f"{type(scheduler).__name__} changes {name}={value}, which is compiled in", KEEP_NONE)


def _settings_of(group: dict[str, Any]) -> Iterator[Key]:
    """The options that are hyperparameters of a plan."""
    for name, value in group.items():
        if name != "params" and type(value) in (tuple, list):
            yield from ((name, index) for index, item in enumerate(value) if is_setting(name, item))
        elif is_setting(name, value):
            yield name, None


def forecast(scheduler: LRScheduler, advances: int) -> list[Options]:
    """For each group, its options now and after each advance. They end early if the scheduler does."""
    twin = twin_of(scheduler)
    optimizer = twin.optimizer
    columns: list[dict[Key, list[float]]] = [
        {key: [] for key in _settings_of(group)} for group in optimizer.param_groups
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of steps that the optimizer has not taken
        for done in range(advances + 1):
            for group, column in zip(optimizer.param_groups, columns, strict=True):
                for (name, index), values in column.items():
                    values.append(group[name] if index is None else group[name][index])
            try:
                twin.step()
            except (ArithmeticError, LookupError, ValueError):
                break
            except Exception as error:
                problem = f"advance {done + 1} of {type(scheduler).__name__}.step() raises {error!r}"
                refuse(problem, KEEP_NONE)
    _require_same_switches(scheduler, twin)
    return [
        {key: torch.tensor(values, dtype=torch.float64, device="cpu") for key, values in column.items()}
        for column in columns
    ]
