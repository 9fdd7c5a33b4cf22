"""The steps that are counted, at sizes for a GPU, and the limits that they should meet."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision import models

import gradplan
from benchmarks.workloads import load
from benchmarks.workloads.common import Workload
from benchmarks.workloads.untuned import Classifier

ARCH = "sm_90"


@dataclass(frozen=True)
class Case:
    make: Callable[[], Workload]
    precision: str
    # The limits are judgements. A case with none is held out: no optimisation looks at it.
    milliseconds: float | None = None
    gigabytes: float | None = None
    launches: int | None = None


def classifier(make: Callable[[], nn.Module]) -> Workload:
    inputs = torch.empty(128, 3, 224, 224), torch.zeros(128, dtype=torch.long)
    return Workload(Classifier(make()), inputs, partial(torch.optim.SGD, lr=0.1, momentum=0.9))


class LanguageModel(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        loss: Tensor = self.network(input_ids=ids, labels=ids, use_cache=True).loss
        return loss


def language_model(network: nn.Module) -> Workload:
    ids = torch.zeros(8, 1024, dtype=torch.long)
    return Workload(LanguageModel(network), (ids,), partial(torch.optim.AdamW, lr=1e-4))


def llama() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16
    )
    return language_model(LlamaForCausalLM(config))


def gpt2() -> Workload:
    """With its dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return language_model(GPT2LMHeadModel(GPT2Config()))


CASES = {
    "resnet50": Case(partial(classifier, models.resnet50), "bf16", 22, 40, 450),
    "gpt": Case(partial(load, "gpt", "full"), "bf16", 20, 30, 330),
    "unet_masked": Case(partial(load, "unet_masked", "full"), "bf16", 32, 45, 240),
    "stylegan2_pl": Case(partial(load, "stylegan2_pl", "full"), "tf32", 15, 15, 290),
    "pinn": Case(partial(load, "pinn", "full"), "tf32", 1.8, 4, 100),
    "efficientnet_b0": Case(
        partial(classifier, partial(models.efficientnet_b0, dropout=0.0, stochastic_depth_prob=0.0)), "bf16"
    ),
    "mobilenet_v2": Case(partial(classifier, partial(models.mobilenet_v2, dropout=0.0)), "bf16"),
    "vit_b_16": Case(partial(classifier, models.vit_b_16), "bf16"),
    "llama": Case(llama, "bf16"),
    "gpt2": Case(gpt2, "bf16"),
}


def compile_case(case: Case, folder: Path) -> Path:
    """Gives the plan's file from the cache, since a step whose tensors have no data cannot be saved."""
    workload = case.make()
    module, inputs = workload.module.to("meta"), [x.to("meta") for x in workload.inputs]
    optimizer = workload.optimizer(module.parameters())
    with mock.patch.dict(os.environ, GRADPLAN_CACHE_DIR=str(folder)):
        gradplan.compile(
            module, inputs, optimizer=optimizer, target="cuda", arch=ARCH, precision=case.precision
        )
    (plan,) = folder.glob("*.gplan")
    return plan
