"""Functions and their gradients agree with eager at the ends of their domains and of the floats."""

import math

import pytest
import torch

import gradplan
from simulated_gpu import simulator  # noqa: F401

ANGLES = ("sin", "cos", "tan")
OTHERS = ("sinh", "cosh", "asinh", "asin", "acos", "atanh", "expm1")


def with_gradients(names):
    def function(x):
        x = x.detach().requires_grad_()
        values = {name: getattr(torch, name)(x) for name in names}
        return values, {name: torch.autograd.grad(y.sum(), x)[0] for name, y in values.items()}

    return function


def assert_matches_eager(names, x, target="cpu"):
    function = with_gradients(names)
    got = gradplan.compile_function(function, (x,), target=target)(x)
    torch.testing.assert_close(got, function(x), rtol=8 * torch.finfo(x.dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_angles_of_every_size(dtype, target, request):
    if target == "cuda":
        request.getfixturevalue("simulator")
    sizes = torch.linspace(-4, math.log(torch.finfo(dtype).max) - 0.01, 300, dtype=torch.float64).exp()
    x = torch.cat([sizes, -sizes, torch.tensor([math.inf, math.nan])]).to(dtype)
    assert_matches_eager(ANGLES, x[torch.randperm(len(x), generator=torch.manual_seed(0))], target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nothing_overflows_early(dtype):
    largest = torch.finfo(dtype).max
    sizes = torch.tensor([1e-9, 0.5, 19.9, 20.1, math.log(largest) + 0.6], dtype=dtype)
    x = torch.cat([sizes, -sizes])
    got = gradplan.compile_function(with_gradients(["sinh", "cosh"]), (x,))(x)
    # Eager's own vector code may overflow here.
    sinh, cosh = (torch.tensor(list(map(f, x.tolist())), dtype=dtype) for f in (math.sinh, math.cosh))
    expected = {"sinh": sinh, "cosh": cosh}, {"sinh": cosh, "cosh": sinh}
    torch.testing.assert_close(got, expected, rtol=8 * torch.finfo(dtype).eps, atol=0)

    x = torch.tensor([1e9, largest], dtype=dtype)
    got = gradplan.compile_function(lambda x: (x.asinh(), x.acosh(), torch.logaddexp2(x, -x)), (x,))(x)
    torch.testing.assert_close(got, (x.log() + math.log(2), x.log() + math.log(2), x))


def test_the_ends_of_domains():
    assert_matches_eager(OTHERS, torch.tensor([-1.0, 0.0, 1.0, math.nan]))
    assert_matches_eager(["acosh"], torch.tensor([1.0, math.inf, math.nan]))
