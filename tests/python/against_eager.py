"""Runs a function both in eager and compiled."""

import copy

import torch
from torch.testing import assert_close

import gradplan


def counts(step):
    report = gradplan.explain(step)
    return len(report.plans), report.compiled_calls, report.eager_calls


def assert_as_in_eager(script, wrap=gradplan.jit, **tolerances):
    """`script` takes what wraps its step or module, and returns its results. Gives what was wrapped."""
    wrapped = []

    def compiled(step):
        wrapped.append(wrap(step))
        return wrapped[-1]

    torch.manual_seed(0)
    expected = copy.copy(script(lambda step: step))
    torch.manual_seed(0)
    assert_close(script(compiled), expected, **{"rtol": 1e-4, "atol": 1e-5} | tolerances)
    return wrapped[0]
