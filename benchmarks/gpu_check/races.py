"""Times gradplan against its peers, on the cases that matter most first, for as long as there is time."""

import argparse
import math
import time
from collections.abc import Sequence
from typing import Any

from benchmarks import peers
from benchmarks.peers import Case

from .session import Figures, Session, forkserver

PRECISIONS = ("default", "f16", "bf16")
_FIRST_CASES = (
    Case("resnet18", "default"),
    Case("resnet18", "f16"),
    Case("gpt", "bf16"),
    Case("pinn", "default"),
    Case("mlp", "default"),
    Case("stylegan2_pl", "default"),
    Case("unet_masked", "bf16"),
)
_LOSS_BOUNDS = {"f32": 1e-3, "default": 1e-2, "tf32": 1e-2, "f16": 2e-2, "bf16": 5e-2}
_ROUNDS, _TURN_SECONDS = 3, 0.25
_TURN_OVERRUN = 1.6  # a turn ends with a whole burst of steps
_EXIT_SECONDS = 0.7
_PATIENCE = 20  # seconds for a turn, after which the system is taken to hang
_LEAST_START_SECONDS = 15


def _verdict(systems: dict[str, dict[str, Any]], precision: str) -> Figures:
    """A peer that cannot run a case is no failure of ours. One that starts from another loss is."""
    ours = systems["gradplan"]
    if ours.get("is_late"):
        return {"skipped": "gradplan was still compiling"}
    if "failed" in ours:
        return {"failed": ours["failed"]}
    for system, theirs in systems.items():
        sums_in_bf16 = (system, precision) == ("jax", "bf16")
        if "losses" not in theirs or sums_in_bf16 or not all(map(math.isfinite, theirs["losses"])):
            continue
        if not all(map(math.isfinite, ours["losses"])):
            return {"failed": f"the loss is not finite, and {system}'s is"}
        first, their_first = ours["losses"][0], theirs["losses"][0]
        if not math.isclose(first, their_first, rel_tol=_LOSS_BOUNDS[precision]):
            return {"failed": f"the first loss is {first:.6g}, but {system}'s is {their_first:.6g}"}
    return {}


def _record(session: Session, case: Case, systems: dict[str, dict[str, Any]]) -> None:
    times = {f"{system}_ms": each["step_ms"] for system, each in systems.items() if "step_ms" in each}
    best = min((ms for key, ms in times.items() if key != "gradplan_ms"), default=None)
    lead = best / times["gradplan_ms"] if best and "gradplan_ms" in times else None
    late = [system for system, each in systems.items() if each.get("is_late")]
    figures = times | {"lead": lead} | ({"late": ",".join(late)} if late else {})
    session.results.add(
        "race", " ".join(case), **_verdict(systems, case.precision), **figures, systems=systems
    )


def run(session: Session, cases: Sequence[Case], rivals: Sequence[str], footprints: float) -> None:
    """A case takes `footprints` times eager's memory, for all of the systems."""
    settings = argparse.Namespace(
        systems=["gradplan", *rivals],
        size=session.size("full"),
        device=session.device,
        target="cuda",
        rounds=1 if session.is_rehearsal else _ROUNDS,
        seconds=0.01 if session.is_rehearsal else _TURN_SECONDS,
        patience=None if session.is_rehearsal else _PATIENCE,
    )
    ordered = [case for case in _FIRST_CASES if case in cases]
    ordered += [case for case in cases if case not in ordered]
    for wave in session.waves(ordered, len(settings.systems), footprints):
        racer_seconds = settings.rounds * settings.seconds * _TURN_OVERRUN + _EXIT_SECONDS
        ready_by = session.deadline - len(wave) * len(settings.systems) * racer_seconds
        if ready_by - time.monotonic() < _LEAST_START_SECONDS:
            for case in wave:
                session.results.add("race", " ".join(case), skipped="there was no time left")
            continue
        for case, systems in peers.race(wave, settings, forkserver(), ready_by):
            _record(session, case, systems)
