"""Where eager raises an error for bad data, a step raises DataError, and where eager does not, neither does it."""

import copy

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradplan
from simulated_gpu import simulator  # noqa: F401


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    if request.param == "cuda":
        request.getfixturevalue("simulator")
    return request.param


def positive(x):
    if not (x > 0).all():
        raise ValueError("it must be positive")
    return x


ASSERTING_LINE = positive.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("dtype", "bad", "text"),
    [
        (torch.float32, -1.2, "-1.2"),
        (torch.float32, torch.nan, "nan"),
        (torch.float64, -1 - 2**-52, "-1.0000000000000002"),
        (torch.bfloat16, -2.5, "-2.5"),
        (torch.int64, -(2**62) - 1, "-4611686018427387905"),
        (torch.int32, -7, "-7"),
    ],
)
def test_the_error_names_the_line_and_the_first_bad_element(target, dtype, bad, text):
    x = torch.ones(3, 50, dtype=dtype)
    step = gradplan.compile_function(lambda x: positive(x) + 1, (x,), target=target)
    assert_close(step(x), x + 1)
    x[1, 37], x[2, 3] = bad, -9
    with pytest.raises(gradplan.DataError) as error:
        step(x)
    assert str(error.value).endswith(
        f"test_data_checks.py:{ASSERTING_LINE}: it must be positive: found {text} at index [1,37]"
    )


class CheckedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, x):
        ctx.save_for_backward(x)
        return y.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * positive(ctx.saved_tensors[0]), None


def looping(checked):
    def loss(layer, rows):
        state = layer.bias
        for row in rows:
            state = checked(layer(state).tanh(), row)
        return state.sum()

    return loss


PLACES = {
    "unused": lambda layer, x: (positive(x), layer(x).sum())[1],
    "checkpoint": lambda layer, x: checkpoint(lambda x: layer(positive(x * 2)), x, use_reentrant=False).sum(),
    "checkpoint_of_the_check_alone": lambda layer, x: layer(
        checkpoint(positive, x, use_reentrant=False)
    ).sum(),
    "loop": looping(lambda state, row: state * positive(row + 0 * state)),
    "custom_backward_in_a_loop": looping(CheckedBackward.apply),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_failed_call_changes_nothing(target, place):
    torch.manual_seed(0)
    layer, x = nn.Linear(4, 4), torch.rand(40, 4) + 0.5
    twin, optimizer = copy.deepcopy(layer), torch.optim.SGD(layer.parameters(), lr=0.1)

    def train(x):
        optimizer.zero_grad()
        PLACES[place](layer, x).backward()
        optimizer.step()

    step = gradplan.compile_function(train, (x,), modules=layer, optimizers=optimizer, target=target)
    bad = x.clone()
    bad[25, 2] = 0
    with pytest.raises(gradplan.DataError, match=rf":{ASSERTING_LINE}: .*found 0 at index \[(25,)?2\]"):
        step(bad)
    assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    step(x)
    PLACES[place](twin, x).backward()
    assert_close(layer.weight, twin.weight - 0.1 * twin.weight.grad)


def test_a_branch_that_raises_on_some_ways_only_is_refused():
    def function(x, strict):
        if (x < 0).any() and strict.all():
            raise ValueError
        return x

    with pytest.raises(gradplan.CaptureError, match="depends on a tensor's data"):
        gradplan.compile_function(function, (torch.ones(2), tensor(True)))
