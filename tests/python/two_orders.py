"""Compares a function of tensors with eager: its results, their gradients, and the gradients of those."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gradplan
from simulated_gpu import simulator  # noqa: F401


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    if request.param == "cuda":
        request.getfixturevalue("simulator")
    return request.param


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def score(tensors):
    """A real number in which every element counts differently, and not linearly."""
    parts = [part for each in tensors for part in ((each.real, each.imag) if each.is_complex() else (each,))]
    return sum(
        (x + torch.arange(x.numel(), dtype=x.dtype).view(x.shape) + i).sin().sum()
        for i, x in enumerate(parts)
    )


def with_derivatives(function, order):
    def differentiate(*inputs):
        inputs = [each.clone().requires_grad_(is_inexact(each)) for each in inputs]
        variables = [each for each in inputs if each.requires_grad]
        found = [tree_leaves(function(*(each.clone() for each in inputs)))]
        for _ in range(order):
            loss = score([each for each in found[-1] if each.requires_grad])
            found.append(torch.autograd.grad(loss, variables, create_graph=True, materialize_grads=True))
        return [[each.detach() for each in tensors] for tensors in found]

    return differentiate


def assert_same(actual, expected, tolerance):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        sizes = wanted.abs().nan_to_num(0, 0, 0) if is_inexact(wanted) and wanted.numel() else torch.zeros(1)
        allowed = tolerance * max(1, sizes.max().item()) if is_inexact(wanted) else 0
        torch.testing.assert_close(got, wanted, rtol=0, atol=allowed, equal_nan=True)


def assert_matches_eager(function, *examples, target="cpu", order=2, tolerance=1e-9, reference=None):
    """Each example is a list of inputs, and one plan must serve them all."""
    step = gradplan.compile_function(
        with_derivatives(function, order), tuple(examples[0]), target=target, max_plans=1
    )
    for inputs in examples:
        assert_same(step(*inputs), with_derivatives(reference or function, order)(*inputs), tolerance)
    return step


def real(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed + sum(shape)))


def complex_(*shape, seed=0):
    return real(*shape, seed=seed, dtype=torch.complex128)
