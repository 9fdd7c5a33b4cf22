"""16-bit products on each CPU arch: in pairs where it has the bf16 dot instruction, and widened elsewhere."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gradplan

FLAGS = {"x86-64-v3": "avx2", "x86-64-v4": "avx512vl", "x86-64-v4-bf16": "avx512_bf16"}
ARCHS = [arch for arch, flag in FLAGS.items() if flag in Path("/proc/cpuinfo").read_text().split()]
PRODUCTS = {
    "ragged": (torch.matmul, (131, 66), (66, 197)),
    "odd terms": (F.linear, (37, 801), (71, 801)),
    "split": (torch.matmul, (9, 20011), (20011, 13)),
    "batched": (lambda a, b: a.transpose(1, 2) @ b.permute(1, 2, 0), (5, 34, 33), (47, 5, 34)),
    "two terms": (torch.matmul, (40, 2), (2, 40)),
    "padded": (partial(F.conv2d, padding=1), (2, 18, 9, 11), (20, 18, 3, 3)),
    "odd channels": (partial(F.conv2d, stride=2), (3, 3, 14, 11), (17, 3, 3, 3)),
    "even taps": (partial(F.conv1d, padding=2, groups=2), (3, 6, 50), (10, 3, 4)),
    "depthwise": (partial(F.conv2d, padding=1, groups=20), (4, 20, 8, 7), (20, 1, 3, 3)),
    "volume": (partial(F.conv3d, padding=1, dilation=2), (1, 2, 6, 7, 8), (8, 2, 3, 3, 3)),
}


def with_gradients(product, a, b, cotangent):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    result = product(a, b)
    return result.detach(), *torch.autograd.grad(result, (a, b), cotangent)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("arch", "dtype"), [*((arch, torch.bfloat16) for arch in ARCHS), (ARCHS[-1], torch.float16)], ids=str
)
def test_a_product_is_the_exact_sum_rounded_once(name, arch, dtype):
    """Whole numbers, so that the order of a sum does not matter."""
    torch.manual_seed(0)
    product, *shapes = PRODUCTS[name]
    shapes.append(product(*map(torch.zeros, shapes)).shape)
    exact = [torch.randint(-9, 10, shape, dtype=torch.float64) for shape in shapes]
    narrow = [each.to(dtype) for each in exact]
    got = gradplan.compile_function(partial(with_gradients, product), narrow, arch=arch)(*narrow)
    expected = [each.to(dtype) for each in with_gradients(product, *exact)]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("arch", ARCHS)
def test_an_infinity_reaches_only_its_own_row(arch):
    a, b = torch.ones(8, 9, dtype=torch.bfloat16), torch.ones(9, 20, dtype=torch.bfloat16)
    a[3, 0] = torch.inf  # It follows the last term of the row before, whose pair is incomplete.
    got = gradplan.compile_function(lambda a, b: a @ b, (a, b), arch=arch)(a, b)
    torch.testing.assert_close(got, a @ b, rtol=0, atol=0)
