"""Operators over more tensors than a GPU's kernel can have parameters, which is 512."""

import copy

import pytest
import torch
from torch import nn

import gradplan
from simulated_gpu import simulator  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

COUNT = 600
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def pairwise_sum(parts):
    half = len(parts) // 2
    return pairwise_sum(parts[:half]) + pairwise_sum(parts[half:]) if half else parts[0]


def stack_of_sums(*parts):
    return torch.stack([pairwise_sum(parts[first::6]).expand(4, 3) for first in range(6)])


FUNCTIONS = {
    "cat": lambda *parts: torch.cat(parts),
    "stack": lambda *parts: torch.stack(parts, 1).softmax(1),
    "sum": lambda *parts: pairwise_sum(parts),
    "stack_of_sums": stack_of_sums,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_many_tensors(simulator, name, target):
    torch.manual_seed(0)
    parts, function = [torch.randn(3) for _ in range(COUNT)], FUNCTIONS[name]
    step = gradplan.compile_function(function, parts, target=target)
    torch.testing.assert_close(step(*parts), function(*parts), rtol=1e-5, atol=1e-5)


@pytest.mark.cuda
def test_clipping_and_an_optimizer_over_many_tensors(simulator):
    def training(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)

        def train(x):
            optimizer.zero_grad()
            (torch.cat(list(module)) * x).square().sum().backward()
            norm = nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            return norm

        return train, optimizer

    torch.manual_seed(0)
    module, x = nn.ParameterList(torch.randn(2) for _ in range(COUNT)), torch.randn(2 * COUNT)
    twin = copy.deepcopy(module)
    (train, optimizer), (eager, _) = training(module), training(twin)
    step = gradplan.compile_function(train, x, modules=module, optimizers=optimizer, target="cuda")
    torch.testing.assert_close(step(x), eager(x))
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
