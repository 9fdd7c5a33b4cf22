"""A trace with its plan, and one run of it."""

import copy
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _cache
from .._caller import find_caller
from .._capture.base.internals import has_memory
from .._capture.base.traits import IS_NEGATED, Traits
from .._capture.graph.sources import Bindings, Fetch
from .._capture.graph.trace import Moved, Slot, StateSlot, Supply, Trace
from .._errors import DataError, Error
from .._native import Plan, ReplicaGroup, Runner, RunnerCall, Settings
from .._source_names import SourceNames
from . import shards
from .arena import Arena
from .exchanges import Exchanges, Naming, digest_of
from .gpu_runner import HOST, GpuRunner
from .peers import OTHER_STEP, Peers, expect_same
from .transport import Transport

ENTRY = "train"
_GPU_ALIGNMENT = 16  # kernels access state 128 bits at a time
_MOST_MOVES = 2  # after which a small buffer that the plan only reads is copied, as an input is
_MOST_STAGED_BYTES = 4 << 20


def _order_in_memory(traits: Traits | None) -> tuple[int, ...] | None:
    """Its axes from the outermost on: none if it is row-major, and None if it has gaps or overlaps."""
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

    gpu = HOST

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
    strides: tuple[int, ...] | None  # those that the plan expects, unless they are row-major


class Executable:
    """One thread at a time may use it."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        if trace.replicas.count == 1 and trace.moved.ranks:  # it exchanges nothing, but must gather
            count, group = trace.moved.ranks
            trace = replace(trace, replicas=replace(trace.replicas, count=count, group=group))
        self.trace = trace
        self.is_claimed = False  # whether its arena knows all of its state
        orders = {
            slot: _order_in_memory(supply.traits) for slot, supply in (trace.state | trace.inputs).items()
        }
        self.settings = {**settings, "replicas": trace.replicas.count}
        layouts = {
            slot.name: (*order, len(order)) if slot.dtype.is_complex else order
            for slot in trace.state
            if (order := orders[slot])
        }
        settings = self.settings | {"state_layouts": layouts} if layouts else self.settings
        for option, names in ("sharded_state", trace.moved.sharded), ("host_state", trace.moved.on_host):
            settings = settings | {option: sorted(names)} if names else settings
        self.plan = _cache.plan_for([slot.to_json() for slot in trace.state], trace.entries(ENTRY), settings)

        report = self.plan.report()
        entry = report["entries"][ENTRY]
        self.peak_bytes: int = report["peak_bytes"]
        self.communicates = entry["collectives"] > 0
        self.exchanges = Exchanges(trace, self.settings, entry["exchanges"] if self.communicates else ())
        sharded, on_host = (
            frozenset(each["name"] for each in report["state"] if key in each) for key in ("shard", "on_host")
        )
        self.moved = Moved(
            sharded, on_host, (trace.replicas.count, trace.replicas.group) if sharded else None
        )
        if not self.moved.covers(trace.moved):
            name = min(trace.moved.names - self.moved.names or trace.moved.names)
            raise Error(
                f"{find_caller()}: '{name}' is sharded or in host memory, and this step needs it whole: it "
                "writes each rank's own values to it, or does not take it for a parameter. "
                "First call gradplan.gather_state(model, optimizer) on every rank"
            )
        self._for_moved: dict[Moved, Executable] = {}
        self.ports: list[_Port] = []
        for declared, supplies in (report["state"], trace.state), (entry["inputs"], trace.inputs):
            named: dict[str, Any] = {slot.name: (slot, supply) for slot, supply in supplies.items()}
            for slot, supply in (named[each["name"]] for each in declared):
                is_usable = orders[slot] == () or (orders[slot] is not None and isinstance(slot, StateSlot))
                is_negated = supply.traits is not None and bool(supply.traits.oddities & IS_NEGATED)
                strides = supply.traits.strides if supply.traits and is_usable and orders[slot] else None
                self.ports.append(_Port(len(self.ports), slot, supply, is_negated or not is_usable, strides))
        self.state_count = len(report["state"])
        self.stages = [
            [port for port in self.ports if port.supply.after == i] for i in range(trace.pauses + 1)
        ]
        self.fetches: list[list[Fetch]] = [[port.supply.fetch for port in stage] for stage in self.stages]
        self.written = [
            port.place for port in self.ports if isinstance(port.slot, StateSlot) and port.slot.written
        ]
        self.versioned = [place for place in self.written if self.ports[place].slot.is_versioned]  # type: ignore[attr-defined]
        index_of = {slot.name: index for index, slot in enumerate(trace.outputs)}
        self.output_order = [index_of[slot["name"]] for slot in entry["outputs"]]
        # For a tensor that Python has yet to name, a run passes the last run's address, so nothing moves.
        self.addresses = array("Q", [0] * (len(self.ports) + len(self.output_order)))
        self.is_for_cuda = settings["target"] == "cuda"
        self.has_plain_ports = not (
            self.is_for_cuda or self.moved.sharded or trace.padding or any(p.is_copied for p in self.ports)
        )
        self._runners: dict[Transport | None, _CpuRunner | GpuRunner] = {}
        self._copies: dict[int, Tensor] = {}
        self._twins: dict[int, Executable] = {}
        self._moves = {  # how often each has been at another address, and the latest
            port.place: (-1, 0)
            for port in self.ports
            if isinstance(port.slot, StateSlot) and port.slot.role == "buffer" and not port.slot.written
            if port.supply.traits and port.supply.traits.span <= _MOST_STAGED_BYTES
        }
        self._unstarted = [] if trace.is_prefix else self.ports[: self.state_count]

    def serving(self, bindings: Bindings, peers: Peers) -> "Executable":
        """Itself, or else the same trace compiled for state that another plan has moved since."""
        executable = self
        if shards.has_moved_any and not self.moved.covers(
            moved := shards.moved_in(self.trace, bindings, peers.moved)
        ):
            if moved not in self._for_moved:
                self._for_moved[moved] = Executable(replace(self.trace, moved=moved), self.settings)
            executable = self._for_moved[moved]
        if not peers.moved.covers(executable.moved):
            peers.moved |= executable.moved
        return executable

    def twin(self, number: int) -> "Executable":
        """For a run that goes on beside those of the other numbers, in an arena that no other step shares."""
        if number and number not in self._twins:
            twin = self._twins[number] = copy.copy(self)
            twin.addresses, twin._moves, twin.is_claimed = self.addresses[:], dict(self._moves), True
            twin._runners, twin._copies, twin._twins = {}, {}, {}
        return self._twins[number] if number else self

    def runner(self, transport: Transport | None, allows_other_plans: bool) -> _CpuRunner | GpuRunner:
        if (runner := self._runners.get(transport)) is not None:
            return runner
        devices = list(map(self._device_of, self.ports))
        group = ReplicaGroup(transport.communicator if transport else None, allows_other_plans)
        if not self.is_for_cuda:
            runner = _CpuRunner(self.plan, group)
        else:
            state: list[Any] = [port.slot for port in self.ports[: self.state_count]]
            are_read = list(map(self.trace.is_read, self.output_order))
            runner = GpuRunner(self.plan, group, state, devices, are_read, self.trace.device)
        self._runners[transport] = runner
        return runner

    def tuning(self) -> list[dict[str, Any]]:
        """What its heavy launches run as on the GPU, once it has run."""
        runners = (each for each in self._runners.values() if isinstance(each, GpuRunner))
        return next((each.tuning() for each in runners), [])

    def unstarted(self, peers: Peers) -> list[_Port]:
        """The state that has yet to take rank 0's values. A prefix trains nothing."""
        replicas = self.trace.replicas
        self._unstarted = [x for x in self._unstarted if peers.is_unstarted(x.slot, replicas)]  # type: ignore[arg-type]
        return self._unstarted

    def _device_of(self, port: _Port) -> int:
        if (traits := port.supply.traits) is None or traits.device.type == "cpu":
            return HOST
        if not (self.is_for_cuda and traits.device.type == "cuda"):
            target = "cuda" if self.is_for_cuda else "the CPU"
            raise Error(
                f"{find_caller()}: '{port.slot.name}' is on {traits.device}, but the step is for {target}"
            )
        return traits.device.index

    def serves_on_gpu(self, port: _Port, address: int) -> bool:
        """Whether state can stay where it is. A CUDA graph is made anew whenever any has moved."""
        if (known := self._moves.get(port.place)) is not None:
            moves = known[0] + (address != known[1])
            self._moves[port.place] = moves, address
            if moves >= _MOST_MOVES:
                return False
        return not address % _GPU_ALIGNMENT

    def padded_copy(self, tensor: Tensor, port: _Port) -> Tensor:
        """Of an input that is smaller than its bounds. The rest holds what earlier calls have left there."""
        if port.place not in self._copies:
            with torch.inference_mode(False):
                self._copies[port.place] = torch.zeros(
                    port.slot.shape, dtype=tensor.dtype, device=tensor.device
                )
        padded = self._copies[port.place]
        padded.as_strided(tensor.shape, padded.stride()).copy_(tensor.detach())
        return padded

    def usable_copy(self, tensor: Tensor, port: _Port, gpu: int) -> Tensor:
        """That of state keeps its address from call to call, so that a CUDA graph stays valid."""
        if port.place >= self.state_count:
            return tensor.detach().resolve_neg().resolve_conj().contiguous()
        if port.place not in self._copies and port.slot.name in self.moved.on_host:
            self._copies[port.place] = shards.pinned(tuple(tensor.shape), tensor.dtype, gpu)
        if port.place not in self._copies:
            with torch.inference_mode(False):
                new = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                self._copies[port.place] = new.as_strided(new.shape, port.strides) if port.strides else new
        return self._copies[port.place].copy_(tensor.detach())


class Run:
    """It may be dropped at a pause. Use it while the arena is locked."""

    def __init__(self, executable: Executable, arena: Arena, peers: Peers, is_voted: bool = False) -> None:
        """`is_voted` if the caller compares the ranks' `fingerprints` wherever it communicates."""
        self.executable, self._arena, self._peers, self._is_voted = executable, arena, peers, is_voted
        trace = executable.trace
        has_peers = executable.communicates or executable.moved.sharded
        self.transport = peers.transport(trace.replicas, trace.device) if has_peers else None
        self._allows_other_plans = is_voted or trace.replicas.has_own_calls
        self._runner = runner = executable.runner(self.transport, self._allows_other_plans)
        self._unstarted = executable.unstarted(peers) if self.transport else []
        self._tensors: list[Any] = [None] * len(executable.ports)
        self._originals: dict[int, Tensor] = {}  # the user's, where the plan is given another
        self._unchecked: dict[str, shards.Part] = {}
        self._pause = self._reached = self._stages_bound = 0
        self._turn: int | None = None
        self._buffers = [
            runner.new_output(slot, trace.is_read(index)) for index, slot in enumerate(trace.outputs)
        ]
        self.outputs = list(self._buffers) if trace.padding else self._buffers
        self._sizes: Any = None
        self._cropped = 0
        self.is_done = False

    @property
    def is_intact(self) -> bool:
        """Whether no other plan has used the arena since its last pause."""
        return self._turn == self._arena.turn()

    def has_lost_tensors(self) -> bool:
        """Whether any that it has been given has other memory now, as after `.data = ...`."""
        pairs = zip(self._tensors, self.executable.addresses, strict=False)
        return any(each is not None and each.data_ptr() != address for each, address in pairs)

    def _resumes_at(self, pause: int) -> int:
        """From the top, too, if the state is about to change."""
        return self._pause if self.is_intact and (pause or not self._unstarted) else 0

    def has_reached(self, pause: int) -> bool:
        """Or else the end."""
        return self._reached == pause if pause else self.is_done

    def communicates(self, pause: int) -> bool:
        """On its way to that pause, or else to the end."""
        return self.transport is not None and bool(
            self.executable.exchanges.within(self._resumes_at(pause), pause)
        )

    def fingerprints(self, pause: int, naming: Naming | None = None) -> tuple[int, int]:
        """Of that way, and of the one from the top."""
        start = (
            digest_of([port.slot.name for port in self._unstarted]) if self._unstarted and not pause else 0
        )
        fingerprint = self.executable.exchanges.fingerprint
        now, from_top = (fingerprint(first, pause, naming) ^ start for first in (self._resumes_at(pause), 0))
        return now, from_top

    def restart(self) -> None:
        self._turn = None

    def prepare(self, bindings: Bindings, pause: int) -> RunnerCall:
        """Does what could fail on this rank alone."""
        executable = self.executable
        while (pause or not self._unstarted) and self._stages_bound < (pause or len(executable.stages)):
            self._bind(self._stages_bound, bindings)
            self._stages_bound += 1
        return self._runner.new_call(self._arena, executable.addresses.buffer_info()[0])

    def advance(self, bindings: Bindings, pause: int = 0) -> None:
        """To that pause, or else to the end. `is_done` tells the truth even after a KeyboardInterrupt."""
        executable, addresses, transport = self.executable, self.executable.addresses, self.transport
        if transport is not None and self._allows_other_plans and not self._is_voted:
            expect_same(transport, self.fingerprints(pause)[0], OTHER_STEP)
        if transport is not None and self._unstarted and not pause:
            self._peers.start_alike(
                transport, {x.slot.name: x.supply.fetch(bindings) for x in self._unstarted}
            )
            self._unstarted, self._stages_bound, self._turn = [], 0, None
        call = self.prepare(bindings, pause)
        if self._unchecked and not pause:
            self._check_parts()
        self._sizes = self._sizes if bindings.sizes is None else bindings.sizes
        for place, index in enumerate(executable.output_order, len(executable.ports)):
            addresses[place] = self._buffers[index].data_ptr()
        if self.communicates(pause):
            assert transport is not None
            transport.first_runner = transport.first_runner or (executable.is_for_cuda and self._runner)
        call.from_pause, call.to_pause = self._resumes_at(pause), pause
        self._pause, self._turn = pause, self._arena.take_turn()
        try:
            if transport is None:
                self._runner.run(call)
            else:
                with transport.serving():
                    self._runner.run(call)
            self._crop(pause)
            self._reached = pause
        except DataError as error:
            SourceNames([executable.trace.body]).restore_in(error)
            if transport is not None and self._allows_other_plans and not pause:
                # All have failed, but only the rank whose data it is can say how.
                texts = transport.gather_json(str(error))
                error.args = (next(x for rank, x in enumerate(texts) if f" on rank {rank}" in x),)
            raise
        finally:
            if call.is_done:
                self._finish()

    def _check_parts(self) -> None:
        assert self.transport is not None
        expect_same(
            self.transport,
            digest_of(sorted((name, part.checksum) for name, part in self._unchecked.items())),
            "had other parameters than rank 0, and so they cannot be sharded. Give every rank the same "
            "ones, or pass shard_parameters=False",
        )
        while self._unchecked:
            self._unchecked.popitem()[1].checksum = None

    def _crop(self, pause: int) -> None:
        """Takes the padding off the outputs that are final by that pause, or else by the end."""
        padding = self.executable.trace.padding
        while padding is not None and self._cropped < (pause or len(self.outputs)):
            padded = self._buffers[self._cropped]
            if (shape := padding.output_shape(self._sizes, self._cropped)) != padded.shape:
                elements = padded.as_strided(shape, padded.stride())
                self.outputs[self._cropped] = elements.clone(memory_format=torch.contiguous_format)
            self._cropped += 1

    def _bind(self, stage: int, bindings: Bindings) -> None:
        executable = self.executable
        ports, tensors = executable.stages[stage], [fetch(bindings) for fetch in executable.fetches[stage]]
        if not executable.is_claimed:
            self._arena.claim(
                each for port, each in zip(ports, tensors, strict=True) if port.place < executable.state_count
            )
            executable.is_claimed = stage == len(executable.stages) - 1
        if not executable.has_plain_ports:
            tensors = list(map(self._usable, ports, tensors))
        try:
            pointers = list(map(Tensor.data_ptr, tensors))
        except RuntimeError:
            shards.make_whole(each for each in tensors if callable(shards.held_by(each)))
            shards.require_whole(tensors)
            pointers = list(map(Tensor.data_ptr, tensors))
        if len(ports) == len(self._tensors):
            self._tensors, executable.addresses[: len(ports)] = tensors, array("Q", pointers)
            return
        for port, tensor, pointer in zip(ports, tensors, pointers, strict=True):
            self._tensors[port.place], executable.addresses[port.place] = tensor, pointer

    def _usable(self, port: _Port, tensor: Tensor) -> Tensor:
        executable = self.executable
        name, is_state = port.slot.name, port.place < executable.state_count
        is_sharded, is_on_host = (
            is_state and name in executable.moved.sharded,
            is_state and name in executable.moved.on_host,
        )
        # A tensor that is on the host anyway stays whole and readable there, and the plan gets a pinned copy.
        if is_sharded or (is_on_host and (tensor.is_cuda or not has_memory(tensor))):
            checks = port.slot.role == "parameter"  # type: ignore[attr-defined]
            part = shards.part_of(
                tensor,
                self.transport if is_sharded else None,
                self._runner.gpu if is_on_host else None,
                checks,
            )
            if part.checksum is not None:
                self._unchecked[name] = part
            return part.values
        if not has_memory(tensor):
            if not callable(shards.held_by(tensor)):
                return tensor
            shards.make_whole([tensor])
        if executable.trace.padding is not None and not is_state and tensor.shape != port.slot.shape:
            return executable.padded_copy(tensor, port)
        is_gpu_state = is_state and tensor.is_cuda
        if not (port.is_copied or is_on_host) and (
            not is_gpu_state or executable.serves_on_gpu(port, tensor.data_ptr())
        ):
            return tensor
        self._originals[port.place] = tensor
        return executable.usable_copy(tensor, port, self._runner.gpu)

    def _finish(self) -> None:
        tensors, originals = self._tensors, self._originals
        self._runner.finish(tensors)
        self._crop(0)
        for place in originals.keys() & self.executable.written if originals else ():
            originals[place].data.copy_(tensors[place])
        versioned = self.executable.versioned
        torch.autograd.graph.increment_version([originals.get(each, tensors[each]) for each in versioned])
        self.is_done = True
