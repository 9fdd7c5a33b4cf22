"""Each workload at the size that users run: the time and memory to compile it, and the memory of its plan.

Each compilation gets a fresh process and an empty cache. The peers' peaks are those of footprints.py.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import gradplan
from benchmarks.examples import BUILD
from benchmarks.peers import mebibytes
from benchmarks.workloads import NAMES, load

MIB = 2**20
FOOTPRINTS = json.loads((Path(__file__).parent / "workloads/footprints.json").read_text())
# A budget is this share of eager's peak.
SHARES = {"unet_masked": 3, "gpt": 3, "pinn": 3, "pyramid_seg": 3, "stylegan2_pl": 2, "resnet18": 2}


@dataclass
class Compiled:
    seconds: float
    extra_mebibytes: float
    peak_bytes: int
    arena_waste: float
    flops: int


def compile_here(name: str, budget: int | None, folder: Path | None) -> Compiled:
    workload = load(name, "full")
    optimizer = workload.optimizer(workload.module.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = mebibytes("VmRSS"), time.perf_counter()
    step = gradplan.compile(workload.module, workload.inputs, optimizer=optimizer, memory_budget=budget)
    seconds, extra = time.perf_counter() - start, mebibytes("VmHWM") - before
    report = step.report
    entry = report["entries"]["train"]
    if folder:
        step.save(folder / "step.gplan")
        for slot, x in zip(entry["inputs"], workload.inputs, strict=True):
            np.save(folder / f"{slot['name']}.npy", x.numpy())
    waste = report["arena_bytes"] / entry["live_bytes"] - 1
    return Compiled(seconds, extra, report["peak_bytes"], waste, entry["flops"])


def compile_apart(name: str, budget: int | None = None, folder: Path | None = None) -> Compiled:
    with (
        tempfile.TemporaryDirectory() as os.environ["GRADPLAN_CACHE_DIR"],
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(compile_here, name, budget, folder).result()


def print_free_plans(names: list[str]) -> dict[str, Compiled]:
    print("| Workload | Compiling, s | Compiling, MiB | Peak, MiB | Better peer, MiB | Share | Arena waste |")
    print("| --- " * 7 + "|")
    plans, shares = {}, []
    for name in names:
        plan = plans[name] = compile_apart(name)
        peer = min(FOOTPRINTS[name]["eager_bytes"], FOOTPRINTS[name]["xla_bytes"])
        shares += [plan.peak_bytes / peer] if name != "mlp" else []
        print(
            f"| `{name}` | {plan.seconds:.1f} | {plan.extra_mebibytes:,.0f} | {plan.peak_bytes / MIB:,.1f} "
            f"| {peer / MIB:,.1f} | {plan.peak_bytes / peer:.2f} | {plan.arena_waste:.1%} |",
            flush=True,
        )
    if shares:
        print(f"\nThe geometric mean of the shares, without `mlp`, is {geometric_mean(shares):.2f}.")
    return plans


def print_budgets(free: dict[str, Compiled], run: str | None, folder: Path) -> None:
    print("\n| Workload | Budget | Budget, MiB | Peak, MiB | More operations | Compiling, s | Arena waste |")
    print("| --- " * 7 + "|")
    peaks = {}
    for name in (name for name in SHARES if name in free):
        budget = FOOTPRINTS[name]["eager_bytes"] // SHARES[name]
        plan = compile_apart(name, budget, folder if name == run else None)
        peaks[name] = plan.peak_bytes
        print(
            f"| `{name}` | 1/{SHARES[name]} of eager | {budget / MIB:,.0f} | {plan.peak_bytes / MIB:,.0f} "
            f"| {plan.flops / free[name].flops - 1:.1%} | {plan.seconds:.1f} | {plan.arena_waste:.1%} |",
            flush=True,
        )
    if run in peaks:
        print_real_step(run, peaks[run], folder)


def print_tight_unets() -> None:
    """A fifth of eager's peak; and for one image, half of what the free plan needs beyond its state."""
    print("\n| `unet_masked` | Budget, MiB | Peak, MiB | More operations |\n" + "| --- " * 4 + "|")
    workload = load("unet_masked", "full")
    optimizer = workload.optimizer(workload.module.parameters())
    for images in (len(workload.inputs[0]), 1):
        inputs = [each[:images].clone() for each in workload.inputs]
        compile_with = partial(gradplan.compile, workload.module, inputs, optimizer=optimizer)
        free = compile_with().report
        half = (free["peak_bytes"] + free["state_bytes"]) // 2
        budget = half if images == 1 else FOOTPRINTS["unet_masked"]["eager_bytes"] // 5
        try:
            tight = compile_with(memory_budget=budget).report
        except gradplan.BudgetError as error:
            tight = compile_with(memory_budget=error.minimum_bytes).report
        more = tight["entries"]["train"]["flops"] / free["entries"]["train"]["flops"] - 1
        print(
            f"| A batch of {images} | {budget / MIB:,.0f} | {tight['peak_bytes'] / MIB:,.0f} | {more:.1%} |",
            flush=True,
        )


def print_real_step(name: str, peak_bytes: int, folder: Path) -> None:
    files = sorted(folder.glob("*.npy"))
    command = [BUILD / "bin/gradplan-run", folder / "step.gplan", *(f"--input={f.stem}={f}" for f in files)]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        raise RuntimeError(f"gradplan-run ended with the wait status {status}")
    print(
        f"\nA real step of `{name}` under its budget took {time.perf_counter() - start:.0f} s and "
        f"{usage.ru_maxrss / 1024:,.0f} MiB of resident memory, for a plan of {peak_bytes / MIB:,.0f} MiB "
        f"and {sum(file.stat().st_size for file in files) / MIB:,.0f} MiB of data files."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark full_size", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="default: all")
    parser.add_argument("--run", choices=SHARES, help="also run a step of this one under its budget")
    parser.add_argument("--tight", action="store_true", help="only the U-Net under its tightest budgets")
    arguments = parser.parse_args()
    if arguments.tight:
        print_tight_unets()
        return
    with tempfile.TemporaryDirectory() as folder:
        print_budgets(print_free_plans(arguments.names), arguments.run, Path(folder))


if __name__ == "__main__":
    main()
