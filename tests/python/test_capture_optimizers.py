"""One plan serves every step of an optimizer, the first included, whatever a scheduler does."""

import math
from functools import partial, wraps
from operator import itemgetter
from unittest.mock import Mock

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradplan
from following import Program, assert_close, assert_follows_eager, seeded
from following import in_float64 as in_float64
from gradplan import _cache
from gradplan._capture.recorder import optimizer_samples


class HandWrittenAdam(optim.Optimizer):
    """In the style of older libraries: it counts in Python, and assigns to `.data`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99)})

    def step(self, closure=None):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(p.data), square=torch.zeros_like(p.data))
                state["step"] += 1
                state["mean"] = first * state["mean"] + (1 - first) * p.grad.data
                state["square"].mul_(second).add_(p.grad**2, alpha=1 - second)
                size = group["lr"] * math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
                if state["step"] % 3 == 0:
                    size *= 2
                p.data = p.data - size * state["mean"] / (state["square"].sqrt() + 1e-8)


OPTIMIZERS = {
    "sgd": optim.SGD,
    "sgd_dampened": partial(optim.SGD, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "sgd_nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True, foreach=True),
    "adam": partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adamw": partial(optim.AdamW, foreach=True),
    "radam": partial(optim.RAdam, betas=(0.9, 0.99)),
    "nadam": optim.NAdam,
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5),
    "adadelta": optim.Adadelta,
    "adamax": optim.Adamax,
    "rprop": optim.Rprop,
    "asgd": partial(optim.ASGD, t0=2.0),
    "adafactor": optim.Adafactor,
    "hand_written": HandWrittenAdam,
}


def network(bias=True):
    return nn.Sequential(nn.Linear(4, 3, bias=bias), nn.Tanh(), nn.Linear(3, 2, bias=False))


def batch():
    return (torch.randn(5, 4),)


def descent(module, optimizer, scheduler=None):
    def function(x):
        optimizer.zero_grad()
        loss = module(x).sin().square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return Program(function, module, [optimizer], scheduler and (lambda _: scheduler.step()))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name):
    def build():
        module = network()
        optimizer = OPTIMIZERS[name](module.parameters(), lr=0.05)
        return descent(module, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9))

    assert_follows_eager(build, batch, steps=9)


def assortment(shapes=((3, 2), (), (1,), (4,), (3, 2), (2, 1, 2), (), (0,), (1,))):
    parameters = [torch.randn(shape) for shape in shapes]
    return nn.ParameterList([*parameters, torch.randn(2, 3).T, torch.randn(2, 2).float()])


def two_updates(parameters, optimizer):
    """The first parameter misses the first update, and the second misses the second."""

    def function():
        for missed in range(2):
            optimizer.zero_grad()
            sum(each.sin().sum() for index, each in enumerate(parameters) if index != missed).backward()
            optimizer.step()

    return function


class Traced(BaseException):
    pass


def stop_at_the_trace(*arguments):
    raise Traced(*arguments)


def formulas(entry):
    """A number for what is written to each state, which does not depend on the order of the nodes."""
    numbers, written = {}, {}

    def spell(argument):
        if isinstance(argument, dict):
            return numbers[argument["v"]] if "v" in argument else tuple(map(spell, argument.values()))
        return tuple(map(spell, argument)) if isinstance(argument, list) else repr(argument)

    for node in entry["nodes"]:
        formula = hash((node["op"], spell(node["args"]), *node["loc"]))
        for index, out in enumerate(node["out"]):
            numbers[out["v"]] = hash((formula, index, out["dtype"], *out["shape"]))
        if node["op"] == "write":
            written[node["args"]["state"]] = formula
    return written


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"hand_written"} | {"muon"}))
@pytest.mark.parametrize("has_state", [False, True], ids=["fresh", "with_state"])
def test_an_update_that_is_copied_equals_one_recorded_for_each_parameter(name, has_state, monkeypatch):
    matrices = [(3, 2), (2, 4), (3, 2), (2, 4), (3, 2)]
    parameters = assortment(matrices).double() if name in ("muon", "adafactor") else assortment()
    groups = [{"params": list(parameters)[:-3]}, {"params": list(parameters)[-3:], "lr": 0.2}]
    optimizer = (OPTIMIZERS | {"muon": optim.Muon})[name](groups, lr=0.05)
    if has_state:
        sum(each.sum() for each in parameters[:4]).backward()
        optimizer.step()

    def record():
        function = two_updates(parameters, optimizer)
        with pytest.raises(Traced) as traced:
            gradplan.compile_function(function, modules=parameters, optimizers=optimizer)
        state, (entry,), _ = traced.value.args
        return sorted(state, key=itemgetter("name")), formulas(entry)

    make_samples = Mock(wraps=optimizer_samples.make_samples)
    monkeypatch.setattr(optimizer_samples, "make_samples", make_samples)
    monkeypatch.setattr(_cache, "plan_for", stop_at_the_trace)
    results = []
    for is_copied in (True, False):
        results.append(record())
        assert make_samples.called == is_copied
        make_samples.reset_mock()
        monkeypatch.setattr(optimizer_samples, "can_stand_for", lambda *_: False)
    assert results[0] == results[1]


def shrink_the_last(optimizer, *_):
    optimizer.param_groups[0]["params"][-1].data.mul_(0.5)


@pytest.mark.parametrize("way", ["subclass", "wrapper", "global_hook"])
def test_code_around_a_stock_optimizer_sees_every_parameter(way, request):
    class Shrinking(optim.Adam):
        def step(self):
            super().step()
            shrink_the_last(self)

    def build():
        module = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        optimizer = (Shrinking if way == "subclass" else optim.Adam)(module.parameters())
        if way == "wrapper":
            step = optimizer.step
            optimizer.step = wraps(step)(lambda: (step(), shrink_the_last(optimizer)))
        return descent(module, optimizer)

    if way == "global_hook":
        request.addfinalizer(register_optimizer_step_post_hook(shrink_the_last).remove)
    assert_follows_eager(build, batch)


def test_a_gradient_that_is_another_parameters_memory():
    def build():
        parameters = nn.ParameterList([torch.randn(3), torch.randn(3)])
        optimizer = optim.SGD(parameters, lr=0.1)

        def function():
            parameters[0].grad, parameters[1].grad = parameters[1].detach(), parameters[0].detach()
            optimizer.step()
            optimizer.zero_grad()

        return Program(function, parameters, [optimizer])

    assert_follows_eager(build, tuple)


def test_a_backward_pass_after_the_update_fails_as_in_eager():
    module = network()
    optimizer = optim.SGD(module.parameters())

    def function(x):
        loss = module(x).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradplan.compile_function(function, batch(), modules=module, optimizers=optimizer)


def test_muon_iterates_in_bfloat16():
    def build():
        module = network(bias=False)
        return descent(module, optim.Muon(module.parameters(), lr=0.05))

    ours, eager, x = seeded(build), seeded(build), batch()
    step = ours.compile(x, max_plans=1)
    for _ in range(3):
        assert_close(step(*x), eager.function(*x), 1e-4)
    assert_close(ours.state(), eager.state(), 1e-4)


@pytest.mark.parametrize("make", [partial(optim.SGD, momentum=0.9), optim.AdamW], ids=["sgd", "adamw"])
def test_groups_and_a_scheduler_that_moves_the_momentum(make):
    def build():
        module = network()
        groups = [{"params": module[0].parameters()}, {"params": module[2].parameters(), "weight_decay": 0.2}]
        optimizer = make(groups, lr=0.1)
        return descent(module, optimizer, lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=8))

    assert_follows_eager(build, batch, steps=6)


@pytest.mark.parametrize("name", ["sgd_dampened", "nadam", "radam"])
def test_state_may_be_dropped_for_one_parameter_or_loaded(name):
    def build():
        module = network()
        optimizer = OPTIMIZERS[name](module.parameters(), lr=0.05)
        program = descent(module, optimizer)
        program.function(*batch())

        def between(number):
            if number == 1:
                del optimizer.state[module[0].bias]
            if number == 3:
                optimizer.load_state_dict(optimizer.state_dict())

        program.between = between
        return program

    assert_follows_eager(build, batch, steps=8)


def test_turning_on_weight_decay_makes_another_plan():
    def build():
        module = network()
        optimizer = optim.SGD(module.parameters(), lr=0.1, weight_decay=0.0)
        program = descent(module, optimizer)
        program.between = lambda number: optimizer.param_groups[0].update(weight_decay=0.1 * number)
        return program

    assert_follows_eager(build, batch, steps=5, plans=2)


def test_a_parameter_without_a_gradient_gets_no_state():
    def build():
        module = network()
        module.spare = nn.Parameter(torch.ones(2))
        return descent(module, optim.AdamW(module.parameters()))

    assert_follows_eager(build, batch)


def test_clipping_micro_batches_and_an_average_of_the_weights():
    def build():
        module, average = network(), network().requires_grad_(False)
        optimizer = optim.Adam(module.parameters(), lr=0.05)

        def function(x, decay):
            for part in x.split(2):
                module(part).square().sum().backward()
            norm = nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            nn.utils.clip_grad_value_(module.parameters(), 0.1, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for kept, now in zip(average.parameters(), module.parameters(), strict=True):
                    kept.copy_(now.lerp(kept, decay))
            return norm

        return Program(function, nn.ModuleList([module, average]), [optimizer])

    assert_follows_eager(build, lambda: (*batch(), torch.rand(()).item()), steps=3)


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)], ids=["mean", "exponential"])
def test_averaged_model(average):
    def build():
        module = network()
        averaged = swa_utils.AveragedModel(module, multi_avg_fn=average)
        descend = descent(module, optim.SGD(module.parameters(), lr=0.5))

        def function(x):
            descend.function(x)
            averaged.update_parameters(module)

        return Program(function, nn.ModuleList([module, averaged]), descend.optimizers)

    assert_follows_eager(build, batch, steps=3)


def test_gradients_accumulate_across_calls():
    def build():
        module = network()
        optimizer = optim.SGD(module.parameters(), lr=0.1, momentum=0.5)

        def function(x, updates):
            module(x).square().sum().backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

        return Program(function, module, [optimizer])

    def draw():
        return (*batch(), torch.initial_seed() % 3 == 0)

    assert_follows_eager(build, draw, steps=7, plans=3)


def test_a_gan_step_with_two_optimizers():
    def build():
        generator, critic = nn.Linear(4, 4), network()
        for_generator = optim.Adam(generator.parameters(), lr=0.05, betas=(0.0, 0.9))
        for_critic = optim.SGD(critic.parameters(), lr=0.05, momentum=0.9, dampening=0.5)

        def function(real, noise):
            critic.requires_grad_(True)
            for _ in range(2):
                critic.zero_grad()
                (critic(generator(noise).detach()) - critic(real)).mean().backward()
                for_critic.step()
                for parameter in critic.parameters():
                    parameter.data.clamp_(-0.4, 0.4)
            critic.requires_grad_(False)

            def closure():
                for_generator.zero_grad()
                loss = -critic(generator(noise)).mean()
                loss.backward()
                return loss

            return for_generator.step(closure)

        return Program(function, nn.ModuleList([generator, critic]), [for_generator, for_critic])

    assert_follows_eager(build, lambda: batch() + batch(), steps=3, plans=2)
