"""A trace with its plan, and one run of it."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _cache
from .._caller import find_caller
from .._capture.base.internals import has_memory
from .._capture.base.traits import IS_NEGATED, Traits
from .._capture.graph.sources import Bindings, Fetch
from .._capture.graph.trace import Slot, StateSlot, Supply, Trace
from .._errors import DataError, Error
from .._native import Plan, ReplicaGroup, Runner, RunnerCall, Settings
from .._source_names import SourceNames
from . import shards
from .arena import Arena
from .gpu_runner import HOST, GpuRunner
from .peers import Peers
from .transport import Transport

ENTRY = "train"
_GPU_ALIGNMENT = 16  # kernels access state 128 bits at a time


def _order_in_memory(traits: Traits | None) -> tuple[int, ...] | None:
    """Its axes from the outermost on: none if it is row-major, and None if its elements have gaps or overlap."""
    if traits is None or 0 in traits.shape:
        return ()
    shape, strides = traits.shape, traits.strides
    order = tuple(sorted(range(len(shape)), key=strides.__getitem__, reverse=True))
    elements = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != elements:
            return None
        elements *= shape[axis]
    long_axes = [axis for axis in order if shape[axis] > 1]
    return () if long_axes == sorted(long_axes) else order


class _CpuRunner:
    """Has the methods of GpuRunner."""

    def __init__(self, plan: Plan, group: ReplicaGroup) -> None:
        self._runner = Runner(plan, group)

    def new_output(self, slot: Slot, is_read: bool) -> Tensor:
        return torch.empty(slot.shape, dtype=slot.dtype, device="cpu")

    def new_call(self, arena: Arena, tensors: int) -> RunnerCall:
        return RunnerCall(arena.address(self._runner.block_bytes), tensors, None, torch.get_num_threads())

    def run(self, call: RunnerCall) -> None:
        self._runner.run(call)

    def finish(self, state: Sequence[Any]) -> None:
        pass


class _Port(NamedTuple):
    """A state slot or an input, at its place among a call's tensors."""

    place: int
    slot: Slot
    supply: Supply
    is_copied: bool  # the plan cannot use its tensor as it lies


class Executable:
    """One thread at a time may use it."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.trace = trace
        self.is_claimed = False  # whether its arena knows all of its state
        orders = {
            slot: _order_in_memory(supply.traits) for slot, supply in (trace.state | trace.inputs).items()
        }  # type: ignore[operator]
        self.settings = {**settings, "replicas": trace.replicas.count}
        layouts = {slot.name: order for slot in trace.state if (order := orders[slot])}
        settings = self.settings | {"state_layouts": layouts} if layouts else self.settings
        self.plan = _cache.plan_for([slot.to_json() for slot in trace.state], [trace.entry(ENTRY)], settings)

        report = self.plan.report()
        entry = report["entries"][ENTRY]
        self.peak_bytes: int = report["peak_bytes"]
        self.communicates = entry["collectives"] > 0
        self.shard_lengths = {i: each["shard"] for i, each in enumerate(report["state"]) if "shard" in each}
        self.ports: list[_Port] = []
        for declared, supplies in (report["state"], trace.state), (entry["inputs"], trace.inputs):
            named: dict[str, Any] = {slot.name: (slot, supply) for slot, supply in supplies.items()}
            for slot, supply in (named[each["name"]] for each in declared):
                is_usable = orders[slot] == () or (orders[slot] is not None and isinstance(slot, StateSlot))
                is_negated = supply.traits is not None and bool(supply.traits.oddities & IS_NEGATED)
                self.ports.append(_Port(len(self.ports), slot, supply, is_negated or not is_usable))
        self.state_count = len(report["state"])
        self.stages = [
            [port for port in self.ports if port.supply.after == i] for i in range(trace.pauses + 1)
        ]
        self.fetches: list[list[Fetch]] = [[port.supply.fetch for port in stage] for stage in self.stages]
        self.written = [
            port.place for port in self.ports if isinstance(port.slot, StateSlot) and port.slot.written
        ]
        index_of = {slot.name: index for index, slot in enumerate(trace.outputs)}
        self.output_order = [index_of[slot["name"]] for slot in entry["outputs"]]
        # A run passes the last run's address for a tensor that Python has yet to name, so nothing is bound anew.
        self.addresses = array("Q", [0] * (len(self.ports) + len(self.output_order)))
        self.is_for_cuda = settings["target"] == "cuda"
        self.has_plain_ports = not (
            self.is_for_cuda or self.shard_lengths or any(p.is_copied for p in self.ports)
        )
        self._runners: dict[Transport | None, _CpuRunner | GpuRunner] = {}
        self._copies: dict[int, Tensor] = {}

    def runner(self, transport: Transport | None) -> _CpuRunner | GpuRunner:
        if (runner := self._runners.get(transport)) is not None:
            return runner
        devices = list(map(self._device_of, self.ports))
        group = ReplicaGroup(transport.communicator if transport else None, self.trace.replicas.has_own_calls)
        if not self.is_for_cuda:
            runner = _CpuRunner(self.plan, group)
        else:
            state: list[Any] = [port.slot for port in self.ports[: self.state_count]]
            are_read = [index < self.trace.pauses or self.trace.is_prefix for index in self.output_order]
            runner = GpuRunner(self.plan, group, state, devices, are_read, self.trace.device)
        self._runners[transport] = runner
        return runner

    def _device_of(self, port: _Port) -> int:
        if (traits := port.supply.traits) is None or traits.device.type == "cpu":
            return HOST
        if not (self.is_for_cuda and traits.device.type == "cuda"):
            target = "cuda" if self.is_for_cuda else "the CPU"
            raise Error(
                f"{find_caller()}: '{port.slot.name}' is on {traits.device}, but the step is for {target}"
            )
        return traits.device.index

    def row_major_copy(self, tensor: Tensor, place: int) -> Tensor:
        """That of state keeps its address from call to call, so that a CUDA graph stays valid."""
        if place >= self.state_count:
            return tensor.detach().resolve_neg().contiguous()
        if place not in self._copies:
            with torch.inference_mode(False):
                self._copies[place] = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return self._copies[place].copy_(tensor.detach())


class Run:
    """It may be dropped at a pause. Use it while the arena is locked."""

    def __init__(self, executable: Executable, arena: Arena, peers: Peers) -> None:
        self.executable, self._arena, self._peers = executable, arena, peers
        trace = executable.trace
        self._transport = peers.transport(trace.replicas, trace.device) if executable.communicates else None
        self._runner = runner = executable.runner(self._transport)
        self._tensors: list[Any] = [None] * len(executable.ports)
        self._originals: dict[int, Tensor] = {}  # the user's, where the plan is given another
        self._pause = self._stages_bound = 0
        self._turn: int | None = None
        self.outputs = [
            runner.new_output(slot, index < trace.pauses or trace.is_prefix)
            for index, slot in enumerate(trace.outputs)
        ]
        self.is_done = False

    def advance(self, bindings: Bindings, pause: int = 0) -> None:
        """To that pause, or else to the end. `is_done` tells the truth even after a KeyboardInterrupt."""
        executable, addresses = self.executable, self.executable.addresses
        while self._stages_bound < (pause or len(executable.stages)):
            self._bind(self._stages_bound, bindings)
            self._stages_bound += 1
        for place, index in enumerate(executable.output_order, len(executable.ports)):
            addresses[place] = self.outputs[index].data_ptr()
        call = self._runner.new_call(self._arena, addresses.buffer_info()[0])
        # Another step may have used the arena since the last pause.
        call.from_pause, call.to_pause = self._pause if self._turn == self._arena.turn() else 0, pause
        self._pause, self._turn = pause, self._arena.take_turn()
        try:
            if self._transport is None:
                self._runner.run(call)
            else:
                with self._transport.serving():
                    self._runner.run(call)
        except DataError as error:
            SourceNames([executable.trace.body]).restore_in(error)
            raise
        finally:
            if call.is_done:
                self._finish()

    def _bind(self, stage: int, bindings: Bindings) -> None:
        executable = self.executable
        ports, tensors = executable.stages[stage], [fetch(bindings) for fetch in executable.fetches[stage]]
        if not executable.is_claimed:
            self._arena.claim(
                each for port, each in zip(ports, tensors, strict=True) if port.place < executable.state_count
            )
            executable.is_claimed = stage == len(executable.stages) - 1
        if self._transport is not None:
            pairs = zip(ports, tensors, strict=True)
            state: Any = {port.slot: each for port, each in pairs if port.place < executable.state_count}
            self._peers.start_alike(self._transport, executable.trace.replicas, state)
        if not executable.has_plain_ports:
            tensors = list(map(self._usable, ports, tensors))
        try:
            pointers = list(map(Tensor.data_ptr, tensors))
        except RuntimeError:
            shards.require_whole(tensors)
            raise
        if len(ports) == len(self._tensors):
            self._tensors, executable.addresses[: len(ports)] = tensors, array("Q", pointers)
            return
        for port, tensor, pointer in zip(ports, tensors, pointers, strict=True):
            self._tensors[port.place], executable.addresses[port.place] = tensor, pointer

    def _usable(self, port: _Port, tensor: Tensor) -> Tensor:
        executable = self.executable
        if port.place in executable.shard_lengths:
            assert self._transport is not None
            return shards.part_of(tensor, executable.shard_lengths[port.place], self._transport)
        if not has_memory(tensor):
            return tensor
        is_state = port.place < executable.state_count
        if not port.is_copied and not (is_state and tensor.is_cuda and tensor.data_ptr() % _GPU_ALIGNMENT):
            return tensor
        self._originals[port.place] = tensor
        return executable.row_major_copy(tensor, port.place)

    def _finish(self) -> None:
        tensors, originals = self._tensors, self._originals
        self._runner.finish(tensors)
        written = [tensors[place] for place in self.executable.written]
        for place in originals.keys() & self.executable.written if originals else ():
            written.append(originals[place])
            originals[place].data.copy_(tensors[place])
        torch.autograd.graph.increment_version(written)
        self.is_done = True
