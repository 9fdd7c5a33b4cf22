"""`a[m] = b[m]` and its like."""

import numpy as np
import pytest
import torch
from torch import nn

import gradplan
from two_orders import assert_matches_eager, assert_same, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)


def nearest(a, b):
    closer = b < a
    a[closer] = b[closer]
    return a


def rows(a, b):
    far = a[:, 0] > b[:, 0]
    a[~far] = b[~far]
    return a


def other_places(a, b):
    chosen = b > 0
    mirrored = chosen.flip(0, 1)
    a[mirrored] = b[chosen]
    return a


def one_for_all(a, b):
    a[a > 0] = b[b == b.max()]
    return a


def attributes(a, b):
    holder, closer = nn.Module(), b < a
    holder.register_buffer("best", a)
    holder.best[closer] = b[closer]
    a.data[~closer] = b.data[~closer]
    return holder.best


@pytest.mark.parametrize("function", [nearest, rows, other_places, one_for_all, attributes])
def test_one_plan_serves_any_mask(function, target):
    examples = [[real(5, 3), real(5, 3, seed=1) + shift] for shift in (0, -9, 9, 0.5)]
    assert_matches_eager(function, *examples, target=target)


def test_jit_needs_no_pause():
    step = gradplan.jit(nearest)
    for seed in range(1, 5):
        assert_same(step(real(9), real(9, seed=seed)), nearest(real(9), real(9, seed=seed)), 0)
    (plan,) = gradplan.explain(step).plans
    assert (plan.calls, plan.pauses) == (4, [])


def test_a_call_may_go_to_eager_between_the_selection_and_the_assignment():
    def copy(a, b, chosen, signs):
        a[signs > 0] = b[chosen]
        return a

    step, b = gradplan.jit(copy), real(9)
    for signs in b, b, b.float():
        assert_same(step(real(9, seed=1), b, b > 0, signs), copy(real(9, seed=1), b, b > 0, signs), 0)
    assert gradplan.explain(step).eager_calls == 1


def test_masks_that_select_unequally_are_an_error():
    def copy(a, b):
        a[a > 0] = b[b > 0]

    with pytest.raises(gradplan.DataError, match=r"test_masked_copies.py.*equally many"):
        gradplan.jit(copy)(torch.tensor([1.0, 1, 1]), torch.tensor([1.0, 1, 0]))


def test_other_targets_and_indices_get_the_selection_itself():
    def step(a, b):
        chosen, table, array, first = b > 0, {}, np.zeros(3), torch.tensor([0, 1])
        table[0] = b[chosen]
        array[1:] = b[chosen]
        a[first] = b[chosen]
        a[chosen] += b[chosen]
        return a, table[0], torch.tensor(array)

    b = torch.tensor([1.0, -1, 2])
    assert_same(gradplan.jit(step)(torch.zeros(3), b), step(torch.zeros(3), b), 0)
