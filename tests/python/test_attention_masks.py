"""On the CPU, attention skips the keys that a mask of positions hides, and gives what eager does."""

import pytest
import torch
import torch.nn.functional as F

import gradplan

LENGTH = 256


def distances():
    positions = torch.arange(LENGTH)
    return positions[:, None] - positions


def with_lowest(is_open):
    return torch.zeros(is_open.shape).masked_fill(~is_open, torch.finfo(torch.float32).min)


BANDED = {
    "causal and padded": lambda padding: (distances() >= 0) & padding,
    "sliding": lambda _: (distances() > -20) & (distances() < 30),
    "added": lambda padding: torch.full((LENGTH, LENGTH), -torch.inf).triu(1) + padding.float(),
}
OTHERS = {
    "a prefix that all see": lambda padding: (distances() >= 0) | padding,
    "finite, so that a blind query sees all": lambda padding: with_lowest((distances() >= 0) & padding),
}


@pytest.mark.parametrize("name", BANDED | OTHERS)
def test_a_mask_saves_products_only_where_it_is_sure_to_hide(name):
    def attend(q, k, v, padding):
        operands = [each.detach().requires_grad_() for each in (q, k, v)]
        result = F.scaled_dot_product_attention(*operands, (BANDED | OTHERS)[name](padding))
        return result.detach(), *torch.autograd.grad(result.sin().sum(), operands)

    torch.manual_seed(0)
    inputs = *torch.randn(3, 2, 1, LENGTH, 32), (torch.arange(LENGTH) >= 5).repeat(2, 1, 1, 1)
    step = gradplan.compile_function(attend, inputs)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(step(*inputs), attend(*inputs), rtol=1e-4, atol=1e-5)
    six_products = 6 * 2 * 2 * LENGTH * LENGTH * 32
    assert (step.report["entries"]["train"]["flops"] < 0.9 * six_products) == (name in BANDED)
