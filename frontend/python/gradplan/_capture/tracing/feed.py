"""Feeds entries to the recorder, and notes in each new one what came of it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import _native
from ..base import internals, traits, trees
from ..base.locations import act_for, refuse
from ..base.modes import Tf32
from ..base.traits import Traits
from ..graph.memory import Record
from ..graph.nodes import Value
from ..graph.sources import INPUT, Bindings, Fetch, NumberCell, Setting
from ..log.entries import (
    UNANSWERED,
    Callback,
    DataRef,
    Entry,
    Layout,
    Marker,
    NumberRef,
    ObjectRef,
    Ref,
    TensorRef,
    fill,
)
from ..log.proxies import Lost
from ..recorder import special_operators
from ..recorder.assumptions import Assumption
from ..recorder.recorder import Recorder
from ..recorder.tensors import Number, Outside, StandIn, Traced
from .names import Name, Names

CPU = torch.device("cpu")
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ANSWERS = (*trees.PLAIN, torch.Size, np.ndarray)


@dataclass(frozen=True)
class Request:
    names: Names
    replicas: int | None
    device: torch.device | None  # what every device means, or None if each means itself
    is_dry: bool = False  # Python gets run-time numbers, and no data
    is_saved: bool = False  # the plan will run with no Python
    inlined: set[str] = field(default_factory=set)  # as Recording has it. A refusal may add to it
    sized: frozenset[int] = (
        frozenset()
    )  # the ids of the outside tensors whose shapes change from call to call


def _tensor_at(position: int, bindings: Bindings) -> Tensor:
    tensor: Tensor = bindings.tensors[position]
    return tensor


def number_at(index: int, bindings: Bindings) -> float:
    number: float = bindings.numbers[index]
    return number


def _require_ordinary(tensor: Tensor, found: Traits, name: str, is_exact: bool) -> None:
    if type(tensor) is Lost:
        tensor.raise_again()
    if found.oddities & traits.IS_LAZY:
        refuse("usage", f"'{name}' has no shape yet", "Run the lazy module once before compiling it")
    if found.oddities & traits.IS_NOT_DENSE or (is_exact and found.oddities & traits.OVERRIDES_FUNCTIONS):
        refuse(
            "dtype", f"'{name}' is not an ordinary dense tensor", "Convert it to a dense torch.Tensor first"
        )


class Feed:
    """It must be made and used on one thread, which runs nothing else."""

    def __init__(self, bindings: Bindings, request: Request) -> None:
        self.bindings, self.request = bindings, request
        self.recorder = Recorder(
            _native.operators(), self._admit_unknown, request.replicas, request.names.modules
        )
        self.recorder.is_strict = request.device is not None
        self.recorder.inlined = request.inlined
        if not request.is_saved:
            self.recorder.new_seed = self._new_seed
        self.values: dict[int, Any] = {}  # the stand-ins, by position
        self.positions: dict[int, int] = {}  # by the id of a stand-in, or of the user's tensor
        self.outside: dict[int, Outside] = {}  # by position
        self.roots: dict[Record, int] = {}
        self.device = request.device or CPU  # a GPU, once any entry has used one
        self.tf32 = Tf32()
        self.assumptions: dict[Assumption, None] = {}  # of the entries before the current one
        self.graded = self.told = 0
        self.entry: Entry
        self.call_back: Callable[[Callback], Any]
        self._makers: dict[int, Entry] = {}  # by position
        self._layouts: dict[int, Layout] = {}
        self._members: dict[int, list[int]] = defaultdict(list)  # the positions, by root
        self._owners: dict[int, int] = {}  # by a root that the step has made, the outside tensor that has it
        self._written = self._seeds = self._seeds_settled = 0

    # Operands

    def begin(self, entry: Entry) -> None:
        self.entry = entry
        act_for(entry.line, self.request.names.of_modules.get(entry.line.module, ""))
        entry.modes.apply()
        if entry.modes.changes_saved_tensors:
            refuse(
                "autograd",
                "hooks on saved tensors cannot run inside a plan",
                "Remove them; memory_budget bounds the memory",
            )
        self.tf32 = self.tf32.strictest(entry.modes.tf32)
        self.recorder.in_transform = entry.is_beneath
        self.assumptions |= self.recorder.assumptions.made
        self.recorder.assumptions.made = {}

    def admit(self) -> None:
        for position, found in self.entry.admitted:
            tensor = self.bindings.tensors[position]
            outside = self.recorder.outside.get(id(tensor))
            outside = outside or self._admit(tensor, found, partial(_tensor_at, position))
            self.outside[position] = outside
            self.positions[id(tensor)] = position
            self._register(position, outside.stand_in)
            accumulator = self.recorder.gradients.accumulator(outside.stand_in) if found.oddities else None
            if accumulator and found.oddities & traits.HAS_HOOKS:
                if any(map(internals.needs_engine, (internals.hooks_of(tensor, False) or {}).values())):
                    problem = f"a hook on '{outside.source.name}' needs PyTorch's own backward pass"
                    refuse("autograd", problem, "Use register_hook")
                accumulator.hooks.append(partial(self.call_hook, ("leaf", position)))
            if accumulator and found.oddities & traits.HAS_HOOKS_AFTER_ACCUMULATION:
                accumulator.hooks_after.append(partial(self.call_hook, ("accumulated", position), None))

    def call_hook(self, key: Any, grad: Tensor | None) -> Any:
        return self.call_back(Callback(key, grad, torch.is_grad_enabled()))

    def _admit(self, tensor: Tensor, found: Traits, fetch: Fetch) -> Outside:
        request = self.request
        name = None if found.oddities >= traits.IS_LAZY else request.names.get(tensor)
        is_trained = isinstance(tensor, nn.Parameter) or found.requires_grad
        if name is None:  # most likely the step has fetched or made it, and so it moves
            name = Name(
                f"tensor.{len(self.recorder.outside)}", None if is_trained or request.is_dry else INPUT
            )
        _require_ordinary(tensor, found, name.text, request.device is None)
        role = name.role or ("parameter" if is_trained else "buffer")
        if role == "gradient":
            role = INPUT if request.is_saved else "buffer"
        role = INPUT if id(tensor) in request.sized else role
        kind = (found.dtype, tuple(found.shape))
        source = self.recorder.sources.add(name.text, role, kind, fetch, active=found.requires_grad)
        source.fresh = name.fresh
        return self.recorder.admit(tensor, found, source, self.use_device(found.device))

    def _admit_unknown(self, tensor: Tensor) -> Outside:
        return self._admit(tensor, Traits(*traits.traits_of(tensor)), lambda _: tensor)

    def use_device(self, device: torch.device) -> torch.device:
        if self.request.device is not None:
            return self.request.device
        if device.type == "cpu":
            return CPU
        if device.type != "cuda" or (device.index is None and not torch.cuda.is_available()):
            refuse("usage", f"this uses the device '{device}'", "A plan runs on the CPU or on one CUDA GPU")
        device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
        if self.device not in (CPU, device):
            refuse("usage", f"this uses {device} as well as {self.device}", "Start a process for each GPU")
        self.device = device
        return device

    def value_of(self, ref: Ref) -> Any:
        if type(ref) is TensorRef:
            return self.values[ref.index]
        if type(ref) is ObjectRef:
            found = self.bindings.objects[ref.index]
            return None if isinstance(found, torch.Generator) and not self.request.is_dry else found
        recorder, is_input = self.recorder, self.entry.varies and not self.request.is_saved
        if isinstance(ref, DataRef):
            if not is_input:
                return special_operators.constant(recorder, ref.tensor(self.bindings))
            kind = (ref.dtype, ref.shape)
            return recorder.new_tensor(
                recorder.sources.add(f"data.{ref.index}", INPUT, kind, ref.tensor).value
            )
        assert type(ref) is NumberRef
        if is_input:
            return self.setting(ref, f"number.{ref.index}")
        number = self.bindings.numbers[ref.index]
        if not self.entry.varies:
            return number
        # With a plain number the call could have other results than it was logged with.
        kind = (torch.int64 if type(number) is int else torch.float64, ())
        return recorder.new_number(recorder.graph.constant(number, kind))

    def setting(self, ref: NumberRef, name: str, role: str = INPUT, cell: NumberCell | None = None) -> Number:
        example = self.bindings.numbers[ref.index]
        cell = cell or NumberCell(torch.int64 if type(example) is int else torch.float64)
        setting = Setting(partial(number_at, ref.index), example)
        return self.recorder.new_number(self.recorder.sources.add_setting(name, role, cell, setting).value)

    def _new_seed(self) -> Value:
        index, cell = self._seeds, NumberCell(torch.int64)
        self._seeds += 1
        source = self.recorder.sources.add(
            f"seed.{index}", INPUT, (torch.int64, ()), lambda bindings: cell.fill(bindings.seeds[index])
        )
        return source.value

    # Results

    def _layout_of(self, tensor: StandIn) -> Layout:
        if type(tensor) is Number:
            return Layout(tensor.value.dtype, (), (), None, False, 0)
        shadow = self.recorder.record_of(tensor).shadow
        offset = int(shadow.storage_offset())
        return Layout(
            shadow.dtype, shadow.shape, shadow.stride(), tensor.device, shadow.requires_grad, offset
        )

    def _root_of(self, position: int) -> int:
        value = self.values[position]
        return self.roots.setdefault(value.record.root, position) if type(value) is Traced else position

    def _register(self, position: int, value: StandIn) -> None:
        self.values[position] = value
        self.positions.setdefault(id(value), position)
        self._layouts[position] = self._layout_of(value)
        self._members[self._root_of(position)].append(position)

    def settle(self, result: Any) -> None:
        """Takes what the current entry has given, or the callback at which it has stopped."""
        entry, recorder = self.entry, self.recorder
        made: list[StandIn] = []

        def ref_for(tensor: Any) -> TensorRef:
            if type(tensor) is Number and not self.request.is_dry:
                refuse("data_dependence", "this gives Python a number that depends on data", "Call .item()")
            if id(tensor) not in self.positions:
                made.append(tensor if isinstance(tensor, StandIn) else recorder.stand_in_for(tensor))
                self._register(entry.first_made + len(made) - 1, made[-1])
                self._makers[entry.first_made + len(made) - 1] = entry
            return TensorRef(self.positions[id(tensor)])

        template = fill(result, ref_for, Tensor)
        writes = frozenset(self.roots[each] for each in recorder.memory.written if each in self.roots)
        recorder.memory.written.clear()
        operands = entry.positions()
        roots = frozenset(map(self._root_of, operands))
        needs = frozenset((*operands, *(self._owners.get(each, each) for each in roots)))
        writes |= {self._owners[each] for each in writes & self._owners.keys()}
        if entry.function == _SET_DATA and operands[0] in self.outside:
            self._owners = {root: owner for root, owner in self._owners.items() if owner != operands[0]}
            if (root := self._root_of(operands[0])) not in self.outside:
                self._owners[root] = operands[0]
        updated = self._find_updates(operands)
        # Other views change only along with an operand. A loop that fills a buffer makes very many.
        if updated or type(entry.function) is Marker:
            updated += self._find_updates([each for root in writes for each in self._members[root]])
        for outside in recorder.gradients.changed:
            self.graded |= 1 << self.positions[id(outside.tensor)]
        recorder.gradients.changed.clear()
        for root in writes & self.outside.keys():
            self._written |= 1 << root
        draws, self._seeds_settled = self._seeds - self._seeds_settled, self._seeds
        exchanges, averaged = recorder.replication.end_entry()

        layouts = list(map(self._layout_of, made))
        if entry.result is not UNANSWERED:
            assert [each[:2] for each in layouts] == [each[:2] for each in entry.made], "the log has changed"
            return
        _require_answer(template)
        entry.result, entry.made = template, layouts
        entry.roots = [self._root_of(entry.first_made + index) for index in range(len(made))]
        entry.updates = [(position, self._layouts[position]) for position in updated]
        entry.touches = frozenset(operands) | roots
        entry.needs, entry.writes = needs, writes
        entry.changes = writes | frozenset(operands if entry.function is Marker.HOOK else updated)
        entry.first_seed, entry.draws, entry.device = self._seeds - draws, draws, recorder.device
        entry.is_replicated, entry.exchanges = recorder.replication.count > 1, exchanges
        entry.averaged = tuple(self.positions[id(each)] for each in averaged)
        entry.guards = list(recorder.assumptions.made)
        entry.written, entry.graded, entry.told = self._written, self.graded, self.told

    def views_to(self, position: int, root: int) -> list[Entry] | None:
        """The calls that lead from the root to that view, if they need no other tensor."""
        chain: list[Entry] = []
        while position != root:
            entry = self._makers.get(position)
            if entry is None or type(entry.function) is Marker or len(operands := entry.positions()) != 1:
                return None
            if type(entry.result) is not TensorRef or entry.made != [self._layouts[position]]:
                return None
            chain.insert(0, entry)
            (position,) = operands
        return chain

    def _find_updates(self, positions: Sequence[int]) -> list[int]:
        updated = []
        for position in dict.fromkeys(positions):
            if (layout := self._layout_of(self.values[position])) != self._layouts[position]:
                self._layouts[position] = layout
                updated.append(position)
        return updated


def _require_answer(template: Any) -> None:
    """Each call gets what the first one got, so that must be a plain value."""
    if isinstance(template, (tuple, list)):
        for item in template:
            _require_answer(item)
    elif not isinstance(template, (TensorRef, *_ANSWERS)):
        refuse(
            "operator",
            f"this gives a {type(template).__name__}, which a plan cannot",
            "Make the call outside the step",
        )
