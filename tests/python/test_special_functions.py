"""The special functions that are formulas, over their whole range."""

import pytest
import torch
from torch import special

import gradplan
from two_orders import assert_matches_eager, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

SIZES = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0, 40, 401)]).double()
LINE = torch.cat([SIZES, -SIZES, torch.tensor([torch.nan])])
TAILS = torch.logspace(-300, 0, 601, dtype=torch.float64)
PROBABILITIES = torch.cat([TAILS, 1 - TAILS, torch.linspace(-0.1, 1.1, 241)])
FUNCTIONS = ["erfcx", "log_ndtr", "ndtri", "i0", "i0e", "i1", "i1e"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(name, dtype, tolerance, target):
    function, x = getattr(special, name), (PROBABILITIES if name == "ndtri" else LINE).to(dtype)
    step = gradplan.compile_function(lambda x: function(x), (x,), target=target)
    expected, least = function(x.double()).to(dtype), torch.finfo(dtype).tiny
    is_defined = x.abs() < 700 if name in ("i0", "i1") else ...  # eager overflows a little early
    torch.testing.assert_close(
        step(x)[is_defined], expected[is_defined], rtol=tolerance, atol=least, equal_nan=True
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives(name):
    assert_matches_eager(getattr(special, name), [real(9).sigmoid() if name == "ndtri" else real(9)])
