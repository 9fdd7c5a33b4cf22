"""gradplan.compare: it passes what is right, reports what is wrong, and leaves no trace."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import gradplan
from gradplan._execution.executable import Run
from ranks import on_ranks
from simulated_gpu import simulator  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)


def bend(x):
    return x.tanh()


class Net(nn.Module):
    """The first bias has a gradient of zero, but for rounding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)

    def forward(self, x, labels):
        return F.cross_entropy(self.last(F.dropout(bend(self.norm(self.first(x))), 0.3)), labels)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)


def batch(rows=12):
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)


class Learner:
    def __init__(self, optimizer=torch.optim.Adam, dtype=None):
        self.model, self.dtype, self.losses = Net(), dtype, []
        self.optimizer = optimizer(self.model.parameters(), 1e-3)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9)

    def step(self, x, labels):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", self.dtype, self.dtype is not None):
            loss = self.model(x * random.random() + np.random.rand(), labels) * (1 + len(self.losses))
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.losses.append(loss.item())
        return {"loss": self.losses[-1]}

    def state(self):
        gradients = [each.grad for each in self.model.parameters()]
        draws = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]
        return copy.deepcopy(
            [self.model.state_dict(), self.optimizer.state_dict(), gradients, self.losses, draws]
        )


def off_by(share):
    return {"replace": {bend: lambda x: x.tanh() * (1 + share)}}


def steep(x):
    """The right value, with a slope that is 1% off."""
    return x.tanh() + 0.01 * (x.tanh() - x.tanh().detach())


def wrong(report):
    return {name for name, each in report.differences.items() if not each.ok}


@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_right_step_is_ok_and_all_is_put_back(calls_before):
    learner = Learner()
    step = gradplan.jit(learner.step)
    for _ in range(calls_before):
        step(*batch())
    before = learner.state()
    report = gradplan.compare(step, *batch())
    assert report.ok and not report.eager_causes, report
    assert_close(learner.state(), before, rtol=0, atol=0)
    names = "output.loss", "self.model.norm.running_var", "grad.self.model.last.bias"
    assert report.differences.keys() >= {*names, "self.optimizer.self.model.last.bias.exp_avg"}
    assert "Learner.step matches eager within rounding" in str(report)


def test_an_error_planted_in_a_plan_is_reported_by_name(monkeypatch):
    model = Net()
    step = gradplan.compile(model, batch(), optimizer=torch.optim.SGD(model.parameters(), 1e-3))
    assert gradplan.compare(step, *batch()).ok
    advance = Run.advance

    def miscalculate(run, *args):
        advance(run, *args)
        model.last.bias.data[1] += 1e-6

    monkeypatch.setattr(Run, "advance", miscalculate)
    report = gradplan.compare(step, *batch())
    assert not report.ok and not report
    assert wrong(report) == {"last.bias"}
    assert report.differences["last.bias"].largest == pytest.approx(1e-6, rel=0.05)
    assert str(report).splitlines()[2].split()[::3] == ["last.bias", "WRONG"]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("options", [off_by(0.002), {"replace": {bend: steep}}], ids=["value", "slope"])
def test_a_small_error_does_not_hide_in_the_weights(optimizer, options):
    model = Net()
    step = gradplan.compile(model, batch(), optimizer=optimizer(model.parameters(), 1e-3), **options)
    assert not gradplan.compare(step, *batch()).ok


def test_a_gradient_whose_sign_rounding_decides_is_no_error():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.Adam([weight], eps=1e-12)

    def step(x):
        (weight * bend(x)).sum().backward()
        optimizer.step()

    step = gradplan.jit(step, replace={bend: lambda x: x.tanh() - 2e-7})
    report = gradplan.compare(step, torch.tensor([1.0, -1.0, 1e-7]))
    assert report.ok and report.differences["weight"].largest > 1e-3, report


def test_a_modules_gradients_are_compared():
    x, labels = batch()
    source = x.clone().requires_grad_()
    x = source.exp()
    assert gradplan.compare(gradplan.jit(Net()), x, labels=labels).ok
    model = gradplan.jit(Net(), replace={bend: steep})
    report = gradplan.compare(model, x, labels=labels)
    assert wrong(report) >= {"grad.first.weight", "grad.x"} and "output" not in wrong(report), report
    assert all(each.grad is None for each in (source, *model.parameters()))
    x.sum().backward()


@pytest.mark.parametrize("options", [{}, {"frozen": True}], ids=str)
def test_the_steps_within_a_step_run_in_eager_too(options):
    model = gradplan.jit(Net(), **options)
    assert gradplan.compare(gradplan.jit(lambda *batch: model(*batch).backward(), **options), *batch()).ok
    assert gradplan.explain(model).calls == 0


def test_a_new_path_is_compiled_for_it():
    step = gradplan.jit(Learner().step, **off_by(0.01))
    step(*batch())
    assert not gradplan.compare(step, *batch(rows=7)).ok


def test_it_says_when_a_call_was_not_compiled():
    report = gradplan.compare(gradplan.jit(lambda x: (2 * x).to_sparse()), torch.eye(3))
    assert report.ok and "did not run compiled from" in str(report) and "test_compare.py" in str(report)


def test_rounding_is_that_of_the_narrowest_type():
    assert (report := gradplan.compare(gradplan.jit(Learner(dtype=torch.bfloat16).step), *batch())).ok, report
    x, labels = batch()
    assert gradplan.compare(gradplan.jit(Net().double()), x.double(), labels).ok
    assert not gradplan.compare(gradplan.jit(Net().double(), **off_by(1e-7)), x.double(), labels).ok


def test_a_nan_or_another_shape_is_wrong():
    for change in lambda x: x.tanh() / 0 * 0, lambda x: x.tanh()[1:]:
        assert not gradplan.compare(gradplan.jit(lambda x: bend(x), replace={bend: change}), torch.ones(3)).ok
    assert gradplan.compare(gradplan.jit(lambda x: x.log()), torch.tensor([-1.0, 0.0, 2.0])).ok


def test_both_calls_get_an_iterators_next_item():
    model = Net()
    batches = iter(DataLoader(list(zip(*batch(24), strict=True)), batch_size=8, shuffle=True))

    @gradplan.jit
    def step():
        x, labels = next(batches)
        model(x.mul_(2), labels).backward()

    assert (report := gradplan.compare(step)).ok, report
    assert len(list(batches)) == 2


def test_tensors_that_only_the_call_shows_are_put_back():
    learner = Learner()
    holder = type("Holder", (), {"__slots__": ("learner",)})()
    holder.learner, before = learner, learner.state()

    def step(holder, x, labels):
        holder.learner.model(x, labels).backward()
        holder.learner.optimizer.step()

    report = gradplan.compare(gradplan.jit(step), holder, *batch())
    assert report.ok and len(report.differences) > 8, report
    assert_close(learner.state(), before, rtol=0, atol=0)


def test_an_exception_arrives_as_itself_and_all_is_put_back():
    learner = Learner()
    before = learner.state()
    with pytest.raises(KeyError):
        gradplan.compare(gradplan.jit(lambda *batch: learner.step(*batch)["accuracy"]), *batch())
    assert_close(learner.state(), before, rtol=0, atol=0)


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match=r"compare takes what gradplan\.jit or gradplan\.compile returns"):
        gradplan.compare(Net(), *batch())
    with pytest.raises(gradplan.Error, match=r"test_compare.py:\d+: weight is not initialized"):
        gradplan.compare(gradplan.jit(nn.LazyLinear(2)), torch.ones(3))
    with pytest.raises(gradplan.Error, match="averages over its replicas"):
        gradplan.compare(gradplan.jit(Net(), replicas=2), *batch())


@pytest.mark.cuda
def test_a_plan_for_the_gpu(simulator):
    for options, is_right in ({}, True), (off_by(0.1), False):
        report = gradplan.compare(gradplan.jit(Learner().step, target="cuda", **options), *batch())
        assert report.ok == is_right, report


def compare_on_a_rank(rank):
    learner = Learner()
    learner.model.norm = nn.Identity()
    learner.model = nn.parallel.DistributedDataParallel(learner.model)
    step = gradplan.jit(learner.step)
    step(*batch(8 + rank))
    report = gradplan.compare(step, *batch(8 + rank))
    step(*batch(8 + rank))
    return report.ok or str(report)


def test_ranks_compare_together():
    assert on_ranks(2, compare_on_a_rank) == [True, True]
