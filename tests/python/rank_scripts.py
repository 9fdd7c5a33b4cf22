"""What the scripts for `jit` on two ranks share.

Starting ranks is slow, so the scenarios of a test share one pair.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

import gradplan
from following import assert_close
from gradplan._errors import add_note
from ranks import on_ranks

STEPS = 4
BUDGET = "1GiB"  # with one, every call is a plan


class Net(nn.Module):
    """Its two middle layers have one shape, so nothing but their names tells their gradients apart."""

    def __init__(self, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.head = nn.Linear(4, 6), norm(6), nn.Linear(6, 3)
        self.middle = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        self.double()

    def forward(self, x, order=(0, 1)):
        x = self.norm(self.first(x))
        for index in order:
            x = self.middle[index](x.tanh())
        return self.head(x)


def batch(number, rank=None, rows=6):
    generator = torch.Generator().manual_seed(100 * (dist.get_rank() if rank is None else rank) + number)
    x = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    return x, torch.randint(3, (rows,), generator=generator)


def wrapped(norm=nn.Identity, **options):
    model = DistributedDataParallel(Net(norm), **options)
    return model, SGD(model.parameters(), 0.1, 0.9)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def unknown_operator(x):
    """Not even a pause will serve it."""
    return x.detach().clone().apply_(abs).sum() * 0 + x


def mean_over_ranks(number):
    total = torch.as_tensor(number, dtype=torch.float64).detach().clone()
    dist.all_reduce(total)
    return total / 2


class Jit:
    """Remembers what it has wrapped."""

    def __init__(self, **options):
        self._options, self.steps = options, []

    def __call__(self, function):
        self.steps.append(gradplan.jit(function, **self._options))
        return self.steps[-1]

    @property
    def eager_calls(self):
        return sum(gradplan.explain(each).eager_calls for each in self.steps)


def follow_eager(script, eager_calls=0, **options):
    """Each script takes what wraps its step, and gives what this rank has seen."""
    jit = Jit(**options)
    assert_close(script(jit), script(lambda step: step))
    assert jit.eager_calls == eager_calls, list(map(gradplan.explain, jit.steps))


def take_layers_in(orders, finds_unused, rank, **options):
    """The ranks' plans exchange tensors of the same shapes, but not the same tensors."""

    def script(wrap):
        model, optimizer = wrapped(find_unused_parameters=finds_unused)
        step = wrap(lambda x, label, order: update(optimizer, F.cross_entropy(model(x, order), label)))
        for number in range(STEPS):
            step(*batch(number), orders[rank if number % 2 else 0])
        return model.state_dict()

    follow_eager(script, STEPS // 2, **options)


def run_scenarios(rank, scenarios):
    for scenario in scenarios:
        try:
            scenario(rank)
        except BaseException as error:
            add_note(error, f"in {scenario}")
            raise
    return True


def on_two_ranks(*scenarios, simulate=False):
    __tracebackhide__ = True
    assert on_ranks(2, run_scenarios, scenarios, simulate=simulate) == [True, True]
