"""`torch.cond` becomes one plan that holds both branches."""

import pytest
import torch
import torch.nn.functional as F
from torch import cond, nn
from torch.utils.checkpoint import checkpoint

import gradplan
from following import assert_close
from following import in_float64 as in_float64

LAYER = nn.Linear(3, 3).double()


def in_python(predicate, true_fn, false_fn, operands=()):
    return (true_fn if predicate else false_fn)(*operands)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


def closure(choose, x):
    return choose(x.sum() > 0, lambda v: LAYER(v).tanh(), lambda v: v.cos(), (x,))


def undefined_in_the_other_branch(choose, x):
    return choose((x > 0).all(), torch.log, lambda v: (-v).sqrt(), (x,))


def nested(choose, x):
    def inner(v):
        return choose(v[:1] > 1, torch.sin, torch.exp, (v * x,))

    return choose(x.sum().item() > 0, inner, torch.square, [x])


def several_results(choose, x):
    found = choose(
        x[0] > 0,
        lambda v: {"a": v.sin(), "b": (v.argmax(), v[:0])},
        lambda v: {"a": v, "b": (v.argmin(), v[:0])},
        (x * x,),
    )
    return found["a"] * found["b"][0]


def writes_to_its_own_tensors(choose, x):
    def branch():
        y = x.sin()
        y[1:].mul_(x[0])
        return y

    return choose(x.sum() > 0, branch, lambda: x**3)


def regions(choose, x):
    def function(v):
        return choose(v[0] > 0, Reversed.apply, lambda w: checkpoint(torch.exp, w, use_reentrant=False), (v,))

    return checkpoint(function, x.sin(), use_reentrant=False)


def known_predicates(choose, x):
    return choose(False, torch.sin, torch.cos, (choose(torch.ones(1) > 0, torch.exp, torch.neg, (x,)),))


def two_derivatives(function, choose, x):
    x = x.clone().requires_grad_()
    y = function(choose, x)
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y, first, torch.autograd.grad(first.sin().sum(), [x, LAYER.weight], materialize_grads=True)


@pytest.mark.parametrize(
    "function",
    [
        closure,
        undefined_in_the_other_branch,
        nested,
        several_results,
        writes_to_its_own_tensors,
        regions,
        known_predicates,
    ],
)
def test_values_and_two_derivatives_are_those_of_the_chosen_branch(function):
    x = torch.tensor([0.5, 0.9, 0.2])
    plans = 2 if function is nested else 1  # in a call, Python itself chooses by what item() gives
    step = gradplan.compile_function(lambda x: two_derivatives(function, cond, x), (x,), max_plans=plans)
    for each in (x, -x, 3 * x):
        assert_close(step(each), two_derivatives(function, in_python, each))


def test_gradients_are_zeros_where_eagers_are():
    def function(x, y):
        x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
        chosen = torch.cond(x.sum() > 0, lambda a, b: a.sin(), lambda a, b: a * b, (x, y))
        return chosen, torch.autograd.grad(chosen.sum(), [x, y])

    x, y = torch.rand(3), torch.rand(3)
    step = gradplan.compile_function(function, (x, y), max_plans=1)
    for each in (x, -x):
        assert_close(step(each, y), function(each, y))


def test_only_the_chosen_branch_checks_its_data():
    def look_up(table, index):
        if index == 1:
            raise ValueError("one is taken")
        return F.embedding(index, table)

    def function(table, index, is_wanted):
        return cond(is_wanted, look_up, lambda table, _: -table[0], (table, index))

    table, yes, no = torch.randn(3, 2), torch.tensor(True), torch.tensor(False)
    step = gradplan.compile_function(function, (table, torch.tensor(0), yes))
    assert_close(step(table, torch.tensor(2), yes), table[2])
    for index, message in ((7, "7"), (1, "one is taken")):
        assert_close(step(table, torch.tensor(index), no), -table[0])
        with pytest.raises(gradplan.DataError, match=message):
            step(table, torch.tensor(index), yes)


def test_a_gradient_sees_the_draws_of_its_branch():
    def function(x):
        x = x.clone().requires_grad_()
        y = cond(x[0] > 0, F.dropout, torch.clone, (x,))
        return y, torch.autograd.grad(y.sum(), x)[0]

    y, gradient = gradplan.compile_function(function, (torch.ones(64),))(torch.ones(64))
    assert set(y.tolist()) == {0, 2}
    assert_close(gradient, y)


def leaks(x):
    kept = []
    cond(x[0] > 0, lambda: kept.append(x.sin()) or kept[0], x.cos)
    return kept[0] + 1


def differentiates(x):
    x = x.clone().requires_grad_()
    return cond(x[0] > 0, lambda: torch.autograd.grad(x.sum(), x)[0], x.cos)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (leaks, "side_effect"),
        (lambda x: cond(x[0] > 0, torch.sin_, torch.cos, (x.clone(),)), "side_effect"),
        (lambda x: cond(x[0] > 0, torch.sin, torch.sum, (x,)), "data_dependence"),
        (differentiates, "autograd"),
        (torch.vmap(lambda x: cond(x > 0, torch.sin, torch.cos, (x,))), "autograd"),
    ],
)
def test_refusals(function, reason):
    with pytest.raises(gradplan.CaptureError, match=r"test_capture_cond.py:\d+: .*torch.cond") as caught:
        gradplan.compile_function(function, (torch.ones(3),))
    assert caught.value.reason == reason
