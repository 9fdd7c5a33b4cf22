"""Runs a capture's plan in place on PyTorch's tensors."""

from array import array
from typing import Any

import torch
from torch import Tensor

from . import _cache
from ._arena import Arena
from ._caller import find_caller
from ._capture import Call, Captured
from ._errors import Error
from ._native import Plan, Runner, Settings

ENTRY = "train"

Layout = tuple[int, ...]  # axes in memory, from the outermost to the innermost


def _positions(slots: list[Any], names: list[str]) -> list[int]:
    position = {name: index for index, name in enumerate(names)}
    return [position[slot["name"]] for slot in slots]


def _require_cpu(tensor: Tensor, name: str) -> None:
    if not tensor.is_cpu:
        raise Error(f"{find_caller()}: '{name}' is on {tensor.device}, but the step is for the CPU")


def _dense_layout(tensor: Tensor) -> Layout | None:
    """None if the elements have gaps between them, or overlap."""
    layout = tuple(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))
    return layout if tensor.permute(layout).is_contiguous() else None


class Executable:
    """A capture with its plans. One thread at a time may use it.

    `plan` is for row-major state. State in another order, such as channels_last, gets a plan of its own.
    """

    def __init__(self, captured: Captured, settings: Settings) -> None:
        self.captured = captured
        self.is_claimed = False  # whether its arena knows all of its state
        self._settings = settings
        self._runners: dict[tuple[tuple[int, Layout], ...], Runner] = {}
        self._copies: dict[int, Tensor] = {}
        self.plan = self._compile(settings)
        report = self.plan.report()

        # A plan that draws random numbers has state of its own, which follows the capture's.
        names = [slot.name for slot in captured.state]
        known = set(names)
        own = [slot for slot in report["state"] if slot["name"] not in known]
        with torch.inference_mode(False):
            self._own_state = [torch.zeros((), dtype=torch.int64, device="cpu") for _ in own]
        self._seeds = [self._own_state[i] for i, slot in enumerate(own) if slot["role"] == "seed"]

        entry = report["entries"][ENTRY]
        self._state_order = _positions(report["state"], names + [slot["name"] for slot in own])
        self._input_order = _positions(entry["inputs"], [slot.name for slot in captured.inputs])
        self._output_order = _positions(entry["outputs"], [slot.name for slot in captured.outputs])

    def __call__(self, call: Call, arena: Arena) -> Any:
        """The capture must serve the call."""
        if self._settings.target != "cpu":
            raise Error(
                f"{find_caller()}: a step for cuda cannot be called from Python. Save it, and run the plan "
                "with gradplan-run"
            )
        captured = self.captured
        binding = captured.bind(call)
        inputs = [self._row_major_input(binding.inputs[index], index) for index in self._input_order]
        state = binding.state + self._own_state
        runner, copied = self._runner_for(state)
        if self._own_state:
            self._reseed()
        outputs = [torch.empty(slot.shape, dtype=slot.dtype, device="cpu") for slot in captured.outputs]

        addresses = array("Q", [arena.address(runner.arena_bytes)])
        addresses.extend([state[index].data_ptr() for index in self._state_order])
        addresses.extend([tensor.data_ptr() for tensor in inputs])
        addresses.extend([outputs[index].data_ptr() for index in self._output_order])
        try:
            runner.run(addresses, torch.get_num_threads())
        finally:
            # Ctrl-C lets the plan run to its end, and then the step's other effects must follow.
            if addresses[0] == 0:
                for index in copied:
                    if captured.state[index].written:
                        binding.state[index].data.copy_(state[index])
                result = captured.finish(binding, outputs)
        return result

    def _compile(self, settings: Settings) -> Plan:
        state = [slot.to_json() for slot in self.captured.state]
        return _cache.plan_for(state, [self.captured.entry(ENTRY)], settings)

    def _runner_for(self, state: list[Tensor]) -> tuple[Runner, list[int]]:
        """Puts copies in place of the tensors that no layout describes, and also says where."""
        layouts, copied = {}, []
        for index, tensor in enumerate(state):
            if tensor.is_contiguous() and tensor.is_cpu:
                continue
            _require_cpu(tensor, self.captured.state[index].name)
            if layout := _dense_layout(tensor):
                layouts[index] = layout
            else:
                state[index] = self._row_major_copy(tensor, index)
                copied.append(index)
        key = tuple(layouts.items())
        if (runner := self._runners.get(key)) is None:
            axes = tuple(axis for i in self._state_order for axis in layouts.get(i, range(state[i].ndim)))
            plan = self._compile(self._settings._replace(layouts=axes)) if layouts else self.plan
            runner = self._runners[key] = Runner(plan)
        return runner, copied

    def _row_major_input(self, tensor: Tensor, index: int) -> Tensor:
        if tensor.is_contiguous() and tensor.is_cpu and not tensor.is_neg():
            return tensor
        _require_cpu(tensor, self.captured.inputs[index].name)
        return tensor.detach().resolve_neg().contiguous()

    def _row_major_copy(self, tensor: Tensor, index: int) -> Tensor:
        """The copy keeps its address from call to call, which spares the runner a restart."""
        if index not in self._copies:
            with torch.inference_mode(False):
                self._copies[index] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return self._copies[index].copy_(tensor.detach())

    def _reseed(self) -> None:
        """A call's random numbers depend on PyTorch's generator alone, so its seed and state govern them."""
        for tensor in self._own_state:
            tensor.zero_()
        for seed in self._seeds:
            seed.random_()
