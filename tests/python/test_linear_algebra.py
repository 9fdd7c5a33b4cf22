"""Inverses, determinants, Cholesky factors and linear systems of small matrices."""

import pytest
import torch
from torch import linalg

import gradplan
from two_orders import assert_matches_eager, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)


def definite(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)


def heavy(a):
    return a + 4 * torch.eye(a.shape[-1], dtype=a.dtype)


def gaussian(a, b):
    normal = torch.distributions.MultivariateNormal(b[..., 0], definite(a), validate_args=False)
    return normal.log_prob(b[..., 1]), normal.entropy()


CASES = {
    "inverse": lambda a, b: linalg.inv(a),
    "determinants": lambda a, b: (a.det(), a.slogdet()[1], a.slogdet()[0].detach(), definite(a).logdet()),
    "solve": lambda a, b: (
        linalg.solve(a, b),
        linalg.solve(a[0], b[0, :, 0]),
        linalg.solve(a, b.mT, left=False),
    ),
    "cholesky": lambda a, b: (linalg.cholesky(definite(a)), linalg.cholesky(definite(a), upper=True)),
    "with_a_factor": lambda a, b: (b.cholesky_solve(heavy(a).tril()), heavy(a).triu().cholesky_inverse(True)),
    "triangular": lambda a, b: (
        linalg.solve_triangular(heavy(a), b, upper=False),
        linalg.solve_triangular(a[0], b.mT, upper=True, left=False, unitriangular=True),
    ),
    "gaussian": gaussian,
    "transformed": lambda a, b: (
        torch.vmap(torch.func.grad(lambda a, b: a.slogdet()[1] * linalg.solve(a, b).sum()))(heavy(a), b),
        torch.vmap(torch.det)(a),
    ),
}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", CASES)
def test_operators(name, rows, target):
    assert_matches_eager(CASES[name], [real(2, rows, rows), real(2, rows, 3)], target=target)


def test_rows_are_exchanged_for_pivots():
    a = torch.tensor([[0, 2, 0], [1e-30, 0, 3], [4, 1, 1]], dtype=torch.float64)
    assert_matches_eager(lambda a: (a.inverse(), a.det()), [a], [a.flip(0)], [a.roll(1, 1)])


def test_float32_is_as_accurate_as_eager():
    a, b = real(8, 64, 64).float(), real(8, 64, 4).float()

    def solve(a, b):
        factor = linalg.cholesky(definite(a))
        return linalg.inv(a), linalg.solve(a, b), factor, b.cholesky_solve(factor)

    results = gradplan.compile_function(solve, (a, b))(a, b)
    for ours, eagers, exact in zip(results, solve(a, b), solve(a.double(), b.double()), strict=True):
        assert (ours - exact).norm() < 4 * (eagers - exact).norm()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, "input matrix is singular"),
        (lambda a: linalg.solve(a, a), "input matrix is singular"),
        (linalg.cholesky, "not positive-definite"),
        (lambda a: linalg.cholesky_ex(a, check_errors=True).L, "not positive-definite"),
    ],
)
def test_bad_matrices_are_errors(function, message, target):
    a = torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 4]]])
    with pytest.raises(linalg.LinAlgError, match=message):
        function(a)
    step = gradplan.compile_function(lambda a: function(a), (a,), target=target)
    with pytest.raises(gradplan.DataError, match=rf"test_linear_algebra.py.*{message}.*\[1\]"):
        step(a)


def test_bad_matrices_are_reported_where_eager_does_not_raise(target):
    a = torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 4]], [[0, 0], [0, 1]], [[1, 3], [3, 1]]])

    def report(a):
        return linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, a.det(), *a.slogdet()

    assert_matches_eager(report, [a], target=target, order=0, tolerance=1e-6)


def test_a_singular_matrix_gives_no_wrong_slope():
    a = torch.tensor([[1.0, 2], [2, 4]], requires_grad=True)

    def slopes(a, create_graph=False):
        return [torch.autograd.grad(y, a, create_graph=create_graph)[0] for y in (a.det(), a.slogdet()[1])]

    by_det, by_logarithm = gradplan.compile_function(slopes, (a,))(a)
    assert torch.equal(by_det, slopes(a)[0])
    assert not by_logarithm.isfinite().any()
    with pytest.raises(gradplan.DataError, match="needs an invertible matrix"):
        gradplan.compile_function(lambda a: slopes(a, True), (a,))(a)


def test_jit_lets_a_step_catch_a_failed_factorization():
    def factor(a):
        with torch.no_grad():
            return linalg.cholesky(a)

    def step(a):
        for jitter in 0, 1, 10:
            try:
                with torch.no_grad():
                    return factor(a + jitter * torch.eye(2))
            except linalg.LinAlgError:
                continue
        return None

    a = torch.tensor([[1.0, 3], [3, 1]])
    catching, plain = gradplan.jit(step), gradplan.jit(factor)
    torch.testing.assert_close(catching(a), step(a))
    torch.testing.assert_close(plain(definite(a)), factor(definite(a)))
    assert not gradplan.explain(plain).plans[0].pauses


@pytest.mark.parametrize(("rows", "pauses"), [(8, False), (300, True)])
def test_jit_leaves_large_matrices_to_pytorch(rows, pauses):
    a = definite(real(rows, rows))
    step = gradplan.jit(lambda a: linalg.cholesky(a * 2))
    torch.testing.assert_close(step(a), linalg.cholesky(a * 2))
    assert bool(gradplan.explain(step).plans[0].pauses) == pauses
    assert_matches_eager(linalg.cholesky, [a], order=1)
