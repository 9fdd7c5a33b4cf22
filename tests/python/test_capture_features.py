"""Modules, arguments and state, as people use them, do the same compiled as they do eagerly."""

import copy
import logging
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import gradplan
from following import Program, assert_close, assert_follows_eager, seeded, training
from following import in_float64 as in_float64
from small_net import Net, batch


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_function():
    @torch.jit.script
    def scripted(x, bias):
        return torch.tanh(x + bias) * bias

    def loss(net, x):
        return scripted(net.a(x), net.b.bias).sum() + scripted(net.b.weight, net.b.bias).sum()

    assert_follows_eager(lambda: training(Net(), loss), batch)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_whose_python_is_gone():
    function = torch.jit.CompilationUnit("def f(a, b):\n    return torch.tanh(a + b) * b\n").f

    def loss(layer, x):
        return function(layer(x), layer.bias).sum()

    def build():
        program = training(torch.jit.script(nn.Linear(4, 4)), loss)
        for _ in range(3):  # until TorchScript has made a backward of its own
            program.function(*batch())
        return program

    assert_follows_eager(build, batch)


def test_hooks_on_activations_and_modules():
    def build():
        net = Net()
        net.b.register_full_backward_hook(lambda _, inputs, __: (inputs[0].tanh(),))

        def loss(net, x):
            h = net.a(x)
            h.register_hook(lambda gradient: gradient.flip(0))
            return net.b(h.sin()).square().sum()

        return training(net, loss)

    assert_follows_eager(build, batch)


def test_a_parameter_hook_added_after_compiling():
    def build():
        program = training(nn.Linear(4, 2))
        program.between = lambda number: number or program.module.bias.register_hook(torch.neg)
        return program

    assert_follows_eager(build, batch, steps=3, plans=2)


def test_print_and_logging_show_no_values_while_compiling_and_eagers_in_calls(capsys, caplog, tmp_path):
    def function(x, gain):
        total = (gain * x).sum()
        print(total, f"{total.item():.2f}", gain)
        logging.getLogger("training").warning("%s and %.1f", total, total.item())
        return total

    x = torch.ones(3)
    step = gradplan.compile_function(function, (x, 1.0))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.count("being compiled") == 3 and not caplog.messages
    step(x, 2.0)
    assert capsys.readouterr().out == "tensor(6.) 6.00 2.0\n"
    assert caplog.messages == ["tensor(6.) and 6.0"]
    step.save(tmp_path / "a.gplan")


def normalized(normalize):
    return lambda: nn.Sequential(normalize(nn.Linear(4, 5)), nn.Tanh(), normalize(nn.Linear(5, 2)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.layers = nn.LSTMCell(4, 3), nn.GRU(3, 2, num_layers=2, bidirectional=True)
        self.last = nn.LSTM(4, 2)

    def forward(self, x):
        state, outputs = None, []
        for row in x:
            state = self.cell(row[None], state)
            outputs.append(state[0])
        return self.last(self.layers(torch.stack(outputs))[0])[0]


MODULES = {
    "weight_norm": normalized(nn.utils.parametrizations.weight_norm),
    "spectral_norm": normalized(nn.utils.parametrizations.spectral_norm),
    "hooked_weight_norm": normalized(nn.utils.weight_norm),
    "hooked_spectral_norm": normalized(nn.utils.spectral_norm),
    "recurrent": Recurrent,
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "instance_norm": lambda: nn.Sequential(
        nn.Linear(4, 4), nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
    ),
    "cumulative_batch_norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None)),
    "compiled": lambda: torch.compile(nn.Linear(4, 2), backend="eager"),
    "data_parallel": lambda: nn.DataParallel(nn.Linear(4, 2)),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("name", MODULES)
def test_module(name):
    assert_follows_eager(lambda: training(MODULES[name]()), batch, steps=3)


def test_data_parallel_over_several_devices_warns():
    module = nn.DataParallel(nn.Linear(4, 1))
    module.device_ids, module.src_device_obj = [0, 1], torch.device("cpu")
    with pytest.warns(UserWarning, match="now runs on one.*torchrun --nproc-per-node=2"):
        step = gradplan.compile_function(module, batch(), modules=module)
    (x,) = batch()
    assert_close(step(x), module.module(x))


def test_cuda_spellings_mean_the_device_of_the_plan():
    def function(x):
        counts = torch.cuda.IntTensor(np.int32(3), 4).fill_(2)
        torch.cuda.synchronize()
        ones = torch.ones(4, device="cuda").to("cuda:0").type("torch.cuda.FloatTensor")
        return x.cuda() * counts + ones.type(torch.cuda.DoubleTensor).cpu()

    (x,) = batch()
    assert_close(gradplan.compile_function(function, (x,))(x), 2 * x + 1)


def test_random_operators_draw_anew_and_leave_the_generator_alone_while_compiling():
    def function(x, p):
        return x.new(x.shape).normal_(), torch.empty_like(x).bernoulli_(), F.dropout(x, p)

    x = torch.ones(4000)
    state = torch.get_rng_state()
    step = gradplan.compile_function(function, (x, 0.5), max_plans=1)
    assert torch.equal(state, torch.get_rng_state())
    (noise, coins, dropped), (other, _, all_dropped) = step(x, 0.25), step(x, 1.0)
    assert not torch.equal(noise, other) and not all_dropped.any()
    measured = [noise.std(), coins.mean(), dropped.mean(), (dropped == 0).double().mean()]
    assert torch.stack(measured).tolist() == pytest.approx([1, 0.5, 1, 0.25], abs=0.06)


Pair = namedtuple("Pair", "image label")


@dataclass
class Result:
    total: torch.Tensor
    note: str


def test_nested_arguments_and_results():
    def function(batch, *, weights):
        total = (batch["pair"].image * weights[0] + batch["pair"].label).sum()
        return {"result": Result(total, "done"), "more": [total.item(), None, batch["pair"].image.max(0)]}

    def arguments(weight):
        return ({"pair": Pair(torch.randn(2, 3), torch.randn(3))},), {"weights": [weight, "unused"]}

    args, kwargs = arguments(0.5)
    step = gradplan.compile_function(function, args, example_kwargs=kwargs, max_plans=1)
    args, kwargs = arguments(2.0)
    ours, eager = step(*args, **kwargs), function(*args, **kwargs)
    assert ours["result"].note == "done" and type(ours["more"][0]) is float
    assert_close((ours["result"].total, ours["more"]), (eager["result"].total, eager["more"]))
    assert_close(ours["more"][2].indices, eager["more"][2].indices)


@pytest.mark.parametrize("frozen", [False, True], ids=["plain", "frozen"])
def test_run_time_numbers_work_where_pythons_do(frozen):
    def with_one_plan(x, a):
        n, flags = x.argmax().item(), [(x[0, i] > 0).item() for i in range(2)]
        bits = [n & 5, 2 | n, n ^ n >> 1, ~n << 2, flags[0] & flags[1]]
        return [*bits, *divmod(a, 0.25), np.float64(2) ** a, np.int64(3) - a.real, copy.copy(a)]

    def by_value(x, a):
        return (
            x * np.cos(a) * np.linspace(0, a, 3)[1] * math.trunc(10 * a) * float(f"{a:.1f}") + a.is_integer()
        )

    for function, plans in ((with_one_plan, 1), (by_value, 2)):
        step = gradplan.compile_function(function, (*batch(), 0.3), max_plans=plans, frozen=frozen)
        for a in (0.3, 0.77):
            (x,) = batch()
            torch.testing.assert_close(step(x, a), function(x, a), check_dtype=False)


def test_one_tensor_given_twice_makes_two_inputs():
    x, y = torch.randn(3), torch.randn(3)
    assert_close(gradplan.compile_function(lambda a, b: a - 2 * b, (x, x), max_plans=1)(x, y), x - 2 * y)


def test_an_argument_that_requires_grad_gets_its_gradient():
    x = torch.randn(3, requires_grad=True)
    step = gradplan.compile_function(lambda v: v.square().sum().backward(), (x,))
    step(x)
    step(x)
    assert_close(x.grad, 4 * x.detach())


def test_tensors_of_closures_are_state():
    weight, total = torch.randn(3, requires_grad=True), torch.zeros(())

    def function(x):
        loss = (weight * x).sum()
        loss.backward()
        total.add_(loss.detach())

    x = torch.randn(3)
    step = gradplan.compile_function(function, (x,))
    step(x)
    weight.data.mul_(2)
    step(x)
    assert_close((weight.grad, total), (2 * x, 1.5 * (weight.detach() * x).sum()))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state, self.last = nn.LSTMCell(4, 2), None, None

    def forward(self, x):
        h, c = self.cell(x, self.state)
        self.state, self.last = (h.detach(), c.detach()), c.detach().sum()
        return h


def test_tensors_assigned_to_attributes_reach_them_and_spare_the_old_ones():
    start = seeded(lambda: (torch.randn(3, 2), torch.randn(3, 2)))
    copies = copy.deepcopy(start)

    def build():
        program, seen = training(Stateful()), []

        def between(number):
            seen.append(program.module.last)
            if number == 1:
                program.module.state = start

        program.between, program.seen = between, seen
        return program

    ours, eager = assert_follows_eager(build, batch, steps=5, plans=2)
    assert_close((ours.seen, ours.module.state, start), (eager.seen, eager.module.state, copies))


def test_evaluation_under_inference_mode():
    def build():
        module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))

        @torch.inference_mode()
        def evaluate(x):
            module.eval()
            y = module(x).view(-1)
            module.train()
            return y

        return Program(evaluate, module)

    assert_follows_eager(build, batch)


MEMO = {}


def test_a_cache_that_fills_once_is_allowed():
    def function(x):
        if x.shape not in MEMO:
            MEMO[x.shape] = math.prod(x.shape)
        return x * MEMO[x.shape]

    (x,) = batch()
    assert_close(gradplan.compile_function(function, (x,), max_plans=1)(x), 12 * x)


class Defaulting(nn.Module):
    def __init__(self, first_factor):
        super().__init__()
        self.factor, self.first_factor = None, first_factor

    def forward(self, x):
        factor = self.factor or self.first_factor
        self.factor = 2
        return x * factor


def test_a_default_that_is_filled_in_once_is_allowed_unless_the_first_call_differs():
    (x,) = batch()
    assert_close(gradplan.compile_function(Defaulting(2), (x,), max_plans=1)(x), 2 * x)
    odd = Defaulting(3)
    with pytest.raises(gradplan.CaptureError, match="factor"):
        gradplan.compile_function(odd, (x,))
    assert odd.factor is None


class Scaled:
    def __init__(self, tensor, power):
        self.tensor, self.power = tensor, power


pytree.register_pytree_node(
    Scaled, lambda each: ([each.tensor], each.power), lambda children, power: Scaled(*children, power)
)


def test_classes_in_the_pytree_registry_are_taken_apart():
    def function(given):
        return Scaled(given.tensor**given.power, given.power + 1)

    step = gradplan.compile_function(function, (Scaled(torch.rand(3), 2),), max_plans=2)
    for power in (2, 2, 3, 2):
        given = Scaled(torch.rand(3), power)
        assert_close(vars(step(given)), vars(function(given)))


def test_a_change_to_an_argument_of_a_registered_class_reaches_the_caller():
    def function(given):
        given.tensor = given.tensor + 1

    given = Scaled(torch.zeros(3), 2)
    step = gradplan.compile_function(function, (given,))
    assert_close(given.tensor, torch.zeros(3))
    step(given)
    assert_close(given.tensor, torch.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.norm(dim=-1),
        lambda x: torch.linalg.vector_norm(x[:, None], 3, (-2, -1)),
        lambda x: F.pairwise_distance(x, x.flip(0) * 2),
        F.pdist,
        lambda x: torch.cdist(x, -x, p=1),
    ],
)
def test_a_norm_over_an_axis_of_one_element(function):
    def with_gradient(x):
        x = x.detach().requires_grad_()
        result = function(x)
        return result, *torch.autograd.grad(result.square().sum(), x)

    x = torch.arange(1.0, 6.0)[:, None]
    torch.testing.assert_close(gradplan.compile_function(with_gradient, (x,))(x), with_gradient(x))
