"""Runs PyTorch code both compiled and eagerly, on equal models, and compares all that it leaves."""

import copy
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import gradplan


@pytest.fixture(autouse=True)
def in_float64():
    """For the test modules that import it."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@dataclass
class Program:
    """`function` uses `module` and `optimizers`. `between(step_number)` runs eagerly after each call."""

    function: object
    module: nn.Module = field(default_factory=nn.Module)
    optimizers: list = field(default_factory=list)
    between: object = None

    def compile(self, inputs, **options):
        return gradplan.compile_function(
            self.function, inputs, modules=self.module, optimizers=self.optimizers or None, **options
        )

    def state(self):
        return {
            "module": self.module.state_dict(),
            "gradients": {name: each.grad for name, each in self.module.named_parameters()},
            "flags": [each.requires_grad for each in self.module.parameters()],
            "optimizers": [each.state_dict()["state"] for each in self.optimizers],
        }


def assert_close(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 100, equal_nan=True)


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def assert_follows_eager(build, draw_inputs, *, steps=2, plans=1, tolerance=1e-6, **options):
    """`build()` makes a Program. It must get by with so many plans."""
    ours, eager = seeded(build), seeded(build)
    before = copy.deepcopy(ours.state())
    step = ours.compile(seeded(draw_inputs), max_plans=plans, **options)
    assert_close(ours.state(), before, tolerance=0)
    for number in range(steps):
        our_inputs, eager_inputs = seeded(draw_inputs, number + 1), seeded(draw_inputs, number + 1)
        assert_close(step(*our_inputs), eager.function(*eager_inputs), tolerance)
        assert_close(our_inputs, eager_inputs, tolerance)
        assert_close(ours.state(), eager.state(), tolerance)
        for program in (ours, eager):
            if program.between:
                program.between(number)
    return ours, eager


def training(module, loss=None):
    """The forward and backward passes of `loss(module, *inputs)`, or else of the module's output."""

    def function(*inputs):
        value = loss(module, *inputs) if loss else module(*inputs).sin().sum()
        value.backward()
        return value

    return Program(function, module)
