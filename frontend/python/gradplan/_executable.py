"""Runs a capture's plan in place on PyTorch's tensors."""

from array import array
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _cache, _shards
from ._arena import Arena
from ._caller import find_caller
from ._capture import Call, Captured, Slot
from ._capture.internals import has_memory
from ._errors import Error
from ._gpu_runner import GpuRunner
from ._native import Plan, ReplicaGroup, Runner, RunnerCall, Settings
from ._peers import Peers, seed_mask
from ._transport import Transport

ENTRY = "train"
_GPU_ALIGNMENT = 16  # kernels access state 128 bits at a time

Layout = tuple[int, ...]  # axes in memory, from the outermost to the innermost


def _positions(slots: list[Any], names: list[str]) -> list[int]:
    position = {name: index for index, name in enumerate(names)}
    return [position[slot["name"]] for slot in slots]


@lru_cache(maxsize=4096)
def _dense_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout | None:
    """None if the elements have gaps between them, or overlap."""
    layout = tuple(sorted(range(len(shape)), key=strides.__getitem__, reverse=True))
    elements = 1
    for axis in reversed(layout):
        if shape[axis] > 1 and strides[axis] != elements:
            return None
        elements *= shape[axis]
    return layout


def _layouts_of(state: Mapping[int, Tensor]) -> dict[int, Layout]:
    """Of the tensors that are dense, but not row-major."""
    return {
        index: layout
        for index, tensor in state.items()
        if not tensor.is_contiguous() and (layout := _dense_layout(tensor.shape, tensor.stride()))
    }


class _CpuRunner:
    """Has the methods of GpuRunner."""

    def __init__(self, plan: Plan, group: ReplicaGroup) -> None:
        self._runner = Runner(plan, group)

    def new_output(self, slot: Slot) -> Tensor:
        return torch.empty(slot.shape, dtype=slot.dtype, device="cpu")

    def draw_seed(self, seed: Tensor) -> None:
        seed.random_()

    def new_call(self, arena: Arena, tensors: int) -> RunnerCall:
        return RunnerCall(arena.address(self._runner.block_bytes), tensors, None, torch.get_num_threads())

    def run(self, call: RunnerCall) -> None:
        self._runner.run(call)

    def finish(self, state: list[Tensor]) -> None:
        pass


class Executable:
    """A capture with its plans: one for each layout of the state, such as channels_last, that it has met.

    One thread at a time may use it.
    """

    def __init__(self, captured: Captured, call: Call, settings: Settings) -> None:
        """Compiles for the layouts that the state has in this call."""
        self.captured = captured
        self.is_claimed = False  # whether its arena knows all of its state
        self.settings = {**settings, "replicas": captured.replicas.count}
        self._is_for_cuda = settings["target"] == "cuda"
        self._runners: dict[Hashable, _CpuRunner | GpuRunner] = {}
        self._copies: dict[int, Tensor] = {}
        self._plans: dict[Hashable, Plan] = {}
        layouts = _layouts_of(captured.existing_state(call))
        plan = self._compile(layouts)
        report = plan.report()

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
        self._has_collectives = entry["collectives"] > 0
        slots = zip(self._state_order, report["state"], strict=True)
        self._shard_lengths = {index: slot["shard"] for index, slot in slots if "shard" in slot}
        # A call passes a rank's part of sharded state, which has one axis and so no layout.
        self._plans[tuple(each for each in layouts.items() if each[0] not in self._shard_lengths)] = plan

    def __call__(self, call: Call, arena: Arena, peers: Peers) -> Any:
        """The capture must serve the call."""
        captured = self.captured
        binding = captured.bind(call)
        inputs = [self._row_major_input(binding.inputs[index], index) for index in self._input_order]
        state = binding.state + self._own_state
        transport = self._join(peers, state, inputs) if self._has_collectives else None
        layouts, copied = self._lay_out(state)
        ordered = [state[index] for index in self._state_order]
        runner = self._runner_for(layouts, ordered, inputs, transport)
        if self._own_state:
            self._reseed(runner)
        outputs = list(map(runner.new_output, captured.outputs))

        tensors = ordered + inputs + [outputs[index] for index in self._output_order]
        addresses = array("Q", list(map(Tensor.data_ptr, tensors)))  # from a list, it is sized only once
        native_call = runner.new_call(arena, addresses.buffer_info()[0])
        try:
            if transport is None:
                runner.run(native_call)
            else:
                with transport.serving():
                    runner.run(native_call)
        finally:
            # Ctrl-C lets the plan run to its end, and then the step's other effects must follow.
            if native_call.is_done:
                runner.finish(ordered)
                for index in copied:
                    if captured.state[index].written:
                        binding.state[index].data.copy_(state[index])
                result = captured.finish(binding, outputs)
        return result

    def report(self) -> dict[str, Any]:
        """Of the plan for row-major state, which is the one that is saved."""
        return self._plan_for({}).report()

    def _plan_for(self, layouts: dict[int, Layout]) -> Plan:
        key = tuple(layouts.items())
        if key not in self._plans:
            self._plans[key] = self._compile(layouts)
        return self._plans[key]

    def _compile(self, layouts: dict[int, Layout]) -> Plan:
        slots = self.captured.state
        named = {slots[index].name: layout for index, layout in layouts.items()}
        settings = self.settings | {"state_layouts": named} if named else self.settings
        return _cache.plan_for([slot.to_json() for slot in slots], [self.captured.entry(ENTRY)], settings)

    def _join(self, peers: Peers, state: list[Tensor], inputs: list[Tensor]) -> Transport:
        """Also puts this rank's parts in place of the tensors that are sharded."""
        transport = peers.transport(self.captured.replicas, state + inputs)
        peers.start_alike(transport, self.captured, state[: len(self.captured.state)])
        for index, length in self._shard_lengths.items():
            state[index] = _shards.part_of(state[index], length, transport)
        return transport

    def _lay_out(self, state: list[Tensor]) -> tuple[dict[int, Layout], list[int]]:
        """Puts copies in place of the tensors that a plan cannot use as they lie, and also says where."""
        layouts, copied = {}, []
        for index, tensor in enumerate(state):
            if not tensor.is_cpu and not (self._is_for_cuda and tensor.is_cuda):
                self._refuse_device(tensor, self.captured.state[index].name)
            if not has_memory(tensor):
                _shards.require_whole([tensor])
            is_aligned = tensor.is_cpu or tensor.data_ptr() % _GPU_ALIGNMENT == 0
            if is_aligned and tensor.is_contiguous():
                continue
            if is_aligned and (layout := _dense_layout(tensor.shape, tensor.stride())):
                layouts[index] = layout
            else:
                state[index] = self._row_major_copy(tensor, index)
                copied.append(index)
        return layouts, copied

    def _runner_for(
        self,
        layouts: dict[int, Layout],
        state: list[Tensor],
        inputs: list[Tensor],
        transport: Transport | None,
    ) -> _CpuRunner | GpuRunner:
        """The tensors are in the plan's order."""
        devices = tuple(map(Tensor.get_device, state + inputs)) if self._is_for_cuda else ()
        key = (tuple(layouts.items()), devices, transport)
        if (runner := self._runners.get(key)) is not None:
            return runner
        slots = [*self.captured.state, *[None] * len(self._own_state)]
        plan = self._plan_for(layouts)
        group = ReplicaGroup(
            transport.communicator if transport else None, self.captured.replicas.has_own_calls
        )
        runner = self._runners[key] = (
            GpuRunner(plan, group, [slots[i] for i in self._state_order], len(self._output_order), devices)
            if self._is_for_cuda
            else _CpuRunner(plan, group)
        )
        return runner

    def _refuse_device(self, tensor: Tensor, name: str) -> NoReturn:
        target = "cuda" if self._is_for_cuda else "the CPU"
        raise Error(f"{find_caller()}: '{name}' is on {tensor.device}, but the step is for {target}")

    def _row_major_input(self, tensor: Tensor, index: int) -> Tensor:
        if not tensor.is_cpu and not (self._is_for_cuda and tensor.is_cuda):
            self._refuse_device(tensor, self.captured.inputs[index].name)
        if tensor.is_contiguous() and not tensor.is_neg():
            return tensor
        return tensor.detach().resolve_neg().contiguous()

    def _row_major_copy(self, tensor: Tensor, index: int) -> Tensor:
        """The copy keeps its address from call to call, so that a CUDA graph stays valid."""
        if index not in self._copies or self._copies[index].device != tensor.device:
            with torch.inference_mode(False):
                self._copies[index] = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return self._copies[index].copy_(tensor.detach())

    def _reseed(self, runner: _CpuRunner | GpuRunner) -> None:
        """A call's random numbers depend on PyTorch's generator alone, so its seed and state govern them."""
        for tensor in self._own_state:
            tensor.zero_()
        for seed in self._seeds:
            runner.draw_seed(seed)
            if mask := seed_mask(self.captured.replicas):
                seed.bitwise_xor_(mask)
