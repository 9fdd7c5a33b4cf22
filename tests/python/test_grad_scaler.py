"""A GradScaler scales, skips and updates inside the plan as it does in eager."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import gradplan
from eager_reference import run_step
from simulated_gpu import simulator  # noqa: F401

# The first two steps overflow, and so does a later one.
FAULTS = (torch.inf, torch.nan, 1, 1, 1, torch.inf, 1, 1)


class Training:
    def __init__(self, make_optimizer=optim.Adam, **scaling):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.optimizer = make_optimizer(self.net.parameters(), lr=0.01)
        self.scaler = torch.amp.GradScaler("cpu", **{"growth_interval": 2} | scaling)
        self.batches = [torch.randn(16, 8) for _ in FAULTS]

    def backward(self, x, factor=1.0, dtype=None):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.mse_loss(self.net(x), x)
        self.scaler.scale(loss * factor).backward()
        return loss.detach()

    def clip(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)

    def step(self):
        self.scaler.step(self.optimizer)

    def update(self):
        self.scaler.update()

    def train(self, x, factor=1.0, dtype=None):
        loss = self.backward(x, factor, dtype)
        self.step()
        self.update()
        return loss, self.scaler.get_scale()

    def compile(self, function, *example, **options):
        return gradplan.compile_function(
            function, example, modules=self.net, optimizers=self.optimizer, **options
        )

    def state(self):
        return self.net.state_dict(), self.optimizer.state_dict()["state"], self.scaler.state_dict()


def assert_alike(ours, eager, tolerance=1e-5):
    torch.testing.assert_close(ours.state(), eager.state(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "make_optimizer",
    [optim.SGD, partial(optim.SGD, momentum=0.9, dampening=0.5), optim.Adam, optim.NAdam, optim.Adagrad],
    ids=["sgd", "momentum", "adam", "nadam", "adagrad"],
)
def test_one_plan_skips_and_rescales(make_optimizer):
    ours, eager = Training(make_optimizer), Training(make_optimizer)
    step = ours.compile(ours.train, ours.batches[0], 1.0, max_plans=1)
    for x, factor in zip(ours.batches, map(float, FAULTS), strict=True):
        torch.testing.assert_close(step(x, factor), eager.train(x, factor))
        assert_alike(ours, eager)


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_float16_overflows_at_eagers_scales(target):
    ours, eager = (Training(optim.SGD, init_scale=2.0**22) for _ in range(2))
    step = ours.compile(ours.train, ours.batches[0], 1.0, torch.float16, target=target, check_finite=True)
    scales = [[train(x, 1.0, torch.float16)[1] for x in ours.batches] for train in (step, eager.train)]
    assert scales[0] == scales[1]
    assert scales[0][0] == 2**21
    assert_alike(ours, eager, 1e-4)
    assert not torch.equal(ours.net[0].bias, Training().net[0].bias)


@pytest.mark.parametrize(
    "compiled", ["backward", "backward clip", "backward clip step", "step update", "update"]
)
def test_eager_may_do_the_rest_of_an_iteration(compiled):
    ours, eager = Training(), Training()
    names = ["backward", "clip", "step", "update"]
    first, count, step = names.index(compiled.split()[0]), len(compiled.split()), None

    def run(training, names, x, factor):
        for name in names:
            getattr(training, name)(*(x, factor) if name == "backward" else ())

    for x, factor in zip(ours.batches, map(float, FAULTS), strict=True):
        run(eager, names, x, factor)
        run(ours, names[:first], x, factor)
        step = step or ours.compile(partial(run, ours, tuple(compiled.split())), x, factor, max_plans=1)
        step(x, factor)
        run(ours, names[first + count :], x, factor)
        assert_alike(ours, eager)


def test_two_optimizers_skip_apart_and_share_the_scale():
    def build():
        weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
        optimizers, scaler = [optim.SGD([each], lr=0.1) for each in weights], torch.amp.GradScaler("cpu")

        def train(x, y):
            for loss in scaler.scale([(weights[0] * x).sum(), (weights[1] * y).sum()]):
                loss.backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            return weights[0] + 0, weights[1] + 0, scaler.get_scale()

        return train, optimizers

    good, bad = torch.ones(3), torch.full((3,), torch.inf)
    (train, optimizers), (eager, _) = build(), build()
    step = gradplan.compile_function(train, (good, good), optimizers=optimizers)
    for inputs in [(good, bad), (bad, good), (good, good)]:
        torch.testing.assert_close(step(*inputs), eager(*inputs))


@pytest.mark.parametrize("frozen", [False, True], ids=["plain", "frozen"])
def test_a_disabled_scaler_does_nothing(frozen):
    ours, eager = Training(enabled=False), Training(enabled=False)
    step = ours.compile(ours.train, ours.batches[0], max_plans=1, frozen=frozen)
    for x in ours.batches[:2]:
        torch.testing.assert_close(step(x), eager.train(x))
    assert_alike(ours, eager)


def test_a_loaded_scaler_needs_no_new_plan():
    ours, eager = Training(), Training()
    step = ours.compile(ours.train, ours.batches[0], max_plans=1)
    saved = eager.scaler.state_dict() | {"scale": 8.0, "growth_factor": 3.0, "growth_interval": 1}
    for x in ours.batches[:2]:
        for each in (ours, eager):
            each.scaler.load_state_dict(copy.copy(saved))
        assert step(x)[1] == eager.train(x)[1] == 24


def test_a_saved_plan_scales_and_skips(tmp_path):
    make = partial(Training, partial(optim.SGD, momentum=0.9, dampening=0.5), init_scale=2.0**22)
    ours, eager = make(), make()
    x = ours.batches[0]
    step = ours.compile(lambda x: ours.train(x, 1.0, torch.float16)[0], x)
    got = run_step(step, (x,), tmp_path, "--steps", 8)
    for _ in range(8):
        eager.train(x, 1.0, torch.float16)
    assert got["scaler.scale"] == eager.scaler.get_scale()
    torch.testing.assert_close(got["2.weight"], eager.net[2].weight.detach(), rtol=0, atol=1e-5)


def test_a_second_step_before_an_update_is_eagers_error():
    ours = Training()

    def twice(x):
        ours.backward(x)
        ours.step()
        ours.step()

    with pytest.raises(RuntimeError, match="already been called"):
        ours.compile(twice, ours.batches[0])
