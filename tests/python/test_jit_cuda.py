"""`jit` with tensors on the simulated GPU. Work there runs only when something waits for it.

test_jit_scripts.py runs whole loops on it, with their tensors on the host.
"""

import copy
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.optim import Adam

import gradplan
from gradplan._capture.base.internals import has_foreign_memory
from gradplan._execution import gpu_runner
from simulated_gpu import DEVICE, gpu, move_module, on_gpu_at, simulator  # noqa: F401
from small_models import Classifier, batch

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

pytestmark = pytest.mark.cuda

STEPS = 4  # the first is queued launch by launch, the second makes the graphs, and the others replay them
NOT_READY = 600
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
jit = partial(gradplan.jit, memory_budget="1GiB", precision="f32")  # PyTorch could not catch up


@pytest.fixture
def copies(gpu, monkeypatch):
    """Stands in for PyTorch's allocations and copies on the GPU."""
    empty = torch.empty

    def allocate(*shape, device=None, **options):
        is_on_gpu = device is not None and torch.device(device).type == "cuda"
        return gpu.empty(*shape, **options) if is_on_gpu else empty(*shape, device=device, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, source: gpu.copy(to, source))


def is_busy(gpu):
    return gpu.driver.cuStreamQuery(None) == NOT_READY


def on_both(gpu, make_step, make_optimizer=Adam):
    """Only PyTorch could make optimizer state on a GPU, so the two start after one eager step."""
    twin = Classifier()
    twin_optimizer = make_optimizer(twin.parameters())
    twin(*batch()).backward()
    twin_optimizer.step()
    twin_optimizer.zero_grad()
    module = move_module(copy.deepcopy(twin), gpu.put)
    optimizer = make_optimizer(module.parameters())
    for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        for key, value in twin_optimizer.state[theirs].items():
            optimizer.state[ours][key] = gpu.put(value) if value.ndim else value.clone()
    return jit(make_step(module, optimizer, DEVICE)), make_step(twin, twin_optimizer, "cpu"), module, twin


def assert_same_state(gpu, module, twin):
    assert_close({name: gpu.get(each) for name, each in module.state_dict().items()}, dict(twin.state_dict()))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_a_step_moves_its_batch_and_reads_in_each_way(gpu):
    def make_step(module, optimizer, device):
        def step(x, label):
            x, label = x.to(device, non_blocking=True), label.to(device)
            loss = module(x + torch.ones(4, device=device) + torch.tensor(0.5), label)
            assert (x.device, loss.device, loss.cpu().device.type) == (torch.device(device),) * 2 + ("cpu",)
            update(optimizer, loss if loss > 1 else 2 * loss)
            weights = module.head.weight.detach().cpu().numpy()
            return loss.item(), float(f"{loss:.6f}"), x.sum(0).tolist(), weights.sum().item()

        return step

    step, eager, module, twin = on_both(gpu, make_step)
    for seed in range(STEPS):
        assert_close(step(*batch(seed=seed)), eager(*batch(seed=seed)))
        assert is_busy(gpu)
    assert_same_state(gpu, module, twin)


def test_a_calls_python_overlaps_the_step_before(gpu):
    was_busy = []

    def make_step(module, optimizer, device):
        def step(x, label):
            update(optimizer, loss := module(x, label))
            was_busy.append(is_busy(gpu))
            return loss.detach()

        return step

    step, eager, module, twin = on_both(gpu, make_step)
    losses = [step(*batch(seed=seed)) for seed in range(2 * STEPS)]
    assert was_busy[2:] == [True] * (2 * STEPS - 2)
    assert is_busy(gpu)
    assert_close(list(map(gpu.get, losses)), [eager(*batch(seed=seed)) for seed in range(2 * STEPS)])
    assert_same_state(gpu, module, twin)


def test_a_read_waits_only_for_its_pause(gpu):
    """The loss is read after the update, whose work is still to be done when the call returns."""

    def make_step(module, optimizer, device):
        def step(x, label):
            update(optimizer, loss := module(x, label))
            return loss.item()

        return step

    step, eager, module, twin = on_both(gpu, make_step)
    for seed in range(STEPS):
        assert step(*batch(seed=seed)) == pytest.approx(eager(*batch(seed=seed)), rel=1e-4)
        assert is_busy(gpu)
    assert_same_state(gpu, module, twin)


def test_a_counter_on_the_host_is_read_and_advanced_with_no_wait(gpu):
    weight, count = gpu.put(torch.ones(8)), torch.zeros((), dtype=torch.int64)

    @jit
    def step():
        count.add_(1)
        weight.mul_(1 + 1 / count.item())

    for _ in range(2 * STEPS):
        step()
        assert is_busy(gpu)
    assert count == 2 * STEPS
    assert_close(gpu.get(weight), torch.full((8,), 2.0 * STEPS + 1))


def test_a_read_on_another_stream_and_another_path_after_it(gpu):
    def make_step(module, optimizer, device):
        def step(x, label, limit):
            loss = module(x, label)
            is_large = loss.item() > limit
            if device == DEVICE:
                gpu.switch_stream()
            update(optimizer, loss.square() if is_large else loss)

        return step

    step, eager, module, twin = on_both(gpu, make_step)
    for seed, limit in enumerate([0.0, 0.0, 0.0, 9.0, 0.0, 9.0, 9.0]):
        for each in (step, eager):
            each(*batch(seed=seed), limit)
    assert_same_state(gpu, module, twin)


def test_a_bad_label_is_an_error_at_the_read(gpu):
    def make_step(module, optimizer, device):
        return lambda x, label: (loss := module(x, label), loss.item(), update(optimizer, loss))[1]

    step, eager, module, twin = on_both(gpu, make_step)
    for seed in range(STEPS):
        x, label = batch(seed=seed)
        with pytest.raises(gradplan.DataError, match="7 at index"):
            step(x, label.index_fill(0, torch.tensor(2), 7))
        assert step(x, label) == pytest.approx(eager(x, label), rel=1e-4)
    assert_same_state(gpu, module, twin)


def test_each_draw_follows_the_generator_of_its_device(gpu):
    ones, (generator,) = gpu.put(torch.ones(64)), torch.cuda.default_generators
    step = jit(lambda: (F.dropout(ones), torch.rand(64).to(DEVICE)))

    def draws(cpu_seed, gpu_seed):
        torch.default_generator.manual_seed(cpu_seed)
        generator.manual_seed(gpu_seed)
        return [gpu.get(each).tolist() for each in step()]

    first = draws(1, 1)
    assert [a == b for a, b in zip(first, draws(1, 2), strict=True)] == [False, True]
    assert [a == b for a, b in zip(first, draws(2, 1), strict=True)] == [True, False]


def test_cuda_means_the_callers_gpu_on_the_recorders_thread(gpu, monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 1))
    monkeypatch.setattr(torch.cuda, "set_device", partial(setattr, current, "index"))
    torch.cuda.set_device(0)
    ones = gpu.put(torch.ones(4))
    assert gpu.get(jit(lambda x: x.cuda() + ones)(torch.ones(4))).tolist() == [2] * 4


def test_the_allocator_hears_only_of_its_own_tensors(gpu, monkeypatch):
    monkeypatch.undo()  # the fixture has replaced record_stream
    stream = torch.Stream(device="cpu")

    @jit
    def step(x):
        y = x + 1
        y.record_stream(stream)
        return y, x.is_pinned(), y.is_pinned()

    assert_close(step(torch.ones(2)), (torch.full((2,), 2.0), False, False))


def test_pinned_batches_and_data_sets_are_not_copied_whole(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    rows = torch.arange(2.0**23).view(-1, 4)
    step = jit(lambda indices: rows[indices].to(DEVICE) * 2)
    for first in range(STEPS):
        indices = torch.tensor([first, 1000])
        assert_close(gpu.get(step(indices)), 2 * rows[indices])
    assert gradplan.explain(step).peak_bytes < 2**20

    fixed = torch.from_numpy(torch.ones(4).numpy())  # PyTorch cannot resize pinned memory either
    assert has_foreign_memory(fixed)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    assert not has_foreign_memory(fixed)


def test_a_tensor_that_is_carried_between_calls_leaves_the_graph_valid(gpu, copies, monkeypatch):
    carried, addresses, run = {"total": gpu.put(torch.zeros(8))}, [], gpu_runner.GpuRunner.run

    @jit
    def step(x):
        carried["total"] = 0.5 * carried["total"] + x

    def note_address(runner, call):
        addresses.append(step._paths.plans[-1].executable.addresses[0])
        run(runner, call)

    monkeypatch.setattr(gpu_runner.GpuRunner, "run", note_address)
    for _ in range(2 * STEPS):
        step(torch.ones(8))
    assert len(set(addresses[2:])) == 1
    assert_close(gpu.get(carried["total"]), torch.full((8,), 2 - 0.5 ** (2 * STEPS - 1)))


def test_misaligned_state_keeps_its_layout(gpu, copies):
    values = torch.arange(13.0)
    columns = values[1:].view(4, 3).T
    weight = on_gpu_at(gpu.put(values).data_ptr() + 4, columns)
    step = jit(lambda x: weight @ x)
    assert_close(gpu.get(step(torch.arange(4.0))), columns @ torch.arange(4.0))
    (copy,) = step._paths.plans[0].executable._copies.values()
    assert copy.stride() == columns.stride()


def test_the_driver_gets_pytorchs_cache_before_each_graph_is_made(gpu, monkeypatch):
    releases, weight = [], gpu.put(torch.ones(80))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: releases.append(None))
    step = jit(lambda x: weight.mul_((weight * x).sum().item() / 80))
    counts = []
    for _ in range(STEPS):
        step(torch.ones(80))
        counts.append(len(releases))
    assert counts[0] < counts[1] < counts[2] == counts[3]


def test_a_module_gives_its_result_on_the_device_and_waits_for_the_backward_pass(gpu):
    twin = Classifier().eval()
    module = move_module(copy.deepcopy(twin), gpu.put)
    module.training = True  # which its layers are not, so that only a backward pass is expected
    jit(module)
    for _ in range(STEPS):
        x, label = batch()
        loss = module(gpu.put(x), gpu.put(label))
        assert loss.device == torch.device(DEVICE)
        assert_close(gpu.get(loss), twin(x, label).detach())
