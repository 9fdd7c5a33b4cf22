"""A saved plan follows its optimizer's scheduler as eager does, or `save` refuses."""

import gc
import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR
from torch.testing import assert_close

import gradplan
import programs
from programs import gradplan_run
from small_models import eager_step

X = torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
RUN = ("a.gplan", "--input", "x=x.npy", "--save-state", "state")


class Model(nn.Linear):
    def __init__(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            super().__init__(3, 2, dtype=torch.float64)

    def forward(self, x):
        return (super().forward(x) - 5).square().mean()


class Halving(lrs.LRScheduler):
    def get_lr(self):
        return [rate * 0.5 ** min(self.last_epoch, 9) for rate in self.base_lrs]


def warm_up(optimizer):
    return lrs.LinearLR(optimizer, 0.001, total_iters=5)


def one_cycle(optimizer, **options):
    return lrs.OneCycleLR(optimizer, [0.05, 0.02], 19, **options)


SCHEDULERS = {
    "decays": lambda o: lrs.ChainedScheduler(
        [
            lrs.StepLR(o, 4, 0.8),
            lrs.MultiStepLR(o, [0, 7, 7, 12], 0.9),
            lrs.ConstantLR(o, 0.5, 6),
            lrs.ExponentialLR(o, 0.97),
            lrs.PolynomialLR(o, 15, 2),
        ]
    ),
    "cosine": lambda o: lrs.CosineAnnealingLR(o, 6, 0.001),
    "chained cosine": lambda o: lrs.ChainedScheduler([warm_up(o), lrs.CosineAnnealingLR(o, 12, 0.001)]),
    "sequential": lambda o: lrs.SequentialLR(
        o,
        [
            warm_up(o),
            lrs.CosineAnnealingLR(o, 8),
            lrs.ConstantLR(o, 0.5, 2),
            lrs.CosineAnnealingWarmRestarts(o, 2),
        ],
        [5, 10, 14],
    ),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 2, 2, 0.001),
    "cyclic": lambda o: lrs.CyclicLR(o, 0, [0.05, 0.02], 3, 2, "triangular2"),
    "shrinking cycles": lambda o: lrs.CyclicLR(
        o, 0.01, 0.05, 3, mode="exp_range", gamma=0.9, cycle_momentum=False
    ),
    "one cycle": one_cycle,
    "three phases": lambda o: one_cycle(o, three_phase=True, anneal_strategy="linear"),
}
WITH_OWN_CODE = {
    "lambda": lambda o: lrs.LambdaLR(o, [lambda t: min(t / 4, max(0, 1.5 - t / 8)), lambda t: 1 / (1 + t)]),
    "in a sequence": lambda o: lrs.SequentialLR(o, [lrs.MultiplicativeLR(o, lambda _: 0.9), Halving(o)], [6]),
    "averaging": lambda o: SWALR(o, 0.001, 8),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


class Training:
    def __init__(self, schedule, kind=torch.optim.SGD, lr=0.02, is_compiled=True, **options):
        self.module = Model()
        groups = [{"params": [self.module.weight]}, {"params": [self.module.bias], "lr": 0.01}]
        self.optimizer = kind(groups, lr, **({"momentum": 0.5} if kind is torch.optim.SGD else {}))
        self.scheduler = schedule(self.optimizer)
        self.step = eager_step(self.module, self.optimizer)
        if is_compiled:
            self.step = gradplan.compile(self.module, X, optimizer=self.optimizer, **options)
        self.count = 0

    def take(self, steps, interval=1):
        for _ in range(steps):
            self.step(X)
            self.count += 1
            if interval and self.count % interval == 0:
                self.scheduler.step()
        return self

    def save(self, **options):
        self.step.save("a.gplan", **options)


def assert_follows(schedule, steps, interval=1, **options):
    eager = Training(schedule, is_compiled=False, **options).take(steps, interval).module.state_dict()
    state = load_file("state")
    assert_close({name: state[name] for name in eager}, dict(eager), rtol=1e-9, atol=1e-9)


def hyperparameters():
    return json.loads(programs.gradplan("inspect", "a.gplan", "--json").stdout)["hyperparameters"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS | WITH_OWN_CODE)
def test_a_schedule_goes_on_from_where_it_was_saved_and_resumes(name):
    schedule = (SCHEDULERS | WITH_OWN_CODE)[name]
    # A stock scheduler needs no table, so max_steps does not bound it.
    Training(schedule).take(3).save(max_steps=1 if name in SCHEDULERS else 16)
    gradplan_run(*RUN, "--steps", 6)
    gradplan_run(*RUN, "--steps", 10, "--state", "state")
    assert_follows(schedule, 19)


@pytest.mark.cuda
@pytest.mark.parametrize("schedule", [one_cycle, WITH_OWN_CODE["lambda"]])
def test_a_plan_for_cuda_follows_its_schedule(schedule):
    Training(schedule, target="cuda").save(max_steps=9)
    gradplan_run(*RUN, "--steps", 9, simulate=True)
    assert_follows(schedule, 9)


def test_saving_leaves_the_scheduler_alone():
    training = Training(SCHEDULERS["sequential"]).take(2)
    before = training.scheduler.state_dict(), training.optimizer.state_dict()["param_groups"]
    training.save()
    assert (training.scheduler.state_dict(), training.optimizer.state_dict()["param_groups"]) == before


def test_one_cycle_moves_adams_beta_and_stops_where_eager_does():
    Training(one_cycle, torch.optim.AdamW).save()
    assert hyperparameters()["lr"] == 0.05 and "betas.0" not in hyperparameters()
    assert "OneCycleLR has come to its end" in gradplan_run(*RUN, "--steps", 30, status=1).stderr
    eager = Training(one_cycle, torch.optim.AdamW, is_compiled=False).take(19)
    with pytest.raises(ValueError, match="Tried to step"):
        eager.take(1)
    assert_close(load_file("state")["weight"], eager.module.weight.detach())


def test_a_table_says_when_it_has_run_out_and_a_longer_one_goes_on():
    schedule = WITH_OWN_CODE["lambda"]
    Training(schedule).save(max_steps=4)
    assert "larger max_steps" in gradplan_run(*RUN, "--steps", 9, status=1).stderr
    Training(schedule).save()
    gradplan_run(*RUN, "--steps", 15, "--state", "state")
    assert_follows(schedule, 20)


def test_set_lr_scales_the_schedule():
    Training(warm_up).save()
    assert hyperparameters()["lr"] == 0.02
    gradplan_run(*RUN, "--steps", 8, "--set", "lr=0.05")
    assert_follows(warm_up, 8, lr=0.05)


def test_the_rate_may_be_a_tensor():
    schedule = SCHEDULERS["cosine"]
    Training(schedule, lr=torch.tensor(0.02, dtype=torch.float64)).save()
    gradplan_run(*RUN, "--steps", 9)
    assert_follows(schedule, 9)


def test_a_scheduler_may_not_switch_a_term_on():
    class Decaying(Halving):
        def get_lr(self):
            self.optimizer.param_groups[0]["weight_decay"] = 0.1 if self.last_epoch > 3 else 0
            return super().get_lr()

    with pytest.raises(gradplan.Error, match="changes weight_decay=0"):
        Training(Decaying).save(max_steps=10)


def test_a_scheduler_for_epochs_is_refused_until_its_interval_is_given():
    training = Training(warm_up).take(7, interval=3)
    with pytest.raises(gradplan.Error, match=r"advanced 2 times in 7 steps.*schedulers="):
        training.save()
    training.save(schedulers={training.scheduler: 3})
    gradplan_run(*RUN, "--steps", 10)
    assert_follows(warm_up, 17, interval=3)


def test_a_run_over_a_data_set_says_how_often_an_untried_scheduler_advances():
    Training(warm_up).save()
    np.save("x.npy", X.repeat(3, 1))
    assert "add --set scheduler_interval=3" in gradplan_run(*RUN, "--steps", 1).stderr
    assert "note" not in gradplan_run(*RUN, "--steps", 10, "--set", "scheduler_interval=3").stderr
    assert_follows(warm_up, 10, interval=3)
    assert (
        "whole number" in gradplan_run(*RUN, "--steps", 1, "--set", "scheduler_interval=0", status=1).stderr
    )


def test_what_a_plan_cannot_follow_is_refused_with_a_way_out(tmp_path):
    training = Training(lrs.ReduceLROnPlateau)
    with pytest.raises(gradplan.Error, match=r"follows a metric.*schedulers=\{\}"):
        training.save()
    other = lrs.ExponentialLR(training.optimizer, 0.5)
    with pytest.raises(gradplan.Error, match="several schedulers"):
        training.save()
    del training.scheduler, other
    gc.collect()
    with pytest.raises(gradplan.Error, match="has had a scheduler"):
        training.save()
    with pytest.raises(ValueError, match="not one of those"):
        training.save(schedulers={Training(warm_up, is_compiled=False).scheduler: 1})
    assert not (tmp_path / "a.gplan").exists()

    training.save(schedulers={})
    gradplan_run(*RUN, "--steps", 4)
    assert_follows(lrs.ReduceLROnPlateau, 4, interval=None)


def test_python_may_not_depend_on_a_scheduled_value():
    training = Training(warm_up, is_compiled=False)

    def step(x):
        return training.step(x * math.ceil(1000 * training.optimizer.param_groups[0]["lr"]))

    compiled = gradplan.compile_function(step, X, modules=training.module, optimizers=training.optimizer)
    with pytest.raises(gradplan.Error, match="depends on the value of lr"):
        compiled.save("a.gplan")


def test_each_entry_advances_only_its_own_optimizers_scheduler():
    first, second = Training(warm_up), Training(one_cycle)
    gradplan.save("a.gplan", {"first": first.step, "second": second.step})
    gradplan_run(*RUN, "--entry", "second", "--steps", 2)
    gradplan_run(*RUN, "--entry", "first", "--steps", 7, "--state", "state")
    state = load_file("state")
    for name, training, steps in (("first", first, 7), ("second", second, 2)):
        assert_close(state[f"{name}.weight"], training.take(steps).module.weight.detach())
