"""Compiled modules within eager code: `jit(module)`, the backend of torch.compile, and a step's fallback."""

import copy
import gc
import pickle
import re
import subprocess
import sys
import warnings
import weakref
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradplan
from against_eager import assert_as_in_eager, counts
from gradplan._backend import compile_graph
from gradplan._replay.pulling_back import CompiledPullBack
from simulated_gpu import simulator  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

CALLS = 4
BACKEND = partial(torch.compile, backend="gradplan")


@pytest.fixture
def repeats(monkeypatch):
    """Has an item for each backward pass that repeats its forward pass."""
    seen, original = [], CompiledPullBack.__call__
    monkeypatch.setattr(CompiledPullBack, "__call__", lambda *args: seen.append(1) or original(*args))
    return seen


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4), nn.Sigmoid())


def loop(loss_of, build=network):
    def script(wrap):
        module = build().double()
        model, optimizer, losses = wrap(module), torch.optim.SGD(module.parameters(), 0.1), []
        for _ in range(CALLS):
            optimizer.zero_grad()
            loss = loss_of(model, torch.randn(6, 4).double())
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses, dict(module.state_dict())

    return script


def plain(model, x):
    return model(x).square().mean()


def with_penalty(model, x):
    x.requires_grad_()
    y = model(x).square().sum()
    return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()


def twice_through_one_graph(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    return y.square().sum()


def recurrent(times, model, x):
    for _ in range(times):
        x = model(x.detach().requires_grad_() if x.is_leaf else x)
    return x.square().sum()


def evaluates_in_between(model, x):
    y = model(x)
    with torch.no_grad():
        target = model(2 * x)
    return F.mse_loss(y, target)


def test_the_backward_pass_does_not_repeat_the_forward_pass(repeats):
    assert counts(assert_as_in_eager(loop(plain))) == (1, CALLS, 0)
    assert not repeats


def test_nor_does_it_for_a_module_that_is_called_several_times(repeats):
    assert_as_in_eager(loop(partial(recurrent, 3)))
    assert not repeats


@pytest.mark.parametrize("wrap", [gradplan.jit, BACKEND], ids=["jit", "backend"])
@pytest.mark.parametrize(
    "loss_of", [plain, with_penalty, twice_through_one_graph, partial(recurrent, 7), evaluates_in_between]
)
def test_any_use_of_autograd_is_eagers(loss_of, wrap):
    torch.compiler.reset()
    assert_as_in_eager(loop(loss_of), wrap)


def test_a_result_may_be_changed_in_place():
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    class Squared(nn.Sequential):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden.clone(), hidden.square()

    def loss_of(model, x):
        hidden, square = model(x)
        return hidden.mul_(3).sum() + square.sum()

    assert_as_in_eager(loop(loss_of, lambda: Squared(*build())))


def test_what_eager_would_not_save_may_change_before_the_backward_pass():
    class Contrast(nn.Sequential):
        def forward(self, x):
            return super().forward(x + self.queue).sin()

    def build():
        module = Contrast(nn.Linear(4, 4))
        module.register_buffer("queue", torch.randn(6, 4))
        return module

    def loss_of(model, x):
        y = model(x)
        model.queue.copy_(y.detach())
        x.zero_()
        return y.sum() + torch.autograd.grad(y.sum(), model[0].bias, create_graph=True)[0].square().sum()

    assert_as_in_eager(loop(loss_of, build))


def test_a_pass_to_some_tensors_runs_no_hook_on_the_way_to_others():
    def script(wrap):
        first, second, seen = *torch.randn(2, 3).requires_grad_().unbind(), []

        def function():
            (scaled := 2 * second).register_hook(seen.append)
            return (first * scaled).sum()

        result = wrap(function)()
        return (
            torch.autograd.grad(result, first, retain_graph=True),
            torch.autograd.grad(result, second),
            seen,
        )

    assert_as_in_eager(script)


def test_an_activation_that_retains_its_gradient_gets_it():
    class Watched(nn.Sequential):
        def forward(self, x):
            self.features = self[0](x).tanh()
            self.features.retain_grad()
            return self[1](self.features)

    def script(wrap):
        model = wrap(Watched(nn.Linear(4, 4), nn.Linear(4, 2)))
        model(torch.randn(3, 4)).square().sum().backward()
        return model.features.grad, model[0].weight.grad

    assert counts(assert_as_in_eager(script)) == (1, 1, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("through", ["data", "numpy", "input", "signs", "order"])
def test_a_hidden_write_before_a_pass_that_repeats_the_call_is_an_error(through, dtype):
    model = gradplan.jit(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype))
    x = torch.randn(6, 4, dtype=dtype, requires_grad=True)
    for _ in range(CALLS):
        model(x).sum().backward()
    torch.autograd.grad(model(x).sum(), x, create_graph=True)
    score = model(x).sum()
    if through == "numpy":
        model[0].weight.detach().view(torch.int16).numpy()[0, :2] = 0
    elif through == "signs":
        model[0].weight.data.neg_()
    elif through == "order":
        model[0].weight.data = model[0].weight.data.flip(0)
    else:
        (x if through == "input" else model[0].weight).data.clamp_(-0.1, 0.1)
    with pytest.raises(gradplan.Error, match=rf"{__file__}:\d+: .* changed through .data or NumPy"):
        torch.autograd.grad(score, x, create_graph=True)


def test_a_hidden_write_to_many_indices_is_an_error_too():
    table = torch.randn(8, requires_grad=True)
    function = gradplan.jit(lambda rows: table[rows].square().mean())
    rows = torch.arange(1 << 20) % 7  # too many to copy for the backward pass
    for _ in range(CALLS):
        function(rows).backward()
    score = function(rows)
    rows.numpy()[:] = 7
    with pytest.raises(gradplan.Error, match=r"changed through \.data or NumPy"):
        torch.autograd.grad(score, table, create_graph=True)


@pytest.mark.parametrize("layouts", list(permutations([torch.contiguous_format, torch.channels_last])))
def test_another_layout_before_a_pass_that_repeats_the_call_is_no_write(layouts):
    def loss_of(model, x):
        x = x.clone().requires_grad_()
        model[1].weight.data = model[1].weight.data.contiguous(memory_format=layouts[0])
        score = model(x).square().sum()
        model[1].weight.data = model[1].weight.data.contiguous(memory_format=layouts[1])
        return torch.autograd.grad(score, x, create_graph=True)[0].square().sum()

    def gradient(wrap):
        torch.manual_seed(0)
        model, x = wrap(nn.Sequential(nn.Tanh(), nn.Conv2d(3, 4, 3))), torch.randn(2, 3, 5, 5)
        for _ in range(CALLS):
            loss_of(model, x).backward()
        return model[1].weight.grad

    assert_close(gradient(gradplan.jit), gradient(lambda model: model), rtol=1e-4, atol=1e-4)


def test_parameters_may_move_before_the_backward_pass():
    def loss_of(model, x):
        loss = plain(model, x)
        for parameter in model.parameters():
            old, parameter.data = parameter.data, parameter.data.clone()
            old.fill_(torch.nan)
        return loss

    def build():
        return nn.Sequential(
            nn.Conv1d(6, 6, 1), nn.Tanh(), nn.Conv1d(6, 6, 1)
        )  # they save no view of a weight

    assert_as_in_eager(loop(loss_of, build))


def test_dropout_keeps_each_calls_own_mask():
    weight = torch.ones(64, requires_grad=True)
    function = gradplan.jit(lambda: F.dropout(weight, 0.5))
    for _ in range(CALLS):
        results = [function() for _ in range(6)]
        for each in results:
            assert_close(torch.autograd.grad(each.sum(), weight)[0], each.detach())


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.mapping, self.style, self.image = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, z):
        latents = self.mapping(z).tanh()
        style = self.style(latents).sin() + latents
        return {"image": self.image(style * z), "latents": latents, "style": style, "size": latents.norm()}


def test_it_learns_which_results_are_differentiated(repeats):
    def loss_of(model, z):
        results = model(z)
        return results["image"].sum() + results["style"].square().sum()

    assert counts(assert_as_in_eager(loop(loss_of, Generator))) == (1, CALLS, 0)
    assert len(repeats) == 1


def path_length(model, z):
    results = model(z)
    (gradient,) = torch.autograd.grad(results["image"].sum(), results["latents"], create_graph=True)
    return gradient.square().sum() + results["size"]


def hooked(model, z):
    results = model(z)
    results["latents"].register_hook(lambda grad: -2 * grad)
    return results["image"].sum() + results["size"]


def retained(model, z):
    results = model(z)
    results["style"].retain_grad()
    results["image"].square().sum().backward(retain_graph=True)
    return (results["style"].grad.clone() * results["latents"]).sum()


@pytest.mark.parametrize("loss_of", [path_length, hooked, retained])
def test_a_result_depends_on_those_that_it_was_computed_from(loss_of):
    assert counts(assert_as_in_eager(loop(loss_of, Generator)))[2] == 0


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_it_works_within_a_checkpoint(use_reentrant):
    def loss_of(model, x):
        return checkpoint(model, x.requires_grad_(), use_reentrant=use_reentrant).square().sum()

    assert_as_in_eager(loop(loss_of))


def test_it_works_under_torch_func_and_forward_mode():
    def script(wrap):
        model, x = wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), torch.randn(3, 4)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent
        return tangent, torch.vmap(model)(x), torch.func.jacrev(model)(x[0])

    assert_as_in_eager(script)


def test_a_graph_that_is_dropped_or_differentiated_lets_go_of_its_input():
    model = gradplan.jit(network())
    for differentiates in (False, True, False, True):
        x = torch.randn(6, 4)
        alive, y = weakref.ref(x), model(x).sum()
        del x
        y = y.backward() or y if differentiates else None
        gc.collect()
        assert alive() is None


def test_a_copy_compiles_its_own_plans(repeats):
    model, x = gradplan.jit(network()), torch.randn(6, 4)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other(x).sum().backward()
        assert counts(other) == (1, 1, 0)
        assert other[0].weight.grad is not None
    assert model[0].weight.grad is None
    assert not repeats


# The backend


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0].cos()


class Awkward(nn.Module):
    """Dynamo makes an operator of each of these, with graphs as its arguments."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = Reversed.apply(checkpoint(self.first, x, use_reentrant=False))
        with torch.no_grad():
            scale = x.abs().mean()
        with torch.autocast("cpu", enabled=False):
            x = torch.cond(scale > 0.3, torch.sin, torch.cos, (x,))
        return self.second(x * scale if scale.item() > 0 else x)


def test_the_backend_takes_all_that_dynamo_hands_over():
    graphs = []

    def backend(*args):
        graphs.append(compile_graph(*args))
        return graphs[-1]

    torch.compiler.reset()
    assert_as_in_eager(loop(plain, Awkward), partial(torch.compile, backend=backend))
    assert {counts(each)[2] for each in graphs} == {0}


def test_the_backend_takes_options_and_names_the_users_line():
    def loss_of(x, label):
        return F.cross_entropy(x.tanh(), label)

    compiled = BACKEND(loss_of, options={"memory_budget": "1GiB"})
    with pytest.raises(gradplan.DataError, match=f"{__file__}:{loss_of.__code__.co_firstlineno + 1}"):
        compiled(torch.randn(2, 3), torch.tensor([0, 3]))


def test_the_backend_takes_changing_shapes():
    def script(wrap):
        model = wrap(network())
        return [model(torch.randn(rows, 4)) for rows in (3, 4, 5, 4, 5)]

    torch.compiler.reset()
    assert_as_in_eager(script, BACKEND)


@pytest.mark.parametrize("inner", [lambda module: module, gradplan.jit], ids=["plain", "jit"])
def test_the_backend_takes_a_whole_step_and_never_traces_gradplan(inner):
    files = set()

    def backend(graph, inputs):
        files.update(
            re.findall(r'File "(.*)"', "".join(node.stack_trace or "" for node in graph.graph.nodes))
        )
        return compile_graph(graph, inputs)

    def script(wrap):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        if (compiled := wrap(step)) is not step:
            inner(model)
        for _ in range(CALLS):
            compiled(torch.randn(6, 4))
        return dict(model.state_dict())

    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo does not know how to trace")
        assert_as_in_eager(script, partial(torch.compile, backend=backend))
    assert files
    own = {Path(each).name for each in files if each.startswith(gradplan.__path__[0])}
    assert own <= {"optimizers.py"}  # which only passes the call on


def test_the_backend_is_found_with_no_import(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", gradplan.__path__[0] + "/..")
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='gradplan')(torch.ones(())).item())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2.0\n"


# Steps whose paths never repeat


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x, rows):
        return torch.cat([self.network(x)] * rows)


def never_repeating(build, loss_of, calls):
    def script(wrap):
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        @wrap
        def step(x, rows):
            optimizer.zero_grad()
            loss = loss_of(model, x, rows)
            loss.backward()
            optimizer.step()
            return loss.item()

        script.model = model
        return [step(torch.randn(6, 4), rows) for rows in calls], dict(model.state_dict())

    return script


def test_such_a_step_runs_in_eager_with_its_modules_compiled(repeats):
    script = never_repeating(
        network, lambda model, x, rows: torch.cat([model(x)] * rows).mean(), range(1, 16)
    )
    with pytest.warns(UserWarning, match=f"{__file__}.*keeps taking new paths") as warned:
        report = gradplan.explain(assert_as_in_eager(script))
    assert len(warned) == 1
    assert (report.compiled_calls, report.eager_calls) == (1, 14)
    assert [(each.name, each.compiled_calls) for each in report.modules] == [("Sequential", 5)]
    assert not repeats


@pytest.mark.filterwarnings("ignore:.*keeps taking new paths")
def test_a_module_whose_own_never_do_leaves_it_to_its_children():
    class Outer(Sampler):
        def forward(self, x, rows):
            return torch.cat([x] * rows).mean() * self.network(x)

    script = never_repeating(Outer, lambda model, x, rows: model(x, rows).mean(), range(1, 30))
    (outer,) = gradplan.explain(assert_as_in_eager(script)).modules
    assert (outer.compiled_calls, outer.plans) == (0, [])
    assert outer.modules[0].compiled_calls >= 5


@pytest.mark.filterwarnings("ignore:.*keeps taking new paths")
def test_the_whole_step_is_compiled_once_its_paths_repeat():
    calls = [*range(1, 13), *[20] * 12]
    script = never_repeating(Sampler, lambda model, x, rows: model(x, rows).mean(), calls)
    assert gradplan.explain(assert_as_in_eager(script)).plans[-1].calls >= 5


# On the simulated GPU


@pytest.mark.cuda
@pytest.mark.parametrize("loss_of", [plain, with_penalty, partial(recurrent, 6)])
def test_a_module_trains_on_the_gpu(simulator, loss_of):
    assert_as_in_eager(loop(loss_of), gradplan.jit(target="cuda"))
