"""Runs each part in a process group of its own, stops it in time, and prints what it has found."""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.peers import PRECISIONS

from .results import Results

# The parts of a stage run side by side. It may take so many shares of the time that is left.
DEFAULT_STAGES: dict[tuple[str, ...], int] = {("train", "first"): 5, ("race",): 2, ("peers",): 3}
PARTS = (
    *(part for stage in DEFAULT_STAGES for part in stage),
    "ways",
    "full",
    "sanitize",
    "kernels",
    "scaling",
)
MINUTES, REHEARSAL_MINUTES = 8.5, 120


def run_part(part: str, results: Results, args: argparse.Namespace, deadline: float) -> None:
    os.setpgrp()
    from . import parts

    parts.run(part, results, args, deadline)


def supervise(stage: tuple[str, ...], args: argparse.Namespace, seconds: float) -> list[Results]:
    deadline = time.monotonic() + seconds
    findings = [Results.appending_to(args.out / f"{part}.jsonl") for part in stage]
    processes = [
        multiprocessing.get_context("fork").Process(target=run_part, args=(part, results, args, deadline))
        for part, results in zip(stage, findings, strict=True)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.pid is not None:
                process.kill()  # it may not have its group yet
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    for part, results, status in zip(stage, findings, statuses, strict=True):
        if status != 0:
            why = f"was cut short after {seconds:.0f} s" if status is None else f"ended with status {status}"
            results.add("part", part, failed=f"it {why}")
    return findings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/gpu-check")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, dest="precisions")
    parser.add_argument("--workloads", nargs="+", metavar="NAME")
    parser.add_argument("--out", type=Path, default=Path("build-gpu/results"), metavar="FOLDER")
    parser.add_argument("--cache", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="Fashion-MNIST")
    parser.add_argument("--minutes", type=float, help=f"for all of the parts (default: {MINUTES})")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    for part in set(args.parts) - set(PARTS):
        parser.error(f"'{part}' is not one of {', '.join(PARTS)}")
    if args.minutes is None:
        args.minutes = REHEARSAL_MINUTES if args.rehearse else MINUTES
    return args


def main() -> int:
    args = parse_arguments()
    end = time.monotonic() + 60 * args.minutes
    args.out.mkdir(parents=True, exist_ok=True)
    cache = args.cache.resolve()
    for variable, name in (
        ("GRADPLAN_CACHE_DIR", "plans"),
        ("TORCHINDUCTOR_CACHE_DIR", "inductor"),
        ("JAX_COMPILATION_CACHE_DIR", "jax"),
        ("CUDA_CACHE_PATH", "driver"),
    ):
        (cache / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ[variable] = str(cache / name)
    # Many processes compile at once, and each would otherwise start a worker for every core.
    os.environ |= {"CUDA_CACHE_MAXSIZE": str(2**32), "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that no import starts CUDA in the fork server
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    stages: dict[tuple[str, ...], int] = {(part,): 1 for part in args.parts} or DEFAULT_STAGES
    shares_left, findings = sum(stages.values()), []
    with tempfile.TemporaryDirectory() as folder:
        args.folder = Path(folder)
        for stage, shares in stages.items():
            findings += supervise(stage, args, (end - time.monotonic()) * shares / shares_left)
            shares_left -= shares
    for results in findings:
        print(f"\n== {results.path}\n{results.summary()}")
    return 1 if any(results.failures() for results in findings) else 0


if __name__ == "__main__":
    sys.exit(main())
