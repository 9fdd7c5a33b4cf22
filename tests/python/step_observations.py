"""Runs a generated scenario, and lists all that its caller could observe after each call."""

import contextlib
import io
import linecache
import math
import types
import warnings
import zlib

import numpy as np
import torch
from torch import Tensor, nn


class UnfitScenario(Exception):
    pass


class Snapshot:
    """Flattens Python objects into `values`, by path. Tensors and arrays are copied."""

    def __init__(self, variables):
        self.values = {}
        self.memories = []  # an array that shares the memory of each tensor or array
        self._first_paths = {}
        self._alive = []  # so that no id is used twice
        for name in sorted(variables):
            self._add(name, variables[name])

    def _add(self, path, value):
        match value:
            case Tensor():
                self._add_tensor(path, value)
            case np.ndarray():
                self.values[path] = value.copy()
                self.memories.append(value)
            case None | bool() | int() | float() | str():
                self.values[path] = value
            case dict():
                for key in sorted(value, key=str):
                    self._add(f"{path}[{key!r}]", value[key])
            case list() | tuple():
                self.values[f"len({path})"] = len(value)
                self._add(path, dict(enumerate(value)))
            case nn.Module():
                self._add(path, value.state_dict(keep_vars=True))
            case torch.optim.Optimizer():
                self._add(path, value.state_dict())
            case types.SimpleNamespace():
                self._add(path, vars(value))
            case io.BytesIO():
                self._add(f"load({path})", torch.load(io.BytesIO(value.getvalue())))

    def _add_tensor(self, path, tensor):
        if id(tensor) in self._first_paths:
            self.values[path] = f"the same object as {self._first_paths[id(tensor)]}"
            return
        self._first_paths[id(tensor)] = path
        self._alive.append(tensor)
        # Not numpy(), which would mark the storage as shared with NumPy, and so change the next call.
        self.values[path] = tensor.detach().clone().numpy()
        self.memories.append(tensor.data)
        self.values[f"type({path})"] = type(tensor).__name__
        # What the step has differentiated may come back detached. Scenarios log the other results' flags.
        self.values[f"{path} is a leaf that requires grad"] = tensor.is_leaf and tensor.requires_grad
        if tensor.is_leaf and tensor.grad is not None:
            self._add(f"{path}.grad", tensor.grad)
        if hasattr(tensor, "note"):
            self._add(f"{path}.note", tensor.note)


def observe(source, wrap):
    """A snapshot after each call, and a last one that shows which tensors share memory."""
    name = f"<scenario {zlib.crc32(source.encode()):08x}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope, last, snapshots, printed = {}, {}, [], io.StringIO()
    exec(compile(source, name, "exec"), scope)

    def after_call(variables):
        last.update(variables, printed=printed.getvalue())
        snapshots.append(Snapshot(last).values)

    with contextlib.redirect_stdout(printed), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scope["scenario"](wrap, after_call)
        for number, memory in enumerate(Snapshot(last).memories):
            memory += number % 7 + 1
        snapshots.append(Snapshot(last).values)
    return snapshots


def nudged(step):
    def call(x, *rest):
        x.data.mul_(1 + 4 * torch.finfo(x.dtype).eps)
        return step(x, *rest)

    return call


def refusing_unnoticed_writes(forward):
    """To a parameter or a saved tensor, before backward. docs/from-pytorch.md lists this difference."""

    def pack(tensor):
        layer = forward.__closure__[forward.__code__.co_freevars.index("layer")].cell_contents
        return [
            (each if each.is_leaf else each.detach(), each.detach().clone())
            for each in (tensor, *layer.parameters())
        ]

    def unpack(pairs):
        if not all(torch.equal(*each) for each in pairs):
            raise UnfitScenario
        return pairs[0][0]

    def call(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return forward(*arguments)

    return call


def observe_eager(source, tolerance):
    """A scenario is unfit if eager rejects it, or if it amplifies rounding to near the tolerance."""
    try:
        snapshots = observe(source, lambda step: step)
        if "@wrap" in source:
            observe(source, refusing_unnoticed_writes)
    except Exception as error:
        raise UnfitScenario from error
    if first_difference(observe(source, nudged), snapshots, tolerance / 30):
        raise UnfitScenario
    return snapshots


def are_close(got, expected, tolerance):
    if type(got) is not type(expected):
        return False
    if isinstance(expected, np.ndarray):
        allowed = tolerance * abs(expected).max(initial=1)
        alike = (got.shape, got.dtype) == (expected.shape, expected.dtype)
        return alike and np.allclose(got, expected, rtol=0, atol=allowed)
    if isinstance(expected, float):
        return math.isclose(got, expected, rel_tol=tolerance, abs_tol=tolerance)
    return got == expected


def first_difference(got, expected, tolerance):
    moments = [f"after call {i}" for i in range(len(expected) - 1)] + ["after a write to every tensor"]
    for moment, ours, theirs in zip(moments, got, expected, strict=True):
        for path in theirs | ours:
            have, want = ours.get(path, "missing"), theirs.get(path, "missing")
            if not are_close(have, want, tolerance):
                return f"{moment}, {path} is\n{have!r}\nbut in eager it is\n{want!r}"
    return None
