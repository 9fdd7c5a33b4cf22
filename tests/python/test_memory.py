"""Budgets and checkpoints save memory, and change no result."""

import json

import pytest
import torch
from benchmarks.workloads import NAMES, load

import gradplan
import programs
from backends import Model, describe
from eager_reference import assert_matches, collect, in_eager
from gradplan import _cache

EVERY_REWRITE_PAYS = {
    "min_winograd_gain": 0,
    "min_winograd_channels": 1,
    "min_band_rows": 1,
    "chunk_overhead": 1e9,
    "recompute_price": 256,
    "recompute_share": 3,
    "min_saved_bytes": 0,
    "nests_scans": 1,
}


@pytest.mark.parametrize("name", NAMES)
def test_workload_has_eagers_gradients_with_every_rewrite_forced(name, monkeypatch):
    plan_for = _cache.plan_for
    monkeypatch.setattr(
        _cache,
        "plan_for",
        lambda state, entries, settings: plan_for(state, entries, {**settings, "costs": EVERY_REWRITE_PAYS}),
    )
    workload = load(name, "tiny")
    expected = in_eager(workload.module, workload.inputs)
    step = gradplan.compile(workload.module, workload.inputs)
    assert_matches(collect(workload.module, step(*workload.inputs)), expected)


@pytest.mark.parametrize("name", ["pyramid_seg", "gpt", "pinn"])
def test_the_smallest_budget_compiles_and_gives_eagers_gradients(name):
    workload = load(name, "tiny")
    expected = in_eager(workload.module, workload.inputs)
    with pytest.raises(gradplan.BudgetError, match=rf"{name}\.py:\d+") as refusal:
        gradplan.compile(workload.module, workload.inputs, memory_budget=1)
    smallest = refusal.value.minimum_bytes
    with pytest.raises(gradplan.BudgetError):
        gradplan.compile(workload.module, workload.inputs, memory_budget=smallest - 1)
    step = gradplan.compile(workload.module, workload.inputs, memory_budget=smallest)
    assert step.report["peak_bytes"] <= smallest
    assert_matches(collect(workload.module, step(*workload.inputs)), expected)


def test_a_description_takes_less_with_checkpoints_or_a_budget(tmp_path):
    block = {
        "inputs": ["x"],
        "graph": [
            {"op": "linear", "out_features": 64},
            {"op": "tanh"},
            {"op": "dropout", "p": 0.25},
            {"op": "linear", "out_features": 8},
        ],
    }
    inputs = {"x": torch.randn(509, 8)}
    train = {"train": {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.5}}}

    def build(name, use, budget=None):
        graph = [{"name": f"block{i}", **use, **({} if i else {"args": ["x"]})} for i in range(6)]
        graph.append({"name": "loss", "op": "mse_loss", "args": ["block5", 1]})
        folder = tmp_path / name
        folder.mkdir()
        model = Model("cpu", folder, describe(inputs, graph, train, blocks={"pair": block}))
        if budget:
            programs.gradplan(
                "compile", folder / "model.json", "--memory-budget", budget, "-o", *model.program
            )
        return model, json.loads(programs.gradplan("inspect", "--json", *model.program).stdout)

    plain, ample = build("plain", {"op": "pair"})
    expected = plain(inputs, steps=2)
    budget = ample["peak_bytes"] - ample["arena_bytes"] // 2
    for model, report in (
        build("checkpoint", {"op": "checkpoint", "block": "pair"}),
        build("budget", {"op": "pair"}, budget),
    ):
        assert report["arena_bytes"] < 0.6 * ample["arena_bytes"]
        assert report["entries"]["train"]["recomputed_flops"] > 0
        for got, wanted in zip(model(inputs, steps=2), expected, strict=True):
            model.assert_matches(got, wanted)


class Volume(torch.nn.Module):
    """Its sides are odd, and its windows are strided, dilated and upsampled."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Conv3d(1, 4, 3, padding=1)
        self.down = torch.nn.Conv3d(4, 8, 3, stride=2, padding=1)
        self.last = torch.nn.Conv3d(8, 3, 3, padding=2, dilation=2)

    def forward(self, x):
        x = self.down(self.first(x).tanh()).tanh()
        return self.last(torch.nn.functional.interpolate(x, scale_factor=2, mode="trilinear")).square().mean()


def test_one_volume_is_cut_through_overlapping_windows():
    torch.manual_seed(0)
    module, inputs = Volume().double(), [torch.randn(1, 1, 101, 7, 9, dtype=torch.float64)]
    expected = in_eager(module, inputs)
    with pytest.raises(gradplan.BudgetError) as refusal:
        gradplan.compile(module, inputs, memory_budget=1, max_threads=1)
    step = gradplan.compile(module, inputs, memory_budget=refusal.value.minimum_bytes, max_threads=1)
    launches = step.report["entries"]["train"]["launches"]
    assert any(each["runs"] > 1 and each["module"] == "last" for each in launches if "conv" in each["name"])
    assert_matches(collect(module, step(*inputs)), expected, tolerance=1e-9)
