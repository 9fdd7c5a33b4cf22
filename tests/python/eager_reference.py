"""Compares a compiled step's loss, gradients and buffers with PyTorch eager in float64."""

import copy

import numpy as np
import torch
from safetensors.torch import load_file

import gradplan
from programs import gradplan_run

TOLERANCE = 1e-4  # per tensor: the largest error over the largest reference value
NOISE = 1e-6  # a gradient that is zero in exact arithmetic may be this share of the largest one


def collect(module, loss):
    grads = {f"grad.{name}": p.grad for name, p in module.named_parameters() if p.grad is not None}
    kept = module.state_dict().keys()
    return {"loss": loss.detach(), **grads, **{name: b for name, b in module.named_buffers() if name in kept}}


def in_float64(module, inputs):
    return copy.deepcopy(module).double(), [
        x.double() if x.is_floating_point() else x.clone() for x in inputs
    ]


def in_eager(module, inputs):
    module, inputs = in_float64(module, inputs)
    loss = module(*inputs)
    loss.backward()
    return collect(module, loss)


def run_saved(plan, inputs, folder, *options, simulate=False):
    """Runs a plan file on tensors by name. Gives its outputs and its state."""
    outputs, state = folder / "outputs.safetensors", folder / "state.safetensors"
    for name, tensor in inputs.items():
        np.save(folder / f"{name}.npy", tensor.detach().numpy())
    files = [f"--input={name}={folder / name}.npy" for name in inputs]
    gradplan_run(plan, *files, "--output", outputs, "--save-state", state, *options, simulate=simulate)
    return {name: tensor.clone() for name, tensor in (load_file(state) | load_file(outputs)).items()}


def run_step(step, inputs, folder, *options, simulate=False):
    """Saves a step, and runs that on inputs in call order."""
    step.save(folder / "step.gplan")
    names = [slot["name"] for slot in step.report["entries"]["train"]["inputs"]]
    named = dict(zip(names, inputs, strict=True))
    return run_saved(folder / "step.gplan", named, folder, *options, simulate=simulate)


def in_gradplan(module, inputs, via, folder):
    """`via` is "python", "runner" or "simulator"."""
    step = gradplan.compile(module, inputs, target="cuda" if via == "simulator" else "cpu", precision="f32")
    if via == "python":
        return collect(module, step(*inputs))
    return run_step(step, inputs, folder, simulate=via == "simulator")


def largest(tensor):
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def assert_matches(got, expected, tolerance=TOLERANCE):
    gradients = [name for name in expected if name.startswith("grad.")]
    assert sorted(name for name in got if name.startswith("grad.")) == sorted(gradients)
    noise = NOISE * max((largest(expected[name]) for name in gradients), default=0.0)
    for name, wanted in expected.items():
        is_zero = name in gradients and largest(wanted) < NOISE * noise
        torch.testing.assert_close(
            got[name].double(),
            wanted.double(),
            rtol=0,
            atol=noise if is_zero else tolerance * largest(wanted),
            equal_nan=True,
            msg=lambda message, name=name: f"{name}: {message}",
        )
