"""The functions that the capture takes over from PyTorch really come to it."""

import pytest
import torch
from torch import nn
from torch.autograd import backward as imported_early
from torch.overrides import TorchFunctionMode

from following import Program, assert_follows_eager
from gradplan._capture.base import internals
from gradplan._capture.recorder.torch_functions import _HANDLERS

# What follows the tensor in a call, where that is anything.
MORE_ARGUMENTS = {
    "grad": lambda x: (x,),
    "__getitem__": lambda x: (0,),
    "__setitem__": lambda x: (0, 1),
    "__set__": lambda x: (x,),
    "__deepcopy__": lambda x: ({},),
    "__format__": lambda x: ("",),
    "__reduce_ex__": lambda x: (2,),
    "_amp_foreach_non_finite_check_and_unscale_": lambda x: (x, x),
    "_amp_update_scale_": lambda x: (x, x, 2.0, 0.5, 1),
    "new_tensor": lambda x: (1,),
}


class Answering(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        raise StopIteration(func)


@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_pytorch_reaches_every_handler():
    x = nn.Parameter(torch.ones(1))
    for function in _HANDLERS:
        first = [x] if function is internals.UNSCALE else x
        more = MORE_ARGUMENTS.get(function.__name__, lambda x: ())(x)
        with pytest.raises(StopIteration) as reached, Answering():
            function(first, *more)
        assert reached.value.value == function


BACKWARDS = {
    "one": lambda a, b, net: torch.autograd.backward(a.sum()),
    "list": lambda a, b, net: torch.autograd.backward([a.sum(), b.sum()]),
    "generator": lambda a, b, net: torch.autograd.backward(each.sum() for each in (a, b)),
    "imported_early": lambda a, b, net: imported_early((a, b.sum()), (b.detach(), None)),
    "keywords": lambda a, b, net: imported_early(tensors=a, grad_tensors=b.detach(), inputs=net.bias),
    "some_inputs": lambda a, b, net: imported_early(
        [a.sum(), b.sum()], None, True, False, None, [net.weight]
    ),
    "method_with_inputs": lambda a, b, net: a.backward(b.detach(), inputs=net.parameters()),
    "engine": lambda a, b, net: torch.autograd.Variable._execution_engine.run_backward(
        (a,), (b.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True
    ),
}


def training_by(backward):
    net = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def train(x):
        optimizer.zero_grad()
        backward(net(x).sin(), net(x).square(), net)
        optimizer.step()

    return Program(train, net, [optimizer])


@pytest.mark.parametrize("form", BACKWARDS)
def test_every_form_of_backward_trains(form):
    assert_follows_eager(lambda: training_by(BACKWARDS[form]), lambda: (torch.randn(4, 3),), tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:.*create_graph=True")
def test_backward_can_create_a_graph():
    def twice(a, b, net):
        torch.autograd.backward(a.sum(), create_graph=True)
        penalty = net.weight.grad.square().sum()
        net.zero_grad()
        torch.autograd.backward(penalty)

    assert_follows_eager(lambda: training_by(twice), lambda: (torch.randn(4, 3),), tolerance=1e-4)
