"""Makes sure that a saved plan, which repeats one call, is also right for the calls after it."""

from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from typing import Any

from .._caller import find_caller
from .._errors import CaptureError, Error
from .draft import map_values
from .entry import SavedEntry
from .leftovers import Leftover

_ONLY_SHAPE_MATTERS = ("aten.zeros_like.default", "aten.zero.default")


def _operations(saved: SavedEntry) -> list[Any]:
    return [(node["op"], node["args"]) for node in saved.trace.entry("")["nodes"]]


def _work_on_data(saved: SavedEntry, is_data: Container[str]) -> list[Any]:
    """Its writes, and the operations that depend on the named inputs and state, without their operands."""
    data: set[int] = set()
    work = []
    for node in saved.trace.entry("")["nodes"]:
        operands: list[dict[str, Any]] = []
        arguments = map_values(node["args"], operands.append)
        if node["op"] in ("input", "read"):
            uses_data = arguments["name" if node["op"] == "input" else "state"] in is_data
        else:
            uses_data = node["op"] == "write" or any(each["v"] in data for each in operands)
            work += [(node["op"], arguments)] * uses_data
        if uses_data:
            data.update(each["v"] for each in node["out"] + node["args"].get("results", []) if each)
    return work


def _only_reads_caches(first: SavedEntry, second: SavedEntry) -> bool:
    """Whether the second call finds constants, such as a mask, where the first computed them."""
    names = {slot.name for slot in (*first.trace.inputs, *first.trace.state)}
    return not second.leftovers and _work_on_data(first, names) == _work_on_data(second, names)


def _uses_gradients(first: SavedEntry, second: SavedEntry) -> bool:
    """Whether the second call does more with the gradients that it finds than to clear them."""
    nodes, known = second.trace.entry("")["nodes"], {slot.name for slot in first.trace.inputs}
    found = {n["out"][0]["v"] for n in nodes if n["op"] == "input" and n["args"]["name"] not in known}
    used: list[dict[str, Any]] = []
    map_values([node["args"] for node in nodes if node["op"] not in _ONLY_SHAPE_MATTERS], used.append)
    return any(each["v"] in found for each in used)


def _capture_after(leftovers: Sequence[Leftover], capture: Callable[[], SavedEntry]) -> SavedEntry | None:
    with ExitStack() as stack:
        for each in leftovers:
            stack.callback(each.put, each.get())
            each.put(each.example())
        try:
            return capture()
        except CaptureError:
            return None


def require_repeatable(first: SavedEntry, capture: Callable[[], SavedEntry]) -> None:
    """What the step leaves in Python only for others to see, such as its last loss, does no harm."""
    if first.splits_scaling:
        raise Error(
            f"{find_caller()}: the saved plan would have only a part of a GradScaler's work. Call both "
            "scaler.step() and scaler.update() in the step"
        )
    if leftovers := first.leftovers:
        lost = [each for each in leftovers if each.was_read]
        second = None if lost else _capture_after(leftovers, capture)
        are_constant = all(each.is_constant for each in leftovers)
        if second is None or not (
            _operations(first) == _operations(second) or (are_constant and _only_reads_caches(first, second))
        ):
            names = " or ".join(f"'{each.name}'" for each in (lost or leftovers)[:3])
            raise Error(
                f"{find_caller()}: the saved plan would not carry {names} from one step to the next. A plan "
                "carries a detached tensor that keeps its shape and has one name. If it starts as None, "
                "start it as such a tensor, or call the step once before saving"
            )
    if first.left_gradients:
        second = _capture_after(first.left_gradients, capture)
        if second is None or _uses_gradients(first, second):
            raise Error(
                f"{find_caller()}: the saved plan would not carry '{first.left_gradients[0].name}' from "
                "one step to the next, which adds to it. Clear the gradients in the step, or sum them in a "
                "buffer"
            )
