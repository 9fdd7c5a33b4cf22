"""How a plan's first run chooses among libraries and tilings, on the simulated GPU."""

import copy
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import nvidia.cudnn
import pytest
import torch
import torch.nn.functional as F
from benchmarks.gpu_check.ways import as_if_large
from torch import nn

import gradplan
from programs import BUILD_DIR, gradplan_run
from ranks import on_ranks
from simulated_gpu import simulator  # noqa: F401

# ruff: noqa: F811 (fixtures are imported, and then named as parameters)

pytestmark = pytest.mark.cuda

FLAW = "GRADPLAN_SIMULATOR_LIBRARY_FLAW"


class Network(nn.Module):
    """It has all three convolutions, statistics in an epilogue, a sum in parts, and products."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(8, 16, 3, padding=1)
        self.norm = nn.BatchNorm2d(16)
        self.second = nn.Conv2d(16, 16, (2, 3), padding=(0, 2), dilation=(1, 2), groups=2)
        self.head = nn.Linear(16, 24)

    def forward(self, x):
        x = self.second(F.softplus(self.norm(self.first(x))))
        return self.head(x.tanh().movedim(1, -1)).sin().mean()


def differentiate(module, x):
    loss = module(x)
    return loss.detach(), *torch.autograd.grad(loss, list(module.parameters()))


def example():
    torch.manual_seed(0)
    return Network(), torch.randn(3, 8, 7, 8).contiguous(memory_format=torch.channels_last)


def run(precision="f32"):
    """Checks a step against eager. Gives its results and its choices."""
    module, x = example()
    expected = differentiate(copy.deepcopy(module).double(), x.double().contiguous())
    step = gradplan.compile_function(
        lambda x: differentiate(module, x), x, modules=module, target="cuda", precision=precision
    )
    step(x)
    results = step(x)  # from a graph
    largest = max(each.abs().max().item() for each in expected[1:])
    for found, wanted in zip(results, expected, strict=True):
        scale = max(wanted.abs().max().item(), largest / 8)
        assert (found - wanted).abs().max() <= {"f32": 1e-4, "bf16": 2**-5}[precision] * scale
    (plan,) = gradplan.explain(step).plans
    return results, plan.choices


def kinds(choices):
    return {each.way.split()[0] for each in choices}


@pytest.fixture(autouse=True)
def verdicts(simulator):
    """Plans are cached from test to test, and verdicts are not."""
    folder = Path(os.environ["GRADPLAN_CACHE_DIR"], "tuning")

    def forget():
        for path in folder.glob("*"):
            path.unlink()

    forget()
    with as_if_large():
        yield folder
    forget()


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("kind", ["kernel", "tiling", "cublaslt", "cudnn"])
def test_each_kind_of_way_is_right(monkeypatch, kind, precision):
    monkeypatch.setenv("GRADPLAN_TUNING", kind)
    _, choices = run(precision)
    assert kinds(choices) - {"kernel"} == {kind} - {"kernel"}
    assert not any(each.rejected for each in choices)
    assert all(each.way.startswith(kind) for each in choices if each.library == kind)
    assert sum(each.library == "cudnn" for each in choices) == 5


@pytest.mark.parametrize(
    ("flaw", "why"),
    [
        ("refuses", None),
        ("fails", "it refused to run"),
        ("wrong", "its results differ from the kernel's"),
        ("imprecise", "its results differ from the kernel's"),
        ("idle", "its results differ from the kernel's"),
        ("uncapturable", "it cannot run in a graph"),
    ],
)
def test_a_library_at_fault_is_passed_over(monkeypatch, flaw, why):
    monkeypatch.setenv(FLAW, flaw)
    _, choices = run()
    assert kinds(choices) <= {"kernel", "tiling"}
    for each in choices:
        assert set(each.rejected.values()) == ({why} if why and each.library else set())


def test_the_libraries_may_be_absent(monkeypatch):
    for library in ("CUBLASLT", "CUDNN"):
        monkeypatch.setenv(f"GRADPLAN_{library}", "/no/such/library.so")
    assert kinds(run()[1]) <= {"kernel", "tiling"}


def test_the_fastest_way_wins_and_later_runs_repeat_it(verdicts):
    results, choices = run()
    assert {each.basis for each in choices} == {"timed"}
    assert kinds(choices) >= {"kernel", "cudnn"}
    for each in choices:
        assert len(each.microseconds) > 1
        assert each.microseconds[each.way] == min(each.microseconds.values())
    next(verdicts.iterdir()).write_text("{")
    again, later = run()
    assert sorted(each.basis for each in later) == ["cached"] * (len(choices) - 1) + ["timed"]
    assert [each.way for each in later] == [each.way for each in choices]
    assert all(map(torch.equal, results, again))


def test_nothing_is_timed_under_the_deterministic_flag():
    run()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        _, choices = run()
    assert {each.basis for each in choices} == {"untimed", "untried"}
    assert not any(each.microseconds for each in choices)


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("GRADPLAN_TUNING", "fast")
    with pytest.raises(gradplan.Error, match="GRADPLAN_TUNING is 'fast', which is not one of timed, "):
        run()


def train_replica(rank, variables):
    os.environ.update(variables[rank])
    module, x = example()
    with as_if_large():
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        step = gradplan.compile(module, (x,), optimizer=optimizer, target="cuda", replicas=2)
        for _ in range(3):
            step(x + rank)
    ways = [(each.library, each.way) for each in gradplan.explain(step).plans[-1].choices]
    return ways, [each.tolist() for each in module.parameters()]


def test_replicas_take_the_first_ones_ways_if_all_can():
    first = {"GRADPLAN_TUNING": "cudnn"}
    for second, kind in ({}, "cudnn"), ({FLAW: "wrong"}, "kernel"):
        ours, theirs = on_ranks(2, train_replica, [first, second], simulate=True)
        assert ours == theirs
        assert {way.split()[0] for library, way in ours[0] if library == "cudnn"} == {kind}


def saved_convolution(folder, **options):
    layer, x = nn.Conv2d(8, 16, 3, bias=False).requires_grad_(False), example()[1].contiguous()
    step = gradplan.compile_function(lambda x: layer(x), x, modules=layer, target="cuda", precision="f32")
    step.save(folder / "plan.gplan", **options)
    np.save(folder / "x.npy", x.numpy())


def traced(folder, plan="plan.gplan", **variables):
    arguments = folder / plan, f"--input=x={folder / 'x.npy'}", "--steps=1", f"--trace={folder / 'trace'}"
    gradplan_run(*arguments, env=variables)
    trace = json.loads((folder / "trace").read_text())
    (choice,) = trace["otherData"]["tuning"]
    (way,) = (each["args"]["way"] for each in trace["traceEvents"] if "way" in each["args"])
    assert way == choice["way"]
    return choice


def test_a_saved_plan_pins_its_ways_for_one_gpu_and_library(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("GRADPLAN_TUNING", "tiling")
        saved_convolution(tmp_path, pin=True)
    choice = traced(tmp_path)
    assert (choice["way"], choice["basis"]) == ("tiling 1", "pinned")
    assert traced(tmp_path, GRADPLAN_SIMULATOR_SM="90")["basis"] == "timed"
    assert traced(tmp_path, **{FLAW: "wrong"})["basis"] == "timed"

    other = {"GRADPLAN_SIMULATOR_SM": "90", "GRADPLAN_TUNING": "cudnn"}
    gradplan_run(tmp_path / "plan.gplan", "--pin", tmp_path / "both.gplan", env=other)
    assert traced(tmp_path, "both.gplan")["way"] == "tiling 1"
    assert traced(tmp_path, "both.gplan", GRADPLAN_SIMULATOR_SM="90")["way"].startswith("cudnn")


def test_the_next_run_leaves_out_a_way_that_made_the_gpu_fail(tmp_path):
    saved_convolution(tmp_path)
    variables = {FLAW: "crashes", "GRADPLAN_SIMULATOR_FAULT_LOG": str(tmp_path / "planted")}
    with pytest.raises(AssertionError, match="the GPU failed in a trial of 'cudnn eng"):
        traced(tmp_path, **variables)
    choice = traced(tmp_path, **variables)
    assert choice["way"] == "kernel"
    assert [each["fault"] for each in choice["attempts"] if each["fault"]] == ["it made the GPU fail"]


def test_convolutions_of_every_geometry_suit_the_stand_in_and_the_real_cudnn(tmp_path, monkeypatch):
    torch.manual_seed(0)
    layers = nn.ModuleList(
        [
            nn.Conv1d(8, 8, 4, stride=3, padding=1),
            nn.Conv2d(3, 8, 3, stride=2),
            nn.Conv3d(8, 8, 2, padding=(1, 0, 1)),
            nn.ConvTranspose2d(8, 8, 3, padding=1),
        ]
    )
    inputs = [torch.randn(2, *shape) for shape in [(8, 12), (3, 8, 7), (8, 3, 3, 2), (8, 4, 3)]]

    def gradients(*inputs):
        loss = sum(layer(x).sin().sum() for layer, x in zip(layers, inputs, strict=True))
        return torch.autograd.grad(loss, list(layers.parameters()))

    monkeypatch.setenv("GRADPLAN_TUNING", "cudnn")
    monkeypatch.setenv("GRADPLAN_PTXAS", "")
    step = gradplan.compile_function(gradients, inputs, modules=layers, target="cuda", precision="f32")
    torch.testing.assert_close(step(*inputs), gradients(*inputs), rtol=1e-4, atol=1e-4)
    choices = gradplan.explain(step).plans[0].choices
    assert [each.way.split()[0] for each in choices] == ["cudnn"] * 8
    assert "Heavy launches: 8 by cuDNN (untimed)" in str(gradplan.explain(step))

    step.save(tmp_path / "plan.gplan")
    library = Path(nvidia.cudnn.__path__[0], "lib/libcudnn.so.9")
    command = [BUILD_DIR / "tests/bin/gradplan-check-cudnn", library, tmp_path / "plan.gplan"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "cuDNN accepts all 8 convolutions\n", done.stderr
