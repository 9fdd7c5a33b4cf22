"""A step raises DataError for the data that eager raises an error for, and for no other."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn, tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradplan
from simulated_gpu import simulator  # noqa: F401


@pytest.fixture(autouse=True)
def validating_distributions():
    """It is PyTorch's default, but any use of torch.compile, as in eager's torch.cond, turns it off."""
    distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    if request.param == "cuda":
        request.getfixturevalue("simulator")
    return request.param


def positive(x):
    if not (x > 0).all():
        raise ValueError("it must be positive")
    return x


ASSERTING_LINE = positive.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("dtype", "bad", "text"),
    [
        (torch.float32, -1.2, "-1.2"),
        (torch.float32, torch.nan, "nan"),
        (torch.float64, -1 - 2**-52, "-1.0000000000000002"),
        (torch.bfloat16, -2.5, "-2.5"),
        (torch.int64, -(2**62) - 1, "-4611686018427387905"),
        (torch.int32, -7, "-7"),
    ],
)
def test_the_error_names_the_line_and_the_first_bad_element(target, dtype, bad, text):
    x = torch.ones(3, 50, dtype=dtype)
    step = gradplan.compile_function(lambda x: positive(x) + 1, (x,), target=target)
    assert_close(step(x), x + 1)
    x[1, 37], x[2, 3] = bad, -9
    with pytest.raises(gradplan.DataError) as error:
        step(x)
    assert str(error.value).endswith(
        f"test_data_checks.py:{ASSERTING_LINE}: it must be positive: found {text} at index [1,37]"
    )


class CheckedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, x):
        ctx.save_for_backward(x)
        return y.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * positive(ctx.saved_tensors[0]), None


def looping(checked):
    def loss(layer, rows):
        state = layer.bias
        for row in rows:
            state = checked(layer(state).tanh(), row)
        return state.sum()

    return loss


PLACES = {
    "unused": lambda layer, x: (positive(x), layer(x).sum())[1],
    "checkpoint": lambda layer, x: checkpoint(lambda x: layer(positive(x * 2)), x, use_reentrant=False).sum(),
    "checkpoint_of_the_check_alone": lambda layer, x: layer(
        checkpoint(positive, x, use_reentrant=False)
    ).sum(),
    "loop": looping(lambda state, row: state * positive(row + 0 * state)),
    "custom_backward_in_a_loop": looping(CheckedBackward.apply),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_failed_call_changes_nothing(target, place):
    torch.manual_seed(0)
    layer, x = nn.Linear(4, 4), torch.rand(40, 4) + 0.5
    twin, optimizer = copy.deepcopy(layer), torch.optim.SGD(layer.parameters(), lr=0.1)

    def train(x):
        optimizer.zero_grad()
        PLACES[place](layer, x).backward()
        optimizer.step()

    step = gradplan.compile_function(train, (x,), modules=layer, optimizers=optimizer, target=target)
    bad = x.clone()
    bad[25, 2] = 0
    with pytest.raises(gradplan.DataError, match=rf":{ASSERTING_LINE}: .*found 0 at index \[(25,)?2\]"):
        step(bad)
    assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    step(x)
    PLACES[place](twin, x).backward()
    assert_close(layer.weight, twin.weight - 0.1 * twin.weight.grad)


def test_an_error_that_is_kept_does_not_keep_the_next_calls_tensors():
    layer, x = nn.Linear(4, 4), torch.rand(40, 4) + 0.5

    def train(x):
        layer.zero_grad()
        PLACES["custom_backward_in_a_loop"](layer, x).backward()

    step = gradplan.compile_function(train, (x,), modules=layer)
    with pytest.raises(gradplan.DataError) as kept:
        step(-x)
    step(x)
    assert kept.value.__traceback__ is not None
    assert len(gradplan.explain(step).plans) == 1


def test_a_branch_that_raises_on_some_ways_only_is_refused():
    def function(x, strict):
        if (x < 0).any() and strict.all():
            raise ValueError
        return x

    with pytest.raises(gradplan.CaptureError, match="depends on a tensor's data"):
        gradplan.compile_function(function, (torch.ones(2), tensor(True)))


def asserting(x):
    torch._assert((x < 2).all(), "too large")
    return x


def asserting_asynchronously(x):
    torch._assert_async(x.isfinite().all(), "not finite")
    return x


def checking(x):
    torch._check(x.sum().item() > 0, lambda: "no mass")
    return x


def clipping(x):
    x = x.clone().requires_grad_()
    x.sqrt().sum().backward()
    return nn.utils.clip_grad_norm_(x, 1.0, error_if_nonfinite=True)


def log_likelihood(kind, **options):
    return lambda parameter, value: kind(parameter, **options).log_prob(value)


def unit_normal(scale, value):
    return distributions.Normal(torch.zeros(2), scale).log_prob(value)


def bag(offsets):
    return F.embedding_bag(tensor([0, 1, 1]), torch.eye(2), offsets)


NAN, INF = math.nan, math.inf
# A function, arguments at the edge of what eager accepts, arguments that it rejects, and our message.
# A list stands for a tensor.
CASES = {
    "bce_input": (
        F.binary_cross_entropy,
        ([0.0, 1.0], [0.0, 1.0]),
        ([0.5, 1.2], [0.0, 1.0]),
        "input .* 1.2 at",
    ),
    "bce_target": (F.binary_cross_entropy, ([0.5], [1.0]), ([0.5], [255.0]), "target .* but is 255 at"),
    "multinomial_of_nan": (lambda p: p.multinomial(1), ([0.0, 2.0],), ([1.0, NAN],), "weight .* is nan"),
    "multinomial_of_zeros": (
        lambda p: p.multinomial(2, replacement=True),
        ([[0.0, 2.0], [1e-30, 0.0]],),
        ([[0.0, 2.0], [0.0, 0.0]],),
        r"sum .* is 0 at index \[1\]",
    ),
    "multinomial_of_negatives": (lambda p: p.multinomial(2), ([0.0, 2.0],), ([3.0, -1.0],), "is -1 at"),
    "bernoulli": (torch.bernoulli, ([0.0, 1.0],), ([0.0, 1.5],), "from 0 to 1, but is 1.5"),
    "bernoulli_of_a_number": (lambda x, p: x.clone().bernoulli_(p), ([0.0], 1.0), ([0.0], -0.5), "is -0.5$"),
    "normal": (lambda std: torch.normal(1.0, std), ([0.0],), ([-1.0],), "deviation .* is -1"),
    "uniform": (lambda x, top: x.clone().uniform_(1, top), ([0.0], 1.0), ([0.0], 0.5), "range"),
    "dropout": (lambda x, p: torch.dropout(x, p, True), ([1.0], 1.0), ([1.0], 1.5), "from 0 to 1.* 1.5"),
    "first_offset": (bag, ([0, 3],), ([1, 2],), "first offset .* is 1"),
    "floor_divide": (torch.floor_divide, ([4, 5], [-1, 2]), ([4, 5], [2, 0]), r"zero at index \[1\]"),
    "remainder": (torch.remainder, ([[4, 5]], [-3]), ([[4, 5]], [0]), "division by zero"),
    "fmod": (torch.fmod, ([4], [3]), ([4], [0]), "division by zero"),
    "truncating": (lambda a, b: a.div(b, rounding_mode="trunc"), ([4], [3]), ([4], [0]), "division by zero"),
    "number_division": (lambda x, n: x * (1 / n), ([1.0], NAN), ([1.0], 0.0), "division by zero"),
    "item_modulo": (lambda x: x * (7 % x.sum().item()), ([2.0],), ([0.0],), "division by zero"),
    "square_root": (lambda x, n: x * math.sqrt(n), ([1.0], INF), ([1.0], -1.0), "math.sqrt .* -1$"),
    "logarithm": (lambda x, n: x * math.log(n), ([1.0], NAN), ([1.0], 0.0), "math.log .* 0$"),
    "exponential": (lambda x, n: x * math.exp(n), ([1.0], -INF), ([1.0], 710.0), "math.exp .* 710$"),
    "sine": (lambda x, n: x * math.sin(n), ([1.0], 1e300), ([1.0], INF), "math.sin .* inf$"),
    "power": (lambda x, n: x * n**-2, ([1.0], -2.0), ([1.0], 0.0), "power .* 0$"),
    "gaussian_nll_loss": (
        F.gaussian_nll_loss,
        ([1.0, 2.0], [1.0, 2.0], [0.0, 1.0]),
        ([1.0, 2.0], [1.0, 2.0], [1.0, -3.0]),
        r"negative.* -3 at index \[1\]",
    ),
    "parameter": (
        unit_normal,
        ([1.0, 2.0], [0.0]),
        ([1.0, 0.0], [0.0]),
        r"'scale' of Normal .* 0 at index \[1",
    ),
    "bounds_that_are_tensors": (
        lambda low, high: distributions.Uniform(low, high).mean,
        ([1.0], [2.0]),
        ([3.0], [2.0]),
        "'low' of Uniform must satisfy LessThan, but is 3",
    ),
    "sample": (unit_normal, ([1.0, 2.0], [INF]), ([1.0, 2.0], [NAN]), "a value of Normal .* is nan"),
    "asked_for": (
        log_likelihood(distributions.Bernoulli, validate_args=True),
        ([1.0], [1.0]),
        ([3.0], [1.0]),
        "'probs' of Bernoulli .* is 3",
    ),
    "simplex": (log_likelihood(distributions.Categorical), ([0.0, 2.0], [1]), ([-1.0, 2.0], [1]), "Simplex"),
    "sum_of_one": (
        log_likelihood(distributions.Dirichlet),
        ([1.0, 1.0], [0.5, 0.5]),
        ([1.0, 1.0], [0.5, 0.50001]),
        "Simplex",
    ),
    "own_validation": (log_likelihood(distributions.Geometric), ([0.5], [0.0]), ([0.0], [0.0]), "found 0"),
    "under_vmap": (torch.vmap(unit_normal), ([[1.0, 2.0]], [[0.0]]), ([[1.0, -2.0]], [[0.0]]), "'scale'"),
    "under_grad": (
        torch.func.grad(lambda *x: unit_normal(*x).sum()),
        ([1.0], [0.0]),
        ([-2.0], [0.0]),
        "'scale'",
    ),
    "assert": (asserting, ([1.0],), ([2.0],), "found 2 at"),
    "assert_async": (asserting_asynchronously, ([1.0],), ([INF],), "not finite: found inf"),
    "check": (checking, ([1.0],), ([-1.0],), "no mass: found -1$"),
    "error_if_nonfinite": (clipping, ([1.0],), ([0.0],), "fails this check"),
}


# A call leaves the arithmetic of numbers to Python. A frozen or saved step has it in its plan.
IN_PYTHON = [
    "number_division",
    "item_modulo",
    "square_root",
    "logarithm",
    "exponential",
    "sine",
    "power",
    "check",
]


@pytest.mark.parametrize("frozen", [False, True], ids=["plain", "frozen"])
@pytest.mark.parametrize("name", CASES)
def test_it_rejects_what_eager_rejects(name, frozen):
    function, *arguments, message = CASES[name]
    good, bad = ([tensor(x) if isinstance(x, list) else x for x in each] for each in arguments)
    with pytest.raises((RuntimeError, ValueError, ArithmeticError, AssertionError)) as eagers:
        function(*bad)
    step = gradplan.compile_function(function, tuple(good), max_plans=1, frozen=frozen)
    assert_close(step(*good), function(*good), equal_nan=True)
    is_eagers = name in IN_PYTHON and not frozen
    with pytest.raises(eagers.type) if is_eagers else pytest.raises(gradplan.DataError, match=message):
        step(*bad)


def test_the_rounding_of_a_long_sum_is_no_fault():
    function, arguments = (
        log_likelihood(distributions.Categorical),
        (torch.full((20, 250_000), 4e-6), tensor(0)),
    )
    assert_close(gradplan.compile_function(function, arguments)(*arguments), function(*arguments))


def test_validation_can_be_turned_off():
    function = log_likelihood(distributions.Bernoulli, validate_args=False)
    arguments = tensor([3.0]), tensor([1.0])
    assert_close(gradplan.compile_function(function, arguments)(*arguments), function(*arguments))


def test_constants_and_an_optimizers_arithmetic_add_no_check(tmp_path):
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.RAdam(layer.parameters())

    def train(x, count):
        noise = torch.normal(0.0, torch.ones(600, 500)).mean() + torch.bernoulli(tensor([0.1, 0.2, 1.0]))
        (layer(x) * noise * (count // 2 + count % tensor([2, 3, 4]))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = gradplan.compile_function(train, (torch.ones(3), tensor(5)), modules=layer, optimizers=optimizer)
    step.save(tmp_path / "plan")
    assert not re.search(b"but is|by zero|no finite", (tmp_path / "plan").read_bytes())
