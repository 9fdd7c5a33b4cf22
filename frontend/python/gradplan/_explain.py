"""Says what a step has run compiled, and what it has not."""

import inspect
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from ._jit import Jitted
from ._replay.paths import Paths
from ._step import Step


@dataclass(frozen=True)
class KernelChoice:
    """What equal heavy launches run as on the GPU."""

    where: str
    launches: int
    way: str  # "kernel", "tiling 1", "cublaslt 0", "cudnn eng3"...
    basis: str  # "timed", "cached", "pinned"...
    library: str | None  # that could have run them
    microseconds: dict[str, float]  # of each way that was timed
    rejected: dict[str, str]  # why, for each way that was


@dataclass(frozen=True)
class PlanSummary:
    why: str  # what was new in the call for which it was compiled
    calls: int
    pauses: list[str]  # the lines that read a value
    peak_bytes: int
    compile_seconds: float
    choices: list[KernelChoice]


@dataclass(frozen=True)
class EagerCause:
    where: str
    why: str
    calls: int


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns.

    Attributes:
        calls: All calls so far.
        compiled_calls: Those that ran as a plan.
        eager_calls: Those that ran in eager.
        plans: For each plan: `why` it was compiled, its `calls`, the lines of its `pauses`, its
            `peak_bytes`, its `compile_seconds`, and on a GPU its `choices` of kernels.
        eager_causes: For each cause of a call in eager: `where`, `why`, and the number of `calls`.
        python_seconds: The mean time that a call spends outside its plan, once that plan is ready.
        compile_seconds: The time of all compiling so far.
        peak_bytes: The memory of the largest plan.
        modules: A report for each module that was compiled on its own, because the step kept running in
            eager.
    """

    name: str
    calls: int
    compiled_calls: int
    eager_calls: int
    plans: list[PlanSummary]
    eager_causes: list[EagerCause]
    python_seconds: float
    compile_seconds: float
    peak_bytes: int
    modules: list["Explanation"]

    def __str__(self) -> str:
        shares = f"{self.compiled_calls:,} compiled and {self.eager_calls:,} in eager"
        lines = [f"{self.name}: {_count(self.calls, 'call')}, {shares}"]
        if self.python_seconds:
            lines.append(f"  Python: {1e3 * self.python_seconds:.2f} ms in each compiled call")
        lines.append(f"  Compiling: {self.compile_seconds:.1f} s")
        lines.append(f"  Peak memory: {_size(self.peak_bytes)}")
        for number, plan in enumerate(self.plans, 1):
            figures = f"{_count(plan.calls, 'call')}, {_size(plan.peak_bytes)}"
            lines += [
                f"Plan {number}: {figures}",
                f"  Compiled in {plan.compile_seconds:.1f} s, for {plan.why}",
            ]
            for where, count in Counter(plan.pauses).items():
                lines.append(f"  Pauses at {where}" + f", {count} times" * (count > 1))
            lines += _choice_lines(plan.choices)
        for cause in self.eager_causes:
            lines += [
                f"In eager: {_count(cause.calls, 'call')}, from {cause.where}",
                f"  Because {cause.why}",
            ]
        for module in self.modules:
            lines += ["Module " + str(module).replace("\n", "\n  ")]
        return "\n".join(lines)

    __repr__ = __str__


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _choice_lines(choices: list[KernelChoice]) -> list[str]:
    names = {"kernel": "generated", "tiling": "generated", "cublaslt": "by cuBLASLt", "cudnn": "by cuDNN"}
    counts: Counter[str] = Counter()
    for each in choices:
        counts[names[each.way.split()[0]]] += each.launches
    shares = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
    bases = ", ".join(sorted({each.basis for each in choices}))
    return [f"  Heavy launches: {shares} ({bases})"] * bool(choices) + [
        f"  Rejected {way} at {each.where}, because {why}"
        for each in choices
        for way, why in each.rejected.items()
    ]


def _choice(reported: dict[str, Any]) -> KernelChoice:
    attempts = reported["attempts"]
    return KernelChoice(
        reported["source"],
        reported["launches"],
        reported["way"],
        reported["basis"],
        reported["library"],
        {each["way"]: each["us"] for each in attempts if each["us"]},
        {each["way"]: each["fault"] for each in attempts if each["fault"]},
    )


def _size(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def paths_of(step: Any, asker: str) -> Paths:
    found = vars(step).get("forward") if isinstance(step, nn.Module) else getattr(step, "__func__", step)
    if isinstance(step, nn.Module) and found is not None:  # accelerate wraps it in autocast
        found = inspect.unwrap(found, stop=lambda each: isinstance(each, Jitted))
    if not isinstance(found, (Jitted, Step)):
        raise TypeError(
            f"{asker} takes what gradplan.jit or gradplan.compile returns, not {type(step).__name__}"
        )
    return found._paths


def name_of(step: Any) -> str:
    return getattr(step, "__qualname__", type(step).__name__)


def explain(step: Any) -> Explanation:
    """Reports on a step's calls so far: how many ran compiled, and for the others the line and the cause.

    Args:
        step: A function, method or module that `jit` has compiled, or a `Step`.

    Returns:
        A report to print, or to read by its attributes.
    """
    return _explain(name_of(step), paths_of(step, "explain"))


def _explain(name: str, paths: Paths) -> Explanation:
    with paths.lock:
        plans = [
            PlanSummary(
                each.why,
                each.calls,
                [str(x.line) for x in each.pauses],
                each.executable.peak_bytes,
                each.seconds,
                list(map(_choice, each.executable.tuning())),
            )
            for each in paths.plans
            if each.executable is not None
        ]
        tally = paths.tally
        causes = [
            EagerCause(cause.where, cause.advice, count) for cause, count in tally.eager_calls.most_common()
        ]
        eager_calls = sum(each.calls for each in causes)
        return Explanation(
            name,
            tally.calls,
            tally.calls - eager_calls,
            eager_calls,
            plans,
            causes,
            tally.python_seconds / max(1, tally.timed_calls),
            max(tally.compile_seconds, sum(each.compile_seconds for each in plans)),
            max((each.peak_bytes for each in plans), default=0),
            [_explain(type(module).__name__, own) for module, own in list(paths.modules.items())],
        )
