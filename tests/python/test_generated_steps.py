"""Generated steps under `jit` against eager. tools/generated-steps runs more seeds."""

import contextlib
import functools
import io

import pytest
import torch
from torch.utils._pytree import tree_map_only

from generated_steps import generate
from step_observations import first_difference, observe
from step_sweep import check_seed

SEEDS = range(40)
cached_outcome = functools.cache(check_seed)
cached_scenario = functools.cache(generate)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_step_matches_eager(seed):
    if mismatch := cached_outcome(seed).mismatch:
        pytest.fail(mismatch, pytrace=False)


def test_most_calls_run_compiled():
    outcomes = [cached_outcome(seed) for seed in SEEDS]
    assert sum(each.compiled_calls for each in outcomes) > sum(each.calls for each in outcomes) / 2


def difference(seed, wrap):
    scenario = cached_scenario(seed)
    return first_difference(observe(scenario.source, wrap), scenario.expected, scenario.tolerance)


def test_a_seed_decides_the_scenario_and_all_that_it_shows():
    for seed in SEEDS:
        assert generate(seed).source == cached_scenario(seed).source
        assert difference(seed, lambda step: step) is None


def copies_an_argument(step, x, other, *numbers):
    return step(x, other.clone(), *numbers)


def freezes_the_numbers(step, x, other, *numbers):
    return step(x, other, 1, 0.5)


def copies_the_results(step, *arguments):
    return tree_map_only(torch.Tensor, torch.clone, step(*arguments))


def separates_the_results(step, *arguments):
    out = step(*arguments)
    for value in out.values():
        if isinstance(value, torch.Tensor):
            value.data = value.data.clone()
    return out


def prints_nothing(step, *arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        return step(*arguments)


def rounds_an_argument(step, x, *rest):
    x.data.copy_(x.data.float())
    return step(x, *rest)


@pytest.mark.parametrize(
    "fault",
    [
        copies_an_argument,
        freezes_the_numbers,
        copies_the_results,
        separates_the_results,
        prints_nothing,
        rounds_an_argument,
    ],
)
def test_the_comparison_notices_a_wrapper_that(fault):
    assert any(difference(seed, lambda step: functools.partial(fault, step)) for seed in SEEDS)
