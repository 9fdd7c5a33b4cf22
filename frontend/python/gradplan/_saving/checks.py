"""Has a saved plan check what the capture assumed of the numbers that `gradplan-run --set` can change."""

import sys
from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from .._capture.graph.optimizer_state import cell_for
from .._capture.graph.sources import INPUT
from .._capture.recorder.assumptions import Assumption
from .draft import Draft


def _only_skips_a_term(assumption: Assumption, draft: Draft, optimizers: Iterable[Optimizer]) -> bool:
    """PyTorch's optimizers leave out a decay or momentum of 0. The plan multiplies by it, to the same end."""
    if len(assumption.sources) != 1:
        return False
    cell = assumption.sources[0].fetch(draft.saved.bindings)
    for optimizer in optimizers:
        if not type(optimizer).__module__.startswith("torch.optim."):
            continue
        for number, group in enumerate(optimizer.param_groups):
            is_plain = not (group.get("dampening") or group.get("nesterov"))
            for key in ("weight_decay", "momentum") if is_plain else ("weight_decay",):
                if cell_for(optimizer, (number, key, None), torch.float64).tensor is cell:
                    return all(
                        assumption.holds_for([each]) for each in (sys.float_info.min, sys.float_info.max)
                    )
    return False


def binding_assumptions(draft: Draft, optimizers: Iterable[Optimizer]) -> list[Assumption]:
    """Those without which the plan would be wrong."""
    return [each for each in draft.saved.assumptions if not _only_skips_a_term(each, draft, optimizers)]


def add_checks(draft: Draft, assumptions: Iterable[Assumption]) -> None:
    """A hyperparameter that no operator reads is not in the plan, so nothing can change it."""
    state = {slot.name for slot in draft.state}
    for assumption in assumptions:
        if settable := [each for each in assumption.sources if each.role == INPUT or each.name in state]:
            draft.inline(assumption.as_check(settable))
