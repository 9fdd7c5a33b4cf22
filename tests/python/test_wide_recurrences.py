"""A wide recurrent layer keeps its gates, and does its weight's gradient after the loop."""

import pytest
import torch
from torch import nn

import gradplan
from simulated_gpu import simulator  # noqa: F401


@pytest.mark.parametrize(
    ("kind", "order", "target"),
    [(nn.LSTM, 2, "cpu"), (nn.GRU, 1, "cpu"), pytest.param(nn.LSTM, 1, "cuda", marks=pytest.mark.cuda)],
)
def test_gradients_are_eagers(kind, order, target, simulator):  # noqa: F811
    torch.manual_seed(0)
    layer, x = kind(4, 128).double(), torch.randn(4, 2, 4, dtype=torch.float64)

    def gradients(x):
        x = x.detach().requires_grad_()
        loss = layer(x)[0].sin().sum()
        if order == 2:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return torch.autograd.grad(loss, [x, *layer.parameters()])

    step = gradplan.compile_function(gradients, (x,), modules=layer, target=target)
    torch.testing.assert_close(step(x), gradients(x))
