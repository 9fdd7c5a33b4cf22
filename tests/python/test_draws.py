"""Eager code under PlanDraws draws what a plan draws from the same seeds."""

import subprocess
import sys

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F

import gradplan
from gradplan import _cache
from gradplan._capture.base.seeds import draw_seed
from gradplan._capture.eager.draws import PlanDraws, _drawing_plan
from gradplan._replay import matcher
from simulated_gpu import Generator

CPU = torch.device("cpu")
SEEDS = [0x0123456789ABCDEF * (i + 1) % 2**63 for i in range(40)]


def compiled_with_seeds(function, *args):
    """The results of a call whose draws take SEEDS in order, and how many they take."""
    step, seeds = gradplan.compile_function(function, args), list(SEEDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matcher, "draw_seed", lambda generator, device: seeds.pop(0))
        return step(*args), len(SEEDS) - len(seeds)


def eager_with_seeds(function, *args):
    seeds, state = list(SEEDS), torch.get_rng_state()
    with PlanDraws(lambda generator, device: seeds.pop(0)):
        results = function(*args)
    assert torch.equal(torch.get_rng_state(), state)
    return results, len(SEEDS) - len(seeds)


def assert_same_draws(function, *args, **tolerances):
    expected, count = compiled_with_seeds(function, *args)
    results, eager_count = eager_with_seeds(function, *args)
    assert eager_count == count
    torch.testing.assert_close(results, expected, **tolerances)


def example(dtype=torch.float32):
    return torch.randn(4, 6, 5, 8, generator=torch.Generator().manual_seed(0)).to(dtype)


def drawn_in_place(x):
    y = x.clone().transpose(0, 2)
    draws = [
        lambda: y.uniform_(-2, 3),
        lambda: y.normal_(1, 2),
        lambda: y.log_normal_(0.5, 0.25),
        lambda: y.exponential_(3),
        lambda: y.cauchy_(1, 0.5),
        lambda: y.geometric_(0.2),
        lambda: y.bernoulli_(0.3),
        lambda: y.bernoulli_(x.sigmoid().transpose(0, 2)),
        lambda: y.random_(7),
        lambda: y.random_(-5, 7),
        lambda: y[1, ::2].normal_(),
    ]
    return [draw().clone() for draw in draws]


def drawn_anew(x):
    strided, positive = x.permute(2, 0, 3, 1), x.abs()
    return [
        torch.rand(3, 700, dtype=x.dtype),
        torch.randn((), dtype=x.dtype),
        torch.rand_like(strided),
        torch.randn_like(strided),
        torch.randint_like(strided, -3, 9),
        torch.randint(2**40, (50,)),
        torch.randperm(37),
        torch.bernoulli(strided.sigmoid()),
        torch.bernoulli(x, 0.7),
        torch.normal(strided, 2.0),
        torch.normal(1.0, positive),
        torch.normal(x[0], positive),
        torch.normal(1.0, 2.0, (9,), dtype=x.dtype),
        torch.multinomial(positive[0, 0].T, 3),
        torch.multinomial(positive[0, 0], 20, replacement=True),
        torch.rand(5, out=x.new_empty(5)),
        torch.randn(5, out=x.new_empty(5)),
        torch.randint(9, (5,), out=x.new_empty(5)),
        torch.bernoulli(x.sigmoid(), out=torch.empty_like(x)),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("function", [drawn_in_place, drawn_anew])
def test_primitive_draws_are_equal(function, dtype):
    assert_same_draws(function, example(dtype))


def test_uniform_and_normal_draws_have_the_same_bits():
    assert_same_draws(lambda: (torch.rand(5000), torch.randn(5000)), rtol=0, atol=0)


def layers():
    torch.manual_seed(0)
    attention = nn.MultiheadAttention(8, 2, dropout=0.3, batch_first=True)
    encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2)
    lstm = nn.LSTM(8, 6, 3, dropout=0.4, batch_first=True, bidirectional=True)
    gru, rnn = nn.GRU(8, 6, 2, dropout=0.4), nn.RNN(8, 6, 3, dropout=0.4)
    attend = F.scaled_dot_product_attention
    return {
        "dropout": lambda x: F.dropout(x, 0.3),
        "dropout_strided": lambda x: F.dropout(x.permute(2, 0, 3, 1)[::2], 0.3),
        "dropout_in_place": lambda x: F.dropout(x.clone().mT, 0.3, inplace=True),
        "dropout_certain": lambda x: F.dropout(x, 0) + F.dropout(x, 1) + F.dropout(x, 0.5, training=False),
        "native_dropout": lambda x: torch.native_dropout(x.mT, 0.3, True)[0],
        "native_dropout_certain": lambda x: torch.native_dropout(x, 0.0, True)[0],
        "dropout1d": lambda x: F.dropout1d(x[0], 0.4) + F.dropout1d(x[1, 0], 0.4),
        "dropout2d": lambda x: F.dropout2d(x.contiguous(memory_format=torch.channels_last), 0.4),
        "dropout3d": lambda x: F.dropout3d(x, 0.4),
        "alpha_dropout": lambda x: F.alpha_dropout(x.mT, 0.3, training=True),
        "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.3, training=True),
        "rrelu": lambda x: F.rrelu(x.mT, training=True) + F.rrelu(x.mT),
        "rrelu_in_place": lambda x: F.rrelu(x.clone(), 0.1, 0.9, training=True, inplace=True),
        "gumbel_softmax": lambda x: F.gumbel_softmax(x.mT, 0.7) + F.gumbel_softmax(x.mT, hard=True),
        "fractional_max_pool": lambda x: F.fractional_max_pool2d(x, 2, output_size=3),
        "attention": lambda x: attend(x, x.cos(), x.sin(), dropout_p=0.3, is_causal=True) + attend(x, x, x),
        "attention_grouped": lambda x: attend(x, x[:, :2], x[:, 2:4], dropout_p=0.3, enable_gqa=True),
        "attention_shared_weights": lambda x: attend(x[:1], x[1:2], x, dropout_p=0.3),
        "multihead_weights": lambda x: attention(x[0], x[1], x[2])[0],
        "multihead": lambda x: attention(x[0], x[1], x[2], need_weights=False)[0],
        "encoder": lambda x: encoder(x[0]),
        "lstm": lambda x: lstm(x[0])[0],
        "lstm_unbatched": lambda x: lstm(x[0, 0])[0],
        "gru_and_rnn": lambda x: gru(x[0])[0] + rnn(x[1])[0],
    }


def with_gradient(function):
    def both(x):
        x = x.clone().requires_grad_()
        y = function(x)
        return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]

    return both


@pytest.mark.parametrize("name", layers())
def test_layers_and_their_gradients_are_equal(name):
    assert_same_draws(with_gradient(layers()[name]), example(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["dropout", "rrelu", "attention", "lstm"])
def test_inference_mode_draws_the_same(name):
    function = layers()[name]
    expected = eager_with_seeds(function, example())
    with torch.inference_mode():
        torch.testing.assert_close(eager_with_seeds(function, example()), expected)


DISTRIBUTIONS = {
    "Bernoulli": lambda x: distributions.Bernoulli(logits=x),
    "Categorical": lambda x: distributions.Categorical(logits=x),
    "Cauchy": lambda x: distributions.Cauchy(x, x.exp()),
    "ContinuousBernoulli": lambda x: distributions.ContinuousBernoulli(logits=x),
    "Exponential": lambda x: distributions.Exponential(x.exp()),
    "Geometric": lambda x: distributions.Geometric(logits=x),
    "Gumbel": lambda x: distributions.Gumbel(x, x.exp()),
    "HalfNormal": lambda x: distributions.HalfNormal(x.exp()),
    "Laplace": lambda x: distributions.Laplace(x, x.exp()),
    "LogNormal": lambda x: distributions.LogNormal(x, x.sigmoid()),
    "Normal": lambda x: distributions.Normal(x, x.exp()),
    "OneHotCategorical": lambda x: distributions.OneHotCategoricalStraightThrough(logits=x),
    "RelaxedBernoulli": lambda x: distributions.RelaxedBernoulli(x.new_tensor(0.5), logits=x),
    "RelaxedOneHot": lambda x: distributions.RelaxedOneHotCategorical(x.new_tensor(0.5), logits=x),
    "Uniform": lambda x: distributions.Uniform(x, x + x.exp()),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_samples_of_distributions_are_equal(name):
    def sample(x):
        x = x.clone().requires_grad_()
        distribution = DISTRIBUTIONS[name](x.T)
        results = [distribution.sample(), distribution.sample((3,))]
        if distribution.has_rsample:
            y = distribution.rsample((2,))
            results += [y.detach(), *torch.autograd.grad(y.sin().sum(), x)]
        return results

    assert_same_draws(sample, example(torch.float64)[0, 0])


def test_a_rolled_loop_draws_the_same():
    def loop(x):
        for _ in range(20):
            x = F.dropout(x, 0.1).sin() + 0.5
        return x

    assert_same_draws(with_gradient(loop), example())


def test_a_loop_with_an_input_for_each_seed_is_rolled_and_needs_no_state():
    def report_for(trips):
        def node(op, number, dtype, shape, **args):
            return {"op": op, "args": args, "out": [{"v": number, "dtype": dtype, "shape": shape}]}

        nodes = [node("input", i, "i64", [], name=f"seed{i}") for i in range(trips)]
        nodes.append(node("input", trips, "f32", [64], name="x"))
        for i in range(trips):
            args = {"input": {"v": trips + i}, "p": 0.1, "train": True, "seeds": [{"v": i}]}
            nodes.append(node("aten.dropout.default", trips + i + 1, "f32", [64], **args))
        nodes.append({"op": "output", "args": {"name": "y", "value": {"v": 2 * trips}}, "out": []})
        return _cache.plan_for(
            [], [{"name": "loop", "files": [], "nodes": nodes}], {"target": "cpu"}
        ).report()

    rolled, unrolled = report_for(60), report_for(15)
    assert rolled["code_bytes"] < unrolled["code_bytes"]
    assert rolled["state"] == []


def test_fused_kernels_are_avoided_only_where_they_would_drop(monkeypatch):
    seen = set()

    def next_seed(generator, device):
        seen.add((torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.enabled))
        return 1

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for name, fused in [("attention", (False, True)), ("multihead", (False, True)), ("lstm", (True, False))]:
        function, x = layers()[name], example()
        seen.clear()
        with PlanDraws(next_seed):
            function(x)
            assert seen == {fused}
            torch.rand(1)
        assert seen == {fused, (True, True)}


def test_what_no_plan_draws_follows_its_seed():
    def draw():
        rate = torch.full((50,), 3.0)
        gamma = distributions.Gamma(rate, 1.0)
        return [gamma.sample(), gamma.sample(), torch.poisson(rate), rate.to(torch.int16).random_(100)]

    first, count = eager_with_seeds(draw)
    torch.rand(1)
    torch.testing.assert_close(eager_with_seeds(draw), (first, 4), rtol=0, atol=0)
    assert count == 4
    assert not torch.equal(first[0], first[1])


def test_without_a_seed_the_draw_is_pytorchs():
    asked, generator = [], torch.Generator().manual_seed(5)
    with PlanDraws(lambda *place: asked.append(place)):
        drawn = torch.randn(9, generator=generator)
    assert torch.equal(drawn, torch.randn(9, generator=torch.Generator().manual_seed(5)))
    assert [(each.initial_seed(), device) for each, device in asked] == [(5, CPU)]


def test_bad_arguments_raise_as_in_eager():
    with pytest.raises(RuntimeError, match="std >= 0"):
        eager_with_seeds(lambda: torch.empty(3).normal_(0, -1))


def test_distributions_and_nearby_seeds_are_independent():
    count = 100_000
    draws = []
    for seed in (0, 1):
        with PlanDraws(lambda *_, seed=seed: seed):
            empty = torch.empty(count)
            draws += [torch.rand(count), torch.randn(count).abs(), torch.randint_like(empty, 100)]
            draws += [empty.clone().bernoulli_(), empty.clone().exponential_(), empty.clone().geometric_(0.3)]
    correlations = torch.stack(draws).corrcoef() - torch.eye(len(draws))
    assert correlations.abs().max() < 5 / count**0.5


def test_one_plan_serves_many_shapes_and_parameters():
    eager_with_seeds(lambda: F.dropout(torch.ones(3, 5), 0.1))
    compiled = _drawing_plan.cache_info().misses
    eager_with_seeds(lambda: F.dropout(torch.ones(7, 2, 9), 0.6))
    assert _drawing_plan.cache_info().misses == compiled


def test_dynamo_is_not_imported():
    code = (
        "import sys, torch\n"
        "from gradplan._capture.base.seeds import draw_seed\n"
        "from gradplan._capture.eager.draws import PlanDraws\n"
        "with PlanDraws(draw_seed): torch.dropout(torch.randn(5), 0.5, True)\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_seed_advances_only_its_own_generator():
    torch.manual_seed(3)
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(3)
    seeds = [draw_seed(generator, CPU) for _ in range(3)]
    assert torch.equal(torch.get_rng_state(), state)
    with PlanDraws(lambda *_: pytest.fail("a mode saw the draw")), torch.inference_mode():
        assert [draw_seed(None, CPU) for _ in range(3)] == seeds
    assert len(set(seeds)) == 3


def test_a_gpus_seed_comes_from_its_generators_offset(monkeypatch):
    own, other, device = Generator(), Generator(), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (own,))
    seeds = [draw_seed(None, device) for _ in range(3)]
    assert [draw_seed(other, device) for _ in range(3)] == seeds
    own.manual_seed(1)
    assert len({*seeds, draw_seed(None, device)}) == 4
