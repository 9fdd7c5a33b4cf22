"""Has the entries of a plan take their optimizer's options from its schedule, and advance that."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._capture.graph.optimizer_state import cell_for
from ..._capture.graph.trace import StateSlot
from ..._capture.recorder.assumptions import Assumption
from ..._dry_run.ahead import rehearse
from ..._options import Options
from ..._program import Program
from ..._replay.paths import Paths
from ..draft import Draft
from ..entry import saved_entry
from .finding import KEEP_NONE, Pace, Schedulers, pace_of, refuse
from .schedules import Place, Schedule, schedule_for
from .stock import LR, base_rate, position_of

_POSITION, _WAITED, _INTERVAL = "scheduler.last_epoch", "scheduler.steps_waited", "scheduler_interval"


def _name_of(place: Place) -> str:
    """As the capture names a hyperparameter."""
    group, (name, index) = place
    return ".".join(str(part) for part in (name, index, group or None) if part is not None)


def _scalar(number: float, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(number, dtype=dtype, device="cpu")


class _Keeper:
    """The schedule's state, by its names in a plan with one optimizer, and one step of it."""

    def __init__(self, pace: Pace, schedule: Schedule) -> None:
        self._schedule = schedule
        rates = {place: base_rate(pace.scheduler, place[0]) for place in schedule.places if place[1] == LR}
        self._rates = {place: rate for place, rate in rates.items() if rate != 0}
        self.hyperparameters = {_name_of(place): _scalar(rate) for place, rate in self._rates.items()}
        self.hyperparameters[_INTERVAL] = _scalar(pace.interval)
        self.counters = {f"scheduler.{_name_of(place)}": value for place, value in schedule.kept.items()}
        self.counters[_POSITION] = _scalar(position_of(pace.scheduler), torch.int64)
        self.counters[_WAITED] = _scalar(pace.waited, torch.int64)

    def step(self, **state: Tensor) -> dict[str, Tensor]:
        """Gives the options for this step, and the counters after it."""
        schedule, position = self._schedule, state[_POSITION].double()
        if schedule.last_position < math.inf:
            torch._assert_async(torch.logical_not(position > schedule.last_position), schedule.ending)
        kept = {place: state[f"scheduler.{_name_of(place)}"] for place in schedule.kept}
        results = {_name_of(place): value for place, value in schedule.at(position, kept).items()}
        for place, rate in self._rates.items():
            results[_name_of(place)] = results[_name_of(place)] * (state[_name_of(place)] / rate)

        waited = state[_WAITED] + 1
        is_due = waited.double() >= state[_INTERVAL]
        for place, value in schedule.advanced(position + 1, kept).items():
            results[f"scheduler.{_name_of(place)}"] = torch.where(is_due, value, kept[place])
        return results | {_POSITION: state[_POSITION] + is_due, _WAITED: torch.where(is_due, 0, waited)}


def _trace_of(function: Callable[..., Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    paths = Paths(Program(function, {}, [], lambda *_: None), Options({}, None, True), is_strict=True)
    return rehearse(paths, (), tensors, saved_entry, is_pure=True, repeats=0).trace.entry("")


def keep_scheduler(
    optimizer: Optimizer,
    drafts: Mapping[Draft, Sequence[Assumption]],
    given: Schedulers | None,
    max_steps: int | None,
) -> None:
    """Takes each entry with what it assumes. Raises Error for a scheduler that a plan cannot follow."""
    if not any(optimizer in each.saved.stepped for each in drafts) or not (pace := pace_of(optimizer, given)):
        return
    schedule = schedule_for(pace.scheduler, pace.interval, max_steps)
    cells = {
        place: cell_for(optimizer, (place[0], *place[1]), torch.float64).tensor for place in schedule.places
    }
    keeper = _Keeper(pace, schedule)
    state = keeper.hyperparameters | keeper.counters
    step = _trace_of(keeper.step, state)

    for draft, assumptions in drafts.items():
        for source in (source for each in assumptions for source in each.sources):
            if any(source.fetch(draft.saved.bindings) is cell for cell in cells.values()):
                refuse(
                    f"the step's Python depends on the value of {source.name}, which the scheduler changes",
                    KEEP_NONE,
                )
        scheduled = {_name_of(place): slot for place, cell in cells.items() if (slot := draft.slot_of(cell))}
        if not scheduled:
            continue
        prefix = next(slot.name.removesuffix(name) for name, slot in scheduled.items())
        for slot in scheduled.values():
            del draft.state[slot]
        slots = {
            name: StateSlot(
                prefix + name,
                tensor.dtype,
                (),
                "counter" if name in keeper.counters else "hyperparameter",
                False,
            )
            for name, tensor in state.items()
        }
        results = draft.inline(step, {name: draft.read(slot, state[name]) for name, slot in slots.items()})
        for name, slot in scheduled.items():
            draft.substitute(slot, results[name])
        if optimizer in draft.saved.stepped:
            for name in keeper.counters:
                draft.write(slots[name], results[name])
