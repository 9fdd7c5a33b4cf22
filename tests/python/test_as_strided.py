"""`as_strided`, which is recorded as ordinary views."""

import random

import pytest
import torch

import gradplan
from two_orders import assert_matches_eager, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)


def test_any_shape_and_strides(target):
    choose = random.Random(0)
    layouts = [
        ([choose.randint(1, 4) for _ in range(rank)], [choose.randint(0, 6) for _ in range(rank)], offset)
        for offset, rank in enumerate([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3])
    ]
    assert_matches_eager(lambda x: [x.as_strided(*each) for each in layouts], [real(8, 9)], target=target)


def written(x):
    x.as_strided((3, 2), (7, 1)).mul_(2).add_(1)
    return x


def seen_after_a_write(x):
    windows = x.as_strided((4, 3), (2, 1))
    x[0].sin_()
    return windows * 1


CASES = {
    "transposed": lambda x: x.t().as_strided((3, 4), (2, 1)),
    "of_a_row": lambda x: x[2].as_strided((2, 3), (2, 1)),
    "with_gaps": lambda x: x[:, 1:5].as_strided((4, 3, 2), (6, 1, 1)),
    "expanded": lambda x: x[0].expand(3, 6).as_strided((3, 2), (1, 2)),
    "beyond_a_detached_view": lambda x: x.detach()[1, :2].as_strided((3, 3), (3, 1)) * x[0, :3],
    "written": written,
    "seen_after_a_write": seen_after_a_write,
    "under_func_grad": torch.func.grad(lambda x: x.as_strided((4, 3), (2, 1)).sin().sum()),
}


@pytest.mark.parametrize("name", CASES)
def test_views_and_writes(name, target):
    assert_matches_eager(CASES[name], [real(4, 6)], target=target)


@pytest.mark.parametrize(
    "look",
    [lambda x: x.as_strided((2,), (1,), 1), lambda x: x.as_strided((5,), (1,))],
    ids=["offset", "beyond"],
)
def test_memory_around_an_argument_is_left_to_eager(look):
    x = torch.arange(10.0)[3:6]
    with pytest.raises(gradplan.CaptureError, match=r"test_as_strided.py.*as_strided"):
        gradplan.compile_function(look, (x,))
    assert torch.equal(gradplan.jit(lambda x: look(x) + 0)(x), look(x))
