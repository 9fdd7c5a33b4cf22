"""Time a language model on two one-thread gloo ranks, fully sharded: gradplan against PyTorch's fully_shard.

Each system has processes of its own, so that their resident memory can be compared. They take turns, so that
they meet the same machine noise. gradplan's budget is a share of what fully_shard was seen to need.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradplan
from benchmarks.peers import mebibytes
from benchmarks.workloads import gpt

MIB = 2**20
RANKS = 2
CONFIGS = gpt.CONFIGS | {"wide": gpt.Config(2, 256, 8192, 512, 8, 8)}
Step = Callable[[], float]


def model_and_batch(args: argparse.Namespace, rank: int) -> tuple[gpt.LanguageModel, list[torch.Tensor]]:
    config = CONFIGS[args.size]
    text = torch.randint(
        config.vocabulary, (config.batch, config.length + 1), generator=torch.manual_seed(rank)
    )
    torch.manual_seed(RANKS)
    return gpt.LanguageModel(config), [text[:, :-1].contiguous(), text[:, 1:].contiguous()]


def pytorch_step(args: argparse.Namespace, rank: int, _: int | None) -> Step:
    model, batch = model_and_batch(args, rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    for each in (*model.blocks, model):
        fully_shard(each, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        return float(total) / RANKS

    return step


def gradplan_step(args: argparse.Namespace, rank: int, budget: int | None) -> Step:
    model, batch = model_and_batch(args, rank)
    step = gradplan.compile(
        model,
        batch,
        optimizer=torch.optim.AdamW(model.parameters()),
        replicas=RANKS,
        shard_parameters=True,
        memory_budget=budget,
        max_threads=1,
    )
    return lambda: float(step(*batch))


def resident_without_free_memory() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return mebibytes("VmRSS")


def be_rank(
    pipe: Connection,
    build: Callable[..., Step],
    args: argparse.Namespace,
    rank: int,
    store: Path,
    budget: int | None,
) -> None:
    """Answers each number of steps with their times, the last loss, and the most that it has grown."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).step()  # loads what both need of PyTorch
    before = resident_without_free_memory()
    step = build(args, rank, budget)
    step()
    resident_without_free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    while count := pipe.recv():
        times = []
        for _ in range(count):
            start = time.perf_counter()
            loss = step()
            times.append(time.perf_counter() - start)
        pipe.send((times, loss, mebibytes("VmHWM") - before))
    dist.destroy_process_group()


class System:
    def __init__(
        self, build: Callable[..., Step], args: argparse.Namespace, store: Path, budget: int | None = None
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes: list[Any] = []
        self._processes = []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(
                context.Process(target=be_rank, args=(theirs, build, args, rank, store, budget), daemon=True)
            )
            self._processes[-1].start()
            theirs.close()
        self.run(1)
        self.times: list[float] = []

    def run(self, steps: int) -> list[float]:
        for pipe in self._pipes:
            pipe.send(steps)
        answers = [pipe.recv() for pipe in self._pipes]
        self.loss, self.mebibytes = answers[0][1], max(each[2] for each in answers)
        return list(answers[0][0])

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.send(0)
        for process in self._processes:
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark sharding", description=__doc__)
    parser.add_argument("--size", choices=("tiny", "bench", "wide"), default="bench")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3, help="in one turn")
    parser.add_argument("--share", type=float, default=0.5, help="of fully_shard's memory, as the budget")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADPLAN_CACHE_DIR"] = folder
        theirs = System(pytorch_step, args, Path(folder, "pytorch"))
        budget = int(args.share * theirs.mebibytes * MIB)
        ours = System(gradplan_step, args, Path(folder, "gradplan"), budget)
        for _ in range(args.rounds):
            for each in (theirs, ours):
                each.times += each.run(args.steps)
        print(
            "| System | Step, ms | Resident memory that a rank adds, MiB | Last loss |\n" + "| --- " * 4 + "|"
        )
        for name, each in (
            ("`fully_shard`", theirs),
            (f"gradplan, with a budget of {budget / MIB:,.0f} MiB", ours),
        ):
            print(
                f"| {name} | {1e3 * statistics.median(each.times):,.0f} "
                f"| {each.mebibytes:,.0f} | {each.loss:.4f} |"
            )
            each.close()
    lead = statistics.median(theirs.times) / statistics.median(ours.times)
    print(
        f"\ngradplan has {lead:.2f} times the speed, "
        f"in {ours.mebibytes / theirs.mebibytes:.2f} of the memory."
    )


if __name__ == "__main__":
    main()
