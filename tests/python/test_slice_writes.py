"""Writes into slices give eager's values and gradients, and a loop of them costs what its slices do."""

import pytest
import torch

import gradplan

STEPS = 40


def fill(x, w):
    h, states = x[:, 0], x.new_empty(x.shape)
    for t in range(x.shape[1]):
        states[:, t] = h = torch.tanh(h @ w + x[:, t])
    return states


def read_back(x, w):
    states = x.clone()
    for t in range(1, x.shape[1]):
        states[:, t] += torch.tanh(states[:, t - 1].clone() @ w)
    return states


def backwards_in_blocks(x, w):
    states = 2 * x
    for t in range(x.shape[1] - 5, 2, -2):
        states[:, t : t + 3] = torch.tanh(states[:, t + 2 : t + 3].clone() @ w)
    return states


def read_all(x, w):
    states = x.clone()
    for t in range(x.shape[1]):
        states[:, t] = torch.tanh(states.mean(1) @ w)
    return states


def gates_in_place(x, w):
    gates = x @ w
    first, second = gates.unsafe_chunk(2, 2)
    return first.sigmoid_() * second.add_(first).tanh_() + gates[..., 1:4].detach()


def across_axes(x, w):
    states = x @ w
    states[0], states[1] = x[1], x[2]
    early = states.sum(2, keepdim=True)
    states[:, 3] = states[0, 2]
    states[:, 3:5] *= 2
    return states * early


def by_a_version(x, w):
    states = x @ w
    states[:, 0] = x[:, 1] @ w
    states.register_hook(lambda grad: 3 * grad)
    (row := states[:, 0].clone()).register_hook(lambda grad: 5 * grad)
    states[:, 1] = row.sin()
    return states


def with_gradients(function):
    def run(x, w):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        result = function(x, w)
        return result.detach(), *torch.autograd.grad(result.sin().sum(), (x, w))

    return run


def inputs(steps):
    torch.manual_seed(0)
    return torch.randn(3, steps, 6, dtype=torch.float64), torch.randn(6, 6, dtype=torch.float64) / 3


@pytest.mark.parametrize(
    "function", [fill, read_back, backwards_in_blocks, read_all, gates_in_place, across_axes, by_a_version]
)
def test_values_and_gradients_are_eagers(function):
    run, given = with_gradients(function), inputs(STEPS)
    torch.testing.assert_close(gradplan.compile_function(run, given)(*given), run(*given))


def test_no_trip_keeps_the_buffer_for_the_backward_pass():
    x, w = inputs(STEPS)
    report = gradplan.compile_function(with_gradients(read_back), (x, w)).report
    assert report["arena_bytes"] < 8 * x.nbytes
