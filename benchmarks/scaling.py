"""How the workloads use many cores: modelled from their plans' tiles, or with --run, timed on this machine.

In the model a launch costs its operations or its bytes, whichever takes longer, and its tiles are equal.
So P cores take ceil(tiles / P) turns over it. It knows nothing of the memory's bandwidth, which cores share.
"""

import argparse
import math
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

import gradplan
from benchmarks import precisions
from benchmarks.workloads import NAMES, SIZES, load

OPERATIONS_PER_BYTE = 10  # `byte_time` in codegen/cpu/machine.h
TIMED_STEPS = 3
Launch = Mapping[str, Any]


def cost_on(cores: int, launch: Launch) -> float:
    # In a loop, a launch's bytes include the chunks of all trips.
    cost = max(launch["runs"] * launch["flops"], OPERATIONS_PER_BYTE * launch["moved_bytes"])
    return float(cost * math.ceil(launch["tiles"] / cores) / launch["tiles"])


def efficiency(cores: int, launches: Iterable[Launch]) -> float:
    alone, shared = zip(*((cost_on(1, each), cost_on(cores, each)) for each in launches), strict=True)
    return float(sum(alone) / sum(shared) / cores)


def print_model(names: Iterable[str], size: str, cores: int) -> None:
    print(
        f"| Workload | Modelled use of {cores} cores | Kernels that leave the most idle, with their tiles |"
    )
    print("| --- " * 3 + "|")
    for name in names:
        workload = load(name, size)
        optimizer = workload.optimizer(workload.module.parameters())
        step = gradplan.compile(workload.module, workload.inputs, optimizer=optimizer, max_threads=cores)
        launches = step.report["entries"]["train"]["launches"]
        idle = Counter[str]()
        for each in launches:
            idle[f"`{each['name']}` {each['tiles']}"] += int(cores * cost_on(cores, each) - cost_on(1, each))
        worst = ", ".join(kernel for kernel, _ in idle.most_common(4))
        print(f"| `{name}` | {efficiency(cores, launches):.0%} | {worst} |", flush=True)


def milliseconds_of(step: Callable[..., Any], inputs: Iterable[torch.Tensor]) -> float:
    times = []
    for _ in range(1 + TIMED_STEPS):
        start = time.perf_counter()
        step(*inputs)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def race(name: str, size: str) -> dict[str, float]:
    """The milliseconds of gradplan's step and of eager's, on 1, 2, 4 and so on up to all of the cores."""
    cores, steps = len(os.sched_getaffinity(0)), {}
    for system, options in ("gradplan", {}), ("eager", {"fused": True}):
        workload = load(name, size)
        optimizer = workload.optimizer(workload.module.parameters(), **options)
        step = precisions.training_step(workload.module, optimizer, "default", torch.device("cpu"))
        steps[system] = gradplan.jit(step) if system == "gradplan" else step
    times = {}
    for threads in sorted({*(2**power for power in range(cores.bit_length())), cores}):
        torch.set_num_threads(threads)
        for system, step in steps.items():
            time.sleep(0.25)  # lets the other system's threads stop spinning
            times[f"{system}_{threads}_ms"] = milliseconds_of(step, workload.inputs)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark scaling", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="default: all")
    parser.add_argument("--size", choices=SIZES, help="default: full, or bench with --run")
    parser.add_argument("--cores", type=int, default=32, help="for the model")
    parser.add_argument("--run", action="store_true", help="race eager on more and more threads")
    args = parser.parse_args()
    if args.cores < 1:
        parser.error("--cores must be positive")
    if not args.run:
        print_model(args.names, args.size or "full", args.cores)
    for name in args.names if args.run else ():
        times = race(name, args.size or "bench")
        print(f"{name}:", ", ".join(f"{key} {value:.1f}" for key, value in times.items()), flush=True)


if __name__ == "__main__":
    main()
