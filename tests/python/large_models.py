"""A model with enough state to shard or to move, and what follows it in eager on all the ranks' batches."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gradplan
from following import assert_close

WORDS = 37


class Tied(nn.Module):
    """No count of ranks divides its sizes, and its head is its embedding."""

    def __init__(self, width=19, depth=2):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.table = nn.Embedding(WORDS, width, dtype=torch.float64)
            self.layers = nn.ModuleList(nn.Linear(width, width, dtype=torch.float64) for _ in range(depth))
            self.head = nn.Linear(width, WORDS, bias=False, dtype=torch.float64)
        self.head.weight = self.table.weight

    def forward(self, words, labels):
        x = self.table(words)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return F.cross_entropy(self.head(x), labels)


def batch(rank=0, number=0, rows=5):
    generator = torch.Generator().manual_seed(100 * rank + number)
    return tuple(torch.randint(WORDS, (rows,), generator=generator) for _ in range(2))


def all_batches(number=0, rows=5):
    count = dist.get_world_size() if dist.is_initialized() else 1
    return [
        torch.cat(each) for each in zip(*(batch(rank, number, rows) for rank in range(count)), strict=True)
    ]


def clipping_step(module, optimizer, after_forward=lambda loss: None):
    def step(*inputs):
        loss = module(*inputs)
        after_forward(loss)
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_twin(module, make_optimizer=torch.optim.AdamW):
    twin = copy.deepcopy(module)
    return module, make_optimizer(module.parameters()), twin, make_optimizer(twin.parameters())


def assert_same_state(module, optimizer, twin, twin_optimizer):
    gradplan.gather_state(module, optimizer)
    assert_close(module.state_dict(), twin.state_dict())
    assert_close(optimizer.state_dict()["state"], twin_optimizer.state_dict()["state"])


def least_budget(compile_with, **options):
    with pytest.raises(gradplan.BudgetError) as refusal:
        compile_with(memory_budget=1, **options)
    return refusal.value.minimum_bytes


def count_moved(report, key, role):
    return sum(key in each and each["role"] == role for each in report["state"])
