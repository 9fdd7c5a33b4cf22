"""`jit` on two ranks of a gloo group, against the same script in eager."""

import contextlib
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

import gradplan
import script_loops
from following import assert_close
from rank_scripts import (
    BUDGET,
    STEPS,
    Jit,
    Net,
    batch,
    follow_eager,
    mean_over_ranks,
    on_two_ranks,
    take_layers_in,
    unknown_operator,
    update,
    wrapped,
)
from ranks import IS_THOROUGH, GatherWithGradient, on_ranks

# Scripts that run as plans


def each_rank_has_its_own_sizes(rank):
    jit = Jit()

    def script(wrap):
        model, optimizer = wrapped(nn.BatchNorm1d)
        step = wrap(lambda x, label: update(optimizer, F.cross_entropy(model(x), label)))
        for number in range(9):
            step(*batch(number, rows=3 + (5 + 6 * rank) * number % 13))
        return list(model.parameters())

    assert_close(script(jit), script(lambda step: step))
    assert jit.eager_calls == 0
    assert any(
        each.why.startswith("sizes up to") and each.calls > 1 for each in gradplan.explain(*jit.steps).plans
    )


def test_ranks_may_have_different_sizes_in_one_step():
    on_two_ranks(each_rank_has_its_own_sizes)


def first_rank_reads(what, rank, **options):
    """Some of these values need the other rank, which does not read them."""

    def script(wrap):
        (model, optimizer), seen = wrapped(nn.BatchNorm1d), []

        @wrap
        def step(x, label, is_logged):
            loss = F.cross_entropy(model(x), label)
            optimizer.zero_grad()
            loss.backward()
            shown = nn.utils.clip_grad_norm_(model.parameters(), 0.5) if what == "norm" else loss.detach()
            optimizer.step()
            if what == "total":
                dist.all_reduce(shown)
            if rank == 0 and is_logged:
                seen.append(torch.tensor(float(f"{shown:.17f}"), dtype=torch.float64))

        for number in range(STEPS):
            step(*batch(number), number != 2)
        return seen, model.state_dict()

    follow_eager(script, memory_budget=BUDGET, **options)


def all_branch_on_a_total(rank):
    def script(wrap):
        (model, optimizer), taken = wrapped(), []

        @wrap
        def step(x, label):
            loss = F.cross_entropy(model(x), label)
            votes = (x[0, 0] > 0).double()
            dist.all_reduce(votes, dist.ReduceOp.MIN)
            taken.append(bool(votes > 0))
            update(optimizer, loss if taken[-1] else loss.square())

        for number in range(2 * STEPS):
            step(*batch(number))
        assert len(set(taken)) == 2
        return torch.tensor(taken), model.state_dict()

    follow_eager(script, memory_budget=BUDGET)


def accumulate_across_calls(rank):
    def script(wrap):
        model, optimizer = wrapped()

        @wrap
        def micro_step(x, label, is_last):
            with contextlib.nullcontext() if is_last else model.no_sync():
                F.cross_entropy(model(x), label).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

        for number in range(7):
            micro_step(*batch(number), number % 3 == 2)
        return model.state_dict(), [each.grad for each in model.parameters()]

    follow_eager(script, memory_budget=BUDGET)


def read_between_micro_batches(readers, syncs, rank):
    def script(wrap):
        (model, optimizer), seen = wrapped(), []

        @wrap
        def step(batches):
            optimizer.zero_grad()
            for number, (x, label) in enumerate(batches):
                with contextlib.nullcontext() if syncs or number == 2 else model.no_sync():
                    loss = F.cross_entropy(model(x), label)
                    loss.backward()
                if rank in readers:
                    seen.append(loss.item())
            optimizer.step()

        for number in range(STEPS):
            step([batch(3 * number + each) for each in range(3)])
        return torch.tensor(seen, dtype=torch.float64), model.state_dict()

    follow_eager(script, memory_budget=BUDGET)


def one_rank_changes(rank, **options):
    """First a number, and then the size of its batch."""

    def script(wrap):
        model, optimizer = wrapped(nn.BatchNorm1d)

        @wrap
        def step(x, label, weight):
            loss = weight * F.cross_entropy(model(x), label)
            update(optimizer, loss)
            return loss.detach()

        cases = [(6, 1.0), (6, 1.0), (6, 1.0 + rank), (6 - 3 * rank, 1.0), (6, 1.0), (6 - 3 * rank, 1.0)]
        losses = [step(*batch(number, rows=rows), weight) for number, (rows, weight) in enumerate(cases)]
        return losses, model.state_dict()

    follow_eager(script, memory_budget=BUDGET, **options)


def flip_a_coin(rank):
    def script(wrap):
        (model, optimizer), coin = wrapped(), random.Random(rank + 1)

        @wrap
        def step(x, label):
            logits = model(x.flip(1) if coin.random() < 0.5 else x)
            update(optimizer, F.cross_entropy(logits.sin() if coin.random() < 0.5 else logits, label))

        for number in range(2 * STEPS):
            step(*batch(number))
        return model.state_dict()

    follow_eager(script, memory_budget=BUDGET)


def use_the_model_inside_and_outside(rank):
    def script(wrap):
        model, optimizer = wrapped(nn.BatchNorm1d)

        def train(x, label):
            update(optimizer, F.cross_entropy(model.train()(x), label))

        @torch.no_grad()
        def evaluate(x, label):
            return F.cross_entropy(model.eval()(x), label)

        compiled_train, compiled_evaluate, seen = wrap(train), wrap(evaluate), []
        calls = [compiled_train, evaluate, train, compiled_evaluate, compiled_evaluate, compiled_train]
        for number, call in enumerate([*calls, compiled_evaluate, train, train, compiled_train]):
            seen.append(call(*batch(number)))
        return [each for each in seen if each is not None], model.state_dict()

    follow_eager(script, memory_budget=BUDGET)


def differentiate_outside(is_eager_on, rank):
    def script(wrap):
        model, optimizer = wrapped()
        forward = wrap(lambda x: model(unknown_operator(x) if rank in is_eager_on else x))
        for number in range(STEPS):
            x, label = batch(number)
            update(optimizer, F.cross_entropy(forward(x), label))
        return model.state_dict()

    follow_eager(script, STEPS * (rank in is_eager_on))


def pause_for_an_operator(ranks, rank):
    def script(wrap):
        model, optimizer = wrapped()

        @wrap
        def step(x, label):
            logits = model(x)
            spread = torch.linalg.svdvals(logits).sum() if rank in ranks else 0
            update(optimizer, F.cross_entropy(logits, label) + spread)

        for number in range(STEPS):
            step(*batch(number))
        return model.state_dict()

    follow_eager(script)


def wrap_a_compiled_module(rank):
    def script(wrap):
        model = DistributedDataParallel(wrap(Net(nn.BatchNorm1d)))
        optimizer = SGD(model.parameters(), 0.1)
        for number in range(STEPS):
            x, label = batch(number)
            update(optimizer, F.cross_entropy(model(x), label))
        return model.state_dict()

    follow_eager(script)


def draw_alike(rank):
    """Scripts seed the ranks alike to make them take the same branches."""
    model, optimizer = wrapped()

    @gradplan.jit
    def step(x, label):
        update(optimizer, F.cross_entropy(model(x), label))
        return torch.rand((), dtype=torch.float64)

    drawn = step(*batch(0))
    assert drawn == mean_over_ranks(drawn)


def test_scripts_run_as_plans():
    on_two_ranks(
        *(partial(first_rank_reads, what) for what in ("loss", "total", "norm")),
        all_branch_on_a_total,
        accumulate_across_calls,
        *(
            partial(read_between_micro_batches, who, syncs)
            for who in ((0, 1), (0,))
            for syncs in (False, True)
        ),
        one_rank_changes,
        flip_a_coin,
        use_the_model_inside_and_outside,
        partial(differentiate_outside, ()),
        *(partial(pause_for_an_operator, ranks) for ranks in ((0, 1), (1,))),
        wrap_a_compiled_module,
        draw_alike,
    )


@pytest.mark.cuda
def test_ranks_with_different_plans_share_simulated_gpus():
    options = {"target": "cuda"}
    on_two_ranks(
        partial(first_rank_reads, "total", **options), partial(one_rank_changes, **options), simulate=True
    )


# Scripts that go on in eager


def meet_an_unknown_operator(where, ranks, rank):
    def script(wrap):
        (model, optimizer), seen = wrapped(nn.BatchNorm1d), []

        def at(place, x, is_used):
            return unknown_operator(x) if place == where and is_used and rank in ranks else x

        @wrap
        def step(x, label, is_used):
            logits = at("loss", model(at("start", x, is_used)), is_used)
            update(optimizer, F.cross_entropy(logits, label))
            rows = [torch.empty_like(x) for _ in range(2)]
            dist.all_gather(rows, x)
            seen.append(rows[1].sum().item())
            dist.scatter(x := torch.empty_like(x), rows[::-1] if rank == 0 else None)
            return at("end", x, is_used)

        results = [step(*batch(number), number in (0, 2, 3)) for number in range(6)]
        return results, torch.tensor(seen, dtype=torch.float64), model.state_dict()

    follow_eager(script, 3)


def leave_within_the_backward_pass(rank):
    """The rest of that pass has a collective of the code's own."""

    def script(wrap):
        model, optimizer = wrapped()

        @wrap
        def step(x, label):
            logits = GatherWithGradient.apply(model(x)).sin().sum(0)
            logits.register_hook(unknown_operator if rank else torch.clone)
            update(optimizer, F.cross_entropy(logits, label))

        for number in range(STEPS):
            step(*batch(number))
        return model.state_dict()

    follow_eager(script, STEPS)


def make_calls_that_plans_lack(rank):
    def script(wrap):
        model, optimizer = wrapped()

        @wrap
        def step(x, label):
            update(optimizer, F.cross_entropy(model(x), label))
            dist.barrier()
            product, names = x.clone(), [None, None]
            dist.all_reduce(product, dist.ReduceOp.PRODUCT)
            dist.all_gather_object(names, f"rank {rank}")
            assert names == ["rank 0", "rank 1"]
            (dist.recv if rank else dist.send)(x, 1 - rank)
            return product + x

        return [step(*batch(number)) for number in range(STEPS)], model.state_dict()

    follow_eager(script, STEPS)


def use_the_reducer(feature, rank):
    def script(wrap):
        model, optimizer = wrapped()
        if feature == "hook":
            model.register_comm_hook(None, allreduce_hook)
        step = wrap(lambda x, label: update(optimizer, F.cross_entropy(model(x), label)))
        with model.join() if feature == "join" else contextlib.nullcontext():
            for number in range(STEPS - (rank if feature == "join" else 0)):
                step(*batch(number))
        return model.state_dict()

    follow_eager(script, STEPS - (rank if feature == "join" else 0))


def test_ranks_go_on_in_eager_together():
    on_two_ranks(
        *(partial(meet_an_unknown_operator, where, (1,)) for where in ("start", "loss", "end")),
        partial(meet_an_unknown_operator, "loss", (0, 1)),
        partial(take_layers_in, [(0, 1), (1, 0)], False),
        partial(take_layers_in, [(0,), (1,)], True),
        leave_within_the_backward_pass,
        make_calls_that_plans_lack,
        *(partial(use_the_reducer, feature) for feature in ("hook", "join")),
        partial(differentiate_outside, (1,)),
    )


# SyncBatchNorm and replicas=N, which eager lacks on the CPU


def normalize_together(readers, is_eager_on, rank):
    """The reference is one process with both batches, of which the second may be short."""
    twin, model = Net(nn.BatchNorm1d), Net(nn.SyncBatchNorm)
    twin_optimizer, optimizer, seen = SGD(twin.parameters(), 0.1), SGD(model.parameters(), 0.1), []

    @gradplan.jit(replicas=2)
    def step(x, label):
        loss = F.cross_entropy(model(unknown_operator(x) if rank in is_eager_on else x), label)
        update(optimizer, loss)
        seen.append(loss.item() if rank in readers else None)

    for number, rows in enumerate([(6, 6), (6, 6), (6, 2), (6, 6)]):
        (x, y), labels = zip(*(batch(number, each, rows[each]) for each in (0, 1)), strict=True)
        losses = list(map(F.cross_entropy, twin(torch.cat([x, y])).split(rows), labels))
        update(twin_optimizer, sum(losses) / 2)
        step((x, y)[rank], labels[rank])
        assert_close(model.state_dict(), twin.state_dict())
        assert rank not in readers or seen[-1] == pytest.approx(losses[rank].item())
    assert gradplan.explain(step).eager_calls == 4 * bool(is_eager_on), gradplan.explain(step)


def start_from_the_first_rank(how, rank):
    """The first read already sees rank 0's weights, and the result's scalars are means."""
    (twin, twin_optimizer), model, seen = wrapped(), Net(), []
    optimizer = SGD(model.parameters(), 0.1, 0.9)
    with torch.no_grad():
        model.head.weight.mul_(1 + rank)

    def train(x, label):
        loss = F.cross_entropy(model(unknown_operator(x) if how == "eager" and rank else x), label)
        if how != "strict":
            seen.append(loss.item())
        update(optimizer, loss)
        return {"tensor": loss.detach(), "number": loss.item(), "constant": 0.1}

    if how == "strict":
        step = gradplan.compile_function(train, batch(0), modules=model, optimizers=optimizer, replicas=2)
    else:
        step = gradplan.jit(train, replicas=2)
    for number in range(STEPS):
        x, label = batch(number)
        update(twin_optimizer, loss := F.cross_entropy(twin(x), label))
        mean, result = mean_over_ranks(loss), step(x, label)
        assert_close(result["tensor"], mean)
        assert (result["number"], result["constant"]) == (pytest.approx(mean.item()), 0.1)
        assert how == "strict" or seen[-1] == pytest.approx(loss.item())
        assert_close(model.state_dict(), twin.module.state_dict())
    assert gradplan.explain(step).eager_calls == STEPS * (how == "eager")


def use_strict_steps_on_the_first_rank_alone(rank):
    """One evaluates through the wrapper, and the other returns a total as a number."""

    def total(x):
        dist.all_reduce(x := x.sum())
        return None if rank else x.item()

    (model, _), (x, _) = wrapped(nn.BatchNorm1d), batch(0)
    if rank == 0:
        assert_close(gradplan.compile_function(model.eval(), x)(x), model.module(x))
    step = gradplan.compile_function(total, x)
    assert [step(x), step(x)] == [pytest.approx(total(x))] * 2


def compile_only_the_module(rank):
    twin, model = Net(nn.BatchNorm1d), gradplan.jit(Net(nn.SyncBatchNorm), replicas=2)
    twin_optimizer, optimizer = SGD(twin.parameters(), 0.1), SGD(model.parameters(), 0.1)
    for number in range(STEPS):
        x, label = map(torch.cat, zip(batch(number, 0), batch(number, 1), strict=True))
        update(twin_optimizer, F.cross_entropy(twin(x), label))
        x, label = batch(number)
        update(optimizer, F.cross_entropy(model(x), label))
    assert_close(model.state_dict(), twin.state_dict())


def shard_while_the_first_rank_reads(rank):
    def script(wrap, wrapper):
        torch.manual_seed(0)
        model, seen = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4)).double(), []
        optimizer, forward = torch.optim.Adam(model.parameters()), wrapper(model)

        @wrap
        def step(x, label):
            update(optimizer, loss := F.cross_entropy(forward(x), label))
            seen.extend([loss.item()] if rank == 0 else [])

        for number in range(STEPS):
            step(*batch(number, rows=6 - rank))
        return torch.tensor(seen, dtype=torch.float64), model.state_dict()

    sharded = script(Jit(replicas=2, shard_optimizer=True), lambda model: model)
    assert_close(sharded, script(lambda step: step, DistributedDataParallel))


def shard_complex_parameters(rank):
    def script(wrap, wrapper):
        torch.manual_seed(0)
        model = nn.Linear(4, 301, dtype=torch.complex128)
        optimizer, forward = torch.optim.Adam(model.parameters()), wrapper(model)
        step = wrap(
            lambda x, label: update(optimizer, F.cross_entropy(forward(torch.fft.fft(x)).abs(), label))
        )
        for number in range(STEPS):
            step(*batch(number))
        getattr(step, "gather_optimizer_state", lambda: None)()  # eager's is whole
        return model.state_dict(), optimizer.state_dict()["state"]

    sharded = script(partial(gradplan.jit, replicas=2, shard_optimizer=True), lambda model: model)
    assert_close(sharded, script(lambda step: step, DistributedDataParallel))


def test_complex_parameters():
    on_two_ranks(shard_complex_parameters)


def test_sync_batch_norm_and_the_option_replicas():
    on_two_ranks(
        *(partial(normalize_together, *case) for case in [((0, 1), ()), ((0,), ()), ((0,), (1,))]),
        *(partial(start_from_the_first_rank, how) for how in ("plans", "eager", "strict")),
        use_strict_steps_on_the_first_rank_alone,
        compile_only_the_module,
        shard_while_the_first_rank_reads,
    )


# Anything at once


def go_astray(rank, seed, may_leave):
    """In each call, each rank chooses what to read, its batch size, and where to leave for eager."""
    places = ["input", "loss", "total", "norm", "weight"]

    def script(wrap):
        (model, optimizer), seen, choices = wrapped(nn.BatchNorm1d), [], random.Random(10 * seed + rank)

        @wrap
        def step(x, label, reads, leaves):
            def at(place, value):
                if place in reads:
                    seen.append(value.sum().item())
                if place == leaves:
                    unknown_operator(x)
                return value

            loss = at("loss", F.cross_entropy(model(at("input", x.sin())), label))
            dist.all_reduce(total := loss.detach().clone())
            optimizer.zero_grad()
            (loss / at("total", total)).backward()
            at("norm", nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            at("weight", model.module.head.weight)

        habits = [(6, ()), *((choices.choice([4, 6]), choices.sample(places, n)) for n in (1, 2))]
        for number in range(12):
            rows, reads = choices.choice(habits)
            leaves = choices.choice(places) if may_leave and choices.random() < 0.15 else None
            step(*batch(number, rows=rows), reads, leaves)
        return torch.tensor(seen, dtype=torch.float64), model.state_dict()

    jit = Jit() if may_leave else Jit(memory_budget=BUDGET)
    assert_close(script(jit), script(lambda step: step))
    return jit.eager_calls


def go_astray_often(rank, seeds):
    return [go_astray(rank, seed, may_leave=seed % 2) for seed in seeds]


def test_three_ranks_that_each_go_their_own_way_follow_eager():
    first, *others = on_ranks(3, go_astray_often, range(20 if IS_THOROUGH else 2))
    assert others == [first, first]
    assert 0 < first[1] < 12


# Whole loops


def run_loop(name, rank):
    """Each rank has data of its own. The reference averages its gradients after each backward pass."""
    steps = []

    def on_own_data(step):
        return lambda *args: step(*(x.flip(-1) if rank and torch.is_tensor(x) else x for x in args))

    def jit(step, example, **named):
        steps.append(gradplan.jit(step, replicas=2, memory_budget=BUDGET))
        return on_own_data(steps[-1])

    def eager(step, example, modules, optimizers):
        parameters, backward = [x for module in modules for x in module.parameters()], torch.Tensor.backward

        def averaging_backward(loss):
            backward(loss)
            for each in (each.grad for each in parameters if each.grad is not None):
                dist.all_reduce(each.div_(2))

        def averaging_step(*args):
            with mock.patch.object(torch.Tensor, "backward", averaging_backward):
                result = step(*args)
            return mean_over_ranks(result).item() if isinstance(result, float) else result

        return on_own_data(averaging_step)

    got, expected = (script_loops.LOOPS[name](wrap) for wrap in (jit, eager))
    if rank and name == "classifier_meters":  # its running statistics are rank 0's at each step
        del got["state"], expected["state"]
    for key in expected:
        torch.testing.assert_close(*(torch.as_tensor(x[key]) for x in (got, expected)), rtol=1e-3, atol=1e-4)
    report = gradplan.explain(steps[0])
    assert report.compiled_calls == report.calls > 0


def test_loops_run_as_whole_plans_on_two_ranks():
    on_two_ranks(*(partial(run_loop, name) for name in ("classifier_meters", "monotonic_integral")))
