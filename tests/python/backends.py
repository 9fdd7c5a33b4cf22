"""Runs a description on the reference interpreter, or as a compiled plan, with torch tensors in and out."""

import json
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from programs import gradplan, gradplan_run, run

BACKENDS = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

DTYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "bool",
}


def describe(inputs, graph, entries, **sections):
    """A description whose inputs have the types of these tensors."""
    types = {name: f"{DTYPES[x.dtype]}{list(x.shape)}" for name, x in inputs.items()}
    return {"format": 1, "inputs": types, **sections, "graph": graph, "entries": entries}


def take_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def split(module):
    """The module's float32 state, after which it is turned to float64."""
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    module.double()
    return state


class Result(NamedTuple):
    outputs: dict[str, torch.Tensor]
    state: dict[str, torch.Tensor]


def save(path, tensors):
    save_file({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}, path)
    return path


class Model:
    """A description, given as a path or as JSON data, made ready to run on one backend."""

    def __init__(self, backend, directory, description, sizes=()):
        self.backend = backend
        self.directory = directory
        if isinstance(description, dict):
            path = directory / "model.json"
            path.write_text(json.dumps(description, indent=1))
            description = path
        self.program = [description, *(word for size in sizes for word in ("--size", size))]
        if backend != "reference":
            plan = directory / f"{backend}.gplan"
            gradplan("compile", *self.program, "--target", backend, "-o", plan)
            self.program = [plan]

    def launch(self, inputs, state=None, entry=None, steps=1, settings=None, status=0):
        """Calls an entry `steps` times on the same inputs, and returns the finished process."""
        __tracebackhide__ = True
        arguments = [*self.program, "--steps", steps]
        arguments += ["--output", self.directory / "outputs.safetensors"]
        arguments += ["--save-state", self.directory / "after.safetensors"]
        inputs_file = save(self.directory / "inputs.safetensors", inputs)
        for name in inputs:
            arguments += ["--input", f"{name}={inputs_file}"]
        for name, value in (settings or {}).items():
            if self.backend == "reference":
                state = (state or {}) | {name: torch.tensor(value, dtype=torch.float64)}
            else:
                arguments += ["--set", f"{name}={value}"]
        if state:
            arguments += ["--state", save(self.directory / "before.safetensors", state)]
        if entry:
            arguments += ["--entry", entry]
        if self.backend == "reference":
            return run("gradplan-reference", *arguments, status=status)
        return gradplan_run(*arguments, status=status, simulate=self.backend == "cuda")

    def __call__(self, inputs, state=None, entry=None, steps=1, settings=None):
        """The last call's outputs, and the state after it."""
        __tracebackhide__ = True
        self.launch(inputs, state, entry, steps, settings)
        files = (load_file(self.directory / f"{name}.safetensors") for name in ("outputs", "after"))
        return Result(*({name: tensor.clone() for name, tensor in file.items()} for file in files))

    def assert_matches(self, actual, expected):
        """Floats match to a fraction of their tensor's largest finite value, and all else exactly."""
        __tracebackhide__ = True
        fraction = 1e-10 if self.backend == "reference" else 1e-4
        for name, wanted in expected.items():
            got, bound = actual[name], 0
            if wanted.is_floating_point():
                got, wanted = got.double(), wanted.detach().double()
                bound = fraction * wanted.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=bound, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}"
            )
