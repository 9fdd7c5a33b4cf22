"""A description's blocks, checkpoints, custom gradients and loops, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backends import BACKENDS, Model, describe, split, take_step

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

SETTINGS = {"type": "sgd", "lr": 0.5}
TRAIN = {"train": {"minimize": "loss", "optimizer": SETTINGS}}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_trains_alike(model, inputs, layers, loss_of, steps=2):
    """`loss_of` takes the inputs by name, with the floats in float64."""
    __tracebackhide__ = True
    outputs, state = model(inputs, split(layers), steps=steps)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    optimizer = torch.optim.SGD(layers.parameters(), lr=SETTINGS["lr"])
    for _ in range(steps):
        loss = take_step(optimizer, loss_of(**wide))
    model.assert_matches(outputs, {"loss": loss})
    model.assert_matches(state, layers.state_dict())


class Residual(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up = nn.Linear(3, hidden, bias=False)
        self.norm = nn.BatchNorm1d(hidden)
        self.down = nn.Linear(hidden, 3)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gain * self.down(self.norm(self.up(x)).tanh())


RESIDUAL = {
    "inputs": ["x"],
    "sizes": {"hidden": "2*width"},
    "parameters": {"gain": {"type": "f32", "init": 0.5}},
    "graph": [
        {"name": "up", "op": "linear", "out_features": "hidden", "bias": False},
        {"name": "norm", "op": "batch_norm"},
        {"op": "tanh"},
        {"name": "down", "op": "linear", "out_features": "width"},
        {"name": "change", "op": "mul", "args": ["gain", "down"]},
        {"op": "add", "args": ["x", "change"]},
    ],
}


@pytest.mark.parametrize(
    "use", [{"op": "pair"}, {"op": "checkpoint", "block": "pair"}], ids=["plain", "checkpoint"]
)
def test_nested_blocks_own_their_state_and_call_shares_it(use, backend, tmp_path):
    pair = {
        "inputs": ["x"],
        "sizes": {"narrow": None},
        "graph": [{"op": "residual"}, {"op": "checkpoint", "block": "residual", "hidden": "narrow"}],
    }
    graph = [
        {"name": "first", **use, "narrow": 2},
        {"name": "second", "op": "residual"},
        {"name": "again", "op": "call", "layer": "first"},
        {"name": "fit", "op": "mse_loss", "args": ["again", 1]},
        {"name": "loss", "op": "add", "args": ["fit", "first.1.gain"]},
    ]
    inputs = {"x": torch.randn(5, 3)}
    sections = {"sizes": {"width": 3}, "blocks": {"residual": RESIDUAL, "pair": pair}}
    model = Model(backend, tmp_path, describe(inputs, graph, TRAIN, **sections))
    m = nn.ModuleDict({"first": nn.Sequential(Residual(6), Residual(2)), "second": Residual(6)})
    assert_trains_alike(
        model, inputs, m, lambda x: (m.first(m.second(m.first(x))) - 1).square().mean() + m.first[1].gain
    )


class BentCube(torch.autograd.Function):
    """Its gradient is not its derivative, and is made from its own result."""

    @staticmethod
    def forward(ctx, x, scale):
        y = x**3 * scale
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, y = ctx.saved_tensors
        return dy * y.cos() + x, None


def test_a_custom_gradient_holds_to_second_order(backend, tmp_path):
    cube = {
        "inputs": ["x", "scale"],
        "graph": [
            {"name": "cubed", "op": "pow", "args": ["x", 3]},
            {"name": "y", "op": "mul", "args": ["cubed", "scale"]},
        ],
        "backward": {
            "inputs": ["dy"],
            "graph": [
                {"name": "bend", "op": "cos", "args": ["y"]},
                {"name": "bent", "op": "mul", "args": ["dy", "bend"]},
                {"name": "dx", "op": "add", "args": ["bent", "x"]},
            ],
            "outputs": ["dx", None],
        },
    }
    graph = [
        {"name": "fit", "op": "linear", "args": ["x"], "out_features": 2},
        {"op": "cube", "args": ["fit", "scale"]},
        {"name": "score", "op": "mean"},
        {"op": "grad", "args": ["score", "x"]},
        {"op": "square"},
        {"name": "penalty", "op": "mean"},
        {"name": "loss", "op": "add", "args": ["score", "penalty"]},
    ]
    inputs = {"x": torch.randn(4, 3) / 2, "scale": torch.tensor(0.5)}
    model = Model(backend, tmp_path, describe(inputs, graph, TRAIN, blocks={"cube": cube}))
    m = nn.ModuleDict({"fit": nn.Linear(3, 2)})

    def loss_of(x, scale):
        score = BentCube.apply(m.fit(x.requires_grad_()), scale).mean()
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().mean()

    assert_trains_alike(model, inputs, m, loss_of, steps=1)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_carries_stacks_and_shares_weights_among_its_steps(reverse, backend, tmp_path):
    cell = {
        "inputs": ["token", "h", "shift"],
        "graph": [
            {"name": "embed", "op": "embedding", "args": ["token"], "num_embeddings": 7, "embedding_dim": 3},
            {"name": "mix", "op": "linear", "args": ["h"], "out_features": 3},
            {"name": "sum", "op": "add", "args": ["embed", "mix"]},
            {"op": "add", "args": ["sum", "shift"]},
            {"name": "next", "op": "tanh"},
            {"name": "logits", "op": "linear", "out_features": 7},
        ],
        "outputs": ["next", "logits", "next"],
    }
    scan = {"op": "scan", "block": "cell", "carry": "h", "over": ["token"], "reverse": reverse}
    graph = [
        {"name": "rnn", **scan, "args": ["tokens", "start", "shift"]},
        {"name": "scores", "op": "transpose", "args": ["rnn.logits"], "dim0": 1, "dim1": 2},
        {"name": "fit", "op": "cross_entropy", "args": ["scores", "tokens"]},
        {"name": "last", "op": "sum", "args": ["rnn"]},
        {"op": "grad", "args": ["last", "start"]},
        {"name": "memory", "op": "norm"},
        {"name": "spread", "op": "var", "args": ["rnn.next.all"]},
        {"name": "terms", "op": "stack", "args": ["fit", "memory", "spread"]},
        {"name": "loss", "op": "sum"},
    ]
    inputs = {"tokens": torch.randint(7, (4, 2)), "start": torch.randn(2, 3), "shift": torch.randn(3)}
    model = Model(backend, tmp_path, describe(inputs, graph, TRAIN, blocks={"cell": cell}))
    rnn = nn.ModuleDict({"embed": nn.Embedding(7, 3), "mix": nn.Linear(3, 3), "logits": nn.Linear(3, 7)})

    def loss_of(tokens, start, shift):
        h, states = start.requires_grad_(), [None] * len(tokens)
        for t in range(len(tokens))[:: -1 if reverse else 1]:
            h = states[t] = (rnn.embed(tokens[t]) + rnn.mix(h) + shift).tanh()
        stacked = torch.stack(states)
        memory = torch.autograd.grad(h.sum(), start, create_graph=True)[0].norm()
        return F.cross_entropy(rnn.logits(stacked).transpose(1, 2), tokens) + memory + stacked.var()

    assert_trains_alike(model, inputs, nn.ModuleDict({"rnn": rnn}), loss_of)


def test_parameters_that_a_region_keeps_from_the_loss_escape_weight_decay(backend, tmp_path):
    heads = {
        "inputs": ["x"],
        "graph": [
            {"name": name, "op": "linear", "args": ["x"], "out_features": 3} for name in ("used", "idle")
        ],
        "outputs": ["used", "idle"],
    }
    graph = [
        {"name": "once", "op": "checkpoint", "block": "heads"},
        {"name": "loop", "op": "scan", "block": "heads", "carry": "x", "steps": 2},
        {"name": "loss", "op": "sum"},
    ]
    inputs = {"x": torch.randn(2, 3)}
    entries = {"train": {"minimize": "loss", "optimizer": SETTINGS | {"weight_decay": 1}}}
    model = Model(backend, tmp_path, describe(inputs, graph, entries, blocks={"heads": heads}))
    before = split(
        nn.ModuleDict(
            {a: nn.ModuleDict({b: nn.Linear(3, 3) for b in ("used", "idle")}) for a in ("once", "loop")}
        )
    )
    after = before | model(inputs, before).state
    for name in before:
        assert torch.equal(after[name].float(), before[name]) == ("idle" in name), name


def test_each_step_of_nested_scans_draws_anew_and_its_gradient_sees_the_same_draw(backend, tmp_path):
    blocks = {
        "thin": {"inputs": ["x"], "graph": [{"op": "dropout"}]},
        "inner": {"inputs": ["x"], "graph": [{"op": "scan", "block": "thin", "steps": 3}]},
        "outer": {"inputs": ["x"], "graph": [{"op": "scan", "block": "inner", "steps": 2}]},
    }
    graph = [
        {"name": "masks", "op": "checkpoint", "block": "outer"},
        {"name": "total", "op": "sum"},
        {"name": "slope", "op": "grad", "args": ["total", "x"]},
    ]
    inputs = {"x": torch.ones(64)}
    model = Model(
        backend, tmp_path, describe(inputs, graph, {"draw": {"outputs": ["masks", "slope"]}}, blocks=blocks)
    )
    outputs, state = model(inputs)
    masks = outputs["masks"].flatten(0, 1)
    assert len(masks.unique(dim=0)) == 6
    assert torch.equal(outputs["slope"], masks.sum(0))
    assert state["random.counter"] == 1
