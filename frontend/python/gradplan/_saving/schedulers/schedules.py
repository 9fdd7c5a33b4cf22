"""The two forms in which a plan holds a scheduler: its rule, or else a table of what it will do."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from . import stock
from .forecast import forecast, twin_of
from .stock import LR, Key, Options

_COMPARED_ADVANCES = 2000
_LISTED_ADVANCES = 100_000

Place = tuple[int, Key]  # an option of a group
Values = dict[Place, Tensor]


class Schedule(Protocol):
    """Its methods are captured. A position is a float64 tensor."""

    places: list[Place]  # the options that it sets
    kept: Values  # the first values of what it keeps from step to step
    last_position: float
    ending: str  # the error for a step after that

    def at(self, position: Tensor, kept: Values) -> Values: ...

    def advanced(self, position: Tensor, kept: Values) -> Values:
        """What it keeps once it has moved to this position."""


class ByRule:
    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        self.kept: Values = {}
        self.is_faithful = True
        """Whether the scheduler does follow the rule. One that was stepped by hand in odd ways may not."""
        for group, future in enumerate(forecast(scheduler, _COMPARED_ADVANCES)):
            before = {key: values[:-1] for key, values in future.items()}
            positions = (
                stock.position_of(scheduler)
                + 1
                + torch.arange(len(before[LR]), dtype=torch.float64, device="cpu")
            )
            changed = stock.advance(scheduler, group, before, positions)
            self.kept |= {(group, key): future[key][0].clone() for key in changed}
            self.is_faithful &= all(
                torch.allclose(
                    values, future[key][1:], rtol=1e-7, atol=1e-12 * future[key].abs().max().item()
                )
                for key, values in (before | changed).items()
            )
        self.places = list(self.kept)
        self.last_position = stock.last_position(scheduler)
        self.ending = f"OneCycleLR has come to its end, after {self.last_position} advances"

    def at(self, position: Tensor, kept: Values) -> Values:
        return kept

    def advanced(self, position: Tensor, kept: Values) -> Values:
        values: Values = {}
        for group in dict.fromkeys(group for group, _ in kept):
            options: Options = {key: value for (number, key), value in kept.items() if number == group}
            changed = stock.advance(self._scheduler, group, options, position)
            values |= {(group, key): value for key, value in changed.items()}
        return values


def _without_level_end(values: Tensor) -> list[float]:
    changes = (values[1:] != values[:-1]).nonzero()
    return values[: int(changes[-1]) + 2 if len(changes) else 1].tolist()


class ByTable:
    def __init__(self, scheduler: LRScheduler, advances: int) -> None:
        groups = forecast(scheduler, advances)
        tables = {
            (n, key): _without_level_end(values)
            for n, group in enumerate(groups)
            for key, values in group.items()
        }
        self._tables = {place: table for place, table in tables.items() if len(table) > 1 or place[1] == LR}
        self._first = stock.position_of(scheduler)
        self.places = list(self._tables)
        self.kept: Values = {}
        self.last_position: float = self._first + len(groups[0][LR]) - 1
        name = type(scheduler).__name__
        self.ending = f"the plan has the values of {name} from {self._first} to {self.last_position} advances"
        if len(groups[0][LR]) > advances:
            self.ending += "; to go on, save it with a larger max_steps"

    def at(self, position: Tensor, kept: Values) -> Values:
        torch._assert_async(torch.logical_not(position < self._first), self.ending)
        row = (position - self._first).long().reshape(1)
        return {
            place: torch.tensor(table, dtype=torch.float64, device="cpu")[
                row.clamp(0, len(table) - 1)
            ].reshape(())
            for place, table in self._tables.items()
        }

    def advanced(self, position: Tensor, kept: Values) -> Values:
        return kept


def schedule_for(scheduler: LRScheduler, interval: int, max_steps: int | None) -> Schedule:
    if stock.has_rule(scheduler) and (rule := ByRule(twin_of(scheduler))).is_faithful:
        return rule
    return ByTable(scheduler, _LISTED_ADVANCES if max_steps is None else math.ceil(max_steps / interval))
