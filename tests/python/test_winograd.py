"""A convolution's results depend on their own windows alone, wherever anything could tell."""

import pytest
import torch
import torch.nn.functional as F
from benchmarks.workloads import load
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradplan
from eager_reference import assert_matches, collect, in_eager

CHANNELS = 32
SHAPE = (4, CHANNELS, 24, 24)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def convolution():
    return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)


def compiled_and_eager(function, x, module=None):
    return gradplan.compile_function(function, (x,), modules=module)(x), function(x)


def patch():
    mask = torch.zeros(SHAPE)
    mask[:, :, 5:14, 7:18] = 1
    return mask


def test_a_mask_counts_exactly():
    def function(mask):
        counts = F.conv2d(mask, torch.ones(CHANNELS, CHANNELS, 3, 3), padding=1)
        return counts > 0, counts == 0

    torch.testing.assert_close(*compiled_and_eager(function, patch()))


def test_a_sparse_image_keeps_its_zeros_in_both_gradients():
    layer, image = convolution(), torch.zeros(SHAPE)
    image[:, :, 0, 5] = torch.randn(SHAPE[:2])  # The last row of taps never meets it.

    def function(x):
        y = layer(x.requires_grad_()).relu()
        return y, *torch.autograd.grad(y.sum(), [x, layer.weight])

    for ours, eager in zip(*compiled_and_eager(lambda x: function(x.clone()), image, layer), strict=True):
        assert torch.equal(ours == 0, eager == 0)
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("pixel", [-1e9, torch.nan])
def test_one_pixel_reaches_its_own_window_alone(pixel):
    layer, image = convolution(), torch.randn(SHAPE)
    image[1, 2, 9, 10] = pixel
    torch.testing.assert_close(*compiled_and_eager(layer, image, layer), rtol=1e-4, atol=1e-5, equal_nan=True)


class Causal(nn.Conv2d):
    """PixelCNN's."""

    def __init__(self):
        super().__init__(CHANNELS, CHANNELS, 3, padding=1)
        self.register_buffer("mask", (torch.arange(9) < 4).view(3, 3).float())

    def forward(self, x):
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=1)


def test_a_masked_kernel_never_sees_the_future():
    net, image = nn.Sequential(Causal(), nn.ReLU(), Causal()), torch.randn(SHAPE)
    step = gradplan.compile_function(net, (image,), modules=net)
    before = step(image)
    image.flatten(2)[..., 250:] += 1
    assert torch.equal(step(image).flatten(2)[..., :251], before.flatten(2)[..., :251])


class Sandwich(nn.Module):
    def __init__(self, first, middle, last):
        super().__init__()
        self.first, self.middle, self.last = first, middle, last
        self.register_buffer("weights", torch.randn(SHAPE))

    def forward(self, x):
        return (self.last(self.middle(self.first(x).relu())) * self.weights).sin().mean()


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer, self.norm = function, convolution(), batch_norm()

    def forward(self, x):
        return self.function(self, x)


def batch_norm():
    return nn.BatchNorm2d(CHANNELS)


def between_batch_norms(function):
    return lambda: Sandwich(batch_norm(), Applying(function), batch_norm())


def uses_winograd(step):
    """Its transforms are the only results of `mix` in a CPU plan with no strides."""
    return any("mix" in buffer["name"] for buffer in step.report["entries"]["train"]["buffers"])


PERMITTED = {
    "batch_norm": lambda: Sandwich(batch_norm(), convolution(), batch_norm()),
    "group_norm": lambda: Sandwich(nn.GroupNorm(8, CHANNELS), convolution(), nn.GroupNorm(8, CHANNELS)),
    "residual": between_batch_norms(lambda m, x: x + 0.5 * m.layer(x)),
    "checkpoint": between_batch_norms(lambda m, x: checkpoint(m.layer, x, use_reentrant=False)),
}
FORBIDDEN = {
    "raw_input": lambda: Sandwich(nn.Identity(), convolution(), batch_norm()),
    "raw_result": lambda: Sandwich(batch_norm(), convolution(), nn.Identity()),
    "frozen_norms": lambda: Sandwich(batch_norm(), convolution(), batch_norm()).eval(),
    "norm_of_each_row": lambda: Sandwich(batch_norm(), convolution(), nn.LayerNorm(SHAPE[-1])),
    "masked_weight": lambda: Sandwich(batch_norm(), Causal(), batch_norm()),
    "fixed_weight": between_batch_norms(
        lambda m, x: F.conv2d(x, torch.ones(m.layer.weight.shape), padding=1)
    ),
    "masked_input": between_batch_norms(lambda m, x: m.layer(x * torch.ones(SHAPE[-2:]).tril())),
    "compared": between_batch_norms(lambda m, x: m.norm(y := m.layer(x)) * (y != 0)),
    "rectified": between_batch_norms(lambda m, x: m.layer(x).relu()),
}


@pytest.mark.parametrize("name", PERMITTED)
def test_it_serves_learned_weights_between_normalizations(name):
    module, x = PERMITTED[name](), torch.randn(SHAPE)
    expected = in_eager(module, [x])
    step = gradplan.compile(module, (x,))
    assert uses_winograd(step)
    assert_matches(collect(module, step(x)), expected)


def test_it_serves_a_large_volume_some_planes_at_a_time():
    layer = nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1, bias=False)
    module = Sandwich(nn.InstanceNorm3d(CHANNELS, affine=True), layer, nn.BatchNorm3d(CHANNELS))
    x = torch.randn(2, CHANNELS, 36, *SHAPE[2:])
    module.weights = torch.randn(x.shape)
    expected = in_eager(module, [x])
    step = gradplan.compile(module, (x,))
    launches = step.report["entries"]["train"]["launches"]
    assert any(each["name"].startswith("mix") and each["runs"] > 1 for each in launches)
    assert_matches(collect(module, step(x)), expected)


@pytest.mark.parametrize("name", FORBIDDEN)
def test_it_serves_nothing_else(name):
    assert not uses_winograd(gradplan.compile(FORBIDDEN[name](), (torch.randn(SHAPE),)))


@pytest.mark.parametrize(("name", "share"), [("resnet18", 0.4), ("unet_masked", 0.6)])
def test_it_saves_much_of_the_arithmetic_of_whole_networks(name, share):
    workload = load(name, "bench")
    flops = gradplan.compile(workload.module, workload.inputs).report["entries"]["train"]["flops"]
    with FlopCounterMode(display=False) as direct:
        workload.module.to("meta")(*(each.to("meta") for each in workload.inputs)).backward()
    assert flops < share * direct.get_total_flops()
