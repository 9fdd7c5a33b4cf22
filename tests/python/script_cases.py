"""Small cases of Python around a step: its arguments, its state and its effects.

Each `case_NAME(wrap)` calls `wrap` as it would call `compile_function`, and returns what it observed.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import importlib.util
import io
import itertools
import logging
import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

X = torch.tensor([1.0, 2.0, 3.0])


def before_and_after(wrap, function, change, **options):
    step = wrap(function, (X,), **options)
    first = step(X)
    change()
    return first, step(X)


def distinct_results(wrap, function):
    step = wrap(function, (X,))
    return len({tuple(step(X).tolist()) for _ in range(4)})


@contextlib.contextmanager
def installed_module(name, source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "site-packages", f"{name}.py")
        path.parent.mkdir()
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        yield module


@contextlib.contextmanager
def second_thread():
    """Any notebook, progress bar or experiment logger has one."""
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def case_aliased_argument(wrap):
    """The tensor that is being optimized is passed as an argument."""
    image = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([image], lr=0.1)

    def train(image):
        optimizer.zero_grad()
        loss = image.square().sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = wrap(train, (image,), optimizers=optimizer)
    return [step(image) for _ in range(3)], image.detach()


def case_argument_container(wrap):
    """Recurrent state is kept in a dict argument."""

    def advance(x, state):
        state["hidden"] = state["hidden"] + x
        return state["hidden"].sum()

    state = {"hidden": torch.zeros(3)}
    step = wrap(advance, (X, state))
    return step(X, state), step(X, state)


def case_argument_gradient(wrap):
    """The step calls x.requires_grad_() and backward(), and the caller reads x.grad."""

    def saliency(x):
        x.requires_grad_().square().sum().backward()

    x = X.clone()
    wrap(saliency, (x,))(x)
    return x.grad


def case_differentiable_result(wrap):
    """A compiled backbone under an eager head gets its gradient."""
    backbone, head = nn.Linear(3, 3), nn.Linear(3, 1)
    head(wrap(backbone, (X,))(X)).sum().backward()
    return backbone.weight.grad


def case_changed_configuration(wrap):
    """A configuration class that is handed to another function changes."""

    class Config:
        weight = 1.0

    def weighted(x, config):
        return x * config.weight

    return before_and_after(wrap, lambda x: weighted(x, Config), lambda: setattr(Config, "weight", 2.0))


def case_changed_installed_package(wrap):
    """A global of an installed package changes."""
    source = "TEMPERATURE = 1.0\ndef soften(x):\n    return x / TEMPERATURE\n"
    with installed_module("soft_losses", source) as package:
        return before_and_after(wrap, package.soften, lambda: setattr(package, "TEMPERATURE", 2.0))


def case_changed_environment(wrap):
    """A setting in the environment changes."""
    os.environ["LOSS_WEIGHT"] = "1"
    try:

        def weighted(x):
            return x * float(os.environ["LOSS_WEIGHT"])

        return before_and_after(wrap, weighted, lambda: os.environ.update(LOSS_WEIGHT="2"))
    finally:
        del os.environ["LOSS_WEIGHT"]


def case_changed_tensor_attribute(wrap):
    """A pruning mask that hangs on its parameter is replaced."""
    layer = nn.Linear(3, 3)
    layer.weight.mask = torch.ones(3, 3)

    def pruned(x):
        return F.linear(x, layer.weight * layer.weight.mask).detach()

    return before_and_after(wrap, pruned, lambda: setattr(layer.weight, "mask", torch.eye(3)), modules=layer)


def case_changed_optimizer_attribute(wrap):
    """An optimizer's setting, which is an attribute and not in its groups, changes."""

    class ClippedSGD(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})
            self.limit = 1.0

        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter -= group["lr"] * parameter.grad.clamp(-self.limit, self.limit)

    weight = nn.Parameter(torch.ones(3))
    optimizer = ClippedSGD([weight])

    def train(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()

    before_and_after(wrap, train, lambda: setattr(optimizer, "limit", 0.1), optimizers=optimizer)
    return weight.detach()


def case_batches_from_an_iterator(wrap):
    """The step takes its micro-batches from an iterator."""
    batches = iter([X * index for index in range(40)])
    return distinct_results(wrap, lambda x: x + sum(itertools.islice(batches, 2)))


def case_draw_in_a_library(wrap):
    """A library draws from Python's global generator, while a second thread is alive."""
    source = "from random import random\ndef mix(x):\n    return x * random()\n"
    with installed_module("mixing", source) as package, second_thread():
        return distinct_results(wrap, package.mix)


def case_log_line(wrap):
    """Each call logs a line with its loss."""
    log, logger = io.StringIO(), logging.Logger("training")
    logger.addHandler(logging.StreamHandler(log))

    def measure(x):
        logger.warning("loss %s", x.sum().item())

    step = wrap(measure, (X,))
    step(X), step(X)
    return log.getvalue()


def case_native_call(wrap):
    """Native code writes to a parameter that the step has updated."""
    weight = nn.Parameter(torch.ones(3))
    address = weight.data_ptr()

    def train(x):
        with torch.no_grad():
            weight.add_(x)
        ctypes.memset(address, 0, 4)  # stands for an extension that prunes the first weight

    step = wrap(train, (X,))
    step(X), step(X)
    return weight.detach()


def case_work_on_another_thread(wrap):
    """A worker thread computes from a parameter."""
    weight = nn.Parameter(X.clone())

    def scaled(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return x * pool.submit(lambda: weight.detach().norm()).result()

    return before_and_after(wrap, scaled, lambda: weight.data.mul_(2))


def case_saved_tensor_hooks_outside(wrap):
    """Hooks on saved tensors are set around the call."""
    model = nn.Linear(3, 1)
    with torch.autograd.graph.saved_tensors_hooks(torch.sign, lambda packed: packed):
        wrap(lambda x: model(x).sum().backward(), (X,), modules=model)(X)
    return model.weight.grad


def case_cached_draw(wrap):
    """A functools cache keeps random features fixed."""
    features = functools.cache(lambda size: torch.randn(size))
    return distinct_results(wrap, lambda x: x * features(3))


def case_write_to_an_array(wrap):
    """The step writes to a tensor that shares a NumPy array's memory."""
    totals = np.zeros(3, np.float32)

    def count(x):
        torch.from_numpy(totals).add_(x)

    step = wrap(count, (X,))
    step(X), step(X)
    return totals.tolist()


def case_number_lookup(wrap):
    """The result of item() is looked up in a dict."""
    weights, task = {1: 2.0, 2: 3.0}, torch.tensor(1)
    return wrap(lambda x, task: x * weights.get(task.item(), 1.0), (X, task))(X, task)


def case_data_between_passes(wrap):
    """BinaryConnect: the real weights are put back through .data before backward(), which uses them."""
    first, binary = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)

    def train(x):
        real = binary.weight.data.clone()
        binary.weight.data.copy_(real.sign())
        loss = binary(first(x)).square().sum()
        binary.weight.data.copy_(real)
        loss.backward()

    wrap(train, (X,), modules=[first, binary])(X)
    return first.bias.grad


def case_constant_beside_a_number(wrap):
    """One operator takes both a NumPy constant and a run-time number."""
    return wrap(lambda x, scale: torch.add(x, np.euler_gamma, alpha=scale), (X, 2.0))(X, 2.0)


CASES = {name.removeprefix("case_"): each for name, each in globals().items() if name.startswith("case_")}
