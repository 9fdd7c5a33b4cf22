"""What a step's Python does besides its torch calls, for a call that skips that Python."""

from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .._capture.base import trees
from . import purity
from .snapshot import Place
from .stage import DryRun, Stage


class _Template(NamedTuple):
    """Of a value that the step returns or assigns."""

    structure: trees.Structure
    parts: list[tuple[bool, int]]  # whether the log has it, and its position there or else its slot

    def build(self, values: Mapping[int, Any], slots: Sequence[Any]) -> Any:
        leaves = [values[index] if is_logged else slots[index] for is_logged, index in self.parts]
        return trees.unflatten(self.structure, iter(leaves))


class _Assignment(NamedTuple):
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None]
    found: trees.Structure
    slots: slice  # of the tensors that it finds there


class Effects:
    """Each tensor that the Python handles has a slot. A call fills those whose tensor may be another by then:
    the arguments, which come first, what the step has assigned before, and the gradients that it finds.
    """

    def __init__(self, run: DryRun, stage: Stage) -> None:
        self._slots: list[Any] = []
        self._indices: dict[int, int] = {}  # by id, while the dry run's tensors are alive
        self._twins: list[tuple[int, int]] = []  # slots that the step took for one tensor
        rehearsal, changes = run.rehearsal, purity.assignments(run)
        used = set(map(id, run.outside.values()))
        assigned = {each.name for each in changes}
        places = [
            place
            for part in stage.snapshot.parts
            if not isinstance(part.owner, Optimizer)  # a call looks its state up
            for place in part.places(lambda x: id(x) in used or issubclass(type(x), nn.Module))
            if place.name not in assigned
        ]
        self._held = {id(each.value) for each in places}
        self._watched: list[Place] = [each for each in places if each.get is not None]
        self._getters: list[Any] = [each.get for each in self._watched]
        self._expected = [each.value for each in self._watched]

        self._arguments = self._add_open(run.leaves)
        self._assignments = []
        for change in changes:
            assert change.get is not None and change.put is not None
            olds: list[Any] = []
            found = trees.flatten(change.old, olds, floats=False)
            self._assignments.append(
                _Assignment(change.name, change.get, change.put, found, self._add_open(olds))
            )
        self._gradients_found = [
            (self.slot_of(owner), None if grad is None else self._add_open([grad]).start)
            for owner, grad in rehearsal.gradients_found.values()
        ]
        self._gradients_set = [
            (self.slot_of(owner), self.slot_of(grad)) for owner, grad in rehearsal.gradients_set.values()
        ]
        self._flags = [(self.slot_of(tensor), flag) for tensor, flag in rehearsal.flags_set.values()]
        self._result = self._template(run.result, run)
        self._new_values = [self._template(each.new, run) for each in changes]

    def __len__(self) -> int:
        return len(self._slots)

    def slot_of(self, tensor: Tensor | None) -> int:
        """Only for use while the dry run's stage is open."""
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self._slots)
            self._slots.append(tensor)
        return self._indices[id(tensor)]

    def is_open(self, slot: int) -> bool:
        return self._slots[slot] is None

    def _add_open(self, tensors: Sequence[Any]) -> slice:
        """Slots that each call fills."""
        first = len(self._slots)
        self._slots += [None] * len(tensors)
        for index, tensor in enumerate(tensors, first):
            if id(tensor) in self._indices or id(tensor) in self._held:
                self._twins.append((index, self.slot_of(tensor)))
            else:
                self._indices[id(tensor)] = index
        return slice(first, first + len(tensors))

    def _template(self, value: Any, run: DryRun) -> _Template:
        leaves: list[Any] = []
        structure = trees.flatten(value, leaves, floats=False)
        pairs = zip(leaves, map(run.call.position_of, leaves), strict=True)
        return _Template(
            structure, [(False, self.slot_of(x)) if at is None else (True, at) for x, at in pairs]
        )

    def fill(self, arguments: Sequence[Any]) -> list[Any] | str:
        """Gives the slots, or else what has changed so that the Python would do otherwise."""
        if not all(map(is_, [get() for get in self._getters], self._expected)):
            name = next(each.name for each in self._watched if each.get and each.get() is not each.value)
            return f"a new '{name}'"
        slots = self._slots.copy()
        slots[self._arguments] = arguments
        for each in self._assignments:
            found: list[Any] = []
            if trees.flatten(each.get(), found, floats=False) != each.found:
                return f"what '{each.name}' holds"
            slots[each.slots] = found
        for owner, index in self._gradients_found:
            if ((grad := slots[owner].grad) is None) != (index is None):
                return "which tensors have a .grad"
            if index is not None:
                slots[index] = grad
        if self._twins and any(slots[a] is not slots[b] for a, b in self._twins):
            return "which tensors are the same"
        return slots

    def set_gradients(self, slots: Sequence[Any]) -> None:
        """As the step does before the log has changed them."""
        for owner, grad in self._gradients_set:
            slots[owner].grad = slots[grad]

    def set_flags(self, slots: Sequence[Any]) -> None:
        for tensor, flag in self._flags:
            slots[tensor].requires_grad_(flag)

    def finish(self, values: Mapping[int, Any], slots: Sequence[Any]) -> Any:
        """Makes the assignments, and gives the step's result. `values` has the log's tensors by position."""
        for assignment, template in zip(self._assignments, self._new_values, strict=True):
            assignment.put(template.build(values, slots))
        return self._result.build(values, slots)
