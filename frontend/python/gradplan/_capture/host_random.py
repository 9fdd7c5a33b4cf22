"""Keeps the captured code away from the random generators that a plan does not have."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from .locations import refuse
from .patching import Patches

_MODULES: dict[str, Any] = {"Python's random generator": random, "NumPy's random generator": np.random}
GLOBAL_GENERATORS = {name: module.shuffle.__self__ for name, module in _MODULES.items()}


def state_access(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
    """How to get and set its state, if it is one of Python's or NumPy's random generators."""
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.RandomState):
        return generator.get_state, generator.set_state
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    return None


def refuse_draw(generator: str, where: str | None = None) -> NoReturn:
    refuse(
        "side_effect",
        f"this uses {generator}, so a plan would repeat one draw for ever",
        "Draw with torch.rand and its like, or draw outside the step and pass the result in",
        where,
    )


def _refusing(generator: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse_draw(generator)


def _refuse_seeding(*_: Any, **__: Any) -> NoReturn:
    refuse(
        "side_effect", "a plan cannot reseed PyTorch's random generator", "Seed it before calling the step"
    )


def patch(patches: Patches) -> None:
    """Other ways to a generator show as a change of its state."""
    for generator, module in _MODULES.items():
        for name, function in list(vars(module).items()):
            if getattr(function, "__self__", None) is GLOBAL_GENERATORS[generator] and "state" not in name:
                patches.function(module, name, _refusing(generator))
    # Unseeded generators start from here.
    patches.function(random, "_urandom", _refusing("the system's random generator"))
    for owner in (torch, torch.random):
        for name in ("manual_seed", "seed", "set_rng_state"):
            patches.function(owner, name, _refuse_seeding)
    for owner in (torch.cuda, torch.cuda.random):
        for name in ("manual_seed", "seed", "set_rng_state"):
            patches.function(owner, name, _refuse_seeding)
            patches.function(owner, f"{name}_all", _refuse_seeding)
