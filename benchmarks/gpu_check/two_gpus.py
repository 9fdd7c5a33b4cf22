"""The checks that need a second GPU."""

import copy
import gc
import multiprocessing
import os
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

import gradplan
from benchmarks.workloads.mlp import Classifier

from .features import STEPS, assert_close, classifier, follow_eager, plain_step
from .session import Figures, Session, failure_of

BACKENDS = ("default", "nccl", "cpu:gloo,cuda:nccl")
_RANKS = 2
_PATIENCE = timedelta(seconds=60)
_ONE_GPU: Figures = {"skipped": "there is one GPU"}


def second_gpu(session: Session) -> Figures:
    """The module is not on PyTorch's current GPU."""
    if session.gpus < 2:
        return _ONE_GPU
    module, inputs = classifier("cpu" if session.is_rehearsal else "cuda:1")
    follow_eager(module, [inputs] * STEPS, plain_step)
    assert session.is_rehearsal or torch.cuda.current_device() == 0, "the current GPU has changed"
    return {}


def _train(session: Session, rank: int, shards: bool) -> gradplan.Step:
    """The reference is one process with every rank's batch."""
    device = "cpu" if session.is_rehearsal else f"cuda:{rank}"
    torch.manual_seed(0)
    module = Classifier((16, 32, 3)).to(device)  # its first weight is large enough to shard
    x, labels = torch.randn(6, 16).to(device), torch.randint(3, (6,)).to(device)
    twin = copy.deepcopy(module)
    optimizer, twin_optimizer = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (module, twin))
    step = gradplan.compile(
        module, (x, labels), optimizer=optimizer, target="cuda", replicas=_RANKS, shard_optimizer=shards
    )
    eager = plain_step(twin, twin_optimizer)
    for number in range(STEPS):
        batches = [x * (1 + each) + number / 4 for each in range(_RANKS)]
        assert_close(step(batches[rank], labels), eager(torch.cat(batches), labels.repeat(_RANKS)))
    step.gather_optimizer_state()
    assert_close(module.state_dict(), twin.state_dict())
    assert_close(optimizer.state_dict()["state"], twin_optimizer.state_dict()["state"])
    return step


def _be_rank(pipe: Connection, session: Session, backend: str, rank: int) -> None:
    """It never calls torch.cuda.set_device, and rank 0 drops its first step long before rank 1 does."""
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    try:
        store = f"file://{session.folder}/store-{os.getppid()}"
        named = None if backend == "default" else backend
        dist.init_process_group(named, store, rank=rank, world_size=_RANKS, timeout=_PATIENCE)
        steps = [_train(session, rank, shards=False)]
        if rank == 0:
            steps.clear()
            gc.collect()
        _train(session, rank, shards=True)
        pipe.send({})
    except Exception as error:
        pipe.send(failure_of(error))
    pipe.poll(_PATIENCE.total_seconds())  # the other rank may still be receiving from this one


def replicas(session: Session, backend: str) -> Figures:
    if session.gpus < _RANKS:
        return _ONE_GPU
    context = multiprocessing.get_context("fork")  # this process has not touched a GPU
    pipes: list[Any] = []
    processes = []
    for rank in range(_RANKS):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_be_rank, args=(theirs, session, backend, rank)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        waiting = list(pipes)
        while waiting:
            pipe = waiting.pop(waiting.index(wait(waiting)[0]))
            if failure := pipe.recv():
                return dict(failure)
    finally:
        for process in processes:
            process.kill()
    return {}
