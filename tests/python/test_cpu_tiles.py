"""Steps that are large enough for tiles which follow the threads, for packed planes and for prefetching."""

import copy

import pytest
import torch
from torch import nn

import gradplan


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 96)

    def forward(self, ids):
        return self.table(ids).sin()


def wide_images():
    layers = nn.Conv2d(160, 176, 3, padding=1), nn.Tanh(), nn.Conv2d(176, 144, 3, 2, 1), nn.GroupNorm(4, 144)
    return nn.Sequential(*layers), torch.randn(12, 160, 10, 10)


def long_rows():
    layers = nn.Linear(530, 700), nn.GELU(), nn.LayerNorm(700), nn.Linear(700, 250)
    return nn.Sequential(*layers), torch.randn(430, 530)


def repeated_rows():
    return Lookup(), torch.randint(300, (40, 500))


@pytest.mark.parametrize("make", [wide_images, long_rows, repeated_rows])
def test_a_plan_for_any_number_of_threads_gives_the_same_bits(make):
    torch.manual_seed(0)
    model, x = make()

    def gradients(module, x):
        return torch.autograd.grad(module(x).sin().sum(), list(module.parameters()))

    steps = [
        gradplan.compile_function(lambda x: gradients(model, x), [x], modules=model, max_threads=threads)
        for threads in (1, 2, 48)
    ]
    tiles = [[each["tiles"] for each in step.report["entries"]["train"]["launches"]] for step in steps]
    assert sum(tiles[0]) < sum(tiles[-1])
    first, *others = (step(x) for step in steps)
    for other in others:
        assert all(map(torch.equal, first, other))
    expected = gradients(copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x)
    for found, exact in zip(first, expected, strict=True):
        assert (found - exact).abs().max() < 1e-4 * exact.abs().max()
