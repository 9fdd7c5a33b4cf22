"""The plans of a call whose sizes keep changing."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .._capture.graph.sources import Bindings, NumberCell
from .._capture.graph.trace import Padding, Slot, Supply, Trace
from .._errors import BudgetError, CaptureError
from .endings import Ending, history_for
from .paths import Paths
from .pausing import Pausing
from .sizes.buckets import Bounds, Buckets, covers
from .sizes.deriving import Deriver
from .sizes.families import Sample
from .sizes.family import Family, Fitting
from .sizes.probing import Guess, Probe, Unpaddable
from .tree import Node, PathPlan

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
        after = sum(bool(each.reading and each.reading.pause) for each in probe.nodes[: variable.entry])
        name, series = f"size of axis {index}", [bounds[index], *(each[index] for each, _ in samples)]
        sizes.append({"name": name, "series": series, "after": after, "least": family.ranges[index].low})
        inputs[Slot(name, torch.int64, ())] = Supply(
            partial(_size_at, NumberCell(torch.int64), index), after, None
        )
    padding = Padding(sizes, [body for _, body in samples], family.output_shape)
    return replace(trace, inputs=inputs, padding=padding)


class Resizing(Pausing):
    def padded_plan_at(self, node: Node) -> PathPlan | None:
        def ask(buckets: Buckets, fitting: Fitting) -> PathPlan | None:
            bounds = self._running_bounds(buckets, fitting) or buckets.best(fitting.sizes.known)
            return None if bounds is None else buckets.plans[bounds]

        return self.follower.find(node, self, ask) if self.follows_families else None

    def _running_bounds(self, buckets: Buckets, fitting: Fitting) -> Bounds | None:
        running = (bounds for bounds, plan in buckets.plans.items() if plan is self._running)
        return next((each for each in running if covers(each, fitting.sizes.known)), None)

    def has_family(self, escaped: Sequence[int]) -> bool:
        """Whether one ends here. It becomes the current one."""

        def ask(buckets: Buckets, fitting: Fitting) -> bool | None:
            family = buckets.family
            is_settled = not self.node.is_loose and buckets.has_settled(fitting.sizes.known)
            ends_here = len(family.steps) == self.node.depth and not is_settled
            return (ends_here and next(iter(buckets.plans.values())).escaped.issuperset(escaped)) or None

        return self.rehearsal is None and bool(self.follower.find(self.node, self, ask))

    def padded_ending(self, escaped: list[int], make_ending: MakeEnding) -> PathPlan | None:
        """For this call alone. It is None if the call needs a plan at its exact sizes."""
        if not self.has_family(escaped) and not (self.is_sample and self._derive(escaped, make_ending)):
            return None
        assert self.follower.current is not None
        buckets, fitting = self.follower.current
        family, sizes, path = buckets.family, tuple(fitting.sizes.known), self.node.path()
        kept = sorted(next(iter(buckets.plans.values())).escaped)
        record = partial(self._probe, family.guess, partial(make_ending, family.guess.path[-1], kept))
        if (tighter := buckets.worth_adding()) is not None and len(
            self.paths.plans
        ) < self.paths.options.max_plans:
            self._add_bucket(buckets, [tighter], record, kept)
        if buckets.best(sizes) is None:
            self._add_bucket(buckets, buckets.to_cover(sizes), record, kept)
        if (bounds := buckets.best(sizes)) is None:
            return None
        pauses = [each for each in path if each.reading is not None and each.reading.pause]
        if (running := self._running_bounds(buckets, fitting)) and pauses:  # another would start from the top
            bounds = (
                running if family.work(running) - family.work(bounds) <= pauses[-1].eager_bytes else bounds
            )
        if buckets.note_call(sizes, bounds):
            self.paths.families.note_change(self.paths.epoch)
        shared, outcome = buckets.plans[bounds], family.outcome(fitting.sizes)
        history = shared.history and history_for(path, outcome)
        return replace(shared, outcome=outcome, history=history, pauses=pauses, shared=shared)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self.close_tracer()
        start = time.perf_counter()
        try:
            yield
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self.note_compiling(start)

    def _probe(self, guess: Guess, make_ending: Callable[[], Ending], values: Sequence[int]) -> Probe:
        sized = frozenset(id(self.tensors[each]) for each in guess.sized_tensors())
        return guess.probe(values, self, replace(self.request(), sized=sized), make_ending().conclude)

    def derive_ahead(self, sample: Sample, make_ending: MakeEnding) -> str | None:
        families = self.paths.families
        if not families.are_all_like(sample):
            return "Python takes other paths for some sizes"
        if not self._derive(sorted(sample.escaped), make_ending):
            return families.obstacle or "they change no shape that the step uses"
        return (
            None if families.buckets[0].family.serves_all_samples else "it takes other forms for some sizes"
        )

    def _derive(self, escaped: list[int], make_ending: MakeEnding) -> bool:
        """Makes a family of this call's path and those like it, with a first plan."""
        paths, sample = self.paths, Sample(self.node, frozenset(escaped))
        samples = paths.families.samples_like(sample)
        paths.families.add_sample(sample)
        if len(samples) < 2:
            return False
        known = max((each.end for each in samples), key=lambda each: each.revisions)
        self.node.differentiated, self.node.revisions = known.differentiated, known.revisions
        with self._compiling():
            try:
                guess = Guess(
                    [each.end.path() for each in samples], lambda x: x.site in paths.varying - paths.pinned
                )
                if min(each.seen[-1] for each in guess.variables) < 2:  # such an axis broadcasts, or is empty
                    return False
                if any(isinstance(self.tensors[each], nn.Parameter) for each in guess.sized_tensors()):
                    raise Unpaddable("a parameter changes its shape")
                record = partial(self._probe, guess, partial(make_ending, self.node, escaped))
                return self._first_plan(Deriver(guess, record), record, sample)
            except Unpaddable as error:
                paths.families.note_failure(sample, str(error))
                return False

    def _first_plan(self, deriver: Deriver, record: Callable[[Sequence[int]], Probe], sample: Sample) -> bool:
        refusal, form, kept = None, sample.form, sorted(sample.escaped)
        try:
            for family in deriver.families():
                if any(each.views for each in family.first.conclusion.outcome.aliases):
                    raise Unpaddable("the step keeps a view whose place changes")
                buckets, fitting = Buckets(family, form), Fitting(family)
                if not fitting.reaches(self.node, self, counts_pauses=False):
                    continue
                sizes = tuple(fitting.sizes.known)
                choices = buckets.to_cover(sizes) if self.rehearsal is None else [sizes]
                if (refusal := self._compile_bucket(buckets, choices, record, kept)) is None:
                    self.follower.follow(buckets, fitting, self)
                    return True
        except Unpaddable as error:
            raise Unpaddable(refusal or error) from None
        return False

    def _add_bucket(self, buckets: Buckets, *others: Any) -> None:
        with self._compiling():
            self._compile_bucket(buckets, *others)

    def _compile_bucket(
        self, buckets: Buckets, choices: Any, record: Callable[[Sequence[int]], Probe], kept: list[int]
    ) -> str | None:
        """At the first bounds that work. Gives why none did."""
        paths, family, refusal = self.paths, buckets.family, "there is no room for another plan"
        start, refusals = time.perf_counter(), 0
        for bounds in choices:
            buckets.refused.add(bounds)
            try:
                probe = record(family.values_at(bounds))
                if not family.predicts(probe):
                    raise CaptureError("PyTorch runs other operators at other sizes", "usage")
                executable = paths.compile(_padded(family, probe))
            except (BudgetError, CaptureError, RuntimeError) as error:
                if isinstance(error, BudgetError) and self.rehearsal is not None:
                    raise
                refusal, refusals = str(error), refusals + (not isinstance(error, BudgetError))
                if refusals == 2 and not buckets.plans:
                    break
                continue
            if not paths.make_room():
                break
            buckets.refused.remove(bounds)
            _, outcome, history, is_resumable = probe.conclusion
            pauses = [each for each in probe.nodes if each.reading is not None and each.reading.pause]
            why = f"sizes up to {' and '.join(map(str, family.values_at(bounds)))}"
            plan = PathPlan(
                family.guess.path[-1], outcome, history, frozenset(kept), pauses, why, True, executable
            )
            plan.seconds, plan.is_resumable = time.perf_counter() - start, is_resumable
            if history is not None and not self.node.is_replicated:
                plan.pull_back = next(
                    (x.pull_back for x in buckets.plans.values()), Paths.compile_pull_back(paths.options)
                )
            if buckets not in paths.families.buckets:
                paths.add_family(buckets)
            buckets.plans[bounds], plan.epoch = plan, paths.epoch
            paths.plans.append(plan)
            paths.note_size(self.node.eager_bytes, self.argument_bytes())
            return None
        return refusal
