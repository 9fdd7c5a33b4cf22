"""Keeps a dry run away from the global random generators, whose effects a plan could not repeat.

Other threads may draw from them meanwhile. So it goes by the step's own calls, and not by their states.
"""

import random
import threading
from typing import Any, NoReturn

import numpy as np
import torch

from .._capture.base.locations import refuse
from .._capture.base.patching import Patches
from .._capture.base.reachable import Reachable
from .._replay.call import thread
from .snapshot import StatePart, state_part

_PYTHONS, _NUMPYS = (vars(module)["shuffle"].__self__ for module in (random, np.random))
PYTHONS, NUMPYS = "Python's random generator", "NumPy's random generator"
_RESEEDING = ("manual_seed", "seed", "set_state", "set_offset")


def refuse_draw(generator: str, where: str | None = None) -> NoReturn:
    problem = f"this uses {generator}, so a plan would repeat one draw for ever"
    refuse("side_effect", problem, "Draw with torch.rand and its like, or pass the draw in", where)


def check_builtin(function: Any) -> None:
    """Takes each function in C that is about to be called."""
    owner = function.__self__
    if (owner is not _PYTHONS and type(owner) is not torch.Generator) or thread.call is None:
        return
    if owner is _PYTHONS and function.__name__ != "getstate":
        refuse_draw(PYTHONS)
    if function.__name__ in _RESEEDING and owner in (torch.default_generator, *torch.cuda.default_generators):
        problem = "this reseeds PyTorch's random generator, which a plan cannot do"
        refuse("side_effect", problem, "Seed it before calling the step")


def _numpy_draw(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Python's profiler does not see NumPy's methods."""
    if thread.call is not None and thread.call.rehearsal is not None:
        refuse_draw(NUMPYS)
    return original(*args, **kwargs)


PATCHES = Patches()
for _name, _function in vars(np.random).items():
    if getattr(_function, "__self__", None) is _NUMPYS and "state" not in _name:
        PATCHES.function(np.random, _name, _numpy_draw)


def watched_states(reachable: Reachable) -> dict[int, StatePart | None]:
    """By the id of each global generator. A state shows the draws that no call has, as by an alias."""
    is_alone = threading.active_count() == 1
    has_alias = any(each is _NUMPYS for _, each in reachable.of_kind(np.random.RandomState))
    return {
        id(_PYTHONS): state_part(PYTHONS, _PYTHONS) if is_alone else None,
        id(_NUMPYS): state_part(NUMPYS, _NUMPYS) if is_alone or has_alias else None,
    }
