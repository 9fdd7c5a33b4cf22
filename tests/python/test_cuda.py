"""Steps for cuda, called from Python and run on the simulated GPU."""

import copy
import gc
from ctypes import byref, c_size_t, c_uint64
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from benchmarks.workloads import load
from torch import nn
from torch.optim import SGD, Adam, AdamW, NAdam

import gradplan
from gradplan import _gpu
from simulated_gpu import gpu, move_module, on_gpu_at, simulator  # noqa: F401
from small_models import Classifier, batch, compiled_with_twin, eager_step

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

pytestmark = pytest.mark.cuda

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def on_both(gpu, make_optimizer):
    """A compiled step on the GPU and an eager one on the CPU, each with its module and optimizer.

    Only PyTorch could make optimizer state on a GPU, so they start after one eager step.
    """
    twin = Classifier()
    twin_optimizer = make_optimizer(twin.parameters())
    eager = eager_step(twin, twin_optimizer)
    eager(*batch())
    module = move_module(copy.deepcopy(twin), gpu.put)
    optimizer = make_optimizer(module.parameters())
    for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        for key, value in twin_optimizer.state[theirs].items():
            is_on_gpu = value.ndim > 0 or optimizer.defaults.get("fused")
            optimizer.state[ours][key] = gpu.put(value) if is_on_gpu else value.clone()
    step = gradplan.compile(module, list(map(gpu.put, batch())), optimizer=optimizer)
    return (step, module, optimizer), (eager, twin, twin_optimizer)


def empty_on(gpu, empty, *shape, device=None, **options):
    is_on_gpu = device is not None and torch.device(device).type == "cuda"
    return gpu.empty(*shape, **options) if is_on_gpu else empty(*shape, device=device, **options)


def assert_same_state(gpu, module, twin):
    assert_close(
        {name: gpu.get(tensor) for name, tensor in module.state_dict().items()}, dict(twin.state_dict())
    )


@pytest.mark.parametrize(
    "make_optimizer",
    [partial(SGD, lr=0.1, momentum=0.9), Adam, NAdam, partial(AdamW, fused=True)],
    ids=["momentum", "adam", "nadam", "fused"],
)
def test_a_module_on_the_gpu_trains_in_place(gpu, make_optimizer):
    (step, module, optimizer), (eager, twin, twin_optimizer) = on_both(gpu, make_optimizer)
    assert step.report["target"] == "cuda"
    losses, expected = [], []
    for seed in range(1, 5):
        losses.append(step(*map(gpu.put, batch(seed=seed))))
        expected.append(eager(*batch(seed=seed)))
        for each in (optimizer, twin_optimizer):
            each.param_groups[0]["lr"] /= 2
    assert all(loss.is_cuda for loss in losses)
    assert_close(list(map(gpu.get, losses)), expected)
    assert_same_state(gpu, module, twin)
    for ours, theirs in zip(optimizer.state.values(), twin_optimizer.state.values(), strict=True):
        assert_close({key: gpu.get(value) for key, value in ours.items()}, theirs)


@pytest.mark.parametrize(
    "make_optimizer", [partial(SGD, lr=0.1, momentum=0.9), Adam], ids=["momentum", "adam"]
)
def test_a_call_returns_before_the_step_has_ended(gpu, make_optimizer):
    (step, _, _), _ = on_both(gpu, make_optimizer)
    not_ready = 600
    for _ in range(3):
        step(*map(gpu.put, batch()))
        assert gpu.driver.cuStreamQuery(None) == not_ready


def test_calls_on_other_streams_and_after_state_has_moved(gpu):
    (step, module, _), (eager, twin, _) = on_both(gpu, SGD)
    evaluate = gradplan.compile_function(
        lambda x: module.head(x).tanh().square().sum(), gpu.put(torch.ones(2, 5))
    )
    for seed in range(6):
        if seed == 3:
            module.head.weight.data = gpu.put(gpu.get(module.head.weight))
        step(*map(gpu.put, batch(seed=seed)))
        eager(*batch(seed=seed))
        gpu.switch_stream()
        value = evaluate(gpu.put(torch.ones(2, 5)))
    assert_close(gpu.get(value), twin.head(torch.ones(2, 5)).tanh().square().sum())
    assert_same_state(gpu, module, twin)


def test_a_bad_label_is_an_error_that_changes_nothing(gpu):
    (step, module, optimizer), (eager, twin, _) = on_both(gpu, Adam)
    x, label = batch()
    for _ in range(2):  # launch by launch, and then from a graph
        with pytest.raises(gradplan.DataError, match="7 at index"):
            step(gpu.put(x), gpu.put(label.index_fill(0, torch.tensor(2), 7)))
    assert [state["step"] for state in optimizer.state.values()] == [1] * 5
    assert_close(gpu.get(step(gpu.put(x), gpu.put(label))), eager(x, label))
    assert_same_state(gpu, module, twin)


def test_inputs_may_be_floats_or_on_the_host(gpu):
    layer = nn.Linear(3, 2)
    moved = move_module(copy.deepcopy(layer), gpu.put)
    step = gradplan.compile_function(lambda x, gain: gain * moved(x), (torch.ones(4, 3), 1.0), modules=moved)
    results = [step(torch.full((4, 3), gain), gain) for gain in (1.0, 2.0, 3.0, 4.0)]
    assert_close(
        list(map(gpu.get, results)), [g * layer(torch.full((4, 3), g)) for g in (1.0, 2.0, 3.0, 4.0)]
    )


def test_misaligned_state_goes_through_an_aligned_copy(gpu, monkeypatch):
    values = torch.arange(9.0)
    total = on_gpu_at(gpu.put(values).data_ptr() + 4, values[1:])
    step = gradplan.compile_function(lambda x: total.add_(x).sum(), gpu.put(torch.ones(8)))
    monkeypatch.setattr(torch, "empty", partial(empty_on, gpu, torch.empty))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, source: gpu.copy(to, source))
    for _ in range(3):
        step(gpu.put(torch.ones(8)))
    assert_close(gpu.get(total), values[1:] + 3)


class Mixture(nn.Module):
    """PyTorch has kernels for each of these that only a GPU runs."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.rms = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.RMSNorm(4)
        self.lstm, self.gru, self.layer = nn.LSTMCell(4, 4), nn.GRUCell(4, 4), nn.GRU(4, 4)

    def forward(self, x):
        self.layer.flatten_parameters()
        x = self.rms(self.norm(self.conv(x)).transpose(1, 2))
        x = self.layer(F.scaled_dot_product_attention(x, x, x))[0][:, 0]
        x = self.gru(*self.lstm(x, (x, x * torch.tensor(0.5, device=x.device))))
        return torch.autograd.grad(F.logsigmoid(x).sum(), list(self.parameters()))


def test_capture_on_the_gpu_picks_no_vendor_kernel(gpu):
    torch.manual_seed(0)
    twin, x = Mixture(), torch.randn(3, 4, 2)
    module = move_module(copy.deepcopy(twin), gpu.put)
    gradients = gradplan.compile_function(module, gpu.put(x))(gpu.put(x))
    assert_close(tuple(map(gpu.get, gradients)), twin(x))


def test_too_little_memory_in_pytorchs_allocator(gpu, monkeypatch):
    (step, _, _), _ = on_both(gpu, SGD)

    def empty(shape, dtype, device):
        if dtype == torch.uint8:
            raise torch.OutOfMemoryError
        return gpu.empty(shape, dtype)

    monkeypatch.setattr(_gpu, "empty", empty)
    with pytest.raises(gradplan.Error, match=r"test_cuda.py:\d+: too little GPU memory"):
        step(*map(gpu.put, batch()))


def test_the_driver_gets_the_memory_that_pytorch_has_cached(gpu, monkeypatch):
    (step, _, _), (eager, _, _) = on_both(gpu, SGD)
    cached = []

    def empty_cache():
        while cached:
            assert gpu.driver.cuMemFree_v2(cached.pop()) == 0

    def fill_cache():
        free = c_size_t()
        gpu.driver.cuMemGetInfo_v2(byref(free), byref(c_size_t()))
        cached.append(c_uint64())
        assert gpu.driver.cuMemAlloc_v2(byref(cached[-1]), free) == 0

    def empty_from_cache(*arguments):
        empty_cache()
        tensor = gpu.empty(*arguments)
        fill_cache()
        return tensor

    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    monkeypatch.setattr(_gpu, "empty", empty_from_cache)
    inputs = list(map(gpu.put, batch()))
    fill_cache()
    for _ in range(3):
        assert_close(gpu.get(step(*inputs)), eager(*batch()))
    assert cached, "a step that is warm leaves the cache alone"
    empty_cache()


def test_the_gpus_generator_governs_a_step_and_the_cpus_is_left_alone(gpu, monkeypatch):
    ones = gpu.put(torch.ones(64))
    step = gradplan.compile_function(F.dropout, ones)
    (generator,), cpu_state = torch.cuda.default_generators, torch.get_rng_state()

    def draws(seed, offset=0):
        generator.manual_seed(seed)
        generator.set_offset(offset)
        return [(gpu.get(step(ones)).tolist(), generator.get_offset()) for _ in range(2)]

    first, second = draws(1)
    assert first[0] != second[0]
    assert draws(1) == [first, second]
    assert draws(1, offset=first[1])[0] == second
    assert draws(2)[0] != first
    assert torch.equal(torch.get_rng_state(), cpu_state)
    native = torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (native,))
    with pytest.raises(gradplan.CaptureError, match="reseeds"):
        gradplan.compile_function(lambda x: (native.manual_seed(0), F.dropout(x)), ones)


def test_a_module_on_the_cpu_is_copied_around_each_call(simulator):
    step, module, eager, twin = compiled_with_twin(target="cuda")
    for seed in range(3):
        assert_close(step(*batch(seed=seed)), eager(*batch(seed=seed)))
    assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("GRADPLAN_CUDA_DRIVER", "/no/such/library.so", "no NVIDIA driver was found"),
        ("GRADPLAN_SIMULATOR_DEVICES", "0", "found no GPU"),
        ("GRADPLAN_SIMULATOR_DRIVER_VERSION", "11000", "driver is too old"),
        ("GRADPLAN_SIMULATOR_SM", "75", "is for sm_80 or newer"),
    ],
)
def test_a_machine_that_cannot_run_the_step_says_why(simulator, monkeypatch, variable, value, message):
    step, module, _, twin = compiled_with_twin(target="cuda")
    gc.collect()  # A context that an earlier step holds would keep its machine.
    monkeypatch.setenv(variable, value)
    with pytest.raises(gradplan.Error, match=message):
        step(*batch())
    assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "streams"), [("resnet18", 4), ("wgan_gp", 4), ("wgan_gp", 1)])
def test_workloads_use_several_streams_if_they_may(name, streams):
    workload = load(name, "tiny")
    optimizer = workload.optimizer(workload.module.parameters())
    step = gradplan.compile(
        workload.module, workload.inputs, optimizer=optimizer, target="cuda", streams=streams
    )
    assert min(2, streams) <= step.report["entries"]["train"]["streams"] <= streams
