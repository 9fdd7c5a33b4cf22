"""Gives a model and its optimizer the values of a state file, as late as their plan allows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._caller import find_caller
from .._errors import Error
from .._execution import shards
from .._native import StrPath
from .._program import Modules, Optimizers
from .files import Checkpoint, Stored
from .naming import State, has_ranks
from .saving import PYTHON_STATE

_MOST_NAMES = 3


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(f"'{each}'" for each in names[:_MOST_NAMES]) + more


def leave_meta(tensor: Tensor, device: torch.device) -> None:
    """It stays the same object, so an optimizer that has it already still does. Its values are undefined."""
    real = torch.empty_like(tensor, device=device, requires_grad=False)
    real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]


def _fill(tensor: Tensor, stored: Stored, waits: bool) -> None:
    if waits and tensor.numel() >= shards.MIN_ELEMENTS:
        shards.replace_memory(tensor, stored.read)
        return
    values = torch.empty(shards.count_of(tensor), dtype=tensor.dtype.to_real(), device="cpu")
    stored.read(0, values)
    with torch.no_grad():
        tensor.copy_(values.view(tensor.dtype).view(tensor.shape))


def _sources(state: State, file: Checkpoint, path: StrPath, strict: bool) -> list[tuple[Tensor, Stored]]:
    """Checks all that could fail, before anything changes."""
    found: dict[int, tuple[Tensor, Stored]] = {}
    for name, tensor in state.model.items():
        if (stored := file.tensors.get(name)) is None:
            continue
        if stored.shape != tensor.shape or stored.dtype.is_complex != tensor.is_complex():
            raise Error(
                f"{find_caller()}: '{name}' is {stored.dtype} {stored.shape} in '{path}', but {tensor.dtype} "
                f"{tuple(tensor.shape)} in the model"
            )
        found.setdefault(id(tensor), (tensor, stored))
    if missing := [name for name, x in state.model.items() if id(x) not in found and (strict or x.is_meta)]:
        raise Error(f"{find_caller()}: '{path}' lacks {_listed(missing)}")
    buffers = (each for prefix, module in state.modules.items() for each in module.named_buffers(prefix))
    if empty := [name for name, each in buffers if each.is_meta and id(each) not in found]:
        raise Error(
            f"{find_caller()}: no state file holds {_listed(empty)}, since it is not persistent, and on "
            "the meta device it has no values. Build its module again outside torch.device('meta')"
        )
    unused = [name for name in file.tensors if name not in state.model and "optimizer" not in name.split(".")]
    if strict and (unused := [name for name in unused if not name.startswith("gradplan.")]):
        raise Error(
            f"{find_caller()}: the model has no {_listed(unused)}, which '{path}' has. "
            "Pass strict=False to skip such"
        )
    return list(found.values())


def _restore_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    for group, saved in zip(optimizer.param_groups, groups, strict=True):
        for key, value in saved.items():
            if isinstance(group.get(key), Tensor):
                group[key].fill_(value)
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def _load_optimizer(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], entries: Mapping[str, Any]
) -> None:
    """The entries are by a parameter's name and a key. Tensors go where `load_state_dict` would put them."""
    groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    optimizer.state.clear()
    for name, value in entries.items():
        owner, _, key = name.rpartition(".")
        if (parameter := parameters.get(owner)) is None:
            continue
        if isinstance(stored := value, Stored):
            group = groups[id(parameter)]
            is_on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
            dtype = (
                parameter.dtype
                if key != "step" and stored.dtype.is_floating_point and parameter.is_floating_point()
                else stored.dtype
            )
            value = torch.empty(stored.shape, dtype=dtype, device="cpu" if is_on_host else parameter.device)
            if stored.shape == parameter.shape:
                value = (
                    value.as_strided(stored.shape, parameter.stride())
                    if not parameter.is_contiguous()
                    else value
                )
            _fill(value, stored, waits=has_ranks() or shards.held_by(parameter) is not None)
        optimizer.state[parameter][key] = value
    shards.guard_state_dict(optimizer)


def load_state(
    path: StrPath,
    model: Modules,
    optimizer: Optimizers | None = None,
    *,
    device: torch.device | str = "cpu",
    strict: bool = True,
) -> dict[str, str]:
    """Loads a model and its optimizer, reading only what this rank needs. Every rank must call it.

    A parameter that is on the meta device, is sharded or is in host memory gets its values when a compiled
    step first uses it. So does optimizer state, if there are several ranks or its parameter waits. Other
    tensors, and all of under 256 elements, are read at once. Values are converted to the model's dtypes.

    Args:
        path: A safetensors file, an index of several, or a model's folder. Every rank must be able to read
            it. It may have been written by any number of ranks.
        model: A module, or a list or dict of modules.
        optimizer: One or several. Each starts fresh if the file has no state for it.
        device: Where tensors on the meta device come to be. Each stays the same Python object.
        strict: Whether the file and the model must have the same names.

    Returns:
        The file's metadata.

    Raises:
        Error: If a shape or, with `strict`, a name differs, or if a buffer on the meta device is not
            persistent. Nothing has changed then.
    """
    state, file = State(model, optimizer), Checkpoint(Path(path))
    sources = _sources(state, file, path, strict)
    python = json.loads(file.metadata.pop(PYTHON_STATE, "{}"))
    groups, entries = python.get("groups", {}), file.tensors | python.get("entries", {})
    parameters = {prefix: state.parameters_of(each) for prefix, each in state.optimizers.items()}
    for prefix, each in state.optimizers.items():
        if len(groups.get(prefix, each.param_groups)) != len(each.param_groups):
            raise Error(
                f"{find_caller()}: '{path}' has another number of parameter groups than the optimizer"
            )
    with state.locked():
        for tensor, stored in sources:
            waits = isinstance(tensor, nn.Parameter) and (
                tensor.is_meta or shards.held_by(tensor) is not None
            )
            if tensor.is_meta:
                leave_meta(tensor, torch.device(device))
            _fill(tensor, stored, waits)
        for prefix, each in state.optimizers.items():
            start = f"{prefix}optimizer."
            own = {name.removeprefix(start): x for name, x in entries.items() if name.startswith(start)}
            _load_optimizer(each, parameters[prefix], own)
            if prefix in groups:
                _restore_groups(each, groups[prefix])
    for prefix, module in state.modules.items():
        for name, each in module.named_modules(prefix=prefix):
            if (key := f"{name}._extra_state".lstrip(".")) in python.get("extras", {}):
                each.set_extra_state(python["extras"][key])
    return file.metadata
