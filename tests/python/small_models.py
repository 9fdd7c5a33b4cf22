"""A small classifier for the tests of the Python API."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import gradplan


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.body = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh())
            self.head = nn.Linear(5, 3)

    def forward(self, x, label):
        return F.cross_entropy(self.head(self.body(x)), label)


def batch(rows=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 4, generator=generator), torch.randint(3, [rows], generator=generator)


def eager_step(forward, optimizer):
    def step(*inputs):
        optimizer.zero_grad()
        loss = forward(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def compiled_with_twin(**options):
    """A compiled step and its module, and an eager step of a copy with that copy."""
    module = Classifier()
    twin = copy.deepcopy(module)
    optimizer, twin_optimizer = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (module, twin))
    step = gradplan.compile(module, batch(), optimizer=optimizer, **options)
    return step, module, eager_step(twin, twin_optimizer), twin
