"""Shares of the machine's limits, the time that a plan takes to start, and how compile time grows."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import gradplan
from benchmarks.examples import BUILD, output_of
from benchmarks.workloads import NAMES, load
from benchmarks.workloads.common import conv_norm, dense_stack
from benchmarks.workloads.gpt import Block

PROFILED_STEPS = 7
STARTS = 50


def saved_step(name: str, folder: Path) -> list[object]:
    """The command that runs one step of a workload at size bench."""
    workload = load(name, "bench")
    step = gradplan.compile(
        workload.module, workload.inputs, optimizer=workload.optimizer(workload.module.parameters())
    )
    step.save(folder / "step.gplan")
    command: list[object] = [BUILD / "bin/gradplan-run", folder / "step.gplan"]
    for slot, x in zip(step.report["entries"]["train"]["inputs"], workload.inputs, strict=True):
        np.save(folder / f"{slot['name']}.npy", x.numpy())
        command.append(f"--input={slot['name']}={folder / slot['name']}.npy")
    return command


def print_limits(names: list[str], folder: Path) -> None:
    print(
        "| Workload | GFLOP/s | GB/s | Share of the limit | The limits: GFLOP/s, GB/s |\n"
        + "| --- " * 5
        + "|"
    )
    for name in names:
        profile = output_of(*saved_step(name, folder), "--steps", PROFILED_STEPS, "--profile")
        limits = re.search(r"limits: (\S+) GFLOP/s in f32, and (\S+) GB/s", profile)
        assert limits is not None
        *_, flop_rate, byte_rate, share, _ = profile.splitlines()[-1].split()
        print(
            f"| `{name}` | {float(flop_rate):.0f} | {byte_rate} | {share} | {limits[1]}, {limits[2]} |",
            flush=True,
        )


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def print_start(folder: Path) -> None:
    command = saved_step("mlp", folder)
    times = [1e3 * seconds_of(lambda: output_of(*command)) for _ in range(STARTS)]
    print(
        f"\ngradplan-run starts and finishes one `mlp` step in {statistics.median(times):.1f} ms "
        f"(the median of {STARTS}; the slowest took {max(times):.1f})."
    )


def mean_square(y: Tensor) -> Tensor:
    return y.square().mean()


def dense_network(layers: int) -> tuple[nn.Module, Tensor]:
    return dense_stack([64 + i for i in range(layers + 1)]), torch.randn(64, 64)


def convolutional_network(layers: int) -> tuple[nn.Module, Tensor]:
    blocks = (nn.Sequential(conv_norm(64 + i, 65 + i), nn.ReLU()) for i in range(layers))
    return nn.Sequential(*blocks), torch.randn(8, 64, 16, 16)


def transformer(layers: int) -> tuple[nn.Module, Tensor]:
    return nn.Sequential(*(Block(128, 4) for _ in range(layers))), torch.randn(4, 128, 128)


# Widths vary a little, since equal layers share their kernels. Each has the layers of its shallow network.
STACKS = {
    "Equal transformer blocks": (6, transformer),
    "Convolution and batch norm, each of another width": (8, convolutional_network),
    "Dense, each of another width": (100, dense_network),
}


def compile_seconds(network: nn.Module, x: Tensor) -> float:
    optimizer = torch.optim.Adam(network.parameters())
    with tempfile.TemporaryDirectory() as os.environ["GRADPLAN_CACHE_DIR"]:
        return seconds_of(lambda: gradplan.compile(network, (x,), optimizer=optimizer, loss=mean_square))


def print_growth() -> None:
    print("\n| Network | Layers | Compiling, s | Ten times as many, s | Ratio |\n" + "| --- " * 5 + "|")
    for name, (layers, build) in STACKS.items():
        compile_seconds(*build(1))  # so that imports count for neither
        few, many = (compile_seconds(*build(count)) for count in (layers, 10 * layers))
        print(f"| {name} | {layers} | {few:.2f} | {many:.2f} | {many / few:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark overheads", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="for the limits; default: all")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADPLAN_CACHE_DIR"] = f"{folder}/cache"
        print_limits(arguments.names, Path(folder))
        print_start(Path(folder))
        print_growth()


if __name__ == "__main__":
    main()
