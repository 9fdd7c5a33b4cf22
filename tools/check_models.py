#!/usr/bin/env python3
"""Trains a tiny model of each causal and masked language model in transformers, under jit and in eager.

    .venv/bin/python tools/check_models.py 'Llama*' 'Bert*'
    .venv/bin/python tools/check_models.py --resume build/models.jsonl --write docs/models.md

A wrong answer, a crash or any error that eager lacks gives status 1.
"""

import argparse
import fnmatch
import gc
import json
import logging
import os
import resource
import statistics
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

import gradplan
import tiny_models
from apart import each_apart

LENGTHS = [12, 16] * 4  # of each step's batch. No batch comes twice
TOLERANCE = 1e-3  # of the largest loss, gradient or weight, or of a buffer's largest value
SECONDS = 900
MOST_BYTES = 6 << 30  # that one model's process may allocate
TABLE_START = "<!-- tools/check_models.py writes the rest of this page. -->\n"


@dataclass
class Outcome:
    name: str
    verdict: Literal["matches", "wrong", "fails", "untrainable"]
    share: float = 0.0  # of eager's multiply-adds in the later half of the steps, which PyTorch was spared
    notes: list[str] = field(default_factory=list)


class EagerWork:
    """Counts the multiply-adds of products and convolutions in PyTorch's own kernels, below every mode."""

    def __init__(self) -> None:
        self.total = 0
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        kernels: dict[str, Callable[..., Tensor]] = {"convolution": self._convolve}
        for name, left in {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}.items():
            kernels[name] = partial(self._multiply, getattr(torch.ops.aten, name).out, left)
        for name, kernel in kernels.items():
            self._library.impl(name, kernel, "CPU")  # type: ignore[no-untyped-call]

    def _multiply(self, kernel: Any, left: int, *operands: Tensor, **scales: Any) -> Tensor:
        product: Tensor = kernel(*operands, **scales, out=operands[left].new_empty(0))
        self.total += product.numel() * operands[left].size(-1)
        return product

    def _convolve(self, image: Tensor, weight: Tensor, *options: Any) -> Tensor:
        result: Tensor = torch.ops.aten._convolution(image, weight, *options, False, False, True, True)
        self.total += result.numel() * weight[0].numel()
        return result


@dataclass
class Training:
    results: dict[str, Tensor]
    later_work: int
    step: Any


def train(name: str, work: EagerWork, via: str) -> Training:
    model = tiny_models.build(name)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(parameters, 1e-3)
    # The sum of all steps' gradients, whose errors the weights would hide.
    total = [torch.zeros_like(each) for each in parameters]

    def step(ids: Tensor, mask: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = tiny_models.loss_of(model, ids, mask)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        return loss.detach()

    compiled: Any = None if via == "eager" else gradplan.jit(model if via == "module" else step)
    losses, counts = [], []
    for batch in tiny_models.batches(LENGTHS):
        counts.append(work.total)
        losses.append((compiled if via == "jit" else step)(*batch))
        for each, parameter in zip(total, parameters, strict=True):
            each += 0 if parameter.grad is None else parameter.grad
    results = {"the losses": torch.stack(losses), "the gradients": nn.utils.parameters_to_vector(total)}
    results |= {"the weights": nn.utils.parameters_to_vector(parameters), **dict(model.named_buffers())}
    return Training(results, work.total - counts[len(counts) // 2], compiled)


def differences(got: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    found = [f"only one has {name}" for name in got.keys() ^ expected.keys()]
    for name in got.keys() & expected.keys():
        have, want = (each[name].detach().to(torch.complex128) for each in (got, expected))
        allowed = TOLERANCE * float(want.abs().nan_to_num(0, 0, 0).max()) if want.numel() else 0.0
        if have.shape != want.shape:
            found.append(f"{name} has the shape {tuple(have.shape)}, not {tuple(want.shape)}")
        elif not torch.allclose(have, want, rtol=0, atol=allowed, equal_nan=True):
            found.append(f"off by {(have - want).abs().max():.1e} in {name}, where {allowed:.1e} is allowed")
    return found


def summary_of(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def check(name: str, via: str) -> Outcome:
    work = EagerWork()
    try:
        eager = train(name, work, "eager")
        if not all(eager.results[each].isfinite().all() for each in ("the losses", "the gradients")):
            raise ArithmeticError("its loss or a gradient is not finite")
    except Exception as error:
        return Outcome(name, "untrainable", notes=[summary_of(error)])
    try:
        ours = train(name, work, via)
    except Exception as error:
        return Outcome(name, "fails", notes=[summary_of(error)])
    if wrong := differences(ours.results, eager.results):
        return Outcome(name, "wrong", notes=wrong)
    share = max(0.0, 1 - ours.later_work / eager.later_work)
    causes = gradplan.explain(ours.step).eager_causes if share < 1 else []
    notes = [f"{each.where.partition(' (')[0].rpartition('/')[2]}: {each.why}" for each in causes]
    return Outcome(name, "matches", share, notes)


def check_within_memory(via: str, name: str) -> Outcome:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    return check(name, via)


def totals(outcomes: Sequence[Outcome]) -> str:
    trained = [each for each in outcomes if each.verdict != "untrainable"]
    matching, wrong, failing = (
        sum(each.verdict == verdict for each in trained) for verdict in ("matches", "wrong", "fails")
    )
    share = statistics.mean([each.share for each in trained] or [0])
    return (
        f"Eager trains {len(trained)} of the {len(outcomes)} models. Of those, {matching} match it, {wrong} "
        f"are wrong and {failing} fail. The mean compiled share is {share:.1%}."
    )


def tables(outcomes: Sequence[Outcome]) -> str:
    versions = f"torch {torch.__version__.partition('+')[0]} and transformers {transformers.__version__}"
    lines = ["", f"This run used {versions}.", totals(outcomes), "", "### Wholly compiled", ""]
    lines += ["| Class | Models |", "| --- | --- |"]
    whole: dict[str, list[str]] = defaultdict(list)
    others = []
    for each in outcomes:
        if each.verdict == "matches" and each.share == 1:
            ending = next((x for x in ("ForCausalLM", "ForMaskedLM") if each.name.endswith(x)), "")
            whole[ending].append(each.name.removesuffix(ending))
        else:
            others.append(each)
    for ending, names in sorted(whole.items(), key=lambda pair: -len(pair[1])):
        lines.append(f"| {f'`…{ending}`' if ending else 'Other names'} ({len(names)}) | {', '.join(names)} |")
    if others:
        lines += ["", "### The others", "", "| Model | Result | Cause |", "| --- | --- | --- |"]
    for each in others:
        words = {"matches": f"{each.share:.0%} compiled", "untrainable": "Not trained in eager"}
        cause = next(iter(each.notes), "PyTorch runs an operator at a pause").partition(". ")[0]
        lines.append(f"| {each.name} | {words.get(each.verdict, each.verdict.capitalize())} | {cause} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="the classes to check; all by default")
    parser.add_argument("--via", choices=("jit", "module"), default="jit", help="jit the step, or the model")
    parser.add_argument(
        "--resume", type=Path, metavar="FILE", help="keep outcomes here, and skip those it has"
    )
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace the tables that end this page")
    arguments = parser.parse_args()
    matches = partial(fnmatch.filter, tiny_models.language_models())
    names = sorted({name for pattern in arguments.patterns for name in matches(pattern)}, key=str.lower)
    if not names:
        parser.error("no model has such a name")
    lines = (
        arguments.resume.read_text().splitlines() if arguments.resume and arguments.resume.exists() else []
    )
    known = {each["name"]: Outcome(**each) for each in map(json.loads, lines)}

    torch.set_num_threads(1)  # threads do not survive a fork
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADPLAN_CACHE_DIR"] = cache
        torch.optim.SGD(tiny_models.build("LlamaForCausalLM").parameters())  # loads what all processes need
        gc.freeze()  # so that their collectors leave the shared pages alone
        for name, outcome in each_apart(
            partial(check_within_memory, arguments.via),
            [each for each in names if each not in known],
            lambda name, why: Outcome(name, "fails", notes=[why]),
            seconds=SECONDS,
        ):
            known[name] = outcome
            share = f", {outcome.share:.0%} compiled" * (outcome.verdict == "matches")
            print(f"{name}: {outcome.verdict}{share}", *outcome.notes, sep="\n    ", flush=True)
            if arguments.resume:
                with arguments.resume.open("a") as file:
                    print(json.dumps(asdict(outcome)), file=file)

    outcomes = [known[name] for name in names]
    print(totals(outcomes))
    if arguments.write:
        introduction = arguments.write.read_text().partition(TABLE_START)[0]
        arguments.write.write_text(introduction + TABLE_START + tables(outcomes))
    return int(any(each.verdict in ("wrong", "fails") for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
