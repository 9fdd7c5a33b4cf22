#!/usr/bin/env python3
"""Compiles samples from PyTorch's operator database, and compares values and two derivatives with eager.

    .venv/bin/python tools/check_operators.py 'nn.functional.*' --samples 20
    .venv/bin/python tools/check_operators.py --write docs/operators.md
    .venv/bin/python tools/check_operators.py --jit

An entry may be refused with a CaptureError, or under jit may pause or run in eager. A wrong answer, a crash
or any other error, such as an InternalError, gives status 1.
"""

import argparse
import enum
import fnmatch
import gc
import os
import random
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradplan
from apart import each_apart

DTYPES = {
    name: getattr(torch, name)
    for name in ("float64", "float32", "int64", "int32", "uint8", "bool", "complex128")
}
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 0.0, torch.bfloat16: 0.0}
"""As a fraction of a tensor's largest finite value, or of 1 if that is less."""

LIMIT = ": a compiled "
"""Starts the message of a check that eager lacks, which refuses a sample when it runs."""

TABLE_START = "<!-- tools/check_operators.py writes the rest of this page. -->\n"

# The database seeds its random operators within the call, which a compiled step refuses.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # type: ignore[attr-defined]


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class Verdict(enum.IntEnum):
    """From best to worst."""

    MATCHES = 0
    PAUSED = 1  # under jit. An operator that PyTorch runs on small arguments alone needs no pause
    REFUSED = 2  # or under jit, run in eager
    WRONG = 3
    FAILED = 4


@dataclass
class Outcome:
    """Of one entry."""

    name: str
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    order: int = 0  # the highest derivative that matched
    is_random: bool = False

    @property
    def worst(self) -> Verdict:
        return max(self.verdicts)


class Sample:
    """A call of an operator, as a function of its tensors and of a cotangent for each derivative taken."""

    def __init__(self, entry: Any, sample: Any) -> None:
        self.entry = entry
        self.description: str = sample.summary()
        self._leaves, self._structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self._tensors = [each for each in self._leaves if isinstance(each, Tensor)]
        self._varies = [each.requires_grad for each in self._tensors]
        self.inputs = [each.detach().clone() for each in self._tensors]
        self.order = 0
        before = torch.get_rng_state()
        self.expected = self(self.inputs)
        self.is_random = not torch.equal(before, torch.get_rng_state())
        self.has_values = not self.is_random and "empty" not in entry.name.split("_")
        while self.has_values and self.order < (2 if entry.supports_gradgrad else 1) and self._go_deeper():
            pass

    def _go_deeper(self) -> bool:
        cotangents = [torch.randn_like(each) for each in self.expected[-1] if is_inexact(each.dtype)]
        if not any(self._varies) or not any(each.requires_grad for each in self.expected[-1]):
            return False
        self.order += 1
        try:
            self.expected = self(self.inputs + cotangents)
        except (RuntimeError, NotImplementedError):  # eager lacks this derivative
            self.order -= 1
            return False
        self.inputs += cotangents
        return True

    def __call__(self, inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """The results, then each order of derivatives."""
        remaining = iter(inputs)
        tensors = [next(remaining).clone().requires_grad_(varies) for varies in self._varies]
        given = iter(tensors)
        leaves = [next(given).clone() if isinstance(each, Tensor) else each for each in self._leaves]
        first, args, kwargs = tree_unflatten(leaves, self._structure)
        results = tree_leaves(self.entry.op(first, *args, **kwargs))
        orders = [[each for each in results if isinstance(each, Tensor)]]
        variables = [each for each in tensors if each.requires_grad]
        for _ in range(self.order):
            pairs = [(each, next(remaining).clone()) for each in orders[-1] if is_inexact(each.dtype)]
            outputs = [output for output, _ in pairs if output.requires_grad]
            cotangents = [cotangent.requires_grad_() for output, cotangent in pairs if output.requires_grad]
            found = torch.autograd.grad(outputs, variables, cotangents, create_graph=True, allow_unused=True)
            orders.append(
                [torch.zeros_like(x) if dx is None else dx for x, dx in zip(variables, found, strict=True)]
            )
            variables = variables + cotangents
        return orders

    def difference(self, actual: list[list[Tensor]]) -> str | None:
        for order, (got, wanted) in enumerate(zip(actual, self.expected, strict=True)):
            if [(each.dtype, each.shape) for each in got] != [(each.dtype, each.shape) for each in wanted]:
                return f"the types of order {order} differ"
            for index, pair in enumerate(zip(got, wanted, strict=True)):
                if self.has_values and (text := mismatch(*pair, is_derivative=order > 0)):
                    return f"result {index} of order {order} {text}"
        return None


def mismatch(actual: Tensor, expected: Tensor, is_derivative: bool) -> str | None:
    """A derivative that eager finds infinite or NaN does not exist, so any will do."""
    actual, expected = actual.to_dense(), expected.to_dense()
    if expected.is_complex():
        actual, expected = (torch.view_as_real(each.resolve_conj()) for each in (actual, expected))
    actual, expected = actual.flatten(), expected.detach().flatten()
    agrees = actual == expected
    if expected.is_floating_point() and expected.numel():
        scale = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item()
        agrees |= actual.isclose(expected, rtol=0, atol=TOLERANCE[expected.dtype] * scale, equal_nan=True)
        agrees |= ~expected.isfinite() & is_derivative
    if agrees.all():
        return None
    first = int((~agrees).nonzero()[0])
    return f"is {actual[first].item()} at {first}, not {expected[first].item()}"


def select_samples(entry: Any, dtype: torch.dtype, count: int, seed: int) -> list[Sample]:
    torch.manual_seed(seed)
    offered = list(
        entry.sample_inputs("cpu", dtype, requires_grad=is_inexact(dtype) and entry.supports_autograd)
    )
    random.Random(f"{seed} {entry.full_name}").shuffle(offered)
    samples: list[Sample] = []
    for each in offered:
        if len(samples) == count:
            break
        try:
            sample = Sample(entry, each)
        except (RuntimeError, AssertionError):  # eager does not take it either
            continue
        if sample.expected[0]:
            samples.append(sample)
    return samples


def judge(samples: Sequence[Sample], uses_jit: bool) -> Iterator[tuple[Verdict, str]]:
    """One plan serves all the samples, unless something goes wrong."""
    inputs = [sample.inputs for sample in samples]

    def run_all(tensors: list[list[Tensor]]) -> list[list[list[Tensor]]]:
        return [sample(own) for sample, own in zip(samples, tensors, strict=True)]

    try:
        step = gradplan.jit(run_all) if uses_jit else gradplan.compile_function(run_all, (inputs,))
        results = step(inputs)
    except Exception as error:
        if len(samples) > 1:
            for sample in samples:
                yield from judge([sample], uses_jit)
        else:
            is_limit = isinstance(error, gradplan.DataError) and LIMIT in str(error)
            is_refusal = isinstance(error, gradplan.CaptureError) or is_limit
            yield Verdict.REFUSED if is_refusal else Verdict.FAILED, f"{type(error).__name__}: {error}"
        return
    report = gradplan.explain(step)
    verdict = Verdict.PAUSED if any(each.pauses for each in report.plans) else Verdict.MATCHES
    outcome = (Verdict.REFUSED, report.eager_causes[0].why) if report.eager_calls else (verdict, "")
    for sample, actual in zip(samples, results, strict=True):
        yield (Verdict.WRONG, difference) if (difference := sample.difference(actual)) else outcome


def check_entry(
    entry: Any, dtypes: Iterable[torch.dtype], count: int, seed: int, uses_jit: bool = False
) -> Outcome:
    """Uses the first of `dtypes` that the entry takes. It has no verdicts if it takes none."""
    outcome = Outcome(entry.full_name)
    dtype = next((each for each in dtypes if each in entry.supported_dtypes("cpu")), None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = select_samples(entry, dtype, count, seed) if dtype else []
        for sample, (verdict, note) in zip(samples, judge(samples, uses_jit) if samples else (), strict=True):
            outcome.verdicts.append(verdict)
            if verdict is Verdict.MATCHES:
                outcome.order = max(outcome.order, sample.order)
                outcome.is_random |= sample.is_random
            elif note:
                outcome.notes.append(f"{note}\n      {sample.description}")
    return outcome


def find_entries(patterns: Sequence[str]) -> list[Any]:
    return [each for each in database.op_db if any(fnmatch.fnmatchcase(each.full_name, p) for p in patterns)]


def heading_of(outcome: Outcome) -> str:
    if outcome.worst is not Verdict.MATCHES:
        return "Some samples refused" if Verdict.MATCHES in outcome.verdicts else "Refused"
    return "Random" if outcome.is_random else ["Values", "Gradients", "Second derivatives"][outcome.order]


def tables(outcomes: Sequence[Outcome], arguments: argparse.Namespace) -> str:
    headings = ["Second derivatives", "Gradients", "Values", "Random", "Some samples refused", "Refused"]
    modules: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for outcome in sorted(outcomes, key=lambda each: each.name.lower()):
        module = next(
            (
                m
                for m in ("nn.functional", "linalg", "special", "masked", "fft", "signal")
                if outcome.name.startswith(f"{m}.")
            ),
            "",
        )
        modules[module][heading_of(outcome)].append(outcome.name.removeprefix(f"{module}."))
    passed = sum(each.worst is Verdict.MATCHES for each in outcomes)
    matched = sum(each.verdicts.count(Verdict.MATCHES) for each in outcomes)
    refused = sum(len(each.verdicts) for each in outcomes) - matched
    lines = [
        "",
        f"This run used torch {torch.__version__.partition('+')[0]}, seed {arguments.seed} and up to "
        f"{arguments.samples} samples for each of {len(outcomes)} entries.",
        f"{passed} entries pass on all of theirs. In all, {matched} samples pass and {refused} are refused.",
    ]
    for module, rows in sorted(modules.items(), key=lambda item: (item[0] != "nn.functional", item[0])):
        lines += ["", f"### {f'torch.{module}'.rstrip('.')}", "", "| Result | Entries |", "| --- | --- |"]
        lines += [
            f"| {each} ({len(rows[each])}) | `{'`, `'.join(rows[each])}` |"
            for each in headings
            if each in rows
        ]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="the entries to check; all by default")
    parser.add_argument("--samples", type=int, default=6, help="the most for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=DTYPES, help="by default, the first of these that an entry takes")
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--jit", action="store_true", help="run under gradplan.jit, not compile_function")
    ways.add_argument("--write", type=Path, metavar="PAGE", help="replace the tables that end this page")
    arguments = parser.parse_args()
    entries = find_entries(arguments.patterns)
    if not entries:
        parser.error("no entry has such a name")
    dtypes = [DTYPES[arguments.dtype]] if arguments.dtype else list(DTYPES.values())

    torch.set_num_threads(1)  # threads do not survive a fork
    outcomes = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADPLAN_CACHE_DIR"] = cache
        check_entry(find_entries(["neg"])[0], [torch.float64], 1, 0)  # loads what all the processes need
        gc.freeze()  # so that their collectors leave the shared pages alone
        for _, outcome in each_apart(
            lambda entry: check_entry(entry, dtypes, arguments.samples, arguments.seed, arguments.jit),
            entries,
            lambda entry, why: Outcome(entry.full_name, [Verdict.FAILED], [why]),
        ):
            if outcome.verdicts:
                outcomes.append(outcome)
                counts = Counter(each.name.lower() for each in sorted(outcome.verdicts))
                summary = ", ".join(f"{count} {name}" for name, count in counts.items())
                print(f"{outcome.name}: {summary}", *outcome.notes, sep="\n    ", flush=True)

    print(
        ", ".join(
            f"{sum(each.worst is verdict for each in outcomes)} {verdict.name.lower()}" for verdict in Verdict
        )
    )
    if any(each.worst > Verdict.REFUSED for each in outcomes):
        return 1
    if arguments.write:
        introduction = arguments.write.read_text().partition(TABLE_START)[0]
        arguments.write.write_text(introduction + TABLE_START + tables(outcomes, arguments))
    return 0


if __name__ == "__main__":
    sys.exit(main())
