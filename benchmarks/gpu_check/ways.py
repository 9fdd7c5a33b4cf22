"""Each way to run a heavy launch, forced in turn, and libraries that are absent or at fault."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from gradplan import _cache

from . import accuracy
from .session import Figures, Session

KINDS = ("kernel", "tiling", "cublaslt", "cudnn")
_LIBRARIES = KINDS[2:]
_FLAW = "GRADPLAN_SIMULATOR_LIBRARY_FLAW"
SITUATIONS = {
    "timed": {},
    **{kind: {"GRADPLAN_TUNING": kind} for kind in KINDS},
    "absent": {"GRADPLAN_CUBLASLT": os.devnull, "GRADPLAN_CUDNN": os.devnull},
}
SIMULATED_SITUATIONS = {flaw: {_FLAW: flaw} for flaw in ("refuses", "wrong")}
# With these costs, small products and convolutions get all the ways that large ones do.
_AS_IF_LARGE = {
    "multiprocessors": 4,
    "launch_cycles": 20,
    "latency_cycles": 20,
    "min_narrowed_bytes": 0,
    "min_tuned_cycles": 0,
    "tries_every_way": 1,
}


@contextmanager
def as_if_large() -> Iterator[None]:
    plan_for = _cache.plan_for

    def with_costs(state: Any, entries: Any, settings: Any) -> Any:
        return plan_for(state, entries, {**settings, "costs": _AS_IF_LARGE})

    with mock.patch.object(_cache, "plan_for", with_costs):
        yield


def fault_of(situation: str, figures: Figures) -> str | None:
    if situation in ("absent", *SIMULATED_SITUATIONS):
        return "a library ran" if any(figures[f"by_{each}"] for each in _LIBRARIES) else None
    if figures["rejected"]:
        return f"a way was rejected: {figures['rejections'][0]}"
    if situation in _LIBRARIES and figures[f"for_{situation}"] and not figures[f"by_{situation}"]:
        return f"{situation} never ran"
    return None


def is_right(session: Session, name: str, precision: str, situation: str) -> Figures:
    with mock.patch.dict(os.environ, (SITUATIONS | SIMULATED_SITUATIONS)[situation]), as_if_large():
        figures = accuracy.against_eager(session, name, "tiny", precision)
    return figures | {"failed": figures["failed"] or fault_of(situation, figures)}
