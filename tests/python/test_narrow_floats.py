"""bfloat16 and float16 tensors hold what eager's do: each operator's result is rounded."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import gradplan
from eager_reference import assert_matches
from programs import gradplan_run
from simulated_gpu import simulator  # noqa: F401

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
on_both_targets = pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture(autouse=True)
def seeded(simulator):  # noqa: F811
    torch.manual_seed(0)


def assert_same_bits(function, inputs, target="cpu"):
    got = gradplan.compile_function(function, inputs, target=target)(*inputs)
    torch.testing.assert_close(got, function(*inputs), rtol=0, atol=0, equal_nan=True)


@on_both_targets
def test_a_conversion_rounds_to_the_nearest_even(dtype, target):
    half_step, limits = torch.finfo(dtype).eps / 2, torch.finfo(dtype)
    ties = [1 + half_step, 1 + 3 * half_step, 1 + half_step + 2**-20]
    ends = [-3.4e38, 65519, 65520, 1e-40, 3e-8, 2.9e-8, 1e-5, limits.max, torch.inf, torch.nan]
    x = torch.tensor((ties + ends) * 3)
    assert_same_bits(
        lambda x, narrow: (
            x.to(dtype),
            x.to(dtype).float() * 2,
            narrow.float(),
            narrow.double(),
            x.int().to(dtype)[:3],
        ),
        (x, x.to(dtype)),
        target,
    )


@on_both_targets
def test_each_result_reads_back_rounded(dtype, target):
    def two_sum(a, b):
        total = a + b
        return total, total.float() - a.float(), b - (total - a), (a * b + a) / b, total == a

    assert_same_bits(two_sum, (torch.randn(99).to(dtype), (torch.randn(99) / 300).to(dtype)), target)


@on_both_targets
def test_a_product_reads_and_gives_rounded_values(dtype, target):
    """Whole numbers, so that the order of a sum does not matter."""

    def products(x, w):
        y = x.to(dtype) @ w
        return y.float(), (y @ w).float() - 1, torch.addmm(y, y * 0, w, beta=3)

    inputs = torch.randint(9, (24, 32)) * (1 + 2.0**-14), torch.randint(-12, 13, (32, 32)).to(dtype)
    assert_same_bits(products, inputs, target)


def test_compensated_summation_keeps_small_updates(dtype):
    def update(weight, carry, delta):
        carry.add_(delta)
        old = weight.clone()
        weight.add_(carry)
        carry.add_(old.sub_(weight))

    ours = [torch.full((3,), value, dtype=dtype) for value in (1, 0, 1e-4)]
    eagers = copy.deepcopy(ours)
    step = gradplan.compile_function(update, ours)
    for _ in range(200):
        step(*ours)
        update(*eagers)
    assert torch.equal(ours[0], eagers[0])
    assert 1.01 < ours[0][0] < 1.03


def test_numbers_keep_their_bits_in_arithmetic_and_round_in_comparisons(dtype):
    def function(x, large, tenth):
        tenths = torch.full_like(x, 0.1)
        return x / large, x * 1e-9 * large, x / 1e6, tenths == 0.1, tenths == tenth, tenths.float(), x * tenth

    assert_same_bits(function, ((torch.randn(50) * 1000).to(dtype), 1e6, 0.1))


def test_counts_and_limits_do_not_overflow(dtype):
    def function(x, scores, labels):
        specials = torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=dtype) * x[:3]
        return x.mean(), F.nll_loss(scores, labels).round(), specials.nan_to_num()

    count = 70_000
    x, scores = torch.full((count,), 2.0, dtype=dtype), torch.full((count, 2), 3.0, dtype=dtype)
    inputs = x, scores, torch.zeros(count, dtype=torch.int64)
    mean, loss, limits = gradplan.compile_function(function, inputs)(*inputs)
    largest = torch.finfo(dtype).max
    assert (mean.item(), loss.item(), limits.tolist()) == (2, -3, [largest, -largest, 0])


def test_gradients_round_and_overflow_where_eagers_do(dtype):
    def gradient(weight, x):
        weight = weight.detach().requires_grad_()
        return torch.autograd.grad((weight.to(dtype) * x).float().sum() * 1001.0, weight)

    assert_same_bits(gradient, (torch.randn(40), (torch.randn(40) * 60).to(dtype)))


def test_narrow_parameters_train(dtype):
    net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 1)).to(dtype)
    twin = copy.deepcopy(net).double()
    x, y = torch.randn(9, 6).to(dtype), torch.randn(9, 1).to(dtype)
    gradplan.compile(net, (x, y), optimizer=torch.optim.SGD(net.parameters(), 0.5), loss=F.mse_loss)(x, y)
    F.mse_loss(twin(x.double()), y.double()).backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    assert_matches(net.state_dict(), twin.state_dict(), torch.finfo(dtype).eps)


def test_activations_are_kept_narrow(dtype):
    def peak(dtype):
        layers = [module for _ in range(6) for module in (nn.Linear(64, 64), nn.GELU())]
        net, x = nn.Sequential(*layers).to(dtype), torch.empty(2000, 64, dtype=dtype)
        return gradplan.compile(net, (x,), loss=torch.sum, target="cuda").report["arena_bytes"]

    assert peak(dtype) < 0.6 * peak(torch.float32)


def test_a_saved_plan_converts_its_files(dtype, tmp_path):
    x = np.array([0.1, -1e-7, 1001, 6e4, 0, 2.98e-8, 6.1e-5], np.float32)
    narrow = torch.from_numpy(x).to(dtype)
    gradplan.compile_function(lambda x: x / 2, (narrow,)).save(tmp_path / "p.gplan")
    np.save(tmp_path / "x.npy", x)
    gradplan_run(tmp_path / "p.gplan", f"--input=x={tmp_path}/x.npy", "--output", tmp_path / "y.safetensors")
    assert torch.equal(load_file(tmp_path / "y.safetensors")["output"], narrow / 2)
