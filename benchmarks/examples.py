"""Races compiled plans against PyTorch eager and the FMA limit. docs/benchmarks.md gives the method."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("GRADPLAN_BUILD_DIR", ROOT / "build"))
EXAMPLES = ("fashion_mnist", "gradient_penalty")
BATCH = 64
SIDE = 1024
WARM_UP_STEPS = 10
SECONDS = 2.0
ARCHS = {"x86-64-v3": "AVX2", "x86-64-v4": "AVX-512", "x86-64-v4-bf16": "AVX-512"}
# Each of PyTorch's three back ends has a switch of its own.
ONLY_AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


class Plan:
    """A compiled model with one batch of inputs."""

    def __init__(self, model: Path, inputs: dict[str, Path], arch: str, threads: int, folder: Path) -> None:
        path = folder / f"{model.stem}.gplan"
        output_of(
            BUILD / "bin/gradplan", "compile", model, "--arch", arch, "--max-threads", threads, "-o", path
        )
        self.command = [BUILD / "bin/gradplan-run", path, "--threads", threads]
        self.command += [f"--input={name}={file}" for name, file in inputs.items()]
        self.steps = max(1, round(SECONDS * WARM_UP_STEPS / self.seconds(WARM_UP_STEPS)))

    def seconds(self, steps: int) -> float:
        start = time.perf_counter()
        output_of(*self.command, "--steps", steps)
        return time.perf_counter() - start

    def seconds_per_step(self) -> float:
        """The difference of a long run and a short one, which leaves out start-up."""
        return (self.seconds(WARM_UP_STEPS + self.steps) - self.seconds(WARM_UP_STEPS)) / self.steps


class Eager:
    """The process that times PyTorch."""

    def __init__(self, arch: str, threads: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.eager", str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | (ONLY_AVX2 if arch == "x86-64-v3" else {}),
        )
        self.version = self.answer()

    def answer(self) -> str:
        assert self.process.stdout
        return str(self.process.stdout.readline()).strip() or sys.exit("PyTorch's process has ended")

    def seconds_per_step(self, race: str) -> float:
        print(race, file=self.process.stdin, flush=True)
        return float(self.answer())


def compile_plans(arch: str, threads: int, folder: Path) -> dict[str, Plan]:
    generator = np.random.default_rng(0)
    arrays: dict[str, np.typing.NDArray[np.generic]] = {
        "image": generator.integers(256, size=(BATCH, 28, 28), dtype=np.uint8),
        "label": generator.integers(10, size=BATCH, dtype=np.uint8),
        "a": generator.standard_normal((SIDE, SIDE), dtype=np.float32),
        "b": generator.standard_normal((SIDE, SIDE), dtype=np.float32),
    }
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    product = {
        "format": 1,
        "inputs": dict.fromkeys("ab", f"f32[{SIDE},{SIDE}]"),
        "graph": [{"name": "c", "op": "matmul", "args": ["a", "b"]}],
        "entries": {"multiply": {"outputs": ["c"]}},
    }
    (folder / "product.json").write_text(json.dumps(product))

    def plan(model: Path, *inputs: str) -> Plan:
        return Plan(model, {name: folder / f"{name}.npy" for name in inputs}, arch, threads, folder)

    plans = {name: plan(ROOT / "examples" / f"{name}.json", "image", "label") for name in EXAMPLES}
    return plans | {"product": plan(folder / "product.json", "a", "b")}


def race(arch: str, threads: int, rounds: int) -> None:
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    peaks = []
    eager = Eager(arch, threads)
    with eager.process, tempfile.TemporaryDirectory() as folder:
        plans = compile_plans(arch, threads, Path(folder))
        # Taking turns spreads the machine's slow moments over every contestant.
        for _ in range(rounds):
            for name, plan in plans.items():
                theirs[name].append(eager.seconds_per_step(name))
                ours[name].append(plan.seconds_per_step())
            peaks.append(float(output_of(BUILD / "benchmarks/bin/fma-peak", arch, threads)))

    print(f"\n{ARCHS[arch]}, {threads} threads, PyTorch {eager.version}, medians of {rounds} rounds\n")
    print("| Training step | gradplan, ms | Eager, ms | Speed-up |\n| --- | --- | --- | --- |")
    for name in EXAMPLES:
        own, peer = statistics.median(ours[name]), statistics.median(theirs[name])
        print(f"| `{name}` | {own * 1e3:.2f} | {peer * 1e3:.2f} | {peer / own:.2f} |")
    peak = max(peaks)
    print(f"\n| {SIDE}^3 product | GFLOP/s | Share of the FMA peak |\n| --- | --- | --- |")
    for who, times in (("gradplan", ours), ("`torch.mm`", theirs)):
        speed = 2 * SIDE**3 / statistics.median(times["product"]) / 1e9
        print(f"| {who} | {speed:.0f} | {speed / peak:.2f} |")
    print(f"| FMA peak, best round | {peak:.0f} | 1 |")


def main() -> None:
    cpu = Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(prog="tools/benchmark examples")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--arch", choices=ARCHS, help="the default is each one that this CPU runs")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be positive")
    print(next(line for line in cpu.splitlines() if line.startswith("model name")).partition(": ")[2])
    for arch in [arguments.arch] if arguments.arch else list(ARCHS)[: 2 if "avx512vl" in cpu else 1]:
        race(arch, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
