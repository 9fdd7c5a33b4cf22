"""Makes families of a call's path, and compiles their padded plans."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from .._capture.graph.sources import Bindings, NumberCell
from .._capture.graph.trace import Padding, Slot, Supply, Trace
from .._errors import BudgetError, CaptureError
from .._execution import shards
from .endings import Ending
from .matcher import Matcher
from .paths import Paths
from .sizes.buckets import Bounds, Buckets
from .sizes.deriving import Deriver
from .sizes.families import Sample
from .sizes.family import Family, Fitting
from .sizes.probing import Guess, Probe, Unpaddable
from .tree import Node, PathPlan, pauses_among

_MOST_REFUSALS = 2  # of a family's first plan. One may be chance, as when two bounds are equal

MakeEnding = Callable[[Node, list[int]], Ending]
"""Takes the node that knows which backward pass to expect, and the proxies to keep."""


def _size_at(cell: NumberCell, index: int, bindings: Bindings) -> torch.Tensor:
    return cell.fill(bindings.sizes.known[index])


def _padded(family: Family, probe: Probe) -> Trace:
    """The probe's trace, as one for all of the family's sizes up to its own."""
    trace, bounds = probe.conclusion.trace, family.sizes_of(probe)
    samples = [(sizes, body) for sizes, body in family.traces if sizes != bounds]
    sizes, inputs = [], dict(trace.inputs)
    for index, variable in enumerate(family.guess.variables):
        after = len(pauses_among(probe.nodes[: variable.entry]))
        name, series = f"size of axis {index}", [bounds[index], *(each[index] for each, _ in samples)]
        sizes.append({"name": name, "series": series, "after": after, "least": family.ranges[index].low})
        inputs[Slot(name, torch.int64, ())] = Supply(
            partial(_size_at, NumberCell(torch.int64), index), after, None
        )
    padding = Padding(sizes, [body for _, body in samples], family.output_shape)
    return replace(trace, inputs=inputs, padding=padding)


class Planner:
    """For a call whose Python has ended, and has kept the `escaped` proxies."""

    def __init__(self, call: Matcher, make_ending: MakeEnding, escaped: Collection[int]) -> None:
        self._call, self._paths = call, call.paths
        self._make_ending, self._escaped = make_ending, frozenset(escaped)

    def add_family(self) -> bool:
        """Of the call's path and those like it, with a first plan. The call then follows it."""
        paths, end = self._paths, self._call.node
        sample = Sample(end, self._escaped)
        samples = paths.families.samples_like(sample)
        paths.families.add_sample(sample)
        if len(samples) < 2:
            return False
        known = max((each.end for each in samples), key=lambda each: each.revisions)
        end.differentiated, end.revisions = known.differentiated, known.revisions
        with self._compiling():
            try:
                guess = Guess([each.end.path() for each in samples], paths.varying - paths.pinned)
                if min(each.seen[-1] for each in guess.variables) < 2:  # such an axis broadcasts, or is empty
                    return False
                if any(isinstance(self._call.tensors[each], nn.Parameter) for each in guess.sized_tensors):
                    raise Unpaddable("a parameter changes its shape")
                self._add_widest(guess, sample)
            except Unpaddable as error:
                paths.families.note_failure(sample, str(error))
                return False
        return True

    def add_bucket(self, buckets: Buckets, choices: Iterable[Bounds]) -> None:
        """At the first bounds that work, if any do."""
        with self._compiling():
            self._add_first_of(buckets, choices)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._call.close_tracer()
        start = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self._call.failure = error
            raise
        finally:
            self._call.note_compiling(start)

    def _probe(self, guess: Guess, values: Sequence[int]) -> Probe:
        call, ending = self._call, self._make_ending(guess.path[-1], sorted(self._escaped))
        sized = frozenset(id(call.tensors[each]) for each in guess.sized_tensors)
        return guess.probe(values, call, replace(call.request(), sized=sized), ending.conclude)

    def _add_widest(self, guess: Guess, sample: Sample) -> None:
        call, refusal = self._call, None
        try:
            for family in Deriver(guess, partial(self._probe, guess)).families():
                buckets, fitting = Buckets(family, sample.form, sample.escaped), Fitting(family)
                if not fitting.reaches(call.node, call, counts_pauses=False):
                    continue
                sizes = tuple(fitting.sizes.known)
                refusal = self._add_first_of(buckets, [sizes] if call.rehearsal else buckets.to_cover(sizes))
                if refusal is None:
                    call.follower.follow(buckets, fitting, call)
                    return
        except Unpaddable as error:
            raise Unpaddable(refusal or error) from None

    def _add_first_of(self, buckets: Buckets, choices: Iterable[Bounds]) -> str | None:
        """Gives why none has worked."""
        paths, refusal, refusals = self._paths, "there is no room for another plan", 0
        for bounds in choices:
            try:
                plan = self._compile(buckets, bounds)
            except (BudgetError, CaptureError, RuntimeError) as error:
                if isinstance(error, BudgetError) and self._call.rehearsal is not None:
                    raise
                buckets.refused.add(bounds)
                refusal, refusals = str(error), refusals + (not isinstance(error, BudgetError))
                if refusals < _MOST_REFUSALS or buckets.plans:
                    continue
                break
            if not paths.make_room():
                break
            if buckets not in paths.families.buckets:
                paths.add_family(buckets)
            buckets.plans[bounds] = plan
            paths.plans.append(plan)
            paths.note_size(self._call.node.eager_bytes, self._call.argument_bytes())
            return None
        return refusal

    def _compile(self, buckets: Buckets, bounds: Bounds) -> PathPlan:
        paths, family, start = self._paths, buckets.family, time.perf_counter()
        probe = self._probe(family.guess, family.values_at(bounds))
        if not family.predicts(probe):
            raise CaptureError("PyTorch runs other operators at other sizes", "usage")
        trace, (_, outcome, history, is_resumable) = _padded(family, probe), probe.conclusion
        trace.moved = shards.moved_in(trace, self._call)
        pauses = pauses_among(probe.nodes)
        why = f"sizes up to {' and '.join(map(str, probe.values))}"
        plan = PathPlan(family.guess.path[-1], outcome, history, self._escaped, pauses, why, is_counted=True)
        plan.executable, plan.is_resumable, plan.epoch = paths.compile(trace), is_resumable, paths.epoch
        plan.seconds = time.perf_counter() - start
        if history is not None and not plan.end.is_replicated:
            earlier = [each.pull_back for each in buckets.plans.values()]
            plan.pull_back = earlier[0] if earlier else Paths.compile_pull_back(paths.options)
        return plan
