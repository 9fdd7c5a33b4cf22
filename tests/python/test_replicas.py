"""Steps with replicas, on the ranks of a gloo group. tools/replica-check runs more cases."""

import contextlib
import copy
import gc
import hashlib
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks.workloads import load
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam

import gradplan
import simulated_gpu
from eager_reference import assert_matches, in_float64
from following import assert_close
from programs import ROOT
from ranks import IS_THOROUGH, GatherWithGradient, on_ranks
from small_models import Classifier, batch, eager_step

STEPS = 3
WORKLOADS = ("pyramid_seg", "stylegan2_pl", "gpt")


def digest(tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


def assert_agree(results):
    assert results[0] is not None
    assert results == [results[0]] * len(results)


def mean_over_ranks(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def averaging_step(module, optimizer):
    def step(*inputs):
        optimizer.zero_grad()
        loss = module(*inputs)
        loss.backward()
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad = mean_over_ranks(parameter.grad)
        optimizer.step()
        return mean_over_ranks(loss)

    return step


def own_batch(rank, number=0, rows=6):
    x, label = batch(rows, seed=100 * rank + number)
    return x.double(), label


def classifier(rank=0):
    """Each rank's is different."""
    module = Classifier().double()
    with torch.no_grad():
        module.head.weight.add_(rank)
    return module


def tightest(compile_with):
    with pytest.raises(gradplan.BudgetError) as refusal:
        compile_with(memory_budget=1)
    return compile_with(memory_budget=refusal.value.minimum_bytes)


def follow_eager(rank, name, is_tight, options):
    workload = load(name, "tiny")
    module, example = workload.module, workload.inputs
    twin, _ = in_float64(module, example)
    if name not in ("gpt", "mlp"):  # rounding would flip some ReLU
        module, example = in_float64(module, example)
    eager = averaging_step(twin, workload.optimizer(twin.parameters()))
    optimizer = workload.optimizer(module.parameters())
    compile_with = partial(
        gradplan.compile, module, example, optimizer=optimizer, replicas=dist.get_world_size(), **options
    )
    step = tightest(compile_with) if is_tight else compile_with()

    torch.manual_seed(rank)
    before = copy.deepcopy(twin.state_dict())
    for _ in range(STEPS):
        inputs = [
            x * (1 + torch.randn_like(x) / 4) if x.is_floating_point() else x.roll(rank + 1, -1)
            for x in example
        ]
        expected = eager(*[x.double() if x.is_floating_point() else x for x in inputs])
        assert_matches({"loss": step(*inputs)}, {"loss": expected})
    gradplan.gather_state(module)
    if next(module.parameters()).dtype == torch.float64:
        moved = [{key: each.state_dict()[key] - before[key] for key in before} for each in (module, twin)]
        assert_matches(*moved)
    else:
        assert_matches({"loss": module(*example)}, {"loss": twin(*in_float64(module, example)[1])})
    return digest(module.parameters())


CPU_CASES = [("pyramid_seg", 2, True), ("stylegan2_pl", 3, False), ("gpt", 4, False)]


@pytest.mark.parametrize(
    ("name", "count", "is_tight"),
    [*product(WORKLOADS, (2, 3, 4), (False, True))] if IS_THOROUGH else CPU_CASES,
)
def test_workload_follows_eager_with_averaged_gradients(name, count, is_tight):
    assert_agree(on_ranks(count, follow_eager, name, is_tight, {}))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "is_tight"), [*product(WORKLOADS, (False, True))] if IS_THOROUGH else [("mlp", False)]
)
def test_workload_follows_eager_on_four_simulated_gpus(name, is_tight):
    assert_agree(on_ranks(4, follow_eager, name, is_tight, {"target": "cuda"}, simulate=True))


def follow_distributed_data_parallel(rank, wraps):
    module, twin = classifier(rank), DistributedDataParallel(classifier(rank))
    eager = eager_step(twin, SGD(twin.parameters(), 0.1, 0.9))
    compile_for = partial(gradplan.compile, optimizer=SGD(module.parameters(), 0.1, 0.9))
    if wraps:
        step = compile_for(DistributedDataParallel(module), own_batch(rank))
    else:
        step = compile_for(module, own_batch(rank), replicas=dist.get_world_size())
    for number in range(STEPS):
        expected = eager(*own_batch(rank, number))
        assert_close(step(*own_batch(rank, number)), expected if wraps else mean_over_ranks(expected))
        assert_close(module.state_dict(), twin.module.state_dict())
    return digest(module.parameters())


@pytest.mark.parametrize("wraps", [False, True])
def test_start_and_batch_norm_are_as_in_distributed_data_parallel(wraps):
    assert_agree(on_ranks(2, follow_distributed_data_parallel, wraps))


def accumulate(rank):
    def build():
        wrapper = DistributedDataParallel(nn.Linear(4, 3).double())
        optimizer = SGD(wrapper.parameters(), 0.1)

        def micro_step(x, label, is_last):
            with contextlib.nullcontext() if is_last else wrapper.no_sync():
                F.cross_entropy(wrapper(x), label).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

        return wrapper, optimizer, micro_step

    torch.manual_seed(0)
    wrapper, optimizer, function = build()
    torch.manual_seed(0)
    twin, _, eager = build()
    step = gradplan.compile_function(
        function, (*own_batch(rank), False), modules=wrapper, optimizers=optimizer
    )
    assert step.report["entries"]["train"]["collectives"] == 0
    for number in range(6):
        for each in (step, eager):
            each(*own_batch(rank, number), number % 3 == 2)
        assert_close(wrapper.module.weight.grad, twin.module.weight.grad)
        assert_close(wrapper.state_dict(), twin.state_dict())
    return digest(wrapper.parameters())


def test_no_sync_accumulates_without_exchanging():
    assert_agree(on_ranks(2, accumulate))


def normalize_together(rank):
    """The reference is one process with every rank's batch. The penalty takes a second derivative."""

    def loss_of(module, x, label):
        x = x.clone().requires_grad_()
        hidden = module.body(x)
        (slopes,) = torch.autograd.grad(hidden.sin().sum(), x, create_graph=True)
        return F.cross_entropy(module.head(hidden), label) + slopes.square().mean()

    def train(module, optimizer, *inputs):
        return eager_step(partial(loss_of, module), optimizer)(*inputs)

    count = dist.get_world_size()
    twin, module = classifier(), nn.SyncBatchNorm.convert_sync_batchnorm(classifier())
    optimizer, twin_optimizer = (SGD(each.parameters(), 0.1) for each in (module, twin))
    step = gradplan.compile_function(
        partial(train, module, optimizer),
        own_batch(rank),
        modules=module,
        optimizers=optimizer,
        replicas=count,
    )
    for number in range(STEPS):
        whole = map(torch.cat, zip(*(own_batch(each, number) for each in range(count)), strict=True))
        assert_close(step(*own_batch(rank, number)), train(twin, twin_optimizer, *whole))
        assert_close(module.state_dict(), twin.state_dict())
    return digest(module.state_dict().values())


def test_sync_batch_norm_is_batch_norm_of_the_whole_batch():
    assert_agree(on_ranks(3, normalize_together))


def make_own_calls(rank):
    count = dist.get_world_size()

    def function(x):
        total, largest, from_last = x * 2, x.clone(), x + dist.get_rank()
        dist.all_reduce(total, async_op=True).wait()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.broadcast(from_last, count - 1)
        rows, joined = [torch.empty_like(x) for _ in range(count)], x.new_empty(count * len(x))
        dist.all_gather(rows, x)
        dist.all_gather_into_tensor(joined, x.sin())
        part, dealt = torch.empty_like(x), torch.empty_like(x)
        dist.reduce_scatter_tensor(part, joined * x[0])
        if rank == 0:
            dist.scatter(dealt, [row.cos() for row in rows])
        else:
            dist.scatter(dealt)
        only_for_first = x.exp()
        dist.all_reduce(only_for_first)
        return only_for_first if rank == 0 else None, total, largest, from_last, rows, joined, part, dealt

    torch.manual_seed(rank)
    x = torch.randn(5, dtype=torch.float64)
    assert_close(gradplan.compile_function(function, x)(x), function(x))

    def waits(x):
        dist.barrier()
        return x

    line = waits.__code__.co_firstlineno + 1
    with pytest.raises(gradplan.CaptureError, match=rf"test_replicas.py:{line}: .*barrier"):
        gradplan.compile_function(waits, x)
    return True


def test_own_calls_are_captured_or_refused_by_line():
    assert_agree(on_ranks(3, make_own_calls))


def contrast(rank):
    def loss_of(module, x):
        own = module(x)
        scores = own @ GatherWithGradient.apply(own).flatten(0, 1).T
        return F.cross_entropy(scores, torch.arange(len(x)) + rank * len(x))

    torch.manual_seed(0)
    module = nn.Linear(4, 3).double()
    wrappers = [DistributedDataParallel(each) for each in (module, copy.deepcopy(module))]
    optimizers = [SGD(each.parameters(), 0.1) for each in wrappers]
    function, eager = map(eager_step, [partial(loss_of, each) for each in wrappers], optimizers)
    step = gradplan.compile_function(function, own_batch(0)[0], modules=wrappers[0], optimizers=optimizers[0])
    for number in range(STEPS):
        x, _ = own_batch(rank, number)
        assert_close(step(x), eager(x))
    return digest(module.parameters())


def test_contrastive_loss_gathers_in_a_custom_function():
    assert_agree(on_ranks(2, contrast))


def test_step_without_a_backward_pass_needs_no_other_rank():
    module = classifier().eval()
    step = gradplan.compile_function(
        torch.no_grad()(module.forward), own_batch(0), modules=module, replicas=4
    )
    assert_close(step(*own_batch(1)), module(*own_batch(1)))


@pytest.mark.parametrize("is_tight", [False, True])
def test_gradient_is_sent_once_however_it_builds_up(is_tight):
    """Over the trips of a loop, two backward passes, and the chunks of a budget."""
    cell, head = nn.Linear(32, 32), nn.Linear(32, 1024)
    optimizer = SGD([*cell.parameters(), *head.parameters()], 0.1)

    def train(x):
        optimizer.zero_grad()
        for hidden in x.chunk(2):
            for _ in range(20):
                hidden = cell(hidden).tanh()
            head(hidden).sin().mean().backward()
        optimizer.step()

    compile_with = partial(
        gradplan.compile_function, train, torch.zeros(2048, 32), modules=[cell, head], optimizers=optimizer
    )
    # The tightest budget would shard too, and a gather's bytes would hide the gradients'.
    compile_with = partial(compile_with, replicas=2, shard_optimizer=False, shard_parameters=False)
    step = tightest(compile_with) if is_tight else compile_with()
    parameter_bytes = sum(each.nbytes for each in optimizer.param_groups[0]["params"])
    assert step.report["entries"]["train"]["sent_bytes"] == parameter_bytes


def draw(_):
    torch.manual_seed(0)
    function = partial(F.dropout, p=0.5)
    return gradplan.compile_function(function, torch.ones(64), replicas=2)(torch.ones(64)).tolist()


def test_ranks_draw_different_random_numbers():
    first, second = on_ranks(2, draw)
    assert set(first) == set(second) == {0, 2}
    assert first != second


class Wide(nn.Module):
    """Two and three divide neither of its large tensors."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 67), nn.Tanh(), nn.Linear(67, 5)).double()

    def forward(self, x, label):
        return F.cross_entropy(self.layers(x), label)


USES_OF_A_TENSOR = (
    torch.clone,
    torch.Tensor.zero_,
    torch.Tensor.numpy,
    copy.deepcopy,
    pickle.dumps,
    lambda x: x.data[0].fill_(1),
    lambda x: torch._foreach_mul_([x], 2),
)


def shard(rank, path, options):
    count = dist.get_world_size()
    module, twin = Wide(), Wide()
    optimizer, twin_optimizer = Adam(module.parameters()), Adam(twin.parameters())
    if path.exists():
        for each, its_optimizer in ((module, optimizer), (twin, twin_optimizer)):
            saved = torch.load(path)
            each.load_state_dict(saved["module"])
            its_optimizer.load_state_dict(saved["optimizer"])
    compile_with = partial(
        gradplan.compile, module, own_batch(rank), optimizer=optimizer, replicas=count, **options
    )
    step, eager = compile_with(shard_optimizer=True), averaging_step(twin, twin_optimizer)
    for _ in range(2):
        for rows in (6, 6, 4):
            assert_close(step(*own_batch(rank, rows=rows)), eager(*own_batch(rank, rows=rows)))
        assert_close(module.state_dict(), twin.state_dict())
        for use in (optimizer.state_dict, partial(step.save, path.with_suffix(".gplan"))):
            with pytest.raises(gradplan.Error, match="gather_optimizer_state"):
                use()
        for use in USES_OF_A_TENSOR:
            with pytest.raises(RuntimeError, match="gather_optimizer_state"):
                use(optimizer.state[module.layers[0].weight]["exp_avg"])
        step.gather_optimizer_state()
        assert_close(optimizer.state_dict()["state"], twin_optimizer.state_dict()["state"])
    sharded = [slot["shard"] for slot in step.report["state"] if "shard" in slot]
    assert sorted(sharded) == [-(-elements // count) for elements in (268, 268, 335, 335)]
    if rank == 0:
        torch.save({"module": module.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return digest(module.parameters())


def test_sharded_optimizer_follows_eager_and_resumes_on_other_ranks(tmp_path):
    for count in (3, 2):
        assert_agree(on_ranks(count, shard, tmp_path / "state.pt", {}))


@pytest.mark.cuda
def test_sharded_optimizer_on_simulated_gpus(tmp_path):
    assert_agree(on_ranks(3, shard, tmp_path / "state.pt", {"target": "cuda"}, simulate=True))


def replace_sharded_state(rank):
    module, twin = Wide(), Wide()
    optimizer, twin_optimizer = Adam(module.parameters()), Adam(twin.parameters())
    step = gradplan.compile(module, own_batch(rank), optimizer=optimizer, replicas=2, shard_optimizer=True)
    eager = averaging_step(twin, twin_optimizer)
    for _ in range(2):
        assert_close(step(*own_batch(rank)), eager(*own_batch(rank)))
        assert_close(module.state_dict(), twin.state_dict())
        for state in (*optimizer.state.values(), *twin_optimizer.state.values()):
            state["exp_avg"].data = torch.ones_like(state["exp_avg"])
            state["exp_avg_sq"] = torch.ones_like(state["exp_avg_sq"])
    return digest(module.parameters())


class Momentum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            if not (state := self.state[parameter]):
                state["velocity"] = torch.zeros_like(parameter)
            parameter -= 0.1 * state["velocity"].lerp_(parameter.grad, 0.5)


def shard_own_optimizer(rank):
    module, twin = Wide(), Wide()
    optimizer, twin_optimizer = Momentum(module.parameters(), {}), Momentum(twin.parameters(), {})
    step = gradplan.compile(module, own_batch(rank), optimizer=optimizer, replicas=2, shard_optimizer=True)
    eager = averaging_step(twin, twin_optimizer)
    for _ in range(3):
        assert_close(step(*own_batch(rank)), eager(*own_batch(rank)))
    with pytest.raises(gradplan.Error, match="gather_optimizer_state"):
        optimizer.state_dict()
    step.gather_optimizer_state()
    assert_close(optimizer.state_dict()["state"], twin_optimizer.state_dict()["state"])
    return digest(module.parameters())


def test_any_optimizer_is_sharded():
    assert_agree(on_ranks(2, shard_own_optimizer))


def test_sharded_state_can_be_replaced_whole():
    assert_agree(on_ranks(2, replace_sharded_state))


def training_step(**options):
    module = classifier()
    optimizer = SGD(module.parameters(), 0.1, 0.9)
    return module, gradplan.compile(module, own_batch(0), optimizer=optimizer, **options)


def meet_a_bad_label(rank, target):
    module, step = training_step(replicas=3, target=target)
    for number in range(STEPS):  # on a GPU, before the graph and in it
        x, label = own_batch(rank, number)
        step(x, label)
        before = copy.deepcopy(module.state_dict())
        label[4] = 7 if rank == 2 else label[4]
        with pytest.raises(gradplan.DataError, match=r"small_models.py:\d+: .*7 at index \[4\] on rank 2 "):
            step(x, label)
        assert_close(module.state_dict(), before, tolerance=0)
    return digest(module.parameters())


TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("target", TARGETS)
def test_every_rank_reports_one_ranks_bad_label(target):
    assert_agree(on_ranks(3, meet_a_bad_label, target, simulate=target == "cuda"))


def lose_a_rank(rank, target):
    _, step = training_step(replicas=3, target=target)
    step(*own_batch(rank))
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(gradplan.Error, match="lost contact") as failure:
        step(*own_batch(rank))
    dist.destroy_process_group()  # as the process would by ending, it tells the ranks that wait for this one
    return type(failure.value)


@pytest.mark.parametrize("target", TARGETS)
def test_ranks_stop_when_one_is_killed(target):
    assert on_ranks(3, lose_a_rank, target, simulate=target == "cuda") == [
        gradplan.Error,
        None,
        gradplan.Error,
    ]


def lose_a_rank_within_a_step(rank):
    """The step has two plans, and each holds a graph. Rank 1 dies once it has agreed to run one."""
    _, step = training_step(replicas=2, target="cuda")
    for rows in (6, 6, 4, 4):
        step(*own_batch(rank, rows=rows))
    if rank == 1:
        all_gather, exchanges = dist.all_gather, []

        def die_after_the_second(*arguments, **options):
            exchanges.append(all_gather(*arguments, **options))
            if len(exchanges) == 2:
                exchanges[-1].wait()
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)
            return exchanges[-1]

        dist.all_gather = die_after_the_second
    with pytest.raises(gradplan.Error, match="NCCL cannot reach the other GPUs"):
        step(*own_batch(rank))
    return True


@pytest.mark.cuda
def test_nccl_is_aborted_when_a_rank_dies_within_a_step():
    assert on_ranks(2, lose_a_rank_within_a_step, simulate=True) == [True, None]


def drop_steps_at_different_times(rank):
    """The stand-in for NCCL keeps files open for each communicator."""
    open_files = []
    for _ in range(3):
        module, step = training_step(replicas=2, target="cuda")
        for _ in range(2):
            step(*own_batch(rank))
        if rank == 0:
            del step
            gc.collect()
        dist.barrier()
        step = None
        gc.collect()
        open_files.append(len(list(Path("/proc/self/fd").iterdir())))
    assert len(set(open_files)) == 1
    return digest(module.parameters())


@pytest.mark.cuda
def test_a_rank_drops_a_step_alone_and_the_next_step_reuses_its_link():
    assert_agree(on_ranks(2, drop_steps_at_different_times, simulate=True))


def start_with_a_group_for_cuda_alone(rank):
    """As `init_process_group()` makes on a machine with GPUs. The module is not on the current one."""
    dist.group.WORLD = dist.new_group(backend="cuda:gloo")
    torch.cuda._lazy_init = lambda: None
    simulated_gpu.DEVICE = torch.device("cuda", 2 + rank)
    addresses = iter(range(2**20, 2**30, 2**20))

    def move(tensor):
        return simulated_gpu.on_gpu_at(next(addresses), tensor)

    module, x = simulated_gpu.move_module(nn.Linear(4, 3), move), move(torch.ones(2, 4))
    step = gradplan.compile(module, x, loss=torch.sum, replicas=2, arch="sm_80")
    with (
        mock.patch.object(torch.Tensor, "to", side_effect=InterruptedError) as to,
        pytest.raises(InterruptedError),
    ):
        step(x)
    return to.call_args.args


@pytest.mark.cuda
def test_host_bytes_travel_on_the_steps_gpu_if_the_group_serves_no_cpu():
    assert on_ranks(2, start_with_a_group_for_cuda_alone) == [(torch.device("cuda", gpu),) for gpu in (2, 3)]


def differ(rank):
    with pytest.raises(gradplan.Error, match="for 3 replicas, but the process group has 2 ranks"):
        training_step(replicas=3)[1](*own_batch(rank))

    other = nn.Linear(4, 2 + rank).double()
    step = gradplan.compile(other, own_batch(rank)[0], loss=torch.sum, replicas=2)
    with pytest.raises(gradplan.Error, match="rank 1 has another plan than rank 0"):
        step(own_batch(rank)[0])

    module, step = training_step(replicas=2)
    with pytest.raises(gradplan.Error, match="rank 1 is about to run another plan than rank 0"):
        step(*own_batch(rank, rows=6 - rank))
    step(*own_batch(rank))
    return digest(module.parameters())


def test_other_plans_and_other_counts_are_refused():
    assert_agree(on_ranks(2, differ))


def test_step_for_replicas_needs_a_process_group():
    with pytest.raises(gradplan.Error, match="torchrun --nproc-per-node=2"):
        training_step(replicas=2)[1](*own_batch(0))


def run_python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )


EXITS_WHILE_GLOO_WANTS_THE_GIL = """
import atexit, sys, time, torch, torch.distributed as dist
from gradplan._execution.transport import Transport
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
atexit._clear()  # other handlers may let go of the GIL by chance
Transport(dist.group.WORLD)
sys.setswitchinterval(100)
dist.all_gather_into_tensor(torch.empty(2**24), torch.ones(2**24), async_op=True)
end = time.monotonic() + 0.5
while time.monotonic() < end:
    pass
"""


def test_exit_right_after_a_collective_is_clean():
    printed = run_python("-c", EXITS_WHILE_GLOO_WANTS_THE_GIL)
    assert printed.returncode == 0, printed.stderr


def test_example_learns_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = run_python(*launcher, *local, ROOT / "examples" / "data_parallel.py")
    assert printed.returncode == 0, printed.stderr
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed.stdout))
    assert last < first / 2


def resident_kib():
    """Pages of files are left out: the system may drop some, which would hide a leak."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train_the_stylegan2_example(rank, steps):
    """Goes on from where the example ends."""
    gradplan.compile_function = partial(gradplan.compile_function, replicas=dist.get_world_size())
    with contextlib.redirect_stdout(None):
        example = runpy.run_path(str(ROOT / "examples" / "path_length_penalty.py"))
    torch.manual_seed(rank)
    sizes = []
    for number in range(steps):
        example["d_step"](example["real_images"]())
        fake = example["g_step"](number % example["PENALTY_INTERVAL"] == 0)
        if number % 100 == 99:
            sizes.append(resident_kib())
    print(
        f"rank {rank}: {steps} steps, resident from {sizes[0]} to {sizes[-1]} KiB, at most {max(sizes)}",
        flush=True,
    )
    assert max(sizes) - sizes[0] < 1024
    assert fake.isfinite().all()
    return digest([*example["g"].parameters(), *example["d"].parameters()])


if IS_THOROUGH:

    def test_ten_thousand_steps_keep_memory_flat():
        assert_agree(on_ranks(4, train_the_stylegan2_example, 10_000))
