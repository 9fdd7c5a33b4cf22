"""The JSON examples at their real sizes: trained on Fashion-MNIST, and assembled for real GPUs."""

import gzip
import subprocess
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from programs import FASHION_MNIST, ROOT, cuda_tool, gradplan, gradplan_run


def files(part):
    return [
        f"--input=image={FASHION_MNIST}/{part}-images-idx3-ubyte.gz",
        f"--input=label={FASHION_MNIST}/{part}-labels-idx1-ubyte.gz",
    ]


def read_idx(name, header_bytes):
    return torch.tensor(
        np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes())[header_bytes:], np.uint8)
    )


def train_and_evaluate(model, folder, steps):
    plan, weights, outputs = (
        folder / "model.gplan",
        folder / "weights.safetensors",
        folder / "out.safetensors",
    )
    gradplan("compile", model, "--size", "batch=64,16", "-o", plan)
    gradplan_run(plan, *files("train"), "--steps", steps, "--save-state", weights)
    gradplan_run(plan, "--entry", "eval", *files("t10k"), "--state", weights, "--output", outputs)
    return load_file(weights), load_file(outputs)


@pytest.mark.fashion_mnist
def test_saved_weights_give_the_same_predictions_in_pytorch(tmp_path):
    weights, outputs = train_and_evaluate(ROOT / "tests/python/models/interface_example.json", tmp_path, 300)
    layers = OrderedDict(c1=nn.Conv2d(1, 32, 3, padding=1), relu=nn.ReLU(), pool=nn.MaxPool2d(2))
    net = nn.Sequential(OrderedDict(layers, flatten=nn.Flatten(), logits=nn.Linear(32 * 14 * 14, 10)))
    net.load_state_dict({name: weights[name] for name in net.state_dict()})
    images = read_idx("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    with torch.no_grad():
        logits = torch.cat([net(batch) for batch in images.split(500)])
    torch.testing.assert_close(outputs["logits"], logits, rtol=0, atol=1e-4 * logits.abs().max().item())
    assert (logits.argmax(1) == read_idx("t10k-labels-idx1-ubyte.gz", 8)).float().mean() > 0.8


@pytest.mark.fashion_mnist
def test_the_gradient_penalty_example_learns(tmp_path):
    _, outputs = train_and_evaluate(ROOT / "examples/gradient_penalty.json", tmp_path, 500)
    assert outputs["accuracy"] > 0.75


@pytest.mark.cuda
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("example", ["fashion_mnist", "gradient_penalty"])
def test_every_kernel_passes_ptxas(example, arch, tmp_path):
    ptx = tmp_path / "kernels.ptx"
    ptx.write_text(
        gradplan("dump", ROOT / f"examples/{example}.json", "--emit", "ptx", "--arch", arch).stdout
    )
    assert ptx.read_text().count(".entry") > 10
    subprocess.run([cuda_tool("ptxas"), f"-arch={arch}", ptx, "-o", tmp_path / "kernels.cubin"], check=True)
