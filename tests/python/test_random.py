"""Draws stay in their half-open ranges in every type, and have all of their type's bits."""

import pytest
import torch

import gradplan

COUNT = 100_000
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def drawn(function):
    torch.manual_seed(0)
    return gradplan.compile_function(function, ())()


def distance_from(cdf, draws):
    """Kolmogorov's. For COUNT true draws it is above 0.008 in under one trial of 100,000."""
    return (cdf(draws.double().sort().values) - torch.linspace(0, 1, len(draws))).abs().max()


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_stay_in_range(dtype):
    step = torch.finfo(dtype).eps

    def draw():
        empty = torch.empty(COUNT, dtype=dtype)
        return (
            torch.rand_like(empty),
            empty.clone().uniform_(-3, 5),
            empty.clone().uniform_(1, 1 + 4 * step),
            empty.clone().exponential_(1e4),
            torch.randn_like(empty),
        )

    unit, wide, narrow, times, normal = (each.double() for each in drawn(draw))
    assert 0 <= unit.min() <= unit.max() < 1
    assert -3 <= wide.min() <= wide.max() < 5
    assert narrow.unique().tolist() == [1 + i * step for i in range(4)]
    assert times.min() > 0
    assert normal.abs().max() > 3.6  # which eight random bits cannot reach
    for draws, cdf in [
        (unit, lambda x: x),
        (wide, lambda x: (x + 3) / 8),
        (times, lambda x: 1 - (-1e4 * x).exp()),
        (normal, torch.special.ndtr),
    ]:
        assert distance_from(cdf, draws) < 0.008


def test_float64_has_53_random_bits():
    scaled = drawn(lambda: torch.rand(COUNT, dtype=torch.float64)) * 2**53
    assert (scaled == scaled.floor()).all()
    shares = (scaled.long()[:, None] >> torch.arange(53) & 1).double().mean(0)
    assert (shares - 0.5).abs().max() < 0.008


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (0, 2**24 + 3), (5, 3 * 2**61), (-(2**63), 2**63 - 1)])
def test_integers_are_uniform_over_any_range(low, high):
    draws = drawn(lambda: torch.randint(low, high, (COUNT,)))
    assert low <= draws.min().item() <= draws.max().item() < high
    sevenths = torch.tensor([(each - low) * 7 // (high - low) for each in draws.tolist()])
    for classes in (sevenths, draws % 7):
        assert (classes.bincount() / COUNT - 1 / 7).abs().max() < 0.006


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(torch.float32, 2**25 + 1, 2**25 + 16), (torch.bfloat16, -1024, -1000)]
)
@pytest.mark.filterwarnings("ignore:.*out of bounds")
def test_whole_floats_do_not_round_out_of_range(dtype, low, high):
    draws = drawn(lambda: torch.randint(low, high, (1000,), dtype=dtype)).long()
    assert low <= draws.min() < draws.max() < high
