"""Plots the time of a step against its memory, under budgets and in eager with checkpoints."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradplan
from benchmarks.footprints import LiveBytes
from benchmarks.workloads import load
from benchmarks.workloads.common import Workload

MIB = 2**20
BUDGETS = 3
ROUNDS = 5
# Where a user would put checkpoints: around each repeated block.
BLOCKS: dict[str, Callable[[nn.Module], list[nn.Module]]] = {
    "gpt": lambda model: list(model.get_submodule("blocks").children()),
    "resnet18": lambda model: list(model.get_submodule("blocks").children()),
}

Contestant = tuple[float, Callable[[], object]]  # its MiB, and its step


def eager(workload: Workload, blocks: list[nn.Module]) -> Contestant:
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    module = workload.module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = workload.optimizer(module.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        module(*workload.inputs).backward()
        optimizer.step()

    with LiveBytes() as live:
        live.track([list(module.parameters()), list(module.buffers()), workload.inputs])
        step()
        step()
    return live.peak / MIB, step


def plans(workload: Workload) -> list[Contestant]:
    optimizer = workload.optimizer(workload.module.parameters())
    compile_for = partial(gradplan.compile, workload.module, workload.inputs, optimizer=optimizer)
    steps = [compile_for()]
    try:
        compile_for(memory_budget=1)
    except gradplan.BudgetError as refusal:
        spare = steps[0].report["peak_bytes"] - refusal.minimum_bytes
        shares = [2**-k for k in range(1, BUDGETS)] + [0]
        steps += [compile_for(memory_budget=refusal.minimum_bytes + int(spare * share)) for share in shares]
    return [(step.report["peak_bytes"] / MIB, partial(step, *workload.inputs)) for step in steps]


def race(name: str) -> dict[str, list[tuple[float, float]]]:
    """The MiB and the milliseconds of each contestant."""
    with_checkpoints = load(name, "bench")
    teams = {
        "gradplan": plans(load(name, "bench")),
        "eager": [eager(load(name, "bench"), [])],
        "eager, with checkpoints": [eager(with_checkpoints, BLOCKS[name](with_checkpoints.module))],
    }
    times: dict[Contestant, list[float]] = {each: [] for team in teams.values() for each in team}
    for _ in range(ROUNDS):
        for (_, step), seconds in times.items():
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
    return {
        k: [(each[0], 1e3 * statistics.median(times[each])) for each in team] for k, team in teams.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark tradeoff", description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/tradeoff.png"))
    arguments = parser.parse_args()
    figure, panels = plt.subplots(1, len(BLOCKS), figsize=(9, 3.2), layout="constrained")
    for panel, name in zip(panels, BLOCKS, strict=True):
        for label, points in race(name).items():
            print(
                name,
                label,
                ", ".join(f"{mib:.0f} MiB in {ms:.0f} ms" for mib, ms in points),
                sep=": ",
                flush=True,
            )
            panel.plot(*zip(*points, strict=True), marker="o", label=label)
        panel.set(title=name, xlabel="Peak memory, MiB", ylabel="Step, ms", xlim=0, ylim=0)
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(arguments.plot, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main()
