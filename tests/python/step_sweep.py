"""Compares generated steps under `jit` with eager. tools/generated-steps runs this file."""

import logging
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import torch

import gradplan
from generated_steps import generate
from step_observations import first_difference, observe


@dataclass
class Outcome:
    mismatch: str | None = None
    calls: int = 0
    compiled_calls: int = 0
    eager_causes: list[str] = field(default_factory=list)
    is_refused: bool = False


def describe(scenario, problem):
    source = "".join(f"{n:3} {line}\n" for n, line in enumerate(scenario.source.splitlines(), 1))
    return f"seed {scenario.seed} ({', '.join(scenario.features)}): {problem}\n\n{source}"


def compare(scenario, **options):
    steps = []

    def wrap(step):
        steps.append(gradplan.jit(step, **options))
        return steps[0]

    problem = first_difference(observe(scenario.source, wrap), scenario.expected, scenario.tolerance)
    report = gradplan.explain(steps[0])
    if options and report.eager_calls:
        problem = problem or f"{report.eager_calls} calls ran in eager"
    mismatch = problem and describe(scenario, f"with {options}, {problem}" if options else problem)
    return Outcome(mismatch, report.calls, report.compiled_calls, [each.why for each in report.eager_causes])


def check_seed(seed):
    """Every fourth seed has a budget, so that even a path that comes once is a plan, unless it is refused."""
    scenario = generate(seed)
    try:
        if seed % 4 == 0:
            try:
                return compare(scenario, memory_budget="1GiB")
            except gradplan.CaptureError:
                pass
        return compare(scenario)
    except Exception as error:
        if type(error) is gradplan.Error and "cannot be differentiated after the call" in str(error):
            return Outcome(is_refused=True)  # docs/from-pytorch.md lists this difference
        return Outcome(describe(scenario, traceback.format_exc()))


def outcomes(seeds, jobs):
    """From worker processes, so that a crash is one more mismatch."""
    context, remaining = multiprocessing.get_context("fork"), {}

    def work(share, sender):
        for seed in share:
            sender.send(check_seed(seed))

    def start(share):
        if share:
            receiver, sender = context.Pipe(duplex=False)
            context.Process(target=work, args=(share, sender), daemon=True).start()
            sender.close()
            remaining[receiver] = share

    for job in range(jobs):
        start(seeds[job::jobs])
    while remaining:
        for receiver in wait(list(remaining)):
            share = remaining.pop(receiver)
            try:
                yield receiver.recv()
            except EOFError:
                yield Outcome(describe(generate(share[0]), "the process died"))
                start(share[1:])
            else:
                if share[1:]:
                    remaining[receiver] = share[1:]


def main(first, count, jobs):
    logging.getLogger("gradplan").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # threads do not survive a fork
    mismatches, refusals, calls, compiled_calls, causes = 0, 0, 0, 0, Counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADPLAN_CACHE_DIR"] = cache
        for done, outcome in enumerate(outcomes(range(first, first + count), jobs), 1):
            if outcome.mismatch:
                mismatches += 1
                print(outcome.mismatch, flush=True)
            refusals += outcome.is_refused
            calls, compiled_calls = calls + outcome.calls, compiled_calls + outcome.compiled_calls
            causes.update({re.sub(r"\b\d+\b", "N", why) for why in outcome.eager_causes})
            if done % 250 == 0:
                print(f"{done} of {count} done", file=sys.stderr, flush=True)
    print(
        f"{count} steps, {mismatches} mismatches; {compiled_calls / max(calls, 1):.0%} of calls ran compiled"
    )
    print(f"{refusals:6} steps ended in an error, for a later backward pass through updated weights")
    for why, steps in causes.most_common(10):
        print(f"{steps:6} steps ran a call in eager: {why}")
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
