"""What can be counted of the workloads' CUDA plans at size full, with no GPU. Nothing here is timed.

Every kernel goes through ptxas, and its first, last and two seeded blocks run on the simulator. The main
kernels are the ones that together move nine tenths of a step's bytes. The exit status
is 1 if any kernel spills registers or has a fault.
"""

import argparse
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradplan
from benchmarks.examples import BUILD
from benchmarks.workloads import NAMES, load

ARCHS = ("sm_80", "sm_90", "sm_120")
MAIN_SHARE = 0.9
# Enough for many steps of the longest block.
SAMPLED_INSTRUCTIONS = 300_000
_NO_WORK = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "lift_fresh")


class OperatorCount(TorchDispatchMode):
    """Views, allocations and reads of a number are not counted."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not func.is_view and not func.__name__.startswith(_NO_WORK)
        return func(*args, **(kwargs or {}))


@cache
def eager_operators(name: str) -> tuple[int, int]:
    """Of the second step: in its two passes, and in an optimizer that goes tensor by tensor."""
    workload = load(name, "full")
    module, inputs = workload.module.to("meta"), [x.to("meta") for x in workload.inputs]
    optimizer = workload.optimizer(module.parameters(), foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        with OperatorCount() as passes:
            module(*inputs).backward()
        with OperatorCount() as update:
            optimizer.step()
    return passes.count, update.count


def cuda_tool(name: str) -> str | None:
    """From the build's toolkit, or any other. A small toolkit lacks some that PyTorch's Triton has."""
    cache = BUILD / "CMakeCache.txt"
    settings = cache.read_text() if cache.exists() else ""
    folders = re.findall(r"^CUDAToolkit_BIN_DIR:\w+=(.*)$", settings, re.MULTILINE)
    folders += [os.environ["PATH"], "/usr/local/cuda/bin"]
    folders.append(f"{sysconfig.get_path('purelib')}/triton/backends/nvidia/bin")
    return shutil.which(name, path=":".join(folders))


def find_ptxas() -> str:
    return cuda_tool("ptxas") or sys.exit("this needs the CUDA toolkit")


def write_ptx(plan: Path) -> Path:
    """As docs/plan-format.md places it. A machine with a GPU may lack the program `gradplan`."""
    with plan.open("rb") as file:
        tables, constants, code, _ = struct.unpack("<24x4Q", file.read(56))
        file.seek(tables + constants, os.SEEK_CUR)
        ptx = plan.with_suffix(".ptx")
        ptx.write_bytes(file.read(code))
    return ptx


def run_ptxas(ptx: Path, arch: str, cubin: Path, kernels: Sequence[str] = ()) -> list[str]:
    """Assembles these kernels, or else all, and gives those that spill registers."""
    command = [find_ptxas(), "--verbose", f"-arch={arch}", str(ptx), "-o", str(cubin)]
    command += ["--entry", ",".join(kernels)] if kernels else []
    log = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr
    spills = re.findall(
        r"Function properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill stores", log
    )
    if not spills:
        raise RuntimeError(f"ptxas did not report on spills:\n{log}")
    return [f"{kernel} on {arch}" for kernel, spilled in spills if int(spilled) > 0]


@dataclass
class Sample:
    name: str
    argument_bytes: float
    sector_use: float
    conflicts: float  # the extra passes through shared memory in inner loops, as a share of the least


def sample_of(kernel: dict[str, Any]) -> Sample:
    used, touched = (
        sum(each[key] for each in kernel["once_per_block"].values()) for key in ("used_bytes", "sector_bytes")
    )
    inner = kernel["inner_loops"]
    return Sample(
        kernel["name"],
        kernel["argument_bytes"],
        used / touched if touched else 1.0,
        inner["wavefronts"] / inner["ideal_wavefronts"] - 1 if inner["ideal_wavefronts"] else 0.0,
    )


def main_kernels(plan: Path) -> list[Sample]:
    command = [str(BUILD / "tests/bin/gradplan-sample"), str(plan), f"--limit={SAMPLED_INSTRUCTIONS}"]
    kernels = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["kernels"]
    samples = sorted(map(sample_of, kernels), key=lambda each: -each.argument_bytes)
    left = MAIN_SHARE * sum(each.argument_bytes for each in samples)
    chosen: list[Sample] = []
    while left > 0:
        chosen.append(samples[len(chosen)])
        left -= chosen[-1].argument_bytes
    return chosen


def check(name: str, precision: str, archs: list[str], folder: Path) -> list[str]:
    """Prints a row, and gives the kernels that spill."""
    workload = load(name, "full")
    optimizer = workload.optimizer(workload.module.parameters())
    step = gradplan.compile(
        workload.module, workload.inputs, optimizer=optimizer, target="cuda", precision=precision
    )
    plan = folder / "step.gplan"
    with mock.patch.dict(os.environ, GRADPLAN_PTXAS=""):  # it runs below, for each arch
        step.save(plan)
    ptx = write_ptx(plan)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sampling = pool.submit(main_kernels, plan)
        by_arch = pool.map(lambda arch: run_ptxas(ptx, arch, folder / f"{arch}.cubin"), archs)
        spilled = [kernel for each in by_arch for kernel in each]
    main, entry = sampling.result(), step.report["entries"]["train"]
    passes, update = eager_operators(name)
    print(
        f"| `{name}` | {entry['kernels']:,} | {passes:,} + {update:,} | {entry['moved_bytes'] / 2**20:,.0f} "
        f"| {entry['streams']} | {len(main)} | {min(each.sector_use for each in main):.0%} "
        f"| {max(each.conflicts for each in main):.0%} | {len(spilled)} |",
        flush=True,
    )
    return [f"{name} in {precision}: {kernel}" for kernel in spilled]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark cuda_plans", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="default: all")
    parser.add_argument("--precision", nargs="+", default=["f32", "tf32", "bf16"], help="default: all")
    parser.add_argument("--arch", nargs="*", default=ARCHS, help=f"for ptxas; default: {' '.join(ARCHS)}")
    arguments = parser.parse_args()
    spilled = []
    for precision in arguments.precision:
        print(
            f"\n| In {precision} | Launches | Eager's operators | Moved, MiB | Streams | Main kernels ",
            end="",
        )
        print("| Their least use of sectors | Their most bank conflicts | Spills |\n" + "| --- " * 9 + "|")
        for name in arguments.names:
            with tempfile.TemporaryDirectory() as folder:
                spilled += check(name, precision, arguments.arch, Path(folder))
    if spilled:
        sys.exit("These kernels spill registers:\n" + "\n".join(spilled))


if __name__ == "__main__":
    main()
