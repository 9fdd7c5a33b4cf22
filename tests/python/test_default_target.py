"""With no `target` or `arch`, a step is for the device that its tensors are on."""

import pytest
import torch
from torch import nn

import gradplan
from simulated_gpu import move_module, on_gpu_at


def on_gpu(tensor):
    return on_gpu_at(0, tensor)


@pytest.fixture
def capability(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    return lambda *number: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: number)


def compiled(**options):
    layer = move_module(nn.Linear(3, 1), on_gpu)
    return gradplan.compile(layer, on_gpu(torch.ones(2, 3)), loss=torch.sum, **options)


@pytest.mark.parametrize(
    ("number", "arch"), [((8, 0), "sm_80"), ((8, 7), "sm_86"), ((9, 0), "sm_90"), ((13, 1), "sm_120")]
)
def test_the_arch_is_the_newest_that_the_gpu_runs(number, arch, capability):
    capability(*number)
    assert compiled().report["arch"] == arch


def test_an_old_gpu_is_refused_before_compiling_unless_the_plan_is_for_another(capability):
    capability(7, 5)
    with pytest.raises(
        gradplan.Error, match=r"test_default_target.py:\d+: cuda:0 is an sm_75 GPU.*name its arch"
    ):
        compiled()
    assert compiled(arch="sm_90").report["arch"] == "sm_90"


def test_tensors_in_containers_count(capability):
    capability(9, 0)
    layer, batch = move_module(nn.Linear(3, 1), on_gpu), {"inputs": [on_gpu(torch.ones(2, 3))]}
    step = gradplan.compile_function(lambda batch: layer(batch["inputs"][0]), (batch,))
    assert (step.report["target"], step.report["arch"]) == ("cuda", "sm_90")
