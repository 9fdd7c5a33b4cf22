"""How long each workload's whole step takes to compile, and how much memory beyond its own tensors.

Run it as `python -m benchmarks.compile_time`. Each workload gets a fresh process and an empty cache.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gradplan
from benchmarks.workloads import NAMES, SIZES, load


def resident_mebibytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def table_row(name: str, size: str, target: str) -> str:
    workload = load(name, size)
    optimizer = workload.optimizer(workload.module.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = resident_mebibytes("VmRSS"), time.perf_counter()
    step = gradplan.compile(workload.module, workload.inputs, optimizer=optimizer, target=target)
    seconds, extra = time.perf_counter() - start, resident_mebibytes("VmHWM") - before
    return f"| `{name}` | {seconds:.1f} | {extra:,.0f} | {step.report['peak_bytes'] / 2**20:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="default: all")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    print("| Workload | Compiling, s | Compiling, MiB | The plan's peak, MiB |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADPLAN_CACHE_DIR"] = cache
        for name in arguments.names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(table_row, name, arguments.size, arguments.target).result(), flush=True)


if __name__ == "__main__":
    main()
