"""Training scripts with their loops unchanged, under `jit` and `compile_function`, against eager."""

import contextlib
import functools

import pytest
import torch
from torch.utils._pytree import tree_flatten

import gradplan
import script_loops
import script_traps
from script_cases import CASES
from simulated_gpu import simulator  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

LOOPS = script_loops.LOOPS | script_traps.LOOPS
WHOLE_PLANS = [
    "classifier_meters",
    "monotonic_integral",
    "gpt_accumulation",
    "maml",
    "ppo_update",
    "diffusion_ema",
]
TOLERANCE = 2e-4  # of a result's largest value, or of FLOOR
FLOOR = 0.1


def eager(step, example, **named):
    return step


def jit(step, example, **named):
    return gradplan.jit(step)


@functools.cache
def eager_results(name):
    return LOOPS[name](eager)


def assert_loop_matches_eager(name, wrap):
    expected, got = eager_results(name), LOOPS[name](wrap)
    assert got.keys() == expected.keys()
    for key in expected:
        have, want = (torch.as_tensor(each[key]).detach().to(torch.complex128) for each in (got, expected))
        allowed = TOLERANCE * max([FLOOR, *want.abs().nan_to_num(0, 0, 0).flatten().tolist()])
        torch.testing.assert_close({key: have}, {key: want}, rtol=0, atol=allowed, equal_nan=True)


def assert_every_call_is_a_plan(name, **options):
    steps = []

    def wrap(step, example, **named):
        steps.append(gradplan.jit(step, memory_budget="2GiB", **options))
        return steps[-1]

    assert_loop_matches_eager(name, wrap)
    (report,) = map(gradplan.explain, steps)
    assert report.eager_calls == 0, report
    assert report.compiled_calls == report.calls > 0


def assert_case_matches_eager(name, wrap):
    torch.manual_seed(0)
    expected, expected_structure = tree_flatten(CASES[name](eager))
    torch.manual_seed(0)
    got, structure = tree_flatten(CASES[name](wrap))
    assert structure == expected_structure
    for have, want in zip(got, expected, strict=True):
        if isinstance(want, torch.Tensor):
            torch.testing.assert_close(have, want, rtol=1e-4, atol=1e-4)
        else:
            assert have == want


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_matches_eager_under_jit(name):
    assert_loop_matches_eager(name, jit)


@pytest.mark.parametrize("name", WHOLE_PLANS)
def test_a_loop_runs_as_whole_plans(name):
    assert_every_call_is_a_plan(name)


@pytest.mark.cuda
@pytest.mark.parametrize("name", WHOLE_PLANS)
def test_a_loop_runs_as_whole_plans_on_the_gpu(simulator, name):
    assert_every_call_is_a_plan(name, target="cuda", precision="f32")


@pytest.mark.parametrize("name", LOOPS)
def test_compile_function_refuses_a_loop_or_matches_eager(name):
    with contextlib.suppress(gradplan.CaptureError):
        assert_loop_matches_eager(name, gradplan.compile_function)


# Native code that writes through an address sees the tensors as they were before the call.
@pytest.mark.parametrize("name", [name for name in CASES if name != "native_call"])
def test_a_case_matches_eager_under_jit(name):
    assert_case_matches_eager(name, jit)


@pytest.mark.parametrize("name", CASES)
def test_compile_function_refuses_a_case_or_matches_eager(name):
    with contextlib.suppress(gradplan.CaptureError):
        assert_case_matches_eager(name, gradplan.compile_function)


def test_compile_function_takes_a_constant_beside_a_number():
    assert_case_matches_eager("constant_beside_a_number", gradplan.compile_function)
