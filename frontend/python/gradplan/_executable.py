"""Runs a capture's plan in place on PyTorch's tensors."""

from array import array
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _cache, _shards
from ._arena import Arena
from ._caller import find_caller
from ._capture import Call, Captured, Slot
from ._capture.internals import has_memory
from ._engine import Engine
from ._errors import Error
from ._gpu_runner import GpuRunner
from ._native import Company, Plan, Runner, Settings
from ._peers import Peers, seed_mask

ENTRY = "train"
_GPU_ALIGNMENT = 16  # kernels access state 128 bits at a time

Layout = tuple[int, ...]  # axes in memory, from the outermost to the innermost


def _positions(slots: list[Any], names: list[str]) -> list[int]:
    position = {name: index for index, name in enumerate(names)}
    return [position[slot["name"]] for slot in slots]


def _dense_layout(tensor: Tensor) -> Layout | None:
    """None if the elements have gaps between them, or overlap."""
    layout = tuple(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))
    return layout if tensor.permute(layout).is_contiguous() else None


class _CpuRunner:
    """Has the methods of GpuRunner."""

    def __init__(self, plan: Plan, company: Company) -> None:
        self._runner = Runner(plan, company)

    def new_output(self, slot: Slot) -> Tensor:
        return torch.empty(slot.shape, dtype=slot.dtype, device="cpu")

    def draw_seed(self, seed: Tensor) -> None:
        seed.random_()

    def addresses(self, arena: Arena) -> "array[int]":
        return array("Q", [arena.address(self._runner.arena_bytes)])

    def run(self, addresses: "array[int]") -> None:
        self._runner.run(addresses, torch.get_num_threads())

    def finish(self, state: list[Tensor]) -> None:
        pass


class Executable:
    """A capture with its plans. One thread at a time may use it.

    `plan` is for row-major state. State in another order, such as channels_last, gets a plan of its own.
    """

    def __init__(self, captured: Captured, settings: Settings) -> None:
        self.captured = captured
        self.is_claimed = False  # whether its arena knows all of its state
        self.settings = {**settings, "replicas": captured.replicas.count}
        self._is_for_cuda = settings["target"] == "cuda"
        self._runners: dict[Hashable, _CpuRunner | GpuRunner] = {}
        self._copies: dict[int, Tensor] = {}
        self.plan = self._compile(self.settings)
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
        self._has_collectives = entry["collectives"] > 0
        slots = zip(self._state_order, report["state"], strict=True)
        self._shard_lengths = {index: slot["shard"] for index, slot in slots if "shard" in slot}

    def __call__(self, call: Call, arena: Arena, peers: Peers) -> Any:
        """The capture must serve the call."""
        captured = self.captured
        binding = captured.bind(call)
        inputs = [self._row_major_input(binding.inputs[index], index) for index in self._input_order]
        state = binding.state + self._own_state
        engine = self._join(peers, state, inputs) if self._has_collectives else None
        layouts, copied = self._lay_out(state)
        ordered = [state[index] for index in self._state_order]
        runner = self._runner_for(layouts, ordered, inputs, engine)
        if self._own_state:
            self._reseed(runner)
        outputs = list(map(runner.new_output, captured.outputs))

        addresses = runner.addresses(arena)
        addresses.extend(map(Tensor.data_ptr, ordered + inputs))
        addresses.extend([outputs[index].data_ptr() for index in self._output_order])
        try:
            with engine.serving() if engine else nullcontext():
                runner.run(addresses)
        finally:
            # Ctrl-C lets the plan run to its end, and then the step's other effects must follow.
            if addresses[0] == 0:
                runner.finish(ordered)
                for index in copied:
                    if captured.state[index].written:
                        binding.state[index].data.copy_(state[index])
                result = captured.finish(binding, outputs)
        return result

    def _compile(self, settings: Settings) -> Plan:
        state = [slot.to_json() for slot in self.captured.state]
        return _cache.plan_for(state, [self.captured.entry(ENTRY)], settings)

    def _join(self, peers: Peers, state: list[Tensor], inputs: list[Tensor]) -> Engine:
        """Also puts this rank's parts in place of the tensors that are sharded."""
        engine = peers.engine(self.captured.replicas, state + inputs)
        peers.start_alike(engine, self.captured, state[: len(self.captured.state)])
        for index, length in self._shard_lengths.items():
            state[index] = _shards.part_of(state[index], length, engine)
        return engine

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
            if is_aligned and (layout := _dense_layout(tensor)):
                layouts[index] = layout
            else:
                state[index] = self._row_major_copy(tensor, index)
                copied.append(index)
        return layouts, copied

    def _runner_for(
        self, layouts: dict[int, Layout], state: list[Tensor], inputs: list[Tensor], engine: Engine | None
    ) -> _CpuRunner | GpuRunner:
        """The tensors are in the plan's order."""
        devices = tuple(map(Tensor.get_device, state + inputs)) if self._is_for_cuda else ()
        key = (tuple(layouts.items()), devices, engine)
        if (runner := self._runners.get(key)) is not None:
            return runner
        slots = [*self.captured.state, *[None] * len(self._own_state)]
        named = {self.captured.state[index].name: layout for index, layout in layouts.items()}
        plan = self._compile({**self.settings, "state_layouts": named}) if layouts else self.plan
        company = Company(engine.communicator if engine else None, self.captured.replicas.has_own_calls)
        runner = self._runners[key] = (
            GpuRunner(plan, company, [slots[i] for i in self._state_order], len(self._output_order), devices)
            if self._is_for_cuda
            else _CpuRunner(plan, company)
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
        """The copy keeps its address from call to call, which spares the runner a restart."""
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
