"""When one of two ranks under `jit` fails, both do, and can go on."""

import contextlib
import copy
import signal
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD

import gradplan
from following import assert_close
from rank_scripts import (
    BUDGET,
    STEPS,
    Jit,
    Net,
    batch,
    follow_eager,
    on_two_ranks,
    take_layers_in,
    unknown_operator,
    update,
    wrapped,
)


def fail_on_one_rank(where, own_error, others_error, rank, is_eager=False, **options):
    """The call changes no parameter on either rank, and the next one goes on as if it had not been."""

    def script(wrap, failing):
        model, optimizer = wrapped()

        def at(place, fails):
            if place == where and fails:
                raise KeyError("no such key")

        @wrap
        def step(x, label, fails):
            at("start", fails)
            loss = F.cross_entropy(model(unknown_operator(x) if is_eager else x), label)
            at("loss", fails)
            if where == "read":
                loss.item()
            optimizer.zero_grad()
            loss.backward()
            at("gradients", fails)
            optimizer.step()

        for number in range(STEPS):
            step(*batch(number), False)
            if number in failing:
                before, (x, label) = copy.deepcopy(model.state_dict()), batch(9, rows=6 - rank)
                label[2] = 7 if rank and where in ("read", "label") else label[2]
                kind, message = own_error if rank else others_error
                with pytest.raises(kind, match=message):
                    step(x, label, bool(rank))
                assert_close(model.state_dict(), before, tolerance=0)
        return model.state_dict()

    assert_close(script(Jit(**options), (0, 2)), script(lambda step: step, ()))


def raise_after_the_update(ranks, rank, **options):
    """Eager would get this far, so what came before the exception happens."""

    def script(wrap):
        model, optimizer = wrapped()

        @wrap
        def step(x, label, fails):
            update(optimizer, F.cross_entropy(model(x), label))
            if fails:
                raise KeyError

        for number in range(STEPS):
            fails = rank in ranks and number % 2 == 0
            with pytest.raises(KeyError) if fails else contextlib.nullcontext():
                step(*batch(number), fails)
        return model.state_dict()

    follow_eager(script, 0 if options else STEPS // 2, **options)


def skip_the_backward_pass_on_one_rank(rank):
    model, optimizer = wrapped(nn.BatchNorm1d)

    @gradplan.jit
    def step(x, label, skips):
        loss = F.cross_entropy(model(x), label)
        if not skips:
            update(optimizer, loss)

    before = copy.deepcopy(model.state_dict())
    with pytest.raises(gradplan.Error, match="rank 1 has ended the step without an exchange"):
        step(*batch(0), bool(rank))
    assert_close(model.state_dict(), before, tolerance=0)
    step(*batch(0), False)


def press_ctrl_c_during_a_vote(rank):
    """The call ends on both ranks, and only then is interrupted."""

    def script(wrap, interrupts):
        model, optimizer = wrapped()
        step = wrap(lambda x, label: update(optimizer, F.cross_entropy(model(x), label)))
        all_gather = dist.all_gather

        def interrupted(*arguments, **options):
            signal.raise_signal(signal.SIGINT)
            return all_gather(*arguments, **options)

        for number in range(STEPS):
            with contextlib.ExitStack() as stack:
                if interrupts and number == 2:
                    stack.enter_context(pytest.raises(KeyboardInterrupt))
                    stack.enter_context(mock.patch.object(dist, "all_gather", interrupted))
                step(*batch(number))
        return model.state_dict()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert_close(script(gradplan.jit, rank == 1), script(lambda step: step, False))


def fail_with_frozen_steps(rank):
    model, optimizer = wrapped()

    def train(x, label, has_own_call):
        update(optimizer, loss := F.cross_entropy(model(x), label))
        if has_own_call:
            dist.all_reduce(loss.detach(), getattr(dist.ReduceOp, has_own_call))

    step = gradplan.jit(train, frozen=True)
    step(*batch(0, rows=6 - rank), "SUM")
    before, (x, label) = copy.deepcopy(model.state_dict()), batch(1, rows=6 - rank)
    with pytest.raises(gradplan.DataError, match=r"7 at index \[2\] on rank 1"):
        step(x, label.index_fill(0, torch.tensor(2), 7 * rank), "SUM")
    for has_own_call in (None, ("SUM", "MAX")[rank]):
        with pytest.raises(gradplan.Error, match="rank 1 is about to run another plan than rank 0"):
            step(x, label, has_own_call)
    assert_close(model.state_dict(), before, tolerance=0)


def leave_a_layer_out_on_one_rank(rank):
    """The second time, both ranks take one path and so one plan, but with different parameters."""
    model = Net()
    optimizer = SGD(model.parameters(), 0.1)
    step = gradplan.jit(lambda x, order: update(optimizer, model(x, order).sum()), replicas=2)
    for order in ((0, 1)[: 2 - rank], (1 - rank,)):
        step(batch(0)[0], (0,))
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(gradplan.Error, match=r"has no gradient for '.*middle\.\d\.bias'"):
            step(batch(0)[0], order)
        assert_close(model.state_dict(), before, tolerance=0)


def differ_within_a_budget(rank):
    with pytest.raises(gradplan.CaptureError, match="rank 1 is about to run another plan than rank 0"):
        take_layers_in([(0, 1), (1, 0)], False, rank, memory_budget=BUDGET)
    with pytest.raises(gradplan.Error, match="a tensor's apply_"):
        meet_an_unknown_operator_within_a_budget(rank)


def meet_an_unknown_operator_within_a_budget(rank):
    model, optimizer = wrapped()
    finish = unknown_operator if rank else torch.clone
    gradplan.jit(lambda x, _: update(optimizer, finish(model(x)).sum()), memory_budget=BUDGET)(*batch(0))


def test_ranks_fail_together():
    raised = (KeyError, "no such key"), (gradplan.Error, "rank 1 has raised KeyError: 'no such key'")
    bad_label = gradplan.DataError, r"test_jit_replica_failures.py:\d+: .*7 at index \[2\]"
    reported = gradplan.DataError, bad_label[1] + ".* on rank 1"
    on_two_ranks(
        *(partial(fail_on_one_rank, where, *raised) for where in ("start", "loss", "gradients")),
        partial(fail_on_one_rank, "loss", *raised, memory_budget=BUDGET),
        partial(fail_on_one_rank, "loss", *raised, is_eager=True),
        partial(fail_on_one_rank, "label", reported, reported),
        partial(fail_on_one_rank, "read", bad_label, reported),
        partial(
            fail_on_one_rank, "label", (IndexError, "7"), (gradplan.Error, "rank 1 has raised"), is_eager=True
        ),
        *(partial(raise_after_the_update, ranks) for ranks in ((1,), (0, 1))),
        partial(raise_after_the_update, (1,), memory_budget=BUDGET),
        skip_the_backward_pass_on_one_rank,
        leave_a_layer_out_on_one_rank,
        press_ctrl_c_during_a_vote,
        fail_with_frozen_steps,
        differ_within_a_budget,
    )
