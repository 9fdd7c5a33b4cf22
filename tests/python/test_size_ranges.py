"""Plans that are compiled ahead of time for ranges of sizes."""

import copy
import ctypes
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import gradplan
import programs
from eager_reference import run_saved

BATCH, LENGTH = Dim("batch", min=2, max=8), Dim("length", min=6, max=70)
SHAPES = {"x": {0: BATCH, 2: LENGTH}, "labels": {0: BATCH}}


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(2, 4, 3, stride=3, padding=1), nn.BatchNorm1d(4), nn.Tanh())

    def forward(self, x, labels):
        frames = self.layers(x)
        return {"loss": F.cross_entropy(frames.mean(2), labels), "frames": frames.detach()}


def batch_of(rows, length):
    return {"x": torch.randn(rows, 2, length), "labels": torch.randint(4, (rows,))}


def trained_in_eager(model, batches):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        outputs = model(**batch)
        outputs["loss"].backward()
        optimizer.step()
    return outputs | model.state_dict()


def compiled(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return gradplan.compile(model, batch_of(4, 20), optimizer=optimizer, dynamic_shapes=SHAPES, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Listener(), tmp_path_factory.mktemp("ranges") / "listener.gplan"
    compiled(model).save(path)
    return model, path


def assert_holds(results, expected):
    assert_close({name: results[name] for name in expected}, expected, atol=1e-5, rtol=1e-4)


def test_no_call_in_the_ranges_compiles():
    model = Listener()
    batches = [batch_of(*sizes) for sizes in [(8, 70), (2, 6), (4, 20), (5, 41), (3, 69)]]
    expected = trained_in_eager(model, batches)
    step = compiled(model)
    before = gradplan.explain(step).compile_seconds
    outputs = [step(**batch) for batch in batches][-1]
    assert_holds(outputs | model.state_dict(), expected)
    assert gradplan.explain(step).compile_seconds == before


def test_the_budget_is_checked_for_the_largest_sizes():
    with pytest.raises(gradplan.BudgetError):
        gradplan.compile_function(
            torch.sin, torch.ones(4), dynamic_shapes=[{0: Dim("n", max=1 << 20)}], memory_budget="1MiB"
        )


@pytest.mark.parametrize("sizes", [(8, 70), (2, 6), (5, 41)])
def test_the_runner_takes_any_size_in_the_ranges(saved, sizes, tmp_path):
    (model, path), batch = saved, batch_of(*sizes)
    assert_holds(run_saved(path, batch, tmp_path), trained_in_eager(model, [batch]))


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_data_set_needs_no_variant_for_its_last_batch(target, tmp_path):
    model, data = Listener(), batch_of(19, 11)
    compiled(model, target=target, precision="f32").save(tmp_path / "plan.gplan")
    batches = [{name: each[start : start + 8] for name, each in data.items()} for start in (0, 8, 16)]
    results = run_saved(tmp_path / "plan.gplan", data, tmp_path, "--steps=3", simulate=target == "cuda")
    assert_holds(results, trained_in_eager(model, batches))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, 71), "'length' is 71, but the plan takes 6 to 70"),
        ((1, 9), "'batch' is 1, but the plan takes 2 to 8"),
    ],
)
def test_the_runner_refuses_other_sizes_by_name(saved, sizes, message, tmp_path):
    for name, tensor in batch_of(*sizes).items():
        np.save(tmp_path / f"{name}.npy", tensor.numpy())
    files = [f"--input={name}={tmp_path / name}.npy" for name in SHAPES]
    assert message in programs.gradplan_run(saved[1], *files, status=1).stderr


def test_the_c_api(saved):
    library = ctypes.CDLL(str(programs.BUILD_DIR / "lib" / "libgradplan.so"))
    library.gp_last_error.restype, library.gp_plan_range.restype = (
        ctypes.c_char_p,
        ctypes.POINTER(ctypes.c_int64),
    )
    plan, instance, size_t = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t
    assert library.gp_plan_load(bytes(saved[1]), ctypes.byref(plan)) == 0
    assert library.gp_instance_create(plan, None, ctypes.byref(instance)) == 0
    first = size_t(0), size_t(0)
    assert [library.gp_plan_range(plan, *first, size_t(i))[:3] for i in range(2)] == [[2, 2, 8], [3, 6, 70]]
    assert not library.gp_plan_range(plan, *first, size_t(2))

    shape = (ctypes.c_int64 * 3)()
    assert library.gp_plan_output_shape(plan, *first, size_t(1), (ctypes.c_int64 * 2)(3, 10), shape) == 0
    batch, outputs = batch_of(3, 10), {"loss": torch.empty(()), "frames": torch.empty(*shape)}

    def run(*sizes):
        inputs = [*batch.values(), *map(torch.tensor, sizes)]
        lists = [
            (ctypes.c_void_p * len(x))(*map(torch.Tensor.data_ptr, x)) for x in (inputs, outputs.values())
        ]
        return library.gp_instance_run(instance, *first, lists[0], size_t(4), lists[1], size_t(2))

    assert run(9, 10) == 1
    assert b"'batch' is 9" in library.gp_last_error()
    assert run(3, 10) == 0
    expected = trained_in_eager(saved[0], [batch])
    assert_holds(outputs, {name: expected[name] for name in outputs})
    library.gp_instance_destroy(instance)
    library.gp_plan_destroy(plan)


@pytest.mark.parametrize(
    ("function", "shapes", "error", "message"),
    [
        (lambda x: x.sum() if len(x) > 5 else x.mean(), [{0: BATCH}], gradplan.CaptureError, "other paths"),
        (lambda x: x[:5].sum(), [{0: BATCH}], gradplan.CaptureError, "no one plan serves"),
        (torch.sin, [{0: Dim("n")}], ValueError, "'n' needs a max"),
        (torch.sin, [{1: BATCH}], ValueError, "names 1 of 0"),
        (torch.sin, [{0: 5}], TypeError, "torch.export.Dim"),
        (torch.sin, {"y": {0: BATCH}}, ValueError, "names 'y'"),
    ],
)
def test_what_no_range_can_hold_is_refused(function, shapes, error, message):
    with pytest.raises(error, match=message):
        gradplan.compile_function(function, torch.ones(4), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() * (2 if len(x) == 37 else 1),
        lambda x: x.sum() if x.shape != (37, 4) else x.mean(),
        lambda x: x.sum() / (len(x) if len(x) != 37 else 1.5),
        lambda x: x[: len(x) - (len(x) == 37) - 1].sum(),
    ],
)
def test_a_branch_on_one_size_is_not_saved(function, tmp_path):
    shapes = [{0: Dim("rows", min=4, max=64), 1: Dim("columns", min=2, max=5)}]
    step = gradplan.compile_function(function, torch.ones(8, 3), dynamic_shapes=shapes)
    with pytest.raises(gradplan.CaptureError, match=r"rows=37|cannot serve several sizes"):
        step.save(tmp_path / "branch.gplan")
    assert_close(step(torch.ones(37, 4)), function(torch.ones(37, 4)))


def test_a_descriptions_size_may_have_a_range(tmp_path):
    description = programs.ROOT / "examples" / "fashion_mnist.json"
    plans = {size: tmp_path / f"{size}.gplan" for size in ("1..12", "12,7,1")}
    for size, path in plans.items():
        programs.gradplan("compile", description, f"--size=batch={size}", "-o", path)
    entries = json.loads(programs.gradplan("inspect", "--json", plans["1..12"]).stdout)["entries"]
    assert entries["train"]["ranges"] == {"batch": [1, 12]}
    first, second = (each["name"] for each in entries["train"]["inputs"][:2])
    for rows in (7, 13):
        data = {
            first: torch.randint(256, (rows, 28, 28), dtype=torch.uint8),
            second: torch.randint(10, (rows,)),
        }
        ranged, exact = (run_saved(path, data, tmp_path, "--steps=2") for path in plans.values())
        assert_close(ranged, exact, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (["batch=9..4"], "must be LEAST..MOST"),
        (["batch=2..x"], "whole number"),
        (["btach=2..9"], "no size 'btach'"),
    ],
)
def test_a_bad_range_is_refused(sizes, message, tmp_path):
    description, options = programs.ROOT / "examples" / "fashion_mnist.json", [f"--size={x}" for x in sizes]
    assert (
        message in programs.gradplan("compile", description, *options, "-o", tmp_path / "x", status=1).stderr
    )
