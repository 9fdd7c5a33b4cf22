"""The founding programs' habits under `jit`, with no line moved out of the step, against eager."""

import random

import numpy as np
import pytest
import torch

import founding_scripts
import gradplan
from gradplan._capture.base.seeds import draw_seed
from gradplan._capture.eager.draws import PlanDraws
from gradplan._replay.paths import NEW_PATH

SCRIPTS = (
    "style_gan",
    "style_gan_with_ada",
    "monotonic_regression",
    "monotonic_flow",
    "segmentation",
    "point_clouds",
)


@pytest.fixture(autouse=True)
def float64():
    """In float32, Adam makes whole steps of the rounding errors in gradients that should be zero."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def run(name, wrap):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    return getattr(founding_scripts, name)(wrap)


def with_a_plans_draws(step):
    def call(*args):
        with PlanDraws(draw_seed):
            return step(*args)

    return call


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_compiled_and_matches_eager(name):
    steps = []

    def jit(step):
        steps.append(gradplan.jit(step))
        return steps[0]

    torch.testing.assert_close(run(name, jit), run(name, with_a_plans_draws), rtol=1e-6, atol=1e-6)
    report = gradplan.explain(steps[0])
    assert all(each.why == NEW_PATH for each in report.eager_causes), report
    # Style mixing makes dozens of paths, and few of them come again so soon.
    assert report.compiled_calls >= report.calls / (4 if name.startswith("style_gan") else 1.5), report


@pytest.mark.parametrize("torch_writes", [False, True])
def test_a_batch_that_numpy_augments_in_place_is_used_as_it_is_at_each_line(torch_writes):
    def step(x):
        first, array = x * 1, x.numpy()
        array *= 2
        whole, row = torch.from_numpy(array), torch.from_numpy(array[1])
        second = whole + row + x
        array[1] += 1
        if torch_writes:
            row.mul_(3)
        return first, second, whole * row * x, whole.sum().item(), row.tolist(), x

    compiled = gradplan.jit(step)
    for x in torch.randn(3, 2, 4):
        torch.testing.assert_close(compiled(x.clone()), step(x.clone()))
    assert torch_writes or gradplan.explain(compiled).eager_calls == 0
