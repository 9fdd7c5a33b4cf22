#!/usr/bin/env python3
"""Trains with PyTorch's databases of modules and optimizers, and timm's optimizers, under jit and in eager.

    .venv/bin/python tools/check_steps.py
    .venv/bin/python tools/check_steps.py --only 'optim.*' nn.LSTM timm.lamb --samples 4

An entry may run in eager. A wrong answer, a crash or any error gives status 1.
"""

import argparse
import copy
import enum
import fnmatch
import gc
import logging
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from timm.optim._optim_factory import create_optimizer_v2, get_optimizer_info, list_optimizers
from torch import Tensor, nn
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map_only

import gradplan
from apart import each_apart
from gradplan._capture.base.seeds import draw_seed
from gradplan._capture.eager.draws import PlanDraws

TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4, torch.bfloat16: 1e-2}
"""As a fraction of a tensor's largest finite value, or of 1 if that is less. Several optimizers keep float32
scalars beside float64 parameters."""

IN_BFLOAT16 = ["optim.Muon", "timm.*muon*"]
"""They iterate in bfloat16 whatever the parameters' dtype, so all their results have its tolerance."""

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Results = dict[str, Any]
Sample = Callable[[Wrap], Results]
"""Builds a step, wraps it, calls it several times, and returns all that the calls computed."""


class Verdict(enum.IntEnum):
    """From best to worst."""

    COMPILED = 0
    EAGER = 1
    WRONG = 2
    FAILED = 3

    def __str__(self) -> str:
        return ("matches and compiled", "matches but ran in eager", "WRONG", "FAILED")[self]


@dataclass(order=True)
class Outcome:
    verdict: Verdict
    note: str = ""


def module_results(module: nn.Module) -> Results:
    gradients = {f"{name}.grad": each.grad for name, each in module.named_parameters()}
    return module.state_dict() | gradients


def train_module(entry: Any, sample: Any, wrap: Wrap) -> Results:
    """Three calls in training mode, and three in evaluation mode if that differs."""
    made = copy.deepcopy(sample.constructor_input)
    given = sample.forward_input
    module = entry.module_cls(*made.args, **made.kwargs).double()
    parameters = list(module.parameters())
    optimizer = torch.optim.SGD(parameters, 0.01, momentum=0.9) if parameters else None

    def step(*args: Any, **kwargs: Any) -> list[Tensor]:
        module.zero_grad()
        outputs = [each for each in tree_leaves(module(*args, **kwargs)) if isinstance(each, Tensor)]
        losses = [each.sin().mean() for each in outputs if each.requires_grad]
        if losses:
            torch.autograd.backward(torch.stack(losses).sum())
        if optimizer:
            optimizer.step()
        return [each.detach() for each in outputs]

    def afresh(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    wrapped, results = wrap(step), {}
    for call in range(6 if entry.train_and_eval_differ else 3):
        module.train(call < 3)
        args, kwargs = tree_map_only(Tensor, afresh, (given.args, given.kwargs))
        results[f"outputs of call {call}"] = wrapped(*args, **kwargs)
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        results[f"inputs of call {call}"] = [(each, each.grad) for each in inputs]
    return results | module_results(module)


def train_with(
    make: Callable[[nn.Module], torch.optim.Optimizer],
    wrap: Wrap,
    *,
    bias: bool = True,
    closure: bool = False,
    sparse: bool = False,
    create_graph: bool = False,
) -> Results:
    """Five calls on new batches, with a scheduler in the step."""
    layers = [nn.Embedding(5, 3, sparse=True)] if sparse else [nn.Linear(4, 5, bias), nn.Linear(5, 3, bias)]
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh()))).double()
    optimizer = make(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    inputs = torch.randint(5, (5, 6)) if sparse else torch.randn(5, 6, 4, dtype=torch.float64)
    targets = torch.randn(5, 6, 3, dtype=torch.float64)

    def step(x: Tensor, y: Tensor) -> Tensor:
        def evaluate() -> Any:
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            loss.backward(create_graph=create_graph)
            return loss

        loss: Any = optimizer.step(evaluate) if closure else evaluate()
        if not closure:
            optimizer.step()
        scheduler.step()
        return torch.detach(loss)

    losses = list(map(wrap(step), inputs, targets))
    saved = optimizer.state_dict()
    state = {f"{key} of {index}": value for index, of in saved["state"].items() for key, value in of.items()}
    rates = [group["lr"] for group in saved["param_groups"]]
    return {"losses": losses, "rates": rates} | module_results(model) | state


def module_samples(entry: Any) -> Iterator[Sample]:
    options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True, "training": True}
    for sample in entry.module_inputs_func(entry, **options):
        if sample.forward_input is not None:
            yield partial(train_module, entry, sample)


def optimizer_samples(entry: Any) -> Iterator[Sample]:
    def make(options: dict[str, Any], model: nn.Module) -> Any:
        return entry.optim_cls(model.parameters(), **copy.deepcopy(options))

    for sample in entry.optim_inputs_func(device="cpu"):
        yield partial(
            train_with,
            partial(make, sample.kwargs),
            bias=entry.name != "Muon",  # it takes only matrices
            closure=entry.step_requires_closure,
            sparse=entry.only_supports_sparse_grads,
        )


def timm_samples(name: str) -> Iterator[Sample]:
    make = partial(create_optimizer_v2, opt=name, lr=0.01, weight_decay=0.01)
    yield partial(train_with, make, create_graph=get_optimizer_info(name).second_order)


def find_entries(patterns: Sequence[str]) -> dict[str, Callable[[], Iterator[Sample]]]:
    timm_names: Any = list_optimizers(exclude_filters=["bnb*", "fused*"])  # these need a GPU
    entries: dict[str, Callable[[], Iterator[Sample]]] = {
        **{each.name: partial(module_samples, each) for each in module_db},
        **{f"optim.{each.name}": partial(optimizer_samples, each) for each in optim_db},
        **{f"timm.{name}": partial(timm_samples, name) for name in timm_names},
    }
    return {name: samples for name, samples in entries.items() if matches(name, patterns)}


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def run(sample: Sample, wrap: Wrap) -> Results:
    random.seed(0)
    torch.manual_seed(0)
    return sample(wrap)


def difference(got: Any, expected: Any, least_tolerance: float, compare_values: bool) -> str | None:
    if type(got) is not type(expected):
        return f"is a {type(got).__name__}, not a {type(expected).__name__}"
    if not isinstance(expected, Tensor | float):
        return None if got == expected else f"is {got}, not {expected}"
    if isinstance(expected, float):
        got, expected = torch.tensor([got, expected], dtype=torch.float64)
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}"
    tolerance = max(least_tolerance, TOLERANCE.get(expected.dtype, 0))
    got, expected = (each.detach().to_dense().double() for each in (got, expected))
    allowed = tolerance * max([1.0, *expected.abs().nan_to_num(0, 0, 0).flatten().tolist()])
    if compare_values and not torch.allclose(got, expected, rtol=0, atol=allowed, equal_nan=True):
        return f"is off by {(got - expected).abs().max():.1e}, where {allowed:.1e} is allowed"
    return None


def first_difference(
    got: Results, expected: Results, least_tolerance: float = 0.0, compare_values: bool = True
) -> str | None:
    if got.keys() != expected.keys():
        return f"only one run has {sorted(got.keys() ^ expected.keys())}"
    for name in expected:
        ours, theirs = tree_leaves(got[name]), tree_leaves(expected[name])
        if len(ours) != len(theirs):
            return f"{name} has {len(ours)} values, not {len(theirs)}"
        for have, want in zip(ours, theirs, strict=True):
            if found := difference(have, want, least_tolerance, compare_values):
                return f"{name} {found}"
    return None


def drawing_as_plans_do(step: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with PlanDraws(draw_seed):
            return step(*args, **kwargs)

    return call


def check_sample(sample: Sample, least_tolerance: float) -> Outcome:
    """A call that goes on in eager draws as eager does. So a random step gets a budget, if it compiles."""
    steps = []

    def wrap(step: Callable[..., Any], budget: str | None = None) -> Any:
        steps.append(gradplan.jit(step, memory_budget=budget))
        return steps[-1]

    expected, with_our_draws = run(sample, lambda step: step), run(sample, drawing_as_plans_do)
    is_random, got = first_difference(with_our_draws, expected) is not None, None
    try:
        if is_random:
            with suppress(gradplan.CaptureError):
                got, expected, is_random = run(sample, partial(wrap, budget="1GiB")), with_our_draws, False
        got = got or run(sample, wrap)
    except Exception as error:
        return Outcome(Verdict.FAILED, f"{type(error).__name__}: {error}")
    if found := first_difference(got, expected, least_tolerance, compare_values=not is_random):
        return Outcome(Verdict.WRONG, found)
    # A new path, such as the one after an optimizer's first step, may run once in eager.
    report = gradplan.explain(steps[-1])
    notes = ["it is random, so only shapes are compared"] * is_random
    if report.compiled_calls > report.eager_calls:
        return Outcome(Verdict.COMPILED, "".join(notes))
    notes += [f"{each.where}: {each.why}" for each in report.eager_causes[:1]]
    return Outcome(Verdict.EAGER, "; ".join(notes))


def check_entry(name: str, count: int) -> Outcome:
    """The worst outcome among its samples."""
    torch.manual_seed(0)
    samples = list(find_entries([name])[name]())
    random.Random(0).shuffle(samples)
    least_tolerance = TOLERANCE[torch.bfloat16] if matches(name, IN_BFLOAT16) else 0.0
    return max(check_sample(sample, least_tolerance) for sample in samples[:count])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="the entries to check")
    parser.add_argument("--samples", type=int, default=2, help="the most for each entry")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if min(arguments.samples, arguments.jobs) < 1:
        parser.error("--samples and --jobs must be positive")
    names = list(find_entries(arguments.only))
    if not names:
        parser.error("no entry has such a name")

    torch.set_num_threads(1)  # threads do not survive a fork
    warnings.simplefilter("ignore")
    logging.getLogger("gradplan").setLevel(logging.ERROR)
    torch.compiler.set_stance("force_eager")  # timm's Kron would spend a minute in Inductor
    verdicts = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADPLAN_CACHE_DIR"] = cache
        check_entry("nn.Linear", 1)  # loads what all the processes need
        gc.freeze()  # so that their collectors leave the shared pages alone
        for name, outcome in each_apart(
            lambda name: check_entry(name, arguments.samples),
            names,
            lambda _, why: Outcome(Verdict.FAILED, why),
            arguments.jobs,
        ):
            verdicts.append(outcome.verdict)
            print(f"{name}: {outcome.verdict!s}" + (outcome.note and f"\n    {outcome.note}"), flush=True)
    print(", ".join(f"{verdicts.count(each)} {each.name.lower()}" for each in Verdict))
    return int(max(verdicts) >= Verdict.WRONG)


if __name__ == "__main__":
    sys.exit(main())
