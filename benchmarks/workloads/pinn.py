"""A network fitted to the viscous Burgers equation, u_t + u u_x = nu u_xx.

The loss holds a second derivative, so its gradient is of third order.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Workload, dense_stack, seeded

VISCOSITY = 0.01 / math.pi


class Config(NamedTuple):
    interior: int
    boundary: int  # points on each of t = 0, x = -1 and x = 1
    hidden: tuple[int, ...]


CONFIGS = {
    "tiny": Config(19, 3, (7, 9, 5)),
    "bench": Config(8192, 128, (64,) * 5),
    "full": Config(32768, 512, (128,) * 8),
}


class Burgers(nn.Module):
    def __init__(self, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.field = dense_stack((2, *hidden, 1), nn.Tanh)
        for layer in (each for each in self.field if isinstance(each, nn.Linear)):
            nn.init.xavier_normal_(layer.weight, gain=nn.init.calculate_gain("tanh"))

    def forward(self, x: Tensor, t: Tensor, edge: Tensor, edge_values: Tensor) -> Tensor:
        x, t = x.detach().requires_grad_(), t.detach().requires_grad_()
        u = self.field(torch.cat([x, t], dim=1))
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        residual = u_t + u * u_x - VISCOSITY * u_xx
        return residual.square().mean() + F.mse_loss(self.field(edge), edge_values)


@seeded
def make(size: str) -> Workload:
    c = CONFIGS[size]
    x, t = 2 * torch.rand(c.interior, 1) - 1, torch.rand(c.interior, 1)
    ones = torch.ones(c.boundary)
    edge_x = torch.cat([2 * torch.rand(c.boundary) - 1, -ones, ones])
    edge_t = torch.cat([0 * ones, torch.rand(2 * c.boundary)])
    edge_values = -torch.sin(math.pi * edge_x).unsqueeze(1)  # zero on both walls
    inputs = (x, t, torch.stack([edge_x, edge_t], dim=1), edge_values)
    return Workload(Burgers(c.hidden), inputs, partial(torch.optim.Adam, lr=1e-3))
