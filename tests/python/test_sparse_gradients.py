"""Embeddings train as in eager, with `sparse=True` too, and a step touches only their gradients' rows."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import gradplan
from against_eager import assert_as_in_eager, counts
from simulated_gpu import simulator  # noqa: F401

ROWS, WIDTH, CALLS = 20_000, 32, 5
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1),
    "Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1),
    "SparseAdam": partial(optim.SparseAdam, lr=0.1),
}


def twice(table, ids):
    return table(ids).tanh().sum() + table(ids[:2] + 1).square().sum()


def train(wrap, optimizer, table=None, loss=twice, between=None, sparse=True):
    """Rows repeat within a batch and between batches. Each `.grad` outlives its call."""
    table = (table() if table else nn.Embedding(ROWS, WIDTH, padding_idx=3, sparse=sparse)).double()
    optimizer = optimizer(table.parameters())

    def step(ids):
        optimizer.zero_grad()
        (value := loss(table, ids)).backward()
        if between:
            between(table, ids)
        optimizer.step()
        return value.detach()

    step, results = wrap(step), []
    for ids in torch.randint(12, (CALLS, 4, 5)):
        value, grad = step(ids), table.weight.grad
        results.append((value, grad.coalesce() if grad.is_sparse else grad))
    return results, table.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_sparse_gradient_moves_only_its_rows(name):
    step = assert_as_in_eager(partial(train, optimizer=OPTIMIZERS[name]))
    assert counts(step)[1] >= CALLS - 1  # SparseAdam's second call takes a new path, as it finds state
    tables = 1 + list(OPTIMIZERS).index(name)  # with the optimizer's state
    assert gradplan.explain(step).plans[-1].peak_bytes < (tables + 0.2) * ROWS * WIDTH * 8


@pytest.mark.cuda
def test_a_gpu_updates_the_same_rows(simulator):  # noqa: F811
    table = partial(nn.Embedding, 4096, 4, sparse=True)
    script = partial(train, optimizer=OPTIMIZERS["Adagrad"], table=table)
    assert counts(assert_as_in_eager(script, partial(gradplan.jit, target="cuda")))[2] == 0


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_have_sparse_gradients_too(mode):
    table = partial(nn.EmbeddingBag, ROWS, WIDTH, mode=mode, padding_idx=3, sparse=True)
    step = assert_as_in_eager(partial(train, optimizer=OPTIMIZERS["SparseAdam"], table=table))
    assert counts(step)[1] >= CALLS - 1


COMPILED = {
    "tied": {"loss": lambda table, ids: (table(ids) @ table.weight[:7].T).tanh().sum()},
    "two passes": {"between": lambda table, ids: table(ids + 5).sin().sum().backward()},
    "then a dense pass": {"between": lambda table, _: table.weight[7].sum().backward()},
    "dense and clipped": {
        "sparse": False,
        "between": lambda table, _: nn.utils.clip_grad_norm_(table.weight, 1),
    },
}
IN_EAGER = {
    "momentum": {"optimizer": partial(optim.SGD, lr=0.1, momentum=0.9)},
    "read": {"between": lambda table, _: table.weight.grad.coalesce().values().sum()},
    "returned": {"between": lambda table, ids: torch.autograd.grad(table(ids).sum(), table.weight)[0]._nnz()},
}


@pytest.mark.parametrize("name", COMPILED | IN_EAGER)
def test_a_gradient_is_sparse_where_eagers_is(name):
    case = {"optimizer": OPTIMIZERS["SGD"]} | (COMPILED | IN_EAGER)[name]
    step = assert_as_in_eager(partial(train, **case))
    assert counts(step)[2] == (0 if name in COMPILED else CALLS)


@pytest.mark.parametrize("name", ["SGD", "SparseAdam"])
def test_a_step_that_goes_on_in_eager_has_the_same_update(name):
    def script(wrap):
        table = nn.Embedding(ROWS, WIDTH, padding_idx=3, sparse=True)
        optimizer = OPTIMIZERS[name](table.parameters())

        def step(ids):
            twice(table, ids).backward()
            optimizer.step()
            return table.weight.grad.coalesce()

        return list(map(wrap(step), torch.randint(12, (3, 4, 5)))), table.state_dict()

    assert_as_in_eager(script)


@pytest.mark.parametrize("whole", [True, False])
def test_an_optimizer_outside_the_step_gets_sparse_sums(whole):
    def script(wrap):
        table = nn.Embedding(ROWS, WIDTH, padding_idx=3, sparse=True)
        optimizer, module = optim.SparseAdam(table.parameters(), 0.1), table if whole else wrap(table)
        step = lambda ids: twice(module, ids).backward()  # noqa: E731
        step = wrap(step) if whole else step
        for batches in torch.randint(12, (3, 2, 4, 5)):
            optimizer.zero_grad()
            for ids in batches:
                step(ids)
            optimizer.step()
        return table.state_dict()

    assert_as_in_eager(script)


@pytest.mark.parametrize(
    ("optimizer", "sparse", "message"),
    [(optim.Adam, True, "does not support sparse"), (optim.SparseAdam, False, "does not support dense")],
)
def test_the_wrong_optimizer_fails_as_in_eager(optimizer, sparse, message):
    with pytest.raises(RuntimeError, match=message):
        train(gradplan.jit, optimizer, sparse=sparse)


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_step_holds_nothing_of_the_tables_size(name):
    class Model(nn.Embedding):
        def forward(self, ids):
            return twice(super().forward, ids)

    model, ids = Model(ROWS, WIDTH, sparse=True), torch.randint(12, (4, 5))
    step = gradplan.compile(model, (ids,), optimizer=OPTIMIZERS[name](model.parameters()))
    assert step.report["arena_bytes"] < model.weight.nbytes / 16
    before = model.weight.detach().clone()
    with pytest.raises(gradplan.DataError):
        step(ids.index_fill(0, torch.tensor(3), ROWS))
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("failing_call", [0, 2])
def test_a_failed_call_does_not_count_as_a_step_of_sparse_adam(failing_call):
    table = nn.Embedding(10, 3, sparse=True)
    twin = copy.deepcopy(table)

    def step_of(module):
        optimizer = torch.optim.SparseAdam(module.parameters(), 0.1)

        def step(rows):
            optimizer.zero_grad()
            module(rows).square().sum().backward()
            optimizer.step()

        return step

    compiled, eager = gradplan.jit(step_of(table)), step_of(twin)
    for call in range(4):
        if call == failing_call:
            with pytest.raises(gradplan.DataError):
                compiled(torch.tensor([1, 10]))
        compiled(torch.tensor([1, call]))
        eager(torch.tensor([1, call]))
    torch.testing.assert_close(table.weight, twin.weight)
