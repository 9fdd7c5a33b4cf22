"""A trace's `grad` with cuts does what a hook does in eager, and goes backward only once."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradplan
from gradplan import _cache


@pytest.fixture
def flops(monkeypatch):
    """Cuts each `grad` at its outputs after the first. Gives the flops of each plan that is compiled."""
    plan_for, counts = _cache.plan_for, []

    def cutting_plan_for(state, entries, settings):
        for node in entries[0]["nodes"]:
            if node["op"] == "grad":
                node["args"]["cuts"] = node["args"]["outputs"][1:]
        plan = plan_for(state, entries, settings)
        counts.append(plan.report()["entries"][entries[0]["name"]]["flops"])
        return plan

    monkeypatch.setattr(_cache, "plan_for", cutting_plan_for)
    return counts


def hook(gradient):
    return gradient.nan_to_num().tanh()


def unhooked(loss, h, parameters):
    return torch.autograd.grad(loss, [h, *parameters])


def by_hook(loss, h, parameters, create_graph=False):
    handle = h.register_hook(hook)
    gradients = torch.autograd.grad(loss, parameters, create_graph=create_graph)
    handle.remove()
    return gradients


def by_cut(loss, h, parameters, create_graph=False):
    (given,) = torch.autograd.grad(loss, h, retain_graph=True, create_graph=create_graph)
    return torch.autograd.grad([loss, h], parameters, [None, hook(given)], create_graph=create_graph)


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.lstm = nn.Linear(32, 32), nn.Linear(32, 32), nn.LSTM(32, 32)
        self.head = head
        self.x = torch.randn(24, 8, 32, dtype=torch.float64)
        self.double()

    def step(self, differentiate):
        def gradients(x):
            h = self.first(x).tanh()
            loss = (self.head(self, h) + self.first(x.cos())).square().sum()
            weights = [self.first.weight, self.second.weight]
            return differentiate(loss, h, weights + [self.lstm.weight_hh_l0] * (self.head is recurrent))

        return gradients


def dense(model, h):
    return model.second(F.layer_norm(model.second(h), (32,)).relu()) * h


def attention(model, h):
    return F.scaled_dot_product_attention(model.second(h), h, h.sin(), is_causal=True)


def checkpointed(model, h):
    return checkpoint(dense, model, h, use_reentrant=False)


def recurrent(model, h):
    return model.second(model.lstm(h)[0])


def rolled(model, h):
    for _ in range(20):
        h = model.second(h).tanh()
    return h


@pytest.mark.parametrize("head", [dense, attention, checkpointed, recurrent, rolled])
def test_a_cut_is_a_hook_at_no_cost(head, flops):
    model = Model(head)
    results = gradplan.compile_function(model.step(by_cut), (model.x,))(model.x)
    torch.testing.assert_close(results, model.step(by_hook)(model.x))
    gradplan.compile_function(model.step(unhooked), (model.x,))
    assert flops[0] < 1.03 * flops[-1]


@pytest.mark.usefixtures("flops")
def test_nan_does_not_pass_a_cut():
    model = Model(lambda model, h: model.second(h) + (h * 0).sqrt())
    results = gradplan.compile_function(model.step(by_cut), (model.x,))(model.x)
    torch.testing.assert_close(results, model.step(by_hook)(model.x))


@pytest.mark.usefixtures("flops")
@pytest.mark.parametrize("head", [dense, rolled])
def test_the_gradients_past_a_cut_are_differentiable(head):
    model = Model(head)

    def penalty(differentiate):
        def second_order(loss, h, parameters):
            gradients = differentiate(loss, h, parameters, create_graph=True)
            return torch.autograd.grad(sum(each.square().sum() for each in gradients), parameters)

        return model.step(second_order)

    results = gradplan.compile_function(penalty(by_cut), (model.x,))(model.x)
    torch.testing.assert_close(results, penalty(by_hook)(model.x))
