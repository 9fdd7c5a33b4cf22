"""Fake quantization, as quantization-aware training uses it."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import gradplan
from two_orders import assert_matches_eager, assert_same, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")

CASES = {
    "numbers": lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
    "tensors": lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(
        x, scale[0], zero[0].int(), -8, 7
    ),
    "channels": lambda x, scale, zero: torch.fake_quantize_per_channel_affine(x, scale, zero.int(), 1, -8, 7),
    "fractions": lambda x, scale, zero: torch.fake_quantize_per_channel_affine(x, scale, zero, 1, -8, 7),
    "learnable": lambda x, scale, zero: torch._fake_quantize_learnable_per_tensor_affine(
        x, scale[:1], zero[:1], -8, 7, 0.5
    ),
    "learnable_channels": lambda x, scale, zero: torch._fake_quantize_learnable_per_channel_affine(
        x, scale, zero, 1, -8, 7, 0.5
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name, target):
    inputs = [real(20, 3, 5).float(), torch.tensor([0.1, 0.25, 0.03]), torch.tensor([1.3, -2.0, 0.6])]
    learns = name.startswith("learnable")

    def quantize(x, *grid):
        return CASES[name](x, *(each if learns else each.detach() for each in grid))

    assert_matches_eager(quantize, inputs, target=target, order=1 if learns else 2, tolerance=1e-5)


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("levels", [(0, 255), (-128, 127), (0, 15)])
def test_an_observer_picks_eagers_grid(levels, is_symmetric):
    def observe(x, flags):
        state = [torch.full((6,), each) for each in (torch.inf, -torch.inf, 1.0)] + [torch.zeros(6).int()]
        for batch in x, 2 * x:
            y = torch.fused_moving_avg_obs_fake_quant(
                batch, *flags, *state, 0.1, *levels, 0, True, is_symmetric
            )
        return y, state

    x = real(6, 9).float()
    x[1], x[2], x[3], x[4] = x[1].abs(), -x[2].abs(), 0, x[4] * 1e-5
    examples = [[x, torch.tensor(flags)] for flags in ([[1], [1]], [[1], [0]], [[0], [0]])]
    assert_matches_eager(observe, *examples, tolerance=1e-6)


@pytest.mark.parametrize("version", [0, 1], ids=["observers", "fused"])
def test_a_prepared_model_trains_compiled(version):
    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    model = quantization.prepare_qat(model)
    twin = copy.deepcopy(model)

    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step

    ours, eagers = gradplan.jit(training(model)), training(twin)
    for seed in range(6):
        ours(real(8, 6, seed=seed).float())
        eagers(real(8, 6, seed=seed).float())
    assert_same(dict(model.state_dict()), dict(twin.state_dict()), 1e-5)
    assert gradplan.explain(ours).compiled_calls >= 4
