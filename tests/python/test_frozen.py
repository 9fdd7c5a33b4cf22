"""`frozen=True`: calls skip the Python, and still do all that a pure step does in eager."""

import inspect
import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import gradplan
from eager_reference import run_step
from following import Program, assert_close, assert_follows_eager, seeded, training
from following import in_float64 as in_float64
from test_capture_optimizers import OPTIMIZERS, batch, descent, network

follows_eager = partial(assert_follows_eager, frozen=True)


@pytest.mark.parametrize(
    "make", [partial(gradplan.compile_function, example_inputs=torch.ones(5).double()), gradplan.jit]
)
def test_calls_skip_the_python(make, capsys):
    def function(x):
        print("ran")
        return x + 1

    step = make(function, frozen=True)
    for x in torch.randn(3, 5):
        assert_close(step(x), x + 1)
    assert capsys.readouterr().out == "ran\n"
    assert gradplan.explain(step).compiled_calls == 3


@pytest.mark.parametrize("name", ["sgd_dampened", "adam", "radam", "adagrad", "hand_written"])
def test_an_optimizer_follows_its_scheduler_with_one_plan(name):
    def build():
        module = network()
        optimizer = OPTIMIZERS[name](module.parameters(), lr=0.05)
        return descent(module, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9))

    follows_eager(build, batch, steps=7)


@pytest.mark.filterwarnings("error")  # as a scheduler's, if it has not seen the optimizer step
@pytest.mark.parametrize("door", ["compile", "jit"])
def test_the_other_doors(door):
    def build():
        module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        optimizer = optim.AdamW(module.parameters())
        return descent(module, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8))

    ours, eager = seeded(build), seeded(build)
    step = gradplan.jit(ours.function, frozen=True, max_plans=1)
    if door == "compile":
        options = {"optimizer": ours.optimizers, "loss": lambda y: y.sin().square().mean(), "max_plans": 1}
        step = gradplan.compile(ours.module, batch(), frozen=True, **options)
    for number in range(4):
        x = batch()
        assert_close(float(step(*x)), eager.function(*x))
        for each in (ours, eager):
            each.between(number)
            each.module.zero_grad()
    assert_close(ours.state(), eager.state())


OPTIMIZER_CHANGES = {
    "dropped_state": (1, lambda module, optimizer: optimizer.state.pop(module[0].bias)),
    "loaded_state": (1, lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict())),
    "decay_turned_on": (2, lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.1)),
    "option": (2, lambda _, optimizer: optimizer.param_groups[0].update(maximize=True)),
    "new_group": (2, lambda module, optimizer: optimizer.add_param_group({"params": module[2].weight})),
    "frozen_parameter": (2, lambda module, _: module[0].bias.requires_grad_(False)),
    "new_parameter": (2, lambda module, _: setattr(module[0], "bias", nn.Parameter(torch.ones(3)))),
    "new_layer": (2, lambda module, _: module.__setitem__(1, nn.Sigmoid())),
    "transposed_data": (2, lambda module, _: setattr(module[0].weight, "data", torch.ones(4, 3).T)),
    "hook": (2, lambda module, _: module[0].bias.register_hook(torch.neg)),
    "new_data": (1, lambda module, _: setattr(module[0].bias, "data", torch.ones(3))),
}


@pytest.mark.parametrize("name", OPTIMIZER_CHANGES)
def test_changes_between_calls(name):
    plans, change = OPTIMIZER_CHANGES[name]

    def build():
        module = network()
        optimizer = optim.SGD(module[0].parameters(), 0.1, momentum=0.9, dampening=0.5, weight_decay=0.0)
        program = descent(module, optimizer)
        program.between = lambda number: number == 1 and change(module, optimizer)
        return program

    follows_eager(build, batch, steps=4, plans=plans)


def test_a_float_argument_selects_a_plan_only_where_python_needs_it():
    def function(x, blend, unused):
        y = x * math.cos(blend) if blend > 0.5 else x.lerp(x.sin(), 1 - blend)
        return {"y": y, "blend": blend, "mean": 2 * y.mean().item(), "x": x, "none": None}

    (x,) = batch()
    step = gradplan.compile_function(function, (x, 0.1, 1.0), max_plans=2, frozen=True)
    for blend in (0.2, 0.7, 0.9, 0.0):
        assert_close(step(x, blend, blend), function(x, blend, blend))


@pytest.mark.parametrize("make", [optim.Adam, OPTIMIZERS["hand_written"]], ids=["adam", "hand_written"])
def test_a_scaler_skips_and_rescales(make):
    def build():
        module, scaler = network().float(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = make(module.parameters(), lr=0.01)

        def function(x, factor):
            optimizer.zero_grad()
            scaler.scale(factor * module(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return scaler.get_scale()

        return Program(function, module, [optimizer], lambda n: n == 4 and scaler.set_growth_factor(3.0))

    def draw():
        return batch()[0].float(), math.inf if torch.initial_seed() in (1, 4) else 1.0

    follows_eager(build, draw, steps=8, plans=2, tolerance=1e-4)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_across_calls(set_to_none):
    def build():
        module = network()
        optimizer = optim.SGD(module.parameters(), lr=0.1, momentum=0.5)

        def function(x, updates):
            module(x).square().sum().backward()
            if updates:
                nn.utils.clip_grad_norm_(module.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad(set_to_none)

        return Program(function, module, [optimizer])

    follows_eager(build, lambda: (*batch(), torch.initial_seed() % 3 == 0), steps=7, plans=3)


def test_a_gradient_that_the_step_takes_away():
    def build():
        module = network()

        def function(x):
            found = module[0].bias.grad
            module.zero_grad()
            module(x).sum().backward()
            return found

        return Program(function, module)

    follows_eager(build, batch, steps=4, plans=2)


def test_train_and_eval_select_a_plan():
    def build():
        program = training(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        program.between = lambda number: program.module.train(number % 2 == 1)
        return program

    follows_eager(build, batch, steps=5, plans=2)


def test_a_step_that_switches_flags_and_has_several_updates():
    def build():
        generator, critic = nn.Linear(4, 4), network()
        average = swa_utils.AveragedModel(generator)
        optimizers = [optim.Adam(generator.parameters()), optim.SGD(critic.parameters(), 0.1, 0.9, 0.5)]

        def function(x):
            critic.requires_grad_(True).train()
            for _ in range(2):
                critic.zero_grad()
                (critic(generator(x).detach()) - critic(x)).mean().backward()
                optimizers[1].step()
            critic.requires_grad_(False).eval()
            generator.zero_grad()
            critic(generator(x)).mean().backward()
            optimizers[0].step()
            average.update_parameters(generator)

        return Program(function, nn.ModuleList([generator, critic, average]), optimizers)

    ours, _ = follows_eager(build, batch, steps=4, plans=2)
    assert not ours.module[1].training


class Carrying(nn.Linear):
    def __init__(self, starts_as):
        super().__init__(4, 4)
        self.initial = torch.ones(5, 4)
        self.state = {"none": None, "tensor": torch.zeros(5, 4), "twin": self.initial}[starts_as]
        self.previous = None

    def forward(self, x):
        y = super().forward(x) * self.initial + (0 if self.state is None else self.state)
        self.previous, self.state = self.state, y.detach().tanh()
        return y


@pytest.mark.parametrize(("starts_as", "plans"), [("none", 3), ("tensor", 2), ("twin", 3)])
def test_state_is_carried_in_attributes(starts_as, plans):
    def build():
        program = training(Carrying(starts_as))
        program.between = lambda number: number == 3 and setattr(program.module, "state", torch.ones(5, 4))
        return program

    ours, eager = follows_eager(build, batch, steps=6, plans=plans)
    assert_close(*((each.module.state, each.module.previous, each.module.initial) for each in (ours, eager)))


def test_arguments_are_written_to_and_get_gradients():
    def function(x, counts):
        counts["seen"].add_(1)
        x.square().sum().backward()

    def arguments():
        return torch.ones(3, requires_grad=True), {"seen": torch.zeros(())}

    step, (x, counts) = gradplan.compile_function(function, arguments(), frozen=True), arguments()
    for _ in range(2):
        step(x, counts)
    assert x.grad.tolist() == [4, 4, 4] and counts["seen"] == 2


def test_one_tensor_given_twice():
    x, y = torch.ones(3), torch.arange(3.0)
    assert_close(gradplan.compile_function(lambda a, b: a - 2 * b, (x, x), frozen=True)(x, y), x - 2 * y)
    step = gradplan.compile_function(lambda a, b: a.add_(1) + b, (x, y), frozen=True)
    with pytest.raises(gradplan.CaptureError, match="shares its memory"):
        step(x, x)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0]


def test_a_frozen_module_stays_differentiable_and_methods_tell_their_objects_apart():
    class Layer(nn.Linear):
        def forward(self, x):
            return Cubed.apply(F.dropout(super().forward(x), 1.0, not self.training) + 1)

    eager = seeded(lambda: Layer(4, 2))
    ours = gradplan.jit(seeded(lambda: Layer(4, 2)), frozen=True)
    for _ in range(2):
        (x,) = batch()
        for each in (ours, eager):
            each(x).sum().backward()
    assert_close(ours.weight.grad, eager.weight.grad)

    step, other = gradplan.jit(Layer.forward, frozen=True), Layer(4, 2)
    for layer, is_training in itertools.product((eager, other), (True, False, True)):
        assert_close(step(layer.train(is_training), x), layer(x))


def test_draws_are_those_of_a_step_that_is_not_frozen():
    x = torch.ones(50)
    steps = [
        gradplan.compile_function(lambda x: F.dropout(x) + torch.randn(50), x, frozen=frozen)
        for frozen in (True, False)
    ]
    frozen, plain = (seeded(lambda step=step: [step(x), step(x)]) for step in steps)
    assert_close(frozen, plain, 0)
    assert not torch.equal(*frozen)


def test_bad_data_changes_nothing():
    module = nn.Linear(4, 3)
    optimizer, before = optim.Adam(module.parameters()), module.bias.clone()
    (x,), label = batch(), torch.zeros(5, dtype=torch.int64)
    step = gradplan.compile(module, (x, label), optimizer=optimizer, loss=F.cross_entropy, frozen=True)
    with pytest.raises(gradplan.DataError, match="7 at index"):
        step(x, label + 7)
    assert not optimizer.state and torch.equal(module.bias, before)


def test_it_is_saved_in_the_modes_of_its_last_call(tmp_path):
    module, x = nn.BatchNorm1d(4), batch()
    step = gradplan.compile_function(module, x, frozen=True)
    module.eval()
    expected = step(*x)
    module.train()
    assert_close(run_step(step, x, tmp_path)["output"], expected)


TICKETS, HISTORY = itertools.count(), []


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * next(TICKETS), "side_effect"),
        (lambda x: x * random.random(), "side_effect"),
        (lambda x: HISTORY.append(x.sum()), "side_effect"),
        (lambda x: x if x.sum() > 0 else -x, "data_dependence"),
    ],
)
def test_impurity_that_shows_is_refused_at_its_line(function, reason):
    line = inspect.getsourcelines(function)[1]
    with pytest.raises(gradplan.CaptureError, match=f"test_frozen.py:{line}: .*without frozen") as refusal:
        gradplan.jit(function, frozen=True)(*batch())
    assert refusal.value.reason == reason and not HISTORY


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda step, module, x: step(x[:2], 1), "the shape of x"),
        (lambda step, module, x: step(x, 2), "the argument count"),
        (lambda step, module, x: module.eval() and step(x, 1), "a training or requires_grad flag"),
        (lambda step, module, x: setattr(module, "running_var", x[0].exp()) or step(x, 1), "running_var"),
    ],
)
def test_too_many_plans_name_what_changes(call, named):
    module, (x,) = nn.BatchNorm1d(4), batch()
    step = gradplan.compile_function(lambda x, count: module(x) * count, (x, 1), max_plans=1, frozen=True)
    with pytest.raises(gradplan.CaptureError, match=f"1 plan already.*{named}"):
        call(step, module, x)
