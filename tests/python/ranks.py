"""Runs a function on several ranks of torch.distributed, which talk over loopback."""

import fcntl
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from gradplan import _cache
from programs import STAND_INS

IS_THOROUGH = bool(os.environ.get("GRADPLAN_REPLICA_CHECK"))
PATIENCE = 4 * 3600 if IS_THOROUGH else 600  # seconds, after which the ranks are taken to hang

# One process imports PyTorch, and the ranks of every test are forked from it.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "gradplan", "pytest", "ranks"])


class GatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        rows = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, x)
        return torch.stack(rows)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient[dist.get_rank()]


def simulated_gpus(count, fault_log):
    return {
        "GRADPLAN_CUDA_DRIVER": str(STAND_INS / "libsimulated_cuda.so"),
        "GRADPLAN_CUBLASLT": str(STAND_INS / "libsimulated_cublaslt.so"),
        "GRADPLAN_CUDNN": str(STAND_INS / "libsimulated_cudnn.so"),
        "GRADPLAN_NCCL": str(STAND_INS / "libsimulated_nccl.so"),
        "GRADPLAN_SIMULATOR_DEVICES": str(count),
        "GRADPLAN_SIMULATOR_FAULT_LOG": str(fault_log),
        "GRADPLAN_SIMULATOR_NCCL_PATIENCE": str(PATIENCE),
    }


def compile_in_turn(lock):
    """The first rank to need a plan compiles it, and the others find it in the cache."""
    plan_for = _cache.plan_for

    def in_turn(*arguments):
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return plan_for(*arguments)

    _cache.plan_for = in_turn


def be_rank(pipe, rank, count, folder, environment, function, arguments):
    os.environ.update(environment, LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.filterwarnings("error", category=FutureWarning, module="gradplan")
    compile_in_turn(folder / "lock")
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        pipe.send((function(rank, *arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.recv()  # a rank that left early would fail those that are still receiving from it


def on_ranks(count, function, *arguments, simulate=False):
    """Gives each rank's `function(rank, *arguments)`, or None for one that died. Fails if any raises."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ):
        folder = Path(name)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        environment = dict(os.environ) | (simulated_gpus(count, folder / "faults") if simulate else {})
        (folder / "faults").touch()
        pipes, processes, results = {}, [], [None] * count
        try:
            for rank in range(count):
                ours, theirs = CONTEXT.Pipe()
                details = (theirs, rank, count, folder, environment, function, arguments)
                processes.append(CONTEXT.Process(target=be_rank, args=details))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            busy = set(pipes)
            while busy:
                ready = wait(busy, PATIENCE)
                assert ready, f"ranks {sorted(map(pipes.get, busy))} hang"
                for pipe in ready:
                    busy.remove(pipe)
                    try:
                        results[pipes[pipe]], failure = pipe.recv()
                    except EOFError:
                        continue
                    assert failure is None, f"rank {pipes[pipe]}: {failure}{(folder / 'faults').read_text()}"
        finally:
            for process in processes:
                process.kill()
                process.join()
        assert (folder / "faults").read_text() == ""
    return results
