"""Operators that count, compact or group by data, where the shape of the result is known."""

import pytest
import torch

import gradplan
from two_orders import assert_matches_eager, real, simulator, target  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)


@pytest.mark.parametrize("shape", [(), (7,), (3, 1, 5), (3000,), (2, 0)])
def test_nonzero_static(shape, target):
    def find(x):
        return [torch.nonzero_static(x, size=size, fill_value=-7) for size in (0, 2, 20, 2000)]

    examples = [[real(*shape).clamp(min=least) - least] for least in (-9, 0, 9)]
    assert_matches_eager(find, *examples, target=target, order=0)


def test_repeat_interleave_with_its_size(target):
    examples = [[real(2, 4), torch.tensor(each)] for each in ([1, 0, 4, 2], [0, 0, 0, 7], [7, 0, 0, 0])]
    step = assert_matches_eager(
        lambda x, n: x.repeat_interleave(n, 1, output_size=7), *examples, target=target
    )
    with pytest.raises(gradplan.DataError, match=r"test_counting.py.*output_size, which is 7: found 8"):
        step(real(2, 4), torch.tensor([2, 2, 2, 2]))
    with pytest.raises(gradplan.DataError, match="can not be negative"):
        step(real(2, 4), torch.tensor([2, -1, 4, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histc(dtype, target):
    def count(x, experts):
        x, experts = x.detach(), experts.to(dtype)
        return torch.histc(x, 7, -1, 1.5), torch.histc(x, 5), torch.histc(experts, 60, 0, 59)

    examples = [
        [x, torch.arange(200) % 61] for x in (real(9, 30, dtype=dtype), torch.ones(9, 30, dtype=dtype))
    ]
    step = assert_matches_eager(count, *examples, target=target, order=0)
    with pytest.raises(gradplan.DataError, match="not finite"):
        step(examples[0][0] / 0, examples[0][1])


def test_bincount_with_a_length(target):
    def count(numbers, weights):
        return numbers.bincount(minlength=6), numbers.bincount(weights.detach(), 6)

    step = assert_matches_eager(count, [torch.tensor([0, 5, 2, 2]), real(4)], target=target, order=0)
    with pytest.raises(gradplan.DataError, match="below minlength, which is 6: found 6"):
        step(torch.tensor([0, 6, 2, 2]), real(4))


def test_jit_knows_that_chosen_experts_fit_their_bins():
    def load(scores):
        return torch.bincount(scores.topk(2).indices.flatten(), minlength=5)

    step = gradplan.jit(load)
    for seed in range(3):
        assert torch.equal(step(real(9, 5, seed=seed)), load(real(9, 5, seed=seed)))
    (plan,) = gradplan.explain(step).plans
    assert plan.calls == 3
    assert not plan.pauses


def test_jit_lets_bincount_outgrow_its_least_length():
    step = gradplan.jit(lambda numbers: numbers.bincount(minlength=2))
    assert step(torch.tensor([0, 3, 3])).tolist() == [1, 0, 0, 2]


@pytest.mark.parametrize("accumulates", [False, True])
def test_rows_put_where_a_mask_holds(accumulates, target):
    def put(x, mask, rows):
        y = x.clone()
        y[:, mask[0]] = rows[:2, :1].T.expand(2, 2)[..., None]
        return x.index_put((mask,), rows, accumulates), y

    masks = torch.tensor([[[1, 0, 1], [0, 1, 0]], [[0, 1, 1], [1, 0, 0]]]).bool()
    step = assert_matches_eager(put, *([real(2, 3, 4), mask, real(3, 4)] for mask in masks), target=target)
    with pytest.raises(gradplan.DataError, match="as many places as there are values"):
        step(real(2, 3, 4), masks[0] | masks[1], real(3, 4))


def grouped_by_loop(a, b, ends):
    bounds = list(zip([0, *ends.tolist()], ends.tolist(), strict=False))
    if b.dim() == 2 and a.dim() == 2:
        return torch.stack([a[:, i:j] @ b[i:j] for i, j in bounds])
    if b.dim() == 2:
        return grouped_by_loop(b.mT, a.mT, ends).mT
    products = [a[i:j] @ weight for (i, j), weight in zip(bounds, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(a) - ends[-1], b.shape[2])])


@pytest.mark.parametrize(
    ("left", "right"), [((13, 8), (4, 8, 4)), ((4, 13), (13, 8)), ((4, 4, 8), (8, 13)), ((600, 4), (4, 4, 4))]
)
def test_grouped_products(left, right, target):
    rows = max(*left, *right)
    groups = [[3, 3, 9, rows], [0, 0, 0, rows], [rows] * 4, [1, 2, 3, 11], [0] * 4, [1, 6, 11, rows]]
    examples = [[real(*left), real(*right), torch.tensor(each, dtype=torch.int32)] for each in groups]
    step = assert_matches_eager(
        lambda a, b, ends: torch._grouped_mm(a, b, ends), *examples, target=target, reference=grouped_by_loop
    )
    with pytest.raises(gradplan.DataError, match="offsets of the groups must rise"):
        step(real(*left), real(*right), torch.tensor([5, 3, 9, rows], dtype=torch.int32))


def test_a_grouped_product_matches_pytorchs_own(target):
    inputs = [real(16, 8).float(), real(3, 4, 8).float(), torch.tensor([4, 4, 16], dtype=torch.int32)]
    assert_matches_eager(
        lambda x, weights, ends: torch._grouped_mm(x, weights.mT, ends),
        inputs,
        target=target,
        order=1,
        tolerance=1e-5,
    )


def test_a_grouped_product_does_not_cost_a_dense_one_for_each_expert():
    x, weights, ends = torch.randn(512, 64), torch.randn(32, 64, 64), torch.arange(1, 33).int() * 16
    step = gradplan.compile_function(lambda *args: torch._grouped_mm(*args), (x, weights, ends))
    assert step.report["entries"]["train"]["flops"] < 2.5 * (2 * 512 * 64 * 64)
