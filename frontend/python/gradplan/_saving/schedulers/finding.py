"""Which scheduler drives an optimizer, and how often it is stepped."""

import gc
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..._caller import find_caller
from ..._capture.graph.optimizer_state import steps_taken
from ..._errors import Error
from .stock import members_of, position_of

Schedulers = Mapping[LRScheduler, int]
"""Each with the number of steps after which it advances."""

KEEP_NONE = "save(..., schedulers={}) keeps the present learning rate"


class Pace(NamedTuple):
    scheduler: LRScheduler
    interval: int
    waited: int  # steps since it last advanced


def refuse(problem: str, way_out: str) -> NoReturn:
    raise Error(f"{find_caller()}: cannot save the schedule: {problem}. {way_out}")


def check_schedulers(schedulers: Schedulers | None, optimizers: list[Optimizer]) -> None:
    if schedulers is None:
        return
    if not isinstance(schedulers, Mapping) or not all(isinstance(each, LRScheduler) for each in schedulers):
        raise TypeError("schedulers takes {scheduler: steps}, where it advances once in so many steps")
    for scheduler, interval in schedulers.items():
        name = type(scheduler).__name__
        if type(interval) is not int or interval < 1:
            raise ValueError(
                f"the steps between advances of {name} must be a whole number from 1, not {interval!r}"
            )
        if scheduler.optimizer not in optimizers:
            raise ValueError(f"the optimizer of {name} is not one of those that the steps were given")


def _living_schedulers(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers. Those that are part of another are left out."""
    found = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), LRScheduler) and vars(each).get("optimizer") is optimizer
    ]
    parts = {id(member) for each in found for member in members_of(each)}
    return [each for each in found if id(each) not in parts]


def _find(optimizer: Optimizer) -> list[LRScheduler]:
    if _living_schedulers(optimizer):
        gc.collect()  # one that the program has dropped may linger in a cycle
        if found := _living_schedulers(optimizer):
            return found
    if any("initial_lr" in group for group in optimizer.param_groups):
        refuse(
            "the optimizer has had a scheduler, but none of torch.optim.lr_scheduler's kind is there now",
            f"Keep that scheduler until the plan is saved; or {KEEP_NONE}",
        )
    return []


def _steps_of(optimizer: Optimizer) -> int:
    """As far as they are known: SGD does not count its eager steps."""
    counts = [int(state["step"]) for state in optimizer.state.values() if state.get("step") is not None]
    return max([steps_taken(optimizer), *counts])


def pace_of(optimizer: Optimizer, given: Schedulers | None) -> Pace | None:
    found = _find(optimizer) if given is None else [each for each in given if each.optimizer is optimizer]
    if not found:
        return None
    if len(found) > 1:
        refuse(
            f"the optimizer has several schedulers ({', '.join(type(each).__name__ for each in found)})",
            "Join them in a ChainedScheduler or SequentialLR, or name one with "
            "save(..., schedulers={scheduler: 1})",
        )
    (scheduler,) = found
    if isinstance(scheduler, ReduceLROnPlateau):
        refuse("ReduceLROnPlateau follows a metric that the plan does not have", KEEP_NONE)
    steps, advances = _steps_of(optimizer), position_of(scheduler)
    if given is None and advances < steps:
        refuse(
            f"{type(scheduler).__name__} has advanced {advances} times in {steps} steps, so not after each",
            "Say after how many steps it advances, as in save(..., schedulers={scheduler: len(loader)})",
        )
    interval = 1 if given is None else given[scheduler]
    return Pace(scheduler, interval, steps % interval)
