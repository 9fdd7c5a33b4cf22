"""A call never meets a stale plan, and needs no new one for what the code did not depend on."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gradplan
from following import assert_close, assert_follows_eager, training
from following import in_float64 as in_float64

GAIN = 1.0


@dataclass
class Config:
    shift: float = 0.0
    epoch: int = 0


class Net(nn.Module):
    power = 2

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
        self.scale, self.epoch, self.config = 1.0, 0, Config()
        self.weights, self.options = [1.0, 2.0], SimpleNamespace(flip={"on": False})
        self.offsets, self.mask = np.zeros(4), torch.ones(4)
        self.register_buffer("bias", torch.zeros(4))

    def forward(self, x):
        h = self.layers(x) * self.scale * self.mask + self.config.shift + self.bias
        h = h.flip(0) if self.options.flip["on"] else h
        return (h + torch.tensor(self.offsets)) ** self.power * sum(self.weights) * getattr(self, "extra", 1)


def tie(net):
    net.layers[3].weight = net.layers[0].weight


def transpose_storage(net):
    net.layers[0].weight.data = net.layers[0].weight.data.t()


NEED_A_PLAN = {
    "new_attribute": lambda net: setattr(net, "extra", 2),
    "shadowed_class_attribute": lambda net: setattr(net, "power", 3),
    "list_item": lambda net: net.weights.__setitem__(0, 5.0),
    "list_length": lambda net: net.weights.append(1.0),
    "nested_dict": lambda net: net.options.flip.update(on=True),
    "array": lambda net: net.offsets.fill(0.5),
    "eval": lambda net: net.layers[1].eval(),
    "layer_option": lambda net: setattr(net.layers[1], "momentum", 0.5),
    "replaced_layer": lambda net: net.layers.__setitem__(2, nn.Sigmoid()),
    "added_layer": lambda net: net.layers.append(nn.Tanh()),
    "replaced_parameter": lambda net: setattr(net.layers[3], "bias", nn.Parameter(torch.ones(4))),
    "removed_parameter": lambda net: setattr(net.layers[3], "bias", None),
    "frozen_parameter": lambda net: net.layers[0].weight.requires_grad_(False),
    "tied_parameter": tie,
    "buffer_of_another_shape": lambda net: setattr(net, "bias", torch.ones(3, 4)),
    "forward_hook": lambda net: net.layers[0].register_forward_hook(lambda _, __, y: y.sin()),
    "patched_forward": lambda net: setattr(net.layers[2], "forward", torch.sin),
}
NEED_NONE = {
    "float": lambda net: setattr(net, "scale", 3.0),
    "config": lambda net: setattr(net.config, "shift", 0.5),
    "unread_attribute": lambda net: setattr(net, "epoch", 7),
    "unread_config": lambda net: setattr(net.config, "epoch", 7),
    "equal_values": lambda net: vars(net).update(scale=float("1"), weights=[1.0, 2.0]),
    "replaced_tensor": lambda net: setattr(net, "mask", torch.arange(4.0)),
    "replaced_buffer": lambda net: setattr(net, "bias", torch.arange(4.0)),
    "new_data": lambda net: setattr(net.layers[3].bias, "data", torch.arange(4.0)),
    "transposed_data": transpose_storage,
    "loaded_state": lambda net: net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()}),
}


def batch():
    return (torch.randn(3, 4),)


def changed_after_one_call(change):
    def build():
        program = training(Net())
        program.between = lambda number: number or change(program.module)
        return program

    return build


@pytest.mark.parametrize("name", NEED_A_PLAN)
def test_a_change_that_matters_is_followed(name):
    assert_follows_eager(changed_after_one_call(NEED_A_PLAN[name]), batch, plans=2)


@pytest.mark.parametrize("name", NEED_NONE)
def test_other_changes_keep_the_plan(name):
    assert_follows_eager(changed_after_one_call(NEED_NONE[name]), batch)


def test_going_back_keeps_the_plans():
    def build():
        program = training(Net())

        def between(number):
            program.module.train(number % 2 == 1)
            program.module.scale = 1.0 + (number + 1) % 2

        program.between = between
        return program

    assert_follows_eager(build, batch, steps=5, plans=2)


def test_a_module_moved_to_another_dtype():
    module, x = nn.Linear(4, 1), torch.randn(4)
    step = gradplan.compile_function(lambda v: module(v.to(module.weight.dtype)), (x,), modules=module)
    module.float()
    assert_close(step(x), module(x.float()), 1e-5)


def test_globals_closures_and_class_attributes(monkeypatch):
    net, shift = Net().eval(), 0.0

    def helper(y):
        return y * GAIN + shift

    def function(x):
        return helper(net(x))

    (x,) = batch()
    step = gradplan.compile_function(function, (x,))
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_close(step(x), function(x))
    shift = 1.0
    assert_close(step(x), function(x))
    monkeypatch.setattr(Net, "power", 1)
    assert_close(step(x), function(x))


def test_settings_that_classes_hold():
    class Settings:
        shift = 0.0

    class Layer(nn.Module):
        gain = 1.0

        def forward(self, x):
            return x * type(self).gain + self.settings.shift

    layer, (x,) = Layer(), batch()
    layer.settings = Settings
    step = gradplan.compile_function(layer, (x,))
    Layer.gain = 2.0
    assert_close(step(x), 2 * x)
    Settings.shift = 1.0
    assert_close(step(x), 2 * x + 1)


def test_a_float_argument_selects_a_plan_only_where_python_needs_it():
    def function(x, blend):
        return x * math.cos(blend) if blend > 0.5 else x.lerp(x.sin(), 1 - blend)

    (x,) = batch()
    step = gradplan.compile_function(function, (x, 0.1), max_plans=2)
    for blend in (0.2, 0.7, 0.9, 0.0, np.float64(0.6)):
        assert_close(step(x, blend), function(x, blend))


def test_grad_mode_selects_a_plan():
    (x,) = batch()
    step = gradplan.compile_function(lambda v: v * torch.is_grad_enabled(), (x,))
    with torch.no_grad():
        assert not step(x).any()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda step, net, x: step(x[:2], 1), "the shape of x"),
        (lambda step, net, x: step(x.float(), 1), "the dtype of x"),
        (lambda step, net, x: step(x, 2), r"the arguments of repeat at .*\.py:\d+"),
        (lambda step, net, x: net.options.flip.update(on=True) or step(x, 1), r"which leads to .*\.py:\d+"),
    ],
)
def test_too_many_plans_name_what_changes(call, named):
    net, (x,) = Net(), batch()
    step = gradplan.compile_function(
        lambda x, count: net(x).repeat(count, 1), (x, 1), modules=net, max_plans=1
    )
    with pytest.raises(gradplan.CaptureError, match=named):
        call(step, net, x)


def test_non_contiguous_arguments_keep_the_plan():
    step = gradplan.compile_function(lambda v: v.reshape(-1).cumsum(0), batch(), max_plans=1)
    for x in (torch.randn(4, 3).t(), torch.randn(4).expand(3, 4), torch.randn(3, 8)[:, ::2]):
        assert_close(step(x), x.reshape(-1).cumsum(0))


def test_strides_decide_whether_a_reshape_is_a_view():
    def function(x):
        x.reshape(-1).add_(1)

    dense, transposed = torch.zeros(3, 4), torch.zeros(4, 3).t()
    step = gradplan.compile_function(function, (dense,))
    step(dense)
    step(transposed)
    assert dense.all() and not transposed.any()


def test_looking_into_a_container_runs_none_of_its_code():
    class Factories(OrderedDict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

        def __iter__(self):
            raise NotImplementedError

    factories, (x,) = Factories(activation=nn.Tanh), batch()
    step = gradplan.compile_function(lambda v: factories["activation"](v), (x,))
    assert_close(step(x), x.tanh())
    factories["activation"] = nn.Sigmoid
    assert_close(step(x), x.sigmoid())
