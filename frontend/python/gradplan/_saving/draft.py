"""An entry on its way into a saved plan, which must also do what Python does around each call."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .._capture.graph.trace import StateSlot
from .._native import Settings
from .entry import SavedEntry

Json = dict[str, Any]


def map_values(part: Any, change: Callable[[Json], Any]) -> Any:
    """A part of a trace, with each reference to a value and each definition of one changed."""
    if isinstance(part, list):
        return [map_values(item, change) for item in part]
    if not isinstance(part, dict):
        return part
    if isinstance(part.get("v"), int):
        return change(part)
    return {key: map_values(item, change) for key, item in part.items()}


class Draft:
    """What is added runs before the captured operators."""

    def __init__(self, saved: SavedEntry, settings: Settings, modules: Mapping[str, nn.Module]) -> None:
        self.saved, self.settings, self.state = saved, settings, saved.state()
        self.names: dict[int, list[str]] = {}
        """By the id of each tensor of the modules. A tied one has several."""
        for prefix, module in modules.items():
            for named in (module.named_parameters, module.named_buffers):
                for name, tensor in named(prefix, remove_duplicate=False):
                    self.names.setdefault(id(tensor), []).append(name)
        entry = saved.trace.entry("")
        self._files = list(entry["files"])
        self._inputs = {node["args"]["name"]: node for node in entry["nodes"] if node["op"] == "input"}
        self._rest = [node for node in entry["nodes"] if node["op"] != "input"]
        self._added: list[Json] = []
        self._numbers = itertools.count(-1, -1)  # the capture's count upward

    def entry(self, name: str) -> Json:
        """One element of the trace's "entries"."""
        nodes = [*self._inputs.values(), *self._added, *self._rest]
        return self.saved.trace.entry(name) | {"files": self._files, "nodes": nodes}

    def slot_of(self, tensor: Tensor) -> StateSlot | None:
        return next((slot for slot, each in self.state.items() if each is tensor), None)

    def read(self, slot: StateSlot, tensor: Tensor) -> Json:
        """Adds the state, if it is new."""
        self.state[slot] = tensor
        declaration = slot.to_json()
        value = {"v": next(self._numbers)}
        out = value | {key: declaration[key] for key in ("dtype", "shape")}
        self._added.append({"op": "read", "args": {"state": slot.name}, "out": [out]})
        return value

    def write(self, slot: StateSlot, value: Json) -> None:
        self._added.append({"op": "write", "args": {"state": slot.name, "value": value}, "out": []})

    def substitute(self, slot: StateSlot, value: Json) -> None:
        """The captured operators get this float in place of the state that they read."""
        for index, node in enumerate(self._rest):
            if node["op"] == "read" and node["args"]["state"] == slot.name:
                self._rest[index] = node | {"op": "stop_gradient", "args": {"value": value}}

    def inline(self, entry: Json, arguments: Mapping[str, Json] | None = None) -> dict[str, Json]:
        """Adds the operators of another entry, and gives its outputs. By default it shares our inputs."""
        given = (
            {name: node["out"][0] for name, node in self._inputs.items()} if arguments is None else arguments
        )
        numbers: dict[int, int] = {}
        outputs = {}

        def renumbered(value: Json) -> Json:
            if value["v"] not in numbers:
                numbers[value["v"]] = next(self._numbers)
            return value | {"v": numbers[value["v"]]}

        for node in entry["nodes"]:
            if node["op"] == "input":
                numbers[node["out"][0]["v"]] = given[node["args"]["name"]]["v"]
            elif node["op"] == "output":
                outputs[node["args"]["name"]] = renumbered(node["args"]["value"])
            else:
                file, line = node["loc"]
                self._added.append(map_values(node, renumbered) | {"loc": [len(self._files) + file, line]})
        self._files += entry["files"]
        return outputs
