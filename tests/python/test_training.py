"""Optimizers, entries that share state, random draws and the examples, against PyTorch in float64."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from backends import BACKENDS, Model, describe, split, take_step
from programs import ROOT

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

OPTIMIZER_TYPES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
OPTIMIZERS = {
    "sgd": {"type": "sgd"},
    "sgd_momentum": {"type": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
    "sgd_dampening": {"type": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.4},
    "sgd_nesterov": {"type": "sgd", "lr": 0.1, "momentum": 0.8, "nesterov": True},
    "adam": {"type": "adam"},
    "adam_settings": {"type": "adam", "lr": 0.1, "betas": [0.0, 0.9], "eps": 0.01, "weight_decay": 0.1},
    "adam_amsgrad": {"type": "adam", "lr": 0.2, "betas": [0.5, 0.5], "amsgrad": True},
    "adamw": {"type": "adamw", "lr": 0.1},
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_optimizer(settings, parameters):
    return OPTIMIZER_TYPES[settings["type"]](parameters, **{k: v for k, v in settings.items() if k != "type"})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_pytorch_from_the_first_step_and_after_a_restart(name, backend, tmp_path):
    inputs = {"x": torch.randn(5, 3), "target": torch.randn(5, 2)}
    graph = [
        {"name": "fit", "op": "linear", "args": ["x"], "out_features": 2},
        {"name": "loss", "op": "mse_loss", "args": ["fit", "target"]},
    ]
    entries = {"train": {"minimize": "loss", "optimizer": OPTIMIZERS[name]}}
    model = Model(backend, tmp_path, describe(inputs, graph, entries))
    layers = nn.ModuleDict({"fit": nn.Linear(3, 2)})
    # Weights near zero let the bound see even a small step.
    layers.load_state_dict({key: tensor / 100 for key, tensor in layers.state_dict().items()})
    state = split(layers)
    optimizer = make_optimizer(OPTIMIZERS[name], layers.parameters())

    for steps in (1, 4):
        outputs, state = model(inputs, state, steps=steps)
        for _ in range(steps):
            loss = take_step(
                optimizer, F.mse_loss(layers.fit(inputs["x"].double()), inputs["target"].double())
            )
        kept = {
            f"optimizer.{key}.{kind}": tensor
            for key, parameter in layers.named_parameters()
            for kind, tensor in optimizer.state[parameter].items()
            if kind != "step"
        }
        model.assert_matches(outputs, {"loss": loss})
        model.assert_matches(state, layers.state_dict() | kept)


SCHEDULER_TYPES = {
    "step": lr_scheduler.StepLR,
    "multi_step": lr_scheduler.MultiStepLR,
    "exponential": lr_scheduler.ExponentialLR,
    "constant": lr_scheduler.ConstantLR,
    "linear": lr_scheduler.LinearLR,
    "polynomial": lr_scheduler.PolynomialLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
}
SCHEDULES = [
    {"type": "step", "step_size": 3},
    {"type": "multi_step", "milestones": [2, 5, 5], "gamma": 0.5},
    {"type": "exponential", "gamma": 0.8},
    {"type": "constant"},
    {"type": "linear", "end_factor": 0.5},
    {"type": "polynomial", "power": 2},
    {"type": "cosine", "T_max": 5, "eta_min": 0.1},
    {
        "type": "sequential",
        "schedules": [
            {"type": "linear", "start_factor": 0.1, "total_iters": 3},
            {"type": "cosine", "T_max": 4},
        ],
        "milestones": [3],
    },
]


def make_scheduler(settings, optimizer):
    if settings["type"] == "sequential":
        parts = [make_scheduler(part, optimizer) for part in settings["schedules"]]
        return lr_scheduler.SequentialLR(optimizer, parts, settings["milestones"])
    return SCHEDULER_TYPES[settings["type"]](optimizer, **{k: v for k, v in settings.items() if k != "type"})


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule["type"])
def test_schedule_scales_the_set_rate_and_goes_on_after_a_restart(schedule, backend, tmp_path):
    # Each step moves the next element of `w` by its learning rate.
    graph = [
        {"name": "is_fresh", "op": "eq", "args": ["turn", "places"]},
        {"op": "mul", "args": ["w", "is_fresh"]},
        {"name": "loss", "op": "sum"},
        {"name": "next_turn", "op": "add", "args": ["turn", 1]},
    ]
    inputs = {"places": torch.arange(8)}
    train = {
        "minimize": "loss",
        "optimizer": {"type": "sgd", "schedule": schedule},
        "updates": {"turn": "next_turn"},
    }
    sections = {"parameters": {"w": "f32[8]"}, "buffers": {"turn": "i64"}}
    model = Model(backend, tmp_path, describe(inputs, graph, {"train": train}, **sections))
    state = model(inputs, steps=2, settings={"lr": 0.5}).state
    state = model(inputs, state, steps=6, settings={"lr": 0.5}).state

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, rates = make_scheduler(schedule, optimizer), []
    for _ in range(8):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    model.assert_matches(state, {"w": -torch.tensor(rates, dtype=torch.float64)})


def test_parameters_without_a_gradient_escape_weight_decay(backend, tmp_path):
    inputs = {"x": torch.randn(5, 3)}
    graph = [
        {"name": "frozen", "op": "linear", "args": ["x"], "out_features": 3},
        {"name": "features", "op": "detach"},
        {"name": "hidden", "op": "linear", "out_features": 4},
        {"op": "tanh"},
        {"name": "last", "op": "linear", "out_features": 1},
        {"name": "score", "op": "sum"},
        {"op": "grad", "args": ["score", "features"]},
        {"name": "loss", "op": "norm"},
    ]
    settings = {"type": "adamw", "lr": 0.1, "weight_decay": 0.5}
    entries = {"train": {"minimize": "loss", "optimizer": settings, "outputs": ["score"]}}
    layers = nn.ModuleDict({"frozen": nn.Linear(3, 3), "hidden": nn.Linear(3, 4), "last": nn.Linear(4, 1)})
    model = Model(backend, tmp_path, describe(inputs, graph, entries))
    state = model(inputs, split(layers)).state

    features = layers.frozen(inputs["x"].double()).detach().requires_grad_()
    (slope,) = torch.autograd.grad(
        layers.last(layers.hidden(features).tanh()).sum(), features, create_graph=True
    )
    take_step(make_optimizer(settings, layers.parameters()), slope.norm())
    assert layers.last.bias.grad is None
    model.assert_matches(state, layers.state_dict())


def test_gan_entries_train_their_own_parameters_at_their_own_rates(backend, tmp_path):
    def critic(name, x):
        return [
            {"op": "call", "layer": "d.hidden", "args": [x]},
            {"op": "tanh"},
            {"op": "call", "layer": "d.out"},
            {"name": name, "op": "mean"},
        ]

    inputs = {"noise": torch.randn(5, 2), "real": torch.randn(5, 3), "share": torch.rand(5, 1)}
    graph = [
        {"name": "g", "op": "linear", "args": ["noise"], "out_features": 3},
        {"name": "d.hidden", "op": "linear", "args": ["real"], "out_features": 4},
        {"op": "tanh"},
        {"name": "d.out", "op": "linear", "out_features": 1, "bias": False},
        {"name": "real_score", "op": "mean"},
        *critic("fake_score", "g"),
        {"name": "mixed", "op": "lerp", "args": ["real", "g", "share"]},
        *critic("mixed_score", "mixed"),
        {"op": "grad", "args": ["mixed_score", "mixed"]},
        {"name": "steepness", "op": "norm", "dim": 1},
        {"name": "penalty", "op": "mse_loss", "args": ["steepness", 1]},
        {"name": "gap", "op": "sub", "args": ["fake_score", "real_score"]},
        {"name": "d_loss", "op": "add", "args": ["gap", "penalty"]},
        {"name": "g_loss", "op": "neg", "args": ["fake_score"]},
    ]
    entries = {
        "critic": {"minimize": "d_loss", "parameters": ["d"], "optimizer": {"type": "adam", "lr": 0.05}},
        "generator": {"minimize": "g_loss", "parameters": ["g"], "optimizer": {"type": "adam"}},
    }
    d = nn.Sequential(OrderedDict(hidden=nn.Linear(3, 4), bend=nn.Tanh(), out=nn.Linear(4, 1, bias=False)))
    layers = nn.ModuleDict({"g": nn.Linear(2, 3), "d": d})
    model = Model(backend, tmp_path, describe(inputs, graph, entries))
    state = model(inputs, split(layers), "critic", steps=2).state
    state = model({"noise": inputs["noise"]}, state, "generator", settings={"generator.lr": 0.02}).state

    noise, real, share = (x.double() for x in inputs.values())
    optimizer = torch.optim.Adam(d.parameters(), lr=0.05)
    for _ in range(2):
        fake = layers.g(noise)
        mixed = real.lerp(fake, share)
        (slope,) = torch.autograd.grad(d(mixed).mean(), mixed, create_graph=True)
        take_step(optimizer, d(fake).mean() - d(real).mean() + (slope.norm(dim=1) - 1).square().mean())
    take_step(torch.optim.Adam(layers.g.parameters(), lr=0.02), -d(layers.g(noise)).mean())
    model.assert_matches(state, layers.state_dict())
    assert [state[f"{entry}.optimizer.step"].item() for entry in entries] == [2, 1]


def test_free_parameters_are_trained_and_buffers_updated(backend, tmp_path):
    inputs = {"goal": torch.tensor(3.0)}
    graph = [
        {"name": "loss", "op": "mse_loss", "args": ["w", "goal"], "reduction": "sum"},
        {"name": "blend", "op": "lerp", "args": ["average", "w", 0.5]},
    ]
    train = {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.25}, "updates": {"average": "blend"}}
    sections = {"parameters": {"w": {"type": "f32[2]", "init": 1}}, "buffers": {"average": "f32[2]"}}
    state = Model(backend, tmp_path, describe(inputs, graph, {"train": train}, **sections))(
        inputs, steps=2
    ).state
    assert state["w"].tolist() == [2.5, 2.5]
    assert state["average"].tolist() == [1.25, 1.25]


def test_random_draws_have_their_distributions_and_never_repeat(backend, tmp_path):
    inputs = {"x": torch.full((40, 25, 3), 3.0)}
    ops = {"u": "rand_like", "v": "rand_like", "z": "randn_like"}
    graph = [{"name": name, "op": op, "args": ["x"]} for name, op in ops.items()] + [
        {"name": "thinned", "op": "dropout", "args": ["x"], "p": 0.25},
        {"name": "channels", "op": "dropout2d", "args": ["x"], "p": 0.25},
    ]
    names = [node["name"] for node in graph]
    entries = {"draw": {"outputs": names}, "eval": {"training": False, "outputs": ["thinned"]}}
    model = Model(backend, tmp_path, describe(inputs, graph, entries))
    first, state = model(inputs)
    second, state = model(inputs, state)
    calm, state = model(inputs, state, "eval")
    assert state["random.counter"] == 2
    assert (calm["thinned"] == 3).all()

    # Each bound is about five standard errors.
    assert 0 <= first["u"].min() <= first["u"].max() < 1
    for draws, cdf in [(first["u"], lambda u: u), (first["z"], torch.special.ndtr)]:
        assert (cdf(draws.flatten().sort().values) - torch.linspace(0, 1, 3000)).abs().max() < 0.045
    for name in ("thinned", "channels"):
        assert first[name].unique().tolist() == pytest.approx([0, 4])
        assert (first[name] == 0).double().mean() == pytest.approx(0.25, abs=0.07)
    assert (first["channels"] == first["channels"][..., :1]).all()
    draws = torch.stack([call[name].flatten() for call in (first, second) for name in names[:4]])
    assert (draws.corrcoef() - torch.eye(8)).abs().max() < 0.09

    reference = Model("reference", tmp_path, describe(inputs, graph, entries))
    model.assert_matches(first, reference(inputs).outputs)


@pytest.mark.parametrize("label", [7, -1])
def test_a_label_out_of_range_is_named(label, backend, tmp_path):
    inputs = {"logits": torch.randn(3, 7), "labels": torch.tensor([6, label, -100])}
    graph = [{"name": "loss", "op": "cross_entropy", "args": ["logits", "labels"]}]
    model = Model(backend, tmp_path, describe(inputs, graph, {"eval": {"outputs": ["loss"]}}))
    message = model.launch(inputs, status=1).stderr
    assert "node 'loss'" in message
    assert f"label {label} " in message


def images(batch, side):
    return {
        "image": torch.randint(256, (batch, side, side), dtype=torch.uint8),
        "label": torch.randint(10, (batch,), dtype=torch.uint8),
    }


def pixels_and_labels(inputs):
    return inputs["image"].double()[:, None] / 255, inputs["label"].long()


def test_interface_example(backend, tmp_path):
    model = Model(backend, tmp_path, ROOT / "tests/python/models/interface_example.json", ["batch=2,1"])
    steps = {"c1": nn.Conv2d(1, 32, 3, padding=1), "relu": nn.ReLU(), "pool": nn.MaxPool2d(2)}
    net = nn.Sequential(OrderedDict(steps, flatten=nn.Flatten(), logits=nn.Linear(32 * 14 * 14, 10)))
    state = split(net)
    for entry, batch in [("eval", 1), ("train", 2)]:
        inputs = images(batch, 28)
        outputs, after = model(inputs, state, entry)
        pixels, labels = pixels_and_labels(inputs)
        loss = F.cross_entropy(net(pixels), labels)
        model.assert_matches(outputs, {"loss": loss} | ({"logits": net(pixels)} if entry == "eval" else {}))
    # Adam's first step is the gradient's sign, which rounding decides near zero, so compare its averages.
    loss.backward()
    model.assert_matches(
        after, {f"optimizer.{name}.exp_avg": p.grad / 10 for name, p in net.named_parameters()}
    )


def test_fashion_mnist_example(backend, tmp_path):
    example = ROOT / "examples/fashion_mnist.json"
    sizes = ["batch=5", "side=9", "width=3", "hidden=7"]
    model = Model(backend, tmp_path, example, sizes)
    steps = OrderedDict()
    for n, channels in [(1, (1, 3)), (2, (3, 6))]:
        steps[f"conv{n}"] = nn.Conv2d(*channels, 3, padding=1, bias=False)
        steps[f"norm{n}"] = nn.BatchNorm2d(channels[1])
        steps[f"pool{n}"] = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    steps.update(flatten=nn.Flatten(), dense=nn.Linear(24, 7), relu=nn.ReLU(), logits=nn.Linear(7, 10))
    net = nn.Sequential(steps).eval()
    inputs, start = images(5, 9), split(net)
    state = model(inputs, start, steps=3).state
    # PyTorch draws other dropout masks, so training is compared with the interpreter.
    trained = Model("reference", tmp_path, example, sizes)(inputs, start, steps=3).state
    model.assert_matches(state, trained)
    assert not any(torch.equal(state[name], start[name].to(state[name].dtype)) for name in start)

    net.load_state_dict({name: state[name] for name in start})
    pixels, labels = pixels_and_labels(inputs)
    logits = net(pixels)
    accuracy = (logits.argmax(1) == labels).double().mean()
    expected = {"logits": logits, "loss": F.cross_entropy(logits, labels), "accuracy": accuracy}
    model.assert_matches(model(inputs, state, "eval").outputs, expected)


def test_gradient_penalty_example(backend, tmp_path):
    sizes = ["batch=3", "side=7", "width=3", "hidden=5"]
    model = Model(backend, tmp_path, ROOT / "examples/gradient_penalty.json", sizes)
    steps = OrderedDict(conv1=nn.Conv2d(1, 3, 3, 2, 1), bend1=nn.SiLU(), conv2=nn.Conv2d(3, 6, 3, 2, 1))
    steps.update(bend2=nn.SiLU(), flatten=nn.Flatten(), dense=nn.Linear(24, 5), bend3=nn.SiLU())
    net = nn.Sequential(OrderedDict(steps, logits=nn.Linear(5, 10)))
    inputs = images(3, 7)
    outputs, state = model(inputs, split(net), steps=3)

    pixels, labels = pixels_and_labels(inputs)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.002)
    for _ in range(3):
        errors = F.cross_entropy(net(pixels.requires_grad_()), labels, reduction="none")
        (slope,) = torch.autograd.grad(errors.sum(), pixels, create_graph=True)
        penalty = slope.flatten(1).norm(dim=1).mean()
        loss = take_step(optimizer, errors.mean() + 0.1 * penalty)
    model.assert_matches(outputs, {"loss": loss, "penalty": penalty})
    model.assert_matches(state, net.state_dict())
