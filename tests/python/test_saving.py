"""Plans that are saved from Python, as `gradplan inspect` and `gradplan-run` see them."""

import copy
import itertools
import json
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import gradplan
import programs
from eager_reference import run_saved, run_step
from small_models import Classifier, batch, compiled_with_twin, eager_step


def inspected(path):
    return json.loads(programs.gradplan("inspect", path, "--json").stdout)


def assert_holds(state, module, prefix=""):
    assert_close({name: state[prefix + name] for name in module.state_dict()}, dict(module.state_dict()))


def test_report_describes_the_saved_plan_and_both_keep_the_example_shapes(tmp_path):
    step = compiled_with_twin()[0]
    step(*batch(rows=5))
    step.save(tmp_path / "a.gplan")
    report = step.report
    assert report == inspected(tmp_path / "a.gplan")
    assert report["hyperparameters"]["lr"] == 0.1
    assert report["entries"]["train"]["inputs"] == [
        {"name": "x", "dtype": "f32", "shape": [6, 4]},
        {"name": "label", "dtype": "i64", "shape": [6]},
    ]
    assert report["entries"]["train"]["outputs"] == [{"name": "loss", "dtype": "f32", "shape": []}]


@pytest.mark.filterwarnings("error")
def test_a_plan_saved_in_mid_run_goes_on_from_there(tmp_path):
    step, _, twin_step, twin = compiled_with_twin()
    for _ in range(3):
        step(*batch())
    results = run_step(step, batch(), tmp_path, "--steps", 4)
    assert_close(results["loss"], [twin_step(*batch()) for _ in range(7)][-1])
    assert_holds(results, twin)


def test_a_state_dict_starts_a_saved_plan_afresh(tmp_path):
    step, _, twin_step, twin = compiled_with_twin()
    step(*batch())
    save_file(twin.state_dict(), tmp_path / "weights.safetensors")
    results = run_step(step, batch(), tmp_path, "--steps", 2, "--state", tmp_path / "weights.safetensors")
    twin_step(*batch())
    twin_step(*batch())
    assert_holds(results, twin)


def test_adagrad_starts_afresh_from_its_initial_accumulator_value(tmp_path):
    module, twin = Classifier(), Classifier()
    ours, theirs = (torch.optim.Adagrad(m.parameters(), initial_accumulator_value=4) for m in (module, twin))
    step = gradplan.compile(module, batch(), optimizer=ours)
    step(*batch())
    save_file(twin.state_dict(), tmp_path / "weights.safetensors")
    results = run_step(step, batch(), tmp_path, "--state", tmp_path / "weights.safetensors")
    eager_step(twin, theirs)(*batch())
    assert_holds(results, twin)


def test_a_state_dict_need_not_hold_what_pytorch_leaves_out_of_it(tmp_path):
    module, (x, label) = nn.Linear(4, 3), batch()
    module.register_buffer("mask", torch.tensor([0.0, 1.0, 2.0]), persistent=False)
    weights = torch.tensor([1.0, 2.0, 3.0])

    def loss(y, label):
        return F.cross_entropy(y + module.mask, label, weights)

    step = gradplan.compile(module, (x, label), loss=loss)
    save_file(module.state_dict(), tmp_path / "weights.safetensors")
    results = run_step(step, (x, label), tmp_path, "--state", tmp_path / "weights.safetensors")
    assert_close(results["loss"], loss(module(x), label))


def test_each_step_is_saved_in_its_own_modes(tmp_path):
    module, (x, label) = Classifier(), batch()
    twin = copy.deepcopy(module)
    module.head.requires_grad_(False)
    train = gradplan.compile(module, (x, label), optimizer=torch.optim.SGD(module.parameters(), 0.1))
    evaluate = gradplan.compile_function(lambda x, label: module(x, label), (x, label))
    module.eval().requires_grad_(False).head.requires_grad_(True)
    with torch.no_grad(), torch.autocast("cpu"):
        in_bfloat16 = evaluate(x, label)
    module.body.train()
    gradplan.save(tmp_path / "a.gplan", {"train": train, "eval": evaluate})
    assert module.body.training and not module.training and not torch.is_autocast_enabled("cpu")
    assert [p.requires_grad for p in module.parameters()] == [False] * 3 + [True] * 2

    run = partial(run_saved, tmp_path / "a.gplan", {"x": x, "label": label}, tmp_path, "--entry")
    assert_close(run("eval")["output"], in_bfloat16, rtol=0, atol=0)
    eager_step(twin, torch.optim.SGD(twin.body.parameters(), 0.1))(x, label)
    assert_holds(run("train"), twin)


@pytest.mark.filterwarnings("error")
def test_a_saved_plan_checks_what_python_made_of_a_number(tmp_path):
    def blended(x, blend, length):
        return (blend * (2 * x if blend > 0.5 else x))[: int(length // 1)].sum()

    gradplan.compile_function(blended, (torch.ones(4), 0.2, 2.5)).save(tmp_path / "a.gplan")
    np.save(tmp_path / "x.npy", np.ones(4))
    run = (tmp_path / "a.gplan", "--input", f"x={tmp_path}/x.npy", "--set")
    assert programs.gradplan_run(*run, "blend=0.25", "length=2.9").stdout == "output: 0.5\n"
    line = f"test_saving.py:{blended.__code__.co_firstlineno + 1}: "
    for settings, cause in [
        (("blend=0.9", "length=2"), "for blend=0.2, and would do otherwise for 0.9"),
        (("blend=0.2", "length=3"), "for length=2.5, and would do otherwise for 3"),
    ]:
        message = programs.gradplan_run(*run, *settings, status=1).stderr
        assert line in message and cause in message


@pytest.mark.parametrize(
    ("kind", "options", "allowed", "refused"),
    [
        ("SGD", {"momentum": 0.9}, {"momentum": 0}, ["momentum=-3", "lr=-0.1", "lr.1=-1"]),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.1}, ["momentum=0"]),
        ("AdamW", {}, {"weight_decay": 0}, ["betas.1=999", "betas.0.1=1", "eps=-1", "weight_decay=-1"]),
        ("Rprop", {}, {"lr": 0.2}, ["etas.0=1", "etas.1=1"]),
    ],
)
def test_set_takes_only_what_the_optimizer_and_the_plan_can(kind, options, allowed, refused, tmp_path):
    module, twin = Classifier(), Classifier()
    ours, theirs = (
        getattr(torch.optim, kind)(
            [{"params": m.body.parameters(), **own}, {"params": m.head.parameters()}], **options
        )
        for m, own in ((module, {}), (twin, allowed))
    )
    settings = [f"--set={name}={value}" for name, value in allowed.items()]
    state = run_step(
        gradplan.compile(module, batch(), optimizer=ours), batch(), tmp_path, "--steps", 3, *settings
    )
    for _ in range(3):
        eager_step(twin, theirs)(*batch())
    assert_holds(state, twin)
    inputs = [f"--input={name}={tmp_path / name}.npy" for name in ("x", "label")]
    for setting in refused:
        process = programs.gradplan_run(tmp_path / "step.gplan", *inputs, "--set", setting, status=1)
        assert setting.partition("=")[0] in process.stderr


class Remembering(nn.Linear):
    memory = None

    def __init__(self, remember):
        super().__init__(4, 1)
        self.remember = remember

    def forward(self, x):
        return self.remember(self, super().forward(x)).square().mean()


def recurrent(self, y):
    y = y if self.memory is None else y + self.memory
    self.memory = y.detach()
    return y


def counting(self, y):
    self.memory = (torch.zeros(()) if self.memory is None else self.memory) + 1
    return y * self.memory


def first_batch(self, y):
    if self.memory is None:
        self.memory = y.detach().std()
    return y / self.memory


def logging(self, y):
    self.memory = (y.detach(), y.mean().item())
    return y


def caching(self, y):
    if self.memory is None:
        self.memory = torch.arange(6.0)[:, None].cos()
    return y * self.memory


def growing(self, y):
    self.memory = y.detach() if self.memory is None else torch.cat([self.memory, y.detach()])
    return y + self.memory.mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("remember", [recurrent, counting, first_batch, logging, caching])
def test_what_a_step_leaves_for_the_next_is_carried_or_refused(remember, tmp_path):
    module, x = Remembering(remember), batch()[0]
    step = gradplan.compile(module, x, optimizer=torch.optim.SGD(module.parameters(), 0.01))
    if remember not in (logging, caching):
        with pytest.raises(gradplan.Error, match=r"not carry 'memory' .* call the step once"):
            step.save(tmp_path / "a.gplan")
        assert module.memory is None and not list(tmp_path.iterdir())
        step(x)
    memory = module.memory
    results = run_step(step, [x], tmp_path, "--steps", 3)
    assert module.memory is memory
    assert_close(results["loss"], [step(x) for _ in range(3)][-1])


def test_a_buffer_that_is_assigned_is_state(tmp_path):
    def averaging(self, y):
        self.mean = self.mean.lerp(y.detach().mean(), 0.5)
        return y - self.mean

    module, x = Remembering(averaging), batch()[0]
    module.register_buffer("mean", torch.zeros(()))
    step = gradplan.compile(module, x, optimizer=torch.optim.SGD(module.parameters(), 0.01))
    results = run_step(step, [x], tmp_path, "--steps", 3)
    assert_close(results["loss"], [step(x) for _ in range(3)][-1])
    assert_holds(results, module)


def test_calls_with_the_example_leave_its_plan_as_it_was():
    def function(batch):
        x = batch["x"].requires_grad_()
        (x * batch.pop("weight")).sum().backward()

    example = {"x": torch.ones(3), "weight": torch.ones(3)}
    step = gradplan.compile_function(function, (example,))
    report = step.report
    step(example)
    assert list(example) == ["x"] and step.report == report


def test_the_scheduler_of_an_optimizer_that_was_not_listed_is_not_lost(tmp_path):
    module = Classifier()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    _scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    gradplan.compile_function(eager_step(module, optimizer), batch()).save(tmp_path / "a.gplan")
    assert "scheduler_interval" in inspected(tmp_path / "a.gplan")["hyperparameters"]


def test_a_change_that_only_earlier_calls_have_shown_is_refused(tmp_path):
    turns, x = itertools.count(), torch.ones(2)
    step = gradplan.compile_function(lambda x: x.sin() if next(turns) % 5 == 4 else x.cos(), x)
    assert_close([step(x) for _ in range(8)][2], x.sin())
    with pytest.raises(gradplan.CaptureError, match="differs between two runs"):
        step.save(tmp_path / "a.gplan")


def test_a_tensor_that_grows_is_refused(tmp_path):
    step = gradplan.compile_function(Remembering(growing), batch()[0])
    step(batch()[0])
    with pytest.raises(gradplan.Error, match="not carry 'memory'"):
        step.save(tmp_path / "a.gplan")


@pytest.mark.parametrize("clears", [True, False])
def test_gradients_that_pile_up_over_calls_are_refused(clears, tmp_path):
    module = Classifier()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)

    def train(x, label):
        if clears:
            optimizer.zero_grad(set_to_none=False)
        module(x, label).backward()
        optimizer.step()

    step = gradplan.compile_function(train, batch(), modules=module, optimizers=optimizer)
    with nullcontext() if clears else pytest.raises(gradplan.Error, match=r"not carry '.*\.grad'"):
        step.save(tmp_path / "a.gplan")
    assert all(parameter.grad is None for parameter in module.parameters())


def adversaries(g, d, make_step):
    """The two steps of a GAN. `make_step` gets a function and its optimizer."""
    g_optimizer, d_optimizer = torch.optim.Adam(g.parameters(), 0.01), torch.optim.Adam(d.parameters(), 0.03)

    def d_loss(z):
        return F.softplus(d(g(z).detach())).mean() + F.softplus(-d(z)).mean()

    losses = {"d": (d_loss, d_optimizer), "g": (lambda z: F.softplus(-d(g(z))).mean(), g_optimizer)}
    return {
        name: make_step(eager_step(loss, optimizer), optimizer) for name, (loss, optimizer) in losses.items()
    }


def test_steps_become_the_entries_of_one_plan(tmp_path):
    torch.manual_seed(0)
    g, d, z = nn.Linear(4, 4), nn.Linear(4, 1), batch()[0]
    twins = copy.deepcopy((g, d))
    eager = adversaries(*twins, lambda fn, _: fn)
    modules = {"g": g, "d": d}
    steps = adversaries(
        g, d, lambda fn, each: gradplan.compile_function(fn, z, modules=modules, optimizers=each)
    )
    plan = tmp_path / "gan.gplan"
    gradplan.save(plan, steps)
    assert list(inspected(plan)["entries"]) == ["d", "g"]
    assert {"d.lr": 0.03, "g.lr": 0.01}.items() <= inspected(plan)["hyperparameters"].items()

    resume = []
    for name in "dgdg":
        state = run_saved(plan, {"inputs.0": z}, tmp_path, "--entry", name, *resume)
        resume = ["--state", tmp_path / "state.safetensors"]
        eager[name](z)
    assert_holds(state, twins[0], "g.")
    assert_holds(state, twins[1], "d.")


def test_tensors_that_would_share_a_name_get_their_entrys_in_front(tmp_path):
    modules = {"a": nn.Linear(4, 3), "b": nn.Linear(4, 3, bias=False)}
    steps = {
        name: gradplan.compile(module, batch(), loss=F.cross_entropy) for name, module in modules.items()
    }
    gradplan.save(tmp_path / "two.gplan", steps)
    state = run_saved(tmp_path / "two.gplan", {}, tmp_path, "--steps", 0)
    for name, module in modules.items():
        assert_holds(state, module, f"{name}.")


def test_a_save_that_fails_says_why_and_leaves_nothing(tmp_path):
    step = compiled_with_twin()[0]
    with pytest.raises(gradplan.Error, match="No such file"):
        step.save(tmp_path / "missing" / "a.gplan")
    with pytest.raises(gradplan.Error, match="one target"):
        gradplan.save(tmp_path / "a.gplan", {"a": step, "b": compiled_with_twin(target="cuda")[0]})
    with pytest.raises(TypeError, match="entry name"):
        gradplan.save(tmp_path / "a.gplan", step)
    assert not list(tmp_path.iterdir())
