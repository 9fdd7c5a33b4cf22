"""Joins steps and their current state into a plan file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .. import _cache, _gpu
from .._caller import find_caller
from .._capture.graph.trace import StateSlot
from .._errors import Error
from .._execution.shards import require_whole
from .._native import Plan, Settings, StrPath, options
from .checks import add_checks, binding_assumptions
from .draft import Draft
from .schedulers import Schedulers, keep_scheduler


class Joined(NamedTuple):
    plan: Plan
    tensors: dict[str, Tensor]
    aliases: dict[str, list[str]]

    def pinned(self) -> "Joined":
        """For the GPU that has the tensors."""
        gpus = [each.get_device() for each in self.tensors.values() if each.is_cuda]
        if gpus:
            _gpu.release_cached_memory()
        return self._replace(plan=self.plan.pinned(min(gpus, default=0), _gpu.is_deterministic()))

    def write(self, path: StrPath) -> None:
        require_whole(self.tensors.values())
        names = [slot["name"] for slot in self.plan.report()["state"]]
        values = list(map(self._values_of, names))
        addresses = [0 if each is None else each.data_ptr() for each in values]
        self.plan.save(path, addresses, [self.aliases.get(name, []) for name in names])

    def _values_of(self, name: str) -> Tensor | None:
        """Row-major, and on the CPU. None for the plan's own state, such as its random seed."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.data_ptr() == 0:
            raise Error(f"{find_caller()}: cannot save '{name}', which has no values")
        return tensor.detach().cpu().contiguous()


def _settings(entries: Mapping[str, Draft]) -> Settings:
    each = [entry.settings for entry in entries.values()]
    if len({(settings["target"], settings["arch"]) for settings in each}) > 1:
        archs = ", ".join(f"'{name}' for {entry.settings['arch']}" for name, entry in entries.items())
        raise Error(f"{find_caller()}: a plan has one target and arch, but these steps differ: {archs}")
    if len({settings["replicas"] for settings in each} - {1}) > 1:
        counts = ", ".join(f"'{name}' for {entry.settings['replicas']}" for name, entry in entries.items())
        raise Error(f"{find_caller()}: a plan has one number of replicas, but these steps differ: {counts}")

    # The plan serves every step: it has the least budget, the strictest precision and the most of all else.
    joined = dict(each[0])
    for name, option in options().items():
        if given := [settings[name] for settings in each if name in settings]:
            joined[name] = min(given) if option.kind == "bytes" else max(given)
    products = [settings.get("precision", "f32") for settings in each]
    convolutions = [
        settings.get("convolution_precision", settings.get("precision", "f32")) for settings in each
    ]
    for name, asked in ("precision", products), ("convolution_precision", convolutions):
        joined[name] = min(asked, key=options()[name].choices.index)
    return joined


def _declarations(entries: Mapping[str, Draft]) -> dict[int, dict[str, Any]]:
    """One for each tensor, by its id.

    A tensor is named by the first entry that knows it as a parameter, or else by the first that uses it. If
    two tensors would share a name, each entry's name goes in front of all its tensors of that role.
    """
    owners: dict[int, tuple[str, StateSlot]] = {}
    for name, entry in entries.items():
        for slot, tensor in entry.state.items():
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


def complete(
    entries: Mapping[str, Draft],
    optimizers: Sequence[Optimizer],
    schedulers: Schedulers | None,
    max_steps: int | None,
) -> None:
    """Adds to the entries what Python does for a step: it checks the guards, and steps the schedulers."""
    assumptions = {entry: binding_assumptions(entry, optimizers) for entry in entries.values()}
    for entry in entries.values():
        add_checks(entry, assumptions[entry])
    for optimizer in optimizers:
        keep_scheduler(optimizer, assumptions, schedulers, max_steps)


def join(
    entries: Mapping[str, Draft], samples: Sequence[tuple[str, Draft]], sizes: Mapping[str, Any]
) -> Joined:
    """An entry that has `sizes` comes again among the `samples`."""
    declarations = _declarations(entries)
    tensors = {}
    aliases: dict[str, list[str]] = {}
    traces = []
    for name, entry in entries.items():
        names = {}
        for slot, tensor in entry.state.items():
            names[slot.name] = declarations[id(tensor)]["name"]
            tensors[names[slot.name]] = tensor
            if names[slot.name] in (slot.name, f"{name}.{slot.name}"):
                prefix = names[slot.name].removesuffix(slot.name)
                aliases.setdefault(
                    names[slot.name], [prefix + each for each in entry.names.get(id(tensor), [])]
                )
        traces.append(_renamed(entry.entry(name), names) | ({"sizes": sizes[name]} if name in sizes else {}))
        traces += [_renamed(each.entry(name), names) for owner, each in samples if owner == name]
    aliases = {name: [each for each in others if each not in tensors] for name, others in aliases.items()}
    plan = _cache.plan_for(list(declarations.values()), traces, _settings(entries))
    return Joined(plan, tensors, aliases)
