"""Losses, as people write them, give the same values and gradients compiled as they do eagerly."""

import functools
import gc
import math
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, Variable, grad
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from following import assert_follows_eager, training
from following import in_float64 as in_float64
from small_net import Net, batch

LOSSES = {}


def case(loss):
    LOSSES[loss.__name__] = loss
    return loss


# Views and writes


@case
def writes_through_many_kinds_of_view(net, x):
    x.chunk(2, dim=1)[1].neg_()
    h = net.a(x)
    left, right = h[:, :2], h[:, 2:]
    left.mul_(2).neg_()
    h.narrow(0, 1, 2).add_(right.sum())
    h.diagonal().copy_(net.b.bias[:3])
    h.view(-1)[::5] = 0.25
    h[1:].fill_diagonal_(0.5)
    return (h * x).sum() + right.sin().sum()


@case
def layout_changes_in_place(net, x):
    h = net.a(x)
    same = h.unsqueeze_(0).transpose_(1, 2)
    assert same is h and h.shape == (1, 4, 3)
    return (h.squeeze_(0) * x.t()).sum()


@case
def out_arguments(net, x):
    kept, grown = torch.zeros(3, 4), torch.empty(0)
    torch.maximum(x, net.table, out=kept)
    torch.cat([x, x], out=grown)
    torch.sum(x, 0, out=net.table[1])
    return (net.a(kept) * grown[3:] * net.table).sum()


@case
def masked_writes(net, x):
    h = net.a(x)
    h[x > 0.5] = 0
    h[x[:, 0] < 0] = net.b.bias
    h[:, x[0] > 1] = net.b.weight[0, 0]
    return h.sin().sum()


@case
def constant_masks_select(net, x):
    upper = torch.ones(3, 4, dtype=torch.bool).triu()
    h = net.a(x)
    h[~upper] = h[~upper] * 2
    return h[upper].sin().sum() + h.masked_select(~upper).sum() * int(upper.sum())


@case
def run_time_positions(net, x):
    h = net.a(x)
    row, column = x[:, 0].argmax(), x[0].argmin()
    h[row] *= 2
    h[..., column] += 1
    h[row][0] = 3.0
    return h[row, column] + h[:, column.item()].sin().sum() + h.square().sum()


@case
def straight_through_by_data(net, x):
    h = net.a(x) * 3
    h.data.round_()
    with torch.no_grad():
        h[0].clamp_(min=0)
    return h.sin().sum()


@case
def detached_alias_sees_later_writes(net, x):
    h = net.a(x)
    alias = h.detach()
    h.mul_(2)
    return (alias * net.b(x)).sum() + h.sum()


@case
def data_is_swapped_and_put_back(net, x):
    backup = net.a.weight.data
    net.a.weight.data = backup.sign()
    h = F.linear(x, net.a.weight * 1)
    net.a.weight.data = backup
    return h.sin().sum()


@case
def writes_to_arguments_and_buffers(net, x):
    x[0].zero_()
    x /= 2
    net.table.mul_(0.5).add_(x)
    return net.a(net.table.clone()).sin().sum()


@case
def buffer_is_reassigned(net, x):
    h = net.a(x + net.table)
    net.table = 0.9 * net.table + 0.1 * h.detach()
    return (h * net.table).sum()


# Gradients


@case
def gradient_of_a_clone_counts_its_own_uses(net, x):
    h = net.a(x)
    twin = h.clone()
    (slope,) = grad((twin.sin() * h).sum(), twin, create_graph=True)
    return slope.square().sum()


@case
def third_order(net, x):
    x = Variable(x, requires_grad=True)
    y = net.a(x).tanh().sum()
    for _ in range(2):
        y = grad(y, x, torch.ones_like(y), create_graph=True)[0].square().sum()
    return y


@case
def unused_inputs(net, x):
    first, unused = grad(net.a(x).sin().sum(), [net.a.weight, net.b.weight], allow_unused=True)
    assert unused is None and not first.requires_grad
    return (net.b.weight * first).sum()


@case
def retained_and_local_gradients(net, x):
    probe = torch.zeros(3, 4, requires_grad=True)
    h = net.a(x + probe)
    h.retain_grad()
    h.sin().sum().backward()
    return (net.b(probe.grad.sign()) * h.grad).sum()


@case
def meta_learning(net, x):
    weights = dict(net.a.named_parameters())
    inner = torch.func.functional_call(net.a, weights, x).square().sum()
    slopes = grad(inner, list(weights.values()), create_graph=True)
    adapted = {name: w - 0.1 * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}
    return torch.func.functional_call(net.a, adapted, x).sin().sum()


@case
def functional_jacobian(net, x):
    return (
        torch.autograd.functional.jacobian(lambda v: net.a(v).tanh(), x[0], create_graph=True).square().sum()
    )


@case
def vectorized_jacobian(net, x):
    rows = torch.autograd.functional.jacobian(
        lambda v: net.a(v).tanh(), x[0], create_graph=True, vectorize=True
    )
    return rows.square().sum()


@case
def vmap_of_grad(net, x):
    slopes = torch.func.vmap(torch.func.grad(lambda v: net.b(net.a(v).tanh()).sin().sum()))(x)
    return slopes.square().sum()


@case
def jacobians_and_hessian(net, x):
    def field(v):
        return net.a(v).sigmoid() * v.detach()

    _, tangent = torch.func.jvp(field, (x[0],), (x[1],))
    hessian = torch.func.hessian(lambda v: field(v).sum())(x[2])
    return tangent.sum() + torch.func.jacrev(field)(x[1]).square().sum() + hessian.square().sum()


# Custom functions


class Exp(Function):
    """Its backward uses its own output, and is not its derivative."""

    @staticmethod
    def forward(ctx, x, scale):
        y = x.exp()
        ctx.save_for_backward(y)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.scale * cotangent * ctx.saved_tensors[0], None


class Sine(Function):
    @staticmethod
    def forward(x, phase):
        return (x + phase).sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.phase = inputs[1]

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * Sine.apply(ctx.saved_tensors[0], ctx.phase + math.pi / 2), None


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return -cotangent


class Scale(Function):
    skips_weight = False

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        largest = x.argmax(1)
        ctx.mark_non_differentiable(largest)
        return x * weight, largest, x + 1

    @staticmethod
    def backward(ctx, cotangent, _, unused):
        x, weight = ctx.saved_tensors
        return cotangent * weight + unused, None if Scale.skips_weight else cotangent * x


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * cotangent


class Recompute(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, cotangent):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            x.tanh().backward(cotangent)
        return x.grad


bound_at_import = Exp.apply


@case
def custom_backward_is_differentiated(net, x):
    h = net.a(x)
    (slope,) = grad(bound_at_import(h, 0.5).sum(), h, create_graph=True)
    return slope.square().sum()


@case
def custom_backward_applies_itself(net, x):
    x = x.detach().requires_grad_()
    y = Sine.apply(net.a(x), 0.0).sum()
    first = grad(y, x, create_graph=True)[0]
    second = grad(first.square().sum(), x, create_graph=True)[0]
    return y + second.square().sum()


@case
def custom_backward_skips_what_a_pass_does_not_need(net, x):
    h = net.a(x)
    y, largest, _ = Scale.apply(h, net.b.bias)
    Scale.skips_weight = True
    (slope,) = grad(y.sin().sum(), h, create_graph=True)
    Scale.skips_weight = False
    return slope.square().sum() + (y.sum(1) * largest).sum()


@case
def other_custom_functions(net, x):
    h = net.a(x)
    DoubleInPlace.apply(h)
    return Recompute.apply(net.b(Reverse.apply(h))).sum() + h.sin().sum()


# Checkpoints


@case
def nested_checkpoints(net, x):
    def block(h, gain):
        h = checkpoint(net.a, h, use_reentrant=False)
        return {"h": Exp.apply(h.tanh_(), 2.0) * gain}

    h = checkpoint(block, x, gain=0.5, use_reentrant=False)["h"]
    h = checkpoint(lambda v: net.b(v).sin(), h, use_reentrant=True)
    return checkpoint_sequential([net.a, nn.Tanh(), net.b], 2, h, use_reentrant=False).sum()


@case
def gradient_of_a_value_inside_a_checkpoint(net, x):
    def block(v):
        h = net.a(v)
        return h, h.sin()

    h, y = checkpoint(block, x, use_reentrant=False)
    return grad((y * h).sum(), h, create_graph=True)[0].square().sum()


@case
def reentrant_checkpoint_of_plain_data_gives_no_gradient(net, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return net.b(checkpoint(net.a, x, use_reentrant=True)).sin().sum()


# Numbers and operators


@case
def items_are_computed_with(net, x):
    largest = x.abs().max().item()
    assert isinstance(largest, float)
    h = net.a(x).add(x, alpha=-largest).clamp(0, largest) / math.sqrt(largest + 1)
    share = (x > 0).sum().item() / x.numel()
    return (h.float() * share).sum().double() + torch.tensor([largest, 1, share]).mul(net.b.bias[:3]).sum()


@case
def numpy_sizes_and_constants(net, x):
    weights = torch.from_numpy(np.arange(4.0)) + x.new_tensor([1, 2, 3, 4]) + torch.zeros(np.int32(4))
    return (net.a(x)[[2, 0]] * weights * np.float64(0.5)).sum() * torch.arange(3).max().item()


@case
def foreach_operators(net, x):
    rows = torch._foreach_mul(list(net.a(x)), [1.0, 2.0, 3.0])
    torch._foreach_addcmul_(rows, list(x), list(x), value=0.5)
    return torch.stack(torch._foreach_norm(rows)).sum()


@case
def distributions(net, x):
    posterior = torch.distributions.Normal(net.a(x), net.b(x).exp())
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0))
    choice = torch.distributions.Categorical(logits=net.a(x))
    return (divergence - posterior.log_prob(x)).sum() + (
        choice.entropy() + choice.log_prob(x.argmax(1))
    ).sum()


@case
def decomposed_operators(net, x):
    h = net.a(x)
    similar = F.cosine_similarity(h, x).sum() + torch.tensordot(h, x) + torch.kron(h, x).sum()
    return similar + torch.linalg.cross(h[:, :3], x[:, 1:]).sum() + torch.deg2rad(h).sum() + h.rot90().sum()


@case
def operators_that_pytorch_does_not_decompose(net, x):
    h = net.a(x)
    distances = torch.cdist(h, torch.cat([h, x])).sum() + F.pdist(h, 1).sum()
    ranks = torch.searchsorted(x.sort().values, x.flip(0), right=True) + torch.searchsorted(x[0].sort()[0], x)
    filled = h.masked_scatter(x > 0, net.b.weight) + x.new().resize_(3, 4).fill_(2)
    return distances + (filled * ranks).sin().sum() + F.gaussian_nll_loss(h, x, net.b(x).exp())


@case
def per_sample_gradients_of_a_convolution(net, x):
    def loss(weight, row):
        return F.conv1d(row.view(1, 1, 4), weight, net.b.bias, padding=2).sin().sum()

    slopes = torch.func.vmap(torch.func.grad(loss), (None, 0))(net.a.weight.view(4, 1, 4), x)
    return slopes.square().sum()


@case
def libraries_skip_their_checks_while_compiling(net, x):
    if not torch.compiler.is_compiling():
        assert x.isfinite().all()
    return net.a(x).sin().sum()


@functools.cache
def cached_mask(rows):
    return torch.ones(rows, 4).tril()


@case
def constant_in_a_functools_cache(net, x):
    return (net.a(x) * cached_mask(len(x))).sum()


@case
def offloading_changes_nothing(net, x):
    with torch.autograd.graph.save_on_cpu():
        return grad(net.a(x).sin().sum(), net.a.bias, create_graph=True)[0].square().sum()


@case
def decomposition_keeps_the_derivative_at_a_kink(net, x):
    at_kink = net.a.bias - net.a.bias.detach()
    return (
        torch.special.entr(at_kink + 0.5).sum()
        + torch.dist(at_kink, torch.zeros(4))
        + torch.renorm(net.b(x), 2, 0, 1.0).sum()
    )


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    assert_follows_eager(lambda: training(Net(), LOSSES[name]), batch)


def test_a_step_does_not_outlive_its_users():
    program, inputs = training(Net(), custom_backward_is_differentiated), batch()
    program.compile(inputs)(*inputs)
    alive = [weakref.ref(each) for each in (program.module.a.weight, *inputs)]
    del program, inputs
    gc.collect()
    assert [each() for each in alive] == [None, None]
