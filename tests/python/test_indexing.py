"""Indexing, sorting, running totals, sampling and attention, against eager in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradplan

GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=GENERATOR)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, generator=GENERATOR)


def reals(*values):
    return torch.tensor(values, dtype=torch.float64)


def with_derivatives(function, orders):
    """Adds the derivatives of a function of the results, each of which is differentiated in turn."""

    def run(*inputs):
        inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        varied = [x for x in inputs if x.requires_grad]
        results = function(*inputs)
        latest = [results] if isinstance(results, torch.Tensor) else list(results)
        found = list(latest)
        for _ in range(orders if varied else 0):
            total = sum((y + 1).sin().sum() for y in latest if y.is_floating_point())
            latest = torch.autograd.grad(total, varied, create_graph=True, materialize_grads=True)
            found += latest
        return [y.detach() for y in found]

    return run


def assert_follows_eager(function, inputs, orders=2):
    run = with_derivatives(function, orders)
    with sdpa_kernel(SDPBackend.MATH):  # the only one with a second derivative
        expected = run(*inputs)
    torch.testing.assert_close(gradplan.compile_function(run, inputs)(*inputs), expected, equal_nan=True)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def reduced_every_way(x, index, source):
    ways = itertools.product(["sum", "mean", "amax", "amin"], [True, False])
    return [x.scatter_reduce(1, index, source, way, include_self=own) for way, own in ways]


def divided_every_way(x, y):
    return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")


attend = F.scaled_dot_product_attention
ALL = slice(None)
WITH_ZEROS = reals([2, 0, 3, -1, 0.5], [0, 1.5, 0, 2, 1], [1, 2, -0.5, 3, 0])
WITH_TIES = reals([1, 3, 3, 0, 3, 0], [2, 2, 2, -1, 5, -1])
BLIND_ROW = torch.tensor([[True, False, True, True], [False] * 4, [False, True, False, False]])

CASES = {
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=2), normal(5, 3), integers(0, 5, 4, 6)),
    "gather_from_a_corner": (lambda x, i: x.gather(1, i), normal(4, 3, 5), integers(0, 3, 2, 7, 4)),
    "scatter_into_a_corner": (
        lambda x, i, y: x.scatter_add(-2, i, y),
        normal(4, 3, 5),
        integers(0, 3, 2, 7, 4),
        normal(2, 7, 4),
    ),
    "scatter_reduce": (reduced_every_way, normal(3, 6), integers(0, 5, 3, 8), normal(3, 8)),
    "scatter_reduce_integers": (
        reduced_every_way,
        integers(-9, 9, 3, 6),
        integers(0, 5, 3, 8),
        integers(-9, 9, 3, 8),
    ),
    "neighbouring_indices": (
        lambda x, i, j: x[:, i, j],
        normal(2, 3, 4, 5),
        integers(-3, 3, 6, 1),
        integers(-4, 4, 2),
    ),
    "separated_indices": (
        lambda x, i, j: x[:, i, :, j],
        normal(2, 3, 4, 5),
        integers(-3, 3, 6),
        integers(-5, 5, 6),
    ),
    "assignment": (
        lambda x, i, y: assigned(x, (i, ALL, i), y),
        normal(3, 4, 5),
        torch.tensor([2, -3]),
        normal(4),
    ),
    "accumulation": (
        lambda x, i, y: x.index_put((i,), y, accumulate=True),
        normal(3, 4),
        integers(-3, 3, 2, 5),
        normal(5, 4),
    ),
    "masked_assignment": (lambda x, m: assigned(x, (ALL, m), 0.5), normal(2, 3, 4, 5), BLIND_ROW),
    "slices": (
        lambda x, i, y: (x.index_add(1, i, y, alpha=3), x.index_copy(1, i, y), x.index_fill(1, i - 4, 2)),
        normal(3, 4),
        torch.tensor([3, 0]),
        normal(3, 2),
    ),
    "one_hot": (lambda i: F.one_hot(i, 5), integers(0, 5, 3, 2)),
    "table": (lambda i: torch.tensor([n * n + 2**60 for n in range(3000)])[i], integers(0, 3000, 9)),
    "stable_sort": (
        lambda x: (*x.sort(stable=True, descending=True), *x.sort(dim=0, stable=True)),
        WITH_TIES,
    ),
    "topk": (lambda x: (*x.topk(3), *x.topk(2, dim=0, largest=False)), normal(4, 100)),
    "extrema_at_ties": (
        lambda x: (*x.max(1), *x.min(1, keepdim=True), *x.cummax(1), *x.cummin(1)),
        WITH_TIES,
    ),
    "products_at_zeros": (lambda x: (x.prod(1), x[0].prod(), x.cumprod(1), x.cumprod(0)), WITH_ZEROS),
    "long_running_totals": (
        lambda x: (x.cumsum(1) / 20, (1 + x / 50).cumprod(1), x.logcumsumexp(1), *x.cummax(1)),
        normal(2, 300),
    ),
    "integer_division": (divided_every_way, integers(-20, 20, 40), integers(-3, 3, 40) * 2 + 1),
    "attention": (
        lambda q, k, v: attend(q, k, v, is_causal=True),
        normal(2, 3, 4),
        normal(2, 5, 4),
        normal(2, 5, 2),
    ),
    "attention_with_a_blind_query": (attend, normal(2, 3, 4), normal(2, 4, 4), normal(2, 4, 2), BLIND_ROW),
    "attention_with_a_bias": (
        lambda q, k, v, b: attend(q, k, v, b, scale=0.3, enable_gqa=True),
        normal(1, 4, 3, 2),
        normal(1, 2, 5, 2),
        normal(1, 2, 5, 3),
        normal(3, 5),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_follows_eager_to_second_order(name):
    function, *inputs = CASES[name]
    assert_follows_eager(function, tuple(inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_division_and_rounding_are_exact(dtype):
    values = [0.1, 1, -1, 2.5, -3.5, 0.5, -7, 6, 1e-3, 0, math.inf, -math.inf, math.nan]
    x, y = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).unbind(1)

    def run(x, y):
        return *divided_every_way(x, y), x.round()

    torch.testing.assert_close(
        gradplan.compile_function(run, (x, y))(x, y), run(x, y), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_follows_eager(padding):
    def sample(image, grid, volume, points):
        ways = itertools.product(["bilinear", "nearest"], [False, True])
        images = [F.grid_sample(image, grid, mode, padding, corners) for mode, corners in ways]
        return *images, F.grid_sample(volume, points, "bilinear", padding, True)

    inputs = normal(2, 3, 4, 5), normal(2, 3, 6, 2) * 1.5, normal(1, 2, 3, 1, 4), normal(1, 2, 3, 4, 3)
    assert_follows_eager(sample, inputs, orders=1)


def test_grid_sample_has_the_second_derivative_that_eager_lacks():
    def sample(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    def penalty(inputs):
        _, *slopes = with_derivatives(sample, 1)(*inputs)
        return sum((slope + 1).sin().sum() for slope in slopes).item()

    inputs = normal(2, 3, 4, 5), normal(2, 3, 6, 2) * 0.7
    gradients = gradplan.compile_function(with_derivatives(sample, 2), inputs)(*inputs)[-2:]
    for varied, gradient in enumerate(gradients):
        step = normal(*gradient.shape) * 1e-6
        ahead, behind = list(inputs), list(inputs)
        ahead[varied], behind[varied] = inputs[varied] + step, inputs[varied] - step
        assert (gradient * step).sum().item() == pytest.approx(
            (penalty(ahead) - penalty(behind)) / 2, rel=1e-5
        )


BAD_INDICES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[None]),
    "index": lambda x, i: x[i, 0],
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "assignment": lambda x, i: assigned(x, i, 1.0),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "one_hot": lambda x, i: F.one_hot(i, 4),
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_is_named(name):
    x = normal(4, 3)
    step = gradplan.compile_function(BAD_INDICES[name], (x, torch.tensor([0, 1, 2])))
    for bad in (4, -5, 2**32 + 1, -(2**63)):
        with pytest.raises(gradplan.DataError, match=rf"test_indexing\.py:\d+.* {bad} at index \[(0, ?)?1\]"):
            step(x, torch.tensor([3, bad, 0]))
