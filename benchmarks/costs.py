"""Fits the constants of the CPU's cost model to the times of the workloads' launches on this machine.

A launch is taken to last a fixed time, plus its operations, plus its bytes, which are cheaper if they fit in
the cache. The fit makes the relative errors small. Its unit of time is one operation of a product.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.examples import output_of
from benchmarks.overheads import saved_step
from benchmarks.workloads import NAMES

STEPS = 7
CACHE_BYTES = 8 << 20  # `cache_bytes` in codegen/cpu/machine.h
Floats = NDArray[np.float64]


def measure(name: str, folder: Path) -> list[list[float]]:
    """For each launch: 1, its flops in and outside a product, its bytes in and beyond cache, and its time."""
    output_of(*saved_step(name, folder), "--steps", STEPS, "--trace", folder / "trace.json")
    runs = defaultdict(list)
    for event in json.loads((folder / "trace.json").read_text())["traceEvents"]:
        runs[event["args"]["launch"]].append(event)
    rows = []
    # In a loop, a launch's bytes include the chunks of all trips, so those are left out.
    for events in (each for each in runs.values() if len(each) <= STEPS):
        flops, size = events[0]["args"]["flops"], events[0]["args"]["bytes"]
        is_product, is_cached = events[0]["name"].startswith(("dot", "conv_")), size <= CACHE_BYTES
        work = [flops * is_product, flops * (not is_product), size * is_cached, size * (not is_cached)]
        rows.append([1, *work, statistics.median(each["dur"] for each in events)])
    return rows


def fit(counts: Floats, times: Floats) -> Floats:
    """The time for each of the counts. One that would be negative is left at zero."""
    relative = counts / times[:, None]
    scales, costs = np.linalg.norm(relative, axis=0), np.zeros(counts.shape[1])
    kept = scales > 0
    while True:
        costs[kept] = np.linalg.lstsq(relative[:, kept] / scales[kept], np.ones(len(times)))[0] / scales[kept]
        if costs.min() >= 0:
            return costs
        kept[worst := (costs * scales).argmin()], costs[worst] = False, 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark costs", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="default: all")
    with tempfile.TemporaryDirectory() as folder:
        rows = np.array([row for name in parser.parse_args().names for row in measure(name, Path(folder))])
    counts, times = rows[:, :-1], rows[:, -1]
    costs = fit(counts, times)
    launch, product, operation, cached, uncached = costs
    print("| Constant | In | Fitted |\n| --- | --- | --- |")
    for constant, place, value, unit in (
        ("launch_time", "codegen/cpu/machine.h", launch, product),
        ("byte_time", "codegen/cpu/machine.h", uncached, product),
        ("kCachedShare", "passes/cost.h", cached, uncached),
        ("kTimePerOperation", "passes/cost.cpp", operation, product),
    ):
        print(f"| `{constant}` | `{place}` | {f'{value / unit:.3g}' if unit else 'too few launches tell'} |")
    error = np.median(np.abs(counts @ costs / times - 1))
    print(f"\nOver {len(rows):,} launches, the median error of the fitted model is {error:.0%}.")


if __name__ == "__main__":
    main()
