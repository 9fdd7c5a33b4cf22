"""Joins steps and their current state into a plan file."""

import gc
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from . import _cache
from ._caller import find_caller, warn
from ._capture import Captured, StateSlot
from ._errors import Error
from ._native import PRECISIONS, Plan, Settings, StrPath
from ._shards import require_whole


class Entry(NamedTuple):
    captured: Captured
    state: list[Tensor]  # in the order of captured.state
    settings: Settings


class Joined(NamedTuple):
    plan: Plan
    tensors: dict[str, Tensor]

    def write(self, path: StrPath) -> None:
        require_whole(self.tensors.values())
        values = [self._values_of(slot["name"]) for slot in self.plan.report()["state"]]
        self.plan.save(path, [0 if each is None else each.data_ptr() for each in values])

    def _values_of(self, name: str) -> Tensor | None:
        """Row-major, and on the CPU. None for the plan's own state, such as its random seed."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.data_ptr() == 0:
            raise Error(f"{find_caller()}: cannot save '{name}', which has no values")
        return tensor.detach().cpu().contiguous()


def _settings(entries: Mapping[str, Entry]) -> Settings:
    each = [entry.settings for entry in entries.values()]
    if len({(settings.target, settings.arch) for settings in each}) > 1:
        archs = ", ".join(f"'{name}' for {entry.settings.arch}" for name, entry in entries.items())
        raise Error(f"{find_caller()}: a plan has one target and arch, but these steps differ: {archs}")
    if len({settings.replicas for settings in each} - {1}) > 1:
        counts = ", ".join(f"'{name}' for {entry.settings.replicas}" for name, entry in entries.items())
        raise Error(f"{find_caller()}: a plan has one number of replicas, but these steps differ: {counts}")

    def strictest(kind: int) -> str:
        return min((settings.precision[kind] for settings in each), key=PRECISIONS.index)

    budgets = [settings.memory_budget for settings in each if settings.memory_budget is not None]
    return each[0]._replace(
        max_threads=max(settings.max_threads for settings in each),
        memory_budget=min(budgets, default=None),
        checks_finite=any(settings.checks_finite for settings in each),
        traces_nan=any(settings.traces_nan for settings in each),
        precision=(strictest(0), strictest(1)),
        replicas=max(settings.replicas for settings in each),
        shards_optimizer=any(settings.shards_optimizer for settings in each),
    )


def _declarations(entries: Mapping[str, Entry]) -> dict[int, dict[str, Any]]:
    """One for each tensor, by its id.

    A tensor is named by the first entry that knows it as a parameter, or else by the first that uses it. If
    two tensors would share a name, each entry's name goes in front of all its tensors of that role.
    """
    owners: dict[int, tuple[str, StateSlot]] = {}
    for name, entry in entries.items():
        for slot, tensor in zip(entry.captured.state, entry.state, strict=True):
            known = owners.get(id(tensor))
            if known is None or (slot.role == "parameter" and known[1].role != "parameter"):
                owners[id(tensor)] = (name, slot)
    uses = Counter(slot.name for _, slot in owners.values())
    clashing = {(name, slot.role) for name, slot in owners.values() if uses[slot.name] > 1}
    return {
        key: slot.to_json() | {"name": f"{name}.{slot.name}" if (name, slot.role) in clashing else slot.name}
        for key, (name, slot) in owners.items()
    }


def _renamed(part: Any, names: Mapping[str, str]) -> Any:
    """A part of a trace, with new names for the state that it reads and writes."""
    if isinstance(part, list):
        return [_renamed(item, names) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("op") in ("read", "write"):
        return part | {"args": part["args"] | {"state": names[part["args"]["state"]]}}
    return {key: _renamed(item, names) for key, item in part.items()}


def join(entries: Mapping[str, Entry]) -> Joined:
    declarations = _declarations(entries)
    tensors = {}
    traces = []
    for name, entry in entries.items():
        names = {}
        for slot, tensor in zip(entry.captured.state, entry.state, strict=True):
            names[slot.name] = declarations[id(tensor)]["name"]
            tensors[names[slot.name]] = tensor
        traces.append(_renamed(entry.captured.entry(name), names))
    return Joined(_cache.plan_for(list(declarations.values()), traces, _settings(entries)), tensors)


def _is_scheduled(optimizer: Optimizer) -> bool:
    """Most schedulers leave `initial_lr` in their optimizer. ReduceLROnPlateau leaves no mark at all."""
    if any("initial_lr" in group for group in optimizer.param_groups):
        return True
    schedulers = (each for each in gc.get_objects() if type(each) is ReduceLROnPlateau)
    return any(scheduler.optimizer is optimizer for scheduler in schedulers)


def warn_of_schedulers(optimizers: Iterable[Optimizer]) -> None:
    if any(map(_is_scheduled, optimizers)):
        warn(
            "Python schedulers are not saved: the plan keeps the current learning rate. "
            "gradplan-run --set lr=VALUE changes it"
        )
