"""Sharded parameters, gradients and optimizer state. tools/replica-check runs more cases."""

import copy
import ctypes
import gc
import io
import pickle
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from benchmarks.workloads import load
from torch.nn.parallel import DistributedDataParallel

import gradplan
from eager_reference import assert_matches, in_float64
from following import assert_close
from large_models import (
    WORDS,
    Tied,
    all_batches,
    assert_same_state,
    batch,
    clipping_step,
    count_moved,
    least_budget,
    with_twin,
)
from ranks import IS_THOROUGH, on_ranks
from small_models import eager_step

RESIDENT_ALLOWANCE = 32 * 2**20  # for code, and for what Python and the process group allocate
USES_OF_A_TENSOR = (
    torch.clone,
    torch.sum,
    copy.deepcopy,
    pickle.dumps,
    lambda x: x.detach().numpy(),
    lambda x: x.data[0].fill_(1),
)


def follow_one_large_batch(rank, name, options):
    """Eager takes the mean of the ranks' losses, since StyleGAN2 has statistics of each one's own batch."""
    count, workload = dist.get_world_size(), load(name, "tiny")
    module, example = in_float64(workload.module, workload.inputs)
    module, optimizer, twin, twin_optimizer = with_twin(module, workload.optimizer)
    eager = eager_step(lambda *batches: sum(twin(*each) for each in batches) / count, twin_optimizer)
    step = gradplan.compile(
        module, example, optimizer=optimizer, replicas=count, shard_parameters=True, **options
    )
    assert (
        count_moved(step.report, "shard", "parameter") == sum(x.numel() >= 256 for x in twin.parameters()) > 0
    )
    before = copy.deepcopy(twin.state_dict())
    for number in range(3):
        batches = [[x.roll(each + number, -1) for x in example] for each in range(count)]
        assert_matches({"loss": step(*batches[rank])}, {"loss": eager(*batches)})
    gradplan.gather_state(module)
    names = [name for name, _ in twin.named_parameters()]
    assert_matches(*({key: each.state_dict()[key] - before[key] for key in names} for each in (module, twin)))


@pytest.mark.parametrize(
    ("name", "count"), [*product(("gpt", "stylegan2_pl"), (2, 3, 4))] if IS_THOROUGH else [("gpt", 3)]
)
def test_sharded_workload_follows_one_large_batch(name, count):
    on_ranks(count, follow_one_large_batch, name, {})


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gpt", "stylegan2_pl"] if IS_THOROUGH else ["gpt"])
def test_sharded_workload_follows_one_large_batch_on_four_simulated_gpus(name):
    on_ranks(4, follow_one_large_batch, name, {"target": "cuda"}, simulate=True)


def train_and_evaluate(rank, wraps):
    module, optimizer, twin, twin_optimizer = state = with_twin(Tied())
    earlier = module.state_dict()
    if wraps:
        step = gradplan.jit(clipping_step(DistributedDataParallel(module), optimizer), shard_parameters=True)
    else:
        step = gradplan.jit(clipping_step(module, optimizer), replicas=2, shard_parameters=True)
    eager, evaluate = clipping_step(twin, twin_optimizer), gradplan.jit(torch.no_grad()(module))
    for number, rows in enumerate((5, 5, 3)):
        assert_close(evaluate(*batch(rank)), twin(*batch(rank)))
        step(*batch(rank, number, rows))
        eager(*all_batches(number, rows))

    words, labels = batch(rank)
    with pytest.raises(gradplan.DataError, match=f"{WORDS}.*on rank 1"):
        step(words, labels.index_fill(0, torch.tensor(2), WORDS) if rank == 1 else labels)
    for use in USES_OF_A_TENSOR:
        with pytest.raises(RuntimeError, match="gather_state"):
            use(module.table.weight)
    for use in (
        partial(torch.save, module.state_dict(), io.BytesIO()),
        optimizer.state_dict,
        partial(module, words, labels),
    ):
        with pytest.raises((RuntimeError, gradplan.Error), match="gather_state"):
            use()
    with pytest.raises(RuntimeError, match="has since been sharded"):
        earlier["table.weight"].sum()
    with pytest.raises(gradplan.Error, match="rank"):
        (evaluate if rank == 0 else step)(words, labels)
    assert_same_state(*state)
    assert module.head.weight is module.table.weight
    if rank == 0:
        assert_close(evaluate(words, labels), twin(words, labels))


@pytest.mark.parametrize("wraps", [False, True])
def test_jit_clips_ties_and_fails_as_one_with_sharded_parameters(wraps):
    on_ranks(2, train_and_evaluate, wraps)


def read_the_loss(rank, readers):
    module, optimizer, twin, twin_optimizer = state = with_twin(Tied())
    seen = []
    note = lambda loss: seen.append(loss.item()) if rank in readers else None  # noqa: E731
    step = gradplan.jit(clipping_step(module, optimizer, note), replicas=2, shard_parameters=True)
    for number in range(3):
        step(*batch(rank, number))
        if rank in readers:
            assert_close(seen[-1], twin(*batch(rank, number)).item())
        clipping_step(twin, twin_optimizer)(*all_batches(number))
    assert_same_state(*state)


@pytest.mark.parametrize("readers", [(0, 1), (0,)])
def test_ranks_read_their_losses_with_sharded_parameters(readers):
    on_ranks(2, read_the_loss, readers)


def test_a_budget_shards_as_far_as_it_needs():
    module = Tied(64, 12)
    compile_with = partial(
        gradplan.compile, module, batch(), optimizer=torch.optim.AdamW(module.parameters()), replicas=4
    )
    whole, least = compile_with().report["peak_bytes"], least_budget(compile_with)
    counts = []
    for budget in (
        whole,
        whole * 4 // 5,
        (least + compile_with(shard_optimizer=True).report["peak_bytes"]) // 2,
        least,
    ):
        report = compile_with(memory_budget=budget).report
        assert report["peak_bytes"] <= budget
        counts.append([count_moved(report, "shard", role) for role in ("optimizer", "parameter")])
    assert counts[0] == [0, 0]
    assert 0 < counts[1][0] < 26
    assert counts[1][1] == 0
    assert 0 < counts[2][1] < 13
    assert counts[3] == [26, 13]
    assert least < whole / 2
    assert (
        least
        < least_budget(compile_with, shard_parameters=False)
        < least_budget(compile_with, shard_optimizer=False)
    )
    with pytest.raises(gradplan.BudgetError, match="sharded over 4 replicas: 13 of 25 parameters"):
        compile_with(memory_budget=least - 1)


def test_small_shards_travel_in_buckets():
    module = Tied(19, 40)
    step = gradplan.compile(
        module, batch(), optimizer=torch.optim.AdamW(module.parameters()), replicas=4, shard_parameters=True
    )
    assert step.report["entries"]["train"]["collectives"] < 41


def shard_unlike_parameters(rank):
    module, teacher = Tied(), Tied().requires_grad_(False)
    teacher.table.weight.add_(rank)
    wrapper, optimizer = DistributedDataParallel(module), torch.optim.SGD(module.parameters(), 0.1)
    step = gradplan.jit(eager_step(lambda *x: wrapper(*x) * teacher(*x), optimizer), shard_parameters=True)
    with pytest.raises(gradplan.Error, match="rank 1 had other parameters than rank 0"):
        step(*batch(rank))


def test_parameters_that_differ_between_the_ranks_are_refused():
    on_ranks(2, shard_unlike_parameters)


def resident(field):
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith(field))
    return int(line.split()[1]) * 1024


def stay_within_the_budget(rank, name, path):
    """From a model on the meta device, so that no rank ever holds all of it."""
    workload = load(name, "bench")
    module, inputs = workload.module, workload.inputs
    gradplan.save_state(path, module)
    for parameter in module.parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad))
    gradplan.load_state(path, module)
    optimizer = workload.optimizer(module.parameters())
    compile_with = partial(
        gradplan.compile,
        module,
        inputs,
        optimizer=optimizer,
        replicas=dist.get_world_size(),
        shard_parameters=True,
        max_threads=1,
    )
    step = compile_with(memory_budget=(budget := least_budget(compile_with) * 11 // 10))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmRSS")
    losses = [float(step(*inputs)) for _ in range(3)]
    gradplan.save_state(path, module, optimizer)
    grown = resident("VmHWM") - before
    print(f"{name}, rank {rank}: {grown / 2**20:.1f} MiB resident, for a budget of {budget / 2**20:.1f} MiB")
    assert losses[2] < losses[0]
    assert 0.7 * budget < grown < budget + RESIDENT_ALLOWANCE


@pytest.mark.parametrize(
    ("name", "count"), [*product(("gpt", "stylegan2_pl"), (2, 3, 4))] if IS_THOROUGH else [("gpt", 3)]
)
def test_each_rank_stays_within_its_budget(name, count, tmp_path):
    on_ranks(count, stay_within_the_budget, name, tmp_path / "state")


def train_narrow(rank, kind):
    """Only where the sums are rounded differs from a step with no sharding."""
    losses = []
    for shards in (False, True):
        module = Tied().to(torch.bfloat16 if kind == "weights" else torch.float32)
        forward = torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast")(module.forward)
        optimizer = torch.optim.SGD(module.parameters(), 0.05, 0.9)
        step = gradplan.compile_function(
            eager_step(forward, optimizer),
            batch(),
            modules=module,
            optimizers=optimizer,
            replicas=2,
            shard_parameters=shards,
            frozen=kind == "weights",
        )
        losses.append([step(*batch(rank)).float() for _ in range(3)])
    exchanges = step.report["entries"]["train"]["exchanges"]
    assert any(x["results"][0]["dtype"] == "bf16" for x in exchanges if x["kind"] == "all_gather")
    assert_close(*losses, tolerance=0.02)


@pytest.mark.parametrize("kind", ["autocast", "weights"])
def test_parameters_are_gathered_as_narrow_as_they_are_used(kind):
    on_ranks(2, train_narrow, kind)
