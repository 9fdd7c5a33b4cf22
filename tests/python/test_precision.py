"""`precision=`, PyTorch's TF32 flags and autocast, on the CPU and on the simulated GPU."""

import pytest
import torch
import torch.nn.functional as F
from benchmarks.workloads import load
from benchmarks.workloads.common import without_kinks
from torch import nn

import gradplan
from eager_reference import assert_matches, collect, in_eager, run_step
from gradplan import _cache
from simulated_gpu import simulator  # noqa: F401

BOUNDS = {"tf32": 2**-8, "bf16": 2**-5}  # of a tensor's largest value, as docs/numerics.md states them


class Net(nn.Module):
    """Smooth, so that rounding flips nothing. The head stays out of any autocast region."""

    def __init__(self, dtype=None):
        super().__init__()
        torch.manual_seed(0)
        self.dtype = dtype
        self.stem = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.GELU())
        self.qkv = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 48))
        self.head = nn.Linear(16, 9)

    def forward(self, image, labels):
        with torch.autocast("cpu", self.dtype, enabled=self.dtype is not None):
            tokens = self.stem(image).flatten(2).transpose(1, 2)
            q, k, v = self.qkv(tokens).unsqueeze(1).chunk(3, dim=3)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return F.cross_entropy(self.head(mixed.to(self.head.weight.dtype)).flatten(0, 1), labels.flatten())


def batch():
    torch.manual_seed(1)
    return torch.randn(3, 8, 5, 4), torch.randint(9, (3, 20))


def instructions(folder):
    plan = (folder / "step.gplan").read_bytes()
    return {kind for kind in ("tf32.tf32", "bf16.bf16", ".f16.f16.", "fma.rn.f32") if kind.encode() in plan}


@pytest.mark.cuda
@pytest.mark.parametrize("precision", BOUNDS)
def test_a_precision_uses_tensor_cores_within_its_bound(precision, tmp_path):
    step = gradplan.compile(Net(), batch(), target="cuda", precision=precision)
    got = run_step(step, batch(), tmp_path, simulate=True)
    assert_matches(got, in_eager(Net(), batch()), BOUNDS[precision])
    assert instructions(tmp_path) - {"fma.rn.f32"} == {f"{precision}.{precision}"}
    with pytest.raises(AssertionError):
        assert_matches(got, in_eager(Net(), batch()), 1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("name", ["gpt", "pinn"])
def test_smooth_workloads_keep_the_bound(name, precision, tmp_path):
    workload = load(name, "tiny")
    module, inputs = workload.module, workload.inputs
    step = gradplan.compile(module, inputs, target="cuda", precision=precision)
    assert_matches(
        run_step(step, inputs, tmp_path, simulate=True), in_eager(module, inputs), BOUNDS[precision]
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "mma", "bound"), [(torch.bfloat16, "bf16.bf16", 2**-5), (torch.float16, ".f16.f16.", 2**-8)]
)
def test_autocast_applies_to_its_region_alone(dtype, mma, bound, tmp_path):
    step = gradplan.compile(Net(dtype), batch(), target="cuda", precision="tf32")
    assert_matches(run_step(step, batch(), tmp_path, simulate=True), in_eager(Net(), batch()), bound)
    assert instructions(tmp_path) - {"fma.rn.f32"} == {mma, "tf32.tf32"}


def convolve(x, weight):
    return F.conv2d(x, weight)


def spread(x, weight):
    """So many phases are one product."""
    return F.conv_transpose2d(x, weight, stride=5)


def multiply(x, weight):
    return x.flatten(0, 2) @ weight.view(16, -1)


def uses_tf32(step, folder):
    step.save(folder / "step.gplan")
    return "tf32.tf32" in instructions(folder)


def for_cuda(function, **options):
    example = torch.randn(4, 16, 16, 16), torch.randn(16, 16, 5, 5)
    return gradplan.compile_function(function, example, target="cuda", **options)


@pytest.fixture
def flags():
    """Sets them, and puts PyTorch's defaults back afterwards."""

    def allow(products, convolutions):
        torch.set_float32_matmul_precision("high" if products else "highest")
        torch.backends.cudnn.conv.fp32_precision = "tf32" if convolutions else "ieee"

    yield allow
    allow(False, True)


@pytest.mark.parametrize(("function", "expected"), [(convolve, True), (spread, True), (multiply, False)])
def test_the_default_precision_is_pytorchs(function, expected, tmp_path):
    assert uses_tf32(for_cuda(function), tmp_path) == expected
    assert not uses_tf32(for_cuda(function, precision="f32"), tmp_path)


def test_each_flag_governs_its_own_operators(flags, tmp_path):
    for products, convolutions in [(True, False), (False, False), (True, True)]:
        flags(products, convolutions)
        found = [uses_tf32(for_cuda(function), tmp_path) for function in (multiply, convolve, spread)]
        assert found == [products, convolutions, convolutions]


@pytest.mark.cuda
@pytest.mark.usefixtures("simulator")
def test_a_changed_flag_selects_another_plan(flags):
    x, weight = torch.randn(1, 16, 8, 8), torch.randn(16, 16, 3, 3)
    step, exact = gradplan.compile_function(convolve, (x, weight), target="cuda"), convolve(x, weight)
    assert (step(x, weight) - exact).abs().max() > 1e-3
    flags(False, False)
    assert (step(x, weight) - exact).abs().max() < 1e-4


def test_a_flag_that_the_step_turns_off_is_obeyed(tmp_path):
    def careful(x, weight):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return convolve(x, weight)

    assert not uses_tf32(for_cuda(careful), tmp_path)


def test_the_cpu_keeps_f32_whatever_is_allowed():
    net = Net()
    got = collect(net, gradplan.compile(net, batch(), precision="bf16")(*batch()))
    assert_matches(got, in_eager(Net(), batch()))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 2**-5), (torch.float16, 2**-8)])
def test_autocast_on_the_cpu(dtype, bound):
    net = Net(dtype)
    got = collect(net, gradplan.compile(net, batch())(*batch()))
    assert_matches(got, in_eager(Net(), batch()), bound)


class Residual(nn.Module):
    """Its activations are large enough to be stored as bf16, and its channels' means are far from zero."""

    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)

        def layer(size):
            return nn.Conv2d(16, 16, size, padding=size // 2), nn.BatchNorm2d(16)

        self.stem = nn.Sequential(*layer(1), activation())
        self.blocks = nn.ModuleList(nn.Sequential(*layer(3), activation(), *layer(1)) for _ in range(2))
        self.activation, self.head = activation(), nn.Conv2d(16, 8, 1)
        nn.init.constant_(self.stem[0].bias, 4.0)

    def forward(self, image, target):
        x = self.stem(image)
        for block in self.blocks:
            x = self.activation(x + block(x))
        return F.mse_loss(self.head(F.max_pool2d(x, 3, 1, 1)).to(target.dtype), target)


@pytest.mark.cuda
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_narrow_storage_loses_no_more_than_autocast(activation, tmp_path):
    net = Residual(activation)
    image = torch.randn(4, 16, 64, 64)
    inputs = image, image[:, :8].tanh()
    exact = in_eager(net, inputs)
    step = gradplan.compile(net, inputs, target="cuda", precision="bf16")
    ours = run_step(step, inputs, tmp_path, simulate=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = net(*inputs)
    loss.backward()
    theirs = collect(net, loss)

    def error(got, suffix):
        names = [name for name in exact if name.endswith(suffix)]
        return sum((got[name] - exact[name]).norm() / exact[name].norm() for name in names) / len(names)

    for suffix in ("weight", "running_var"):
        assert error(ours, suffix) <= 1.25 * error(theirs, suffix)
    assert image.nbytes not in [each["bytes"] for each in step.report["entries"]["train"]["buffers"]]


# With these, tiny tensors are rounded, summed in parts and sorted as large ones are.
AS_IF_LARGE = {"min_narrowed_bytes": 0, "small_work": 16, "min_sorted_terms": 2, "multiprocessors": 1}


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gpt", "resnet18", "unet_masked"])
def test_workloads_lose_no_more_than_under_autocast(name, tmp_path, monkeypatch):
    plan_for = _cache.plan_for
    monkeypatch.setattr(
        _cache,
        "plan_for",
        lambda state, entries, settings: plan_for(state, entries, {**settings, "costs": AS_IF_LARGE}),
    )
    workload = load(name, "tiny")
    module, inputs = workload.module, workload.inputs
    with without_kinks():
        exact = in_eager(module, inputs)
        step = gradplan.compile(module, inputs, target="cuda", precision="bf16")
        ours = run_step(step, inputs, tmp_path, simulate=True)
        with torch.autocast("cpu", torch.bfloat16):
            loss = module(*inputs)
        loss.backward()

    def error(got):
        return torch.cat(
            [(got[key] - exact[key]).flatten() for key in exact if key.startswith("grad.")]
        ).norm()

    assert error(ours) <= error(collect(module, loss))
