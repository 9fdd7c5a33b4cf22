"""A monotonic function as the integral of a positive network, with a custom backward that calls `grad`.

In eager PyTorch, the nested call has crashed at random. Here the compiler differentiates both levels.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gradplan

nodes, weights = np.polynomial.legendre.leggauss(8)
RULE = list(zip((nodes + 1) / 2, weights / 2, strict=True))  # on [0, 1]


class Integral(torch.autograd.Function):
    """From 0 to x. It keeps no activations: the backward evaluates the integrand again."""

    @staticmethod
    def forward(ctx, integrand, x, *parameters):
        ctx.integrand = integrand
        ctx.save_for_backward(x)
        return x * sum(weight * integrand(node * x) for node, weight in RULE)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        parameters = list(ctx.integrand.parameters())
        totals = [torch.zeros_like(p) for p in parameters]
        for node, weight in RULE:
            with torch.enable_grad():
                terms = torch.autograd.grad(ctx.integrand(node * x), parameters, weight * x * grad)
            for total, term in zip(totals, terms, strict=True):
                total += term
        return None, grad * ctx.integrand(x), *totals


class Monotonic(nn.Module):
    def __init__(self):
        super().__init__()
        self.integrand = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1), nn.Softplus())
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.offset + Integral.apply(self.integrand, x, *self.integrand.parameters())


def batch():
    x = 4 * torch.rand(128, 1) - 2
    return x, x**3 / 2 + 1


torch.manual_seed(0)
model = Monotonic()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
step = gradplan.compile(model, batch(), optimizer=optimizer, loss=F.mse_loss)

for i in range(501):
    loss = step(*batch())
    if i % 100 == 0:
        print(f"step {i}: loss {loss:.4f}")
