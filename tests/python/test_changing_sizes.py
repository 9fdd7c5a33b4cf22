"""Steps whose sizes keep changing, against eager."""

import gc
import random
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradplan
from gradplan._execution.executable import Executable
from gradplan._replay.tree import Node
from simulated_gpu import simulator  # noqa: F401
from sized_steps import STEPS

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

CALLS = 16


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    plain = Executable.padded_copy

    def padded_copy(self, tensor, port):
        padded = plain(self, tensor, port)
        padded.fill_(float("nan") if padded.is_floating_point() else 1 if padded.dtype == torch.bool else 100)
        return plain(self, tensor, port)

    monkeypatch.setattr(Executable, "padded_copy", padded_copy)


def train(name, wrap, calls=CALLS):
    torch.manual_seed(0)
    sizes = random.Random(1)
    net, loss, draw = STEPS[name](lambda: sizes.randint(6, 38))
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)

    def step(*batch):
        optimizer.zero_grad()
        value, other = loss(*batch)
        value.backward()
        optimizer.step()
        return value.detach(), other.detach()

    step = wrap(step, net)
    return [step(*draw()) for _ in range(calls)], net.state_dict()


def padded_calls(step):
    return sum(each.calls for each in gradplan.explain(step).plans if each.why.startswith("sizes up to"))


def assert_trains_as_eager(name, wrap, calls=CALLS):
    wrapped = []

    def keep(step, net):
        wrapped.append(wrap(step, net))
        return wrapped[0] if wrapped[0] is not net else step

    torch.testing.assert_close(
        train(name, keep, calls), train(name, lambda step, _: step, calls), atol=2e-5, rtol=2e-4
    )
    return wrapped[0]


@pytest.mark.parametrize("name", STEPS)
def test_a_few_plans_serve_every_size(name):
    step = assert_trains_as_eager(name, lambda step, _: gradplan.jit(step))
    assert padded_calls(step) >= CALLS - 6, (gradplan.explain(step), step._paths.families.obstacle)
    assert len(gradplan.explain(step).plans) <= 4


@pytest.mark.parametrize("name", ["language_model", "masked_points"])
def test_with_a_budget_no_call_runs_in_eager(name):
    step = assert_trains_as_eager(name, lambda step, _: gradplan.jit(step, memory_budget="64MiB"))
    assert gradplan.explain(step).eager_calls == 0
    assert padded_calls(step) >= CALLS - 4


@pytest.mark.parametrize("name", ["language_model", "graph", "masked_points"])
def test_on_the_simulated_gpu(name, simulator):
    step = assert_trains_as_eager(name, lambda step, _: gradplan.jit(step, target="cuda"), calls=7)
    assert padded_calls(step) >= 3


@pytest.mark.parametrize("name", ["language_model", "two_lengths", "audio"])
def test_a_module_in_an_eager_loop(name):
    module = assert_trains_as_eager(name, lambda _, net: gradplan.jit(net))
    assert padded_calls(module) >= CALLS - 6, gradplan.explain(module)
    assert all(each.outcome.second_half for each in module.forward._paths.plans)


def summing_step(**options):
    weight = nn.Parameter(torch.ones(4))

    @gradplan.jit(**options)
    def step(x, labels):
        loss = F.cross_entropy(x * weight, labels)
        weight.grad = None
        loss.backward()
        return loss.detach()

    return step, lambda n: (torch.randn(n, 4), torch.randint(4, (n,)))


def warm(step, draw, sizes=(9, 12, 15, 10)):
    for size in sizes:
        step(*draw(size))
    assert padded_calls(step) > 0


def test_a_new_size_costs_no_recording():
    step, draw = summing_step()
    warm(step, draw)
    before = gradplan.explain(step)
    for size in (2, 3, 7, 14, 16):
        x, labels = draw(size)
        torch.testing.assert_close(step(x, labels), F.cross_entropy(x, labels))
    after = gradplan.explain(step)
    assert (after.compile_seconds, after.eager_calls) == (before.compile_seconds, before.eager_calls)


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_sizes_outside_the_range_are_right_too(size):
    step, draw = summing_step()
    warm(step, draw)
    for each in (size, size, 11, size):
        x, labels = draw(each)
        torch.testing.assert_close(step(x, labels), F.cross_entropy(x, labels), equal_nan=True)


def test_an_epochs_short_last_batch_leaves_the_others_unpadded():
    step, draw = summing_step()
    for size in [16, 16, 16, 5] * 4:
        step(*draw(size))
    assert padded_calls(step) == 0


def test_a_size_that_stays_gets_a_plan_of_its_own():
    step, draw = summing_step()
    warm(step, draw)
    for _ in range(60):
        step(*draw(13))
    report = gradplan.explain(step)
    assert padded_calls(step) < 40
    assert report.plans[-1].calls > 20 and not report.plans[-1].why.startswith("sizes up to")


def test_a_bad_label_is_named_at_its_own_place():
    step, draw = summing_step()
    warm(step, draw)
    x, labels = draw(7)
    labels[5] = 4
    with pytest.raises(gradplan.DataError, match=r"4 at index \[?5"):
        step(x, labels)


def test_an_index_past_the_true_length_is_refused():
    step = gradplan.jit(lambda x, index: x[index].sum(0))
    for size in (9, 12, 15, 10):
        step(torch.randn(size, 2), torch.tensor([0, -1]))
    x = torch.randn(11, 2)
    torch.testing.assert_close(step(x, torch.tensor([10, -2])), x[9:].sum(0))
    assert padded_calls(step) >= 2
    with pytest.raises(gradplan.DataError, match="11"):
        step(x, torch.tensor([0, 11]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:20].sum(0),
        lambda x: x[len(x) // 3 :].mean(0),
        lambda x: F.pad(x, (0, 0, 0, -len(x) % 8)).view(-1, 8, 2).sum(0),
        lambda x: F.pad(x, (0, 0, 64 - len(x), 0), value=2.0),
        lambda x: x[::5].squeeze(),
        lambda x: x.sum() if len(x) < 25 else x.mean(),
        lambda x: x.cumprod(0),
        lambda x: torch.fft.rfft(x, dim=0).abs(),
        lambda x: F.interpolate(x.T[None], 7, mode="linear"),
        lambda x: torch.stack([each.sum() for each in x.split(8)]),
        lambda x: x * torch.linspace(0, 1, len(x))[:, None],
        lambda x: x.median(0).values + x.repeat(2, 1)[len(x) - 1],
        lambda x: (x @ x.T).tril().trace() + torch.eye(len(x)).mean(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*keeps taking new paths")
def test_what_changes_its_form_with_the_size_stays_right(function):
    step, sizes = gradplan.jit(function), random.Random(0)
    for size in [9, 12, 15, 10, *(sizes.randint(1, 60) for _ in range(30))]:
        x = torch.rand(size, 2) + 0.5
        torch.testing.assert_close(step(x), function(x), atol=1e-4, rtol=1e-4)


def test_dropout_draws_the_same_bits_with_padding_as_without():
    def results(sizes):
        step = gradplan.jit(lambda x: F.dropout(x, 0.5), memory_budget="1MiB")
        for size in sizes:
            torch.manual_seed(0)
            last = step(torch.ones(3, size))
        return last, padded_calls(step)

    (padded, count), (exact, _) = results([9, 12, 15, 10]), results([10])
    assert count > 0
    assert torch.equal(padded, exact)


def test_the_budget_holds_for_each_bucket():
    net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    budget = 1_700_000  # too little for 2,560 rows
    step = gradplan.jit(lambda x: net(x).detach(), memory_budget=budget)
    with torch.no_grad():
        for size in (1500, 1700, 1600, 2050, 1900):
            x = torch.randn(size, 64)
            torch.testing.assert_close(step(x), net(x))
    assert padded_calls(step) >= 3
    assert gradplan.explain(step).peak_bytes <= budget
    with torch.no_grad(), pytest.raises(gradplan.BudgetError, match="^" + re.escape(__file__)):
        step(torch.randn(4000, 64))


def test_old_plans_give_way_to_new_ones():
    step = gradplan.jit(lambda x, count: sum(x * i for i in range(count)), memory_budget="1MiB", max_plans=3)
    for count in [*range(1, 8)] * 2:
        torch.testing.assert_close(step(torch.ones(2), count), torch.full((2,), count * (count - 1) / 2))
    assert len(gradplan.explain(step).plans) == 3


def test_200_lengths_through_a_llama_make_few_plans_and_keep_no_nodes():
    settings = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=32
    )
    model, lengths = transformers.LlamaForCausalLM(settings), random.Random(0).sample(range(8, 208), 200)

    def loss_of(ids):
        loss = model(input_ids=ids, labels=ids).loss
        return loss.detach(), torch.autograd.grad(loss, model.model.embed_tokens.weight)

    def count_nodes():
        gc.collect()
        return sum(type(each) is Node for each in gc.get_objects())

    step, counts = gradplan.jit(loss_of), []
    for number, length in enumerate(lengths):
        ids = torch.randint(32, (2, length))
        torch.testing.assert_close(step(ids), loss_of(ids))
        counts += [count_nodes()] if number in (100, 199) else []
    assert len(gradplan.explain(step).plans) <= 4
    assert counts[0] == counts[1]
