"""The schedulers of torch.optim.lr_scheduler as tensor code.

Each rule takes a group's options from one position to the next, as `step()` does. Most of PyTorch's
schedulers start from the rate that they find, which is what lets them be chained, and so do these.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler as lrs

Key = tuple[str, int | None]  # an option's name, and its index if it is part of a tuple
Options = dict[Key, Tensor]
Rule = Callable[[Any, int, Options, Tensor], Options]
"""Takes a scheduler, the number of a group, its options and the new position. Gives those that it sets."""

LR: Key = ("lr", None)
_LAST_POSITION = 2**53


def members_of(scheduler: Any) -> Sequence[Any]:
    members: Sequence[Any] = vars(scheduler).get("_schedulers", ())
    return members


def position_of(scheduler: Any) -> int:
    is_chain = isinstance(scheduler, lrs.ChainedScheduler)
    return position_of(members_of(scheduler)[0]) if is_chain else int(scheduler.last_epoch)


def base_rate(scheduler: Any, group: int) -> float:
    """The rate that the user chose, and that the schedule varies."""
    if isinstance(scheduler, lrs.CyclicLR):
        return float(scheduler.max_lrs[group])
    options = scheduler.optimizer.param_groups[group]
    return float(
        options["max_lr"]
        if isinstance(scheduler, lrs.OneCycleLR)
        else options.get("initial_lr", options["lr"])
    )


def _scaled(factor: Callable[[Any, Tensor], Tensor], s: Any, _: int, options: Options, t: Tensor) -> Options:
    return {LR: options[LR] * factor(s, t)}


def _at(condition: Tensor, factor: float | Tensor, t: Tensor) -> Tensor:
    return torch.where(condition, factor, torch.ones_like(t))


def _step(s: Any, t: Tensor) -> Tensor:
    return _at((t > 0) & (t % s.step_size == 0), s.gamma, t)


def _multi_step(s: Any, t: Tensor) -> Tensor:
    factor = torch.ones_like(t)
    for milestone, count in s.milestones.items():
        factor = torch.where(t == milestone, s.gamma**count, factor)
    return factor


def _constant(s: Any, t: Tensor) -> Tensor:
    return torch.where(t == 0, s.factor, _at(t == s.total_iters, 1 / s.factor, t))


def _linear(s: Any, t: Tensor) -> Tensor:
    rise = s.end_factor - s.start_factor
    factor = 1 + rise / (s.total_iters * s.start_factor + (t - 1) * rise)
    return torch.where(t == 0, s.start_factor, _at(t <= s.total_iters, factor, t))


def _exponential(s: Any, t: Tensor) -> Tensor:
    return _at(t > 0, s.gamma, t)


def _polynomial(s: Any, t: Tensor) -> Tensor:
    left = s.total_iters - t
    return _at((t > 0) & (left >= 0), (left / (left + 1)) ** s.power, t)


def _wave(share: Tensor) -> Tensor:
    """From 1 down to 0, as the share goes from 0 to 1."""
    return (1 + torch.cos(math.pi * share)) / 2


def _cosine(s: Any, group: int, options: Options, t: Tensor) -> Options:
    lr, low = options[LR], s.eta_min
    onward = _wave(t / s.T_max) / _wave((t - 1) / s.T_max) * (lr - low) + low
    off_the_floor = lr + (float(s.base_lrs[group]) - low) * (1 - math.cos(math.pi / s.T_max)) / 2
    was_on_the_floor = (t - 1 - s.T_max) % (2 * s.T_max) == 0
    return {LR: torch.where(t == 0, lr, torch.where(was_on_the_floor, off_the_floor, onward))}


def _warm_restarts(s: Any, group: int, _: Options, t: Tensor) -> Options:
    share = t % s.T_0 / s.T_0
    start, length = s.T_0, s.T_0 * s.T_mult
    while s.T_mult > 1 and start < _LAST_POSITION:
        share = torch.where(t >= float(start), (t - float(start)) / float(length), share)
        start, length = start + length, length * s.T_mult
    return {LR: s.eta_min + (float(s.base_lrs[group]) - s.eta_min) * _wave(share)}


def _momentum(s: Any) -> Key:
    return ("betas", 0) if s.use_beta1 else ("momentum", None)


def _cyclic(s: Any, group: int, _: Options, t: Tensor) -> Options:
    cycles = torch.floor(t / s.total_size)
    share = t / s.total_size - cycles
    height = torch.where(share <= s.step_ratio, share / s.step_ratio, (share - 1) / (s.step_ratio - 1))
    if s.mode != "triangular":
        height = height * (0.5**cycles if s.mode == "triangular2" else s.gamma**t)
    low, high = float(s.base_lrs[group]), float(s.max_lrs[group])
    options = {LR: low + (high - low) * height}
    if s.cycle_momentum:
        options[_momentum(s)] = (
            s.max_momentums[group] - (s.max_momentums[group] - s.base_momentums[group]) * height
        )
    return options


def _one_cycle(s: Any, group: int, _: Options, t: Tensor) -> Options:
    levels = s.optimizer.param_groups[group]
    options: Options = {}
    for key, name in [(LR, "lr"), (_momentum(s), "momentum")] if s.cycle_momentum else [(LR, "lr")]:
        start = 0.0
        for phase in s._schedule_phases:
            share = (t - start) / (phase["end_step"] - start)
            first, last = float(levels[phase[f"start_{name}"]]), float(levels[phase[f"end_{name}"]])
            value = last + (first - last) * (_wave(share) if s._anneal_func_type == "cos" else 1 - share)
            options[key] = torch.where(t > start, value, options[key]) if key in options else value
            start = phase["end_step"]
    return options


def _chained(s: Any, group: int, options: Options, t: Tensor) -> Options:
    changed: Options = {}
    for member in members_of(s):
        changed |= advance(member, group, options | changed, t + (position_of(member) - position_of(s)))
    return changed


def _sequential(s: Any, group: int, options: Options, t: Tensor) -> Options:
    first, *others = members_of(s)
    changed = advance(first, group, options, t)
    for member, start in zip(others, s._milestones, strict=True):
        lr = torch.where(t == start, float(member.base_lrs[group]), options[LR])
        own = advance(member, group, options | {LR: lr}, t - start)
        changed = {
            key: torch.where(t >= start, (options | own)[key], (options | changed)[key])
            for key in changed | own
        }
    return changed


_RULES: dict[type, Rule] = {
    lrs.StepLR: partial(_scaled, _step),
    lrs.MultiStepLR: partial(_scaled, _multi_step),
    lrs.ConstantLR: partial(_scaled, _constant),
    lrs.LinearLR: partial(_scaled, _linear),
    lrs.ExponentialLR: partial(_scaled, _exponential),
    lrs.PolynomialLR: partial(_scaled, _polynomial),
    lrs.CosineAnnealingLR: _cosine,
    lrs.CosineAnnealingWarmRestarts: _warm_restarts,
    lrs.CyclicLR: _cyclic,
    lrs.OneCycleLR: _one_cycle,
    lrs.ChainedScheduler: _chained,
    lrs.SequentialLR: _sequential,
}


def has_rule(scheduler: Any) -> bool:
    """Not if it runs code of the user's, as a subclass or LambdaLR does."""
    is_stock = type(scheduler) in _RULES and vars(scheduler).get("_scale_fn_custom") is None
    can_recover = type(scheduler) is not lrs.ConstantLR or scheduler.factor != 0
    # PyTorch fails on reaching a joined scheduler in any later place of a sequence.
    can_start = type(scheduler) is not lrs.SequentialLR or not any(map(members_of, members_of(scheduler)[1:]))
    return is_stock and can_recover and can_start and all(map(has_rule, members_of(scheduler)))


def advance(scheduler: Any, group: int, options: Options, position: Tensor) -> Options:
    return _RULES[type(scheduler)](scheduler, group, options, position)


def last_position(scheduler: Any) -> float:
    """OneCycleLR raises an error past its end."""
    members = members_of(scheduler)
    if type(scheduler) is lrs.SequentialLR:
        return last_position(members[-1]) + max(scheduler._milestones, default=0)
    if type(scheduler) is lrs.OneCycleLR:
        return scheduler.total_steps
    return min(map(last_position, members), default=math.inf)
