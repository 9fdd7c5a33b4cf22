"""Finds the plan for a call whose sizes keep changing."""

from collections.abc import Sequence
from dataclasses import replace

from .endings import history_for
from .pausing import Pausing
from .planner import MakeEnding, Planner
from .sizes.buckets import Bounds, Buckets, covers
from .sizes.families import Sample
from .sizes.family import Fitting
from .tree import Node, PathPlan, pauses_among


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
            return (ends_here and buckets.escaped.issuperset(escaped)) or None

        return self.may_use_families and bool(self.follower.find(self.node, self, ask))

    def padded_ending(self, escaped: list[int], make_ending: MakeEnding) -> PathPlan | None:
        """For this call alone. It is None if the call needs a plan at its exact sizes."""
        if not self.has_family(escaped) and not (
            self.is_sample and Planner(self, make_ending, escaped).add_family()
        ):
            return None
        assert self.follower.current is not None
        (buckets, fitting), paths = self.follower.current, self.paths
        family, sizes, path = buckets.family, tuple(fitting.sizes.known), self.node.path()
        planner = Planner(self, make_ending, buckets.escaped)
        if (tighter := buckets.worth_adding()) and len(paths.plans) < paths.options.max_plans:
            planner.add_bucket(buckets, [tighter])
        if buckets.best(sizes) is None:
            planner.add_bucket(buckets, buckets.to_cover(sizes))
        if (bounds := buckets.best(sizes)) is None:
            return None
        pauses = pauses_among(path)
        if (running := self._running_bounds(buckets, fitting)) and pauses:  # another would start from the top
            is_cheaper = family.work(running) - family.work(bounds) <= pauses[-1].eager_bytes
            bounds = running if is_cheaper else bounds
        if buckets.note_call(sizes, bounds):
            paths.families.note_change(paths.epoch)
        shared, outcome = buckets.plans[bounds], family.outcome(fitting.sizes)
        history = shared.history and history_for(path, outcome)
        return replace(shared, outcome=outcome, history=history, pauses=pauses, shared=shared)

    def derive_ahead(self, sample: Sample, make_ending: MakeEnding) -> str | None:
        """In a dry run at the bounds. Gives what keeps one plan from serving all the samples."""
        families = self.paths.families
        if not families.are_all_like(sample):
            return "Python takes other paths for some sizes"
        if not Planner(self, make_ending, sample.escaped).add_family():
            return families.obstacle or "they change no shape that the step uses"
        is_whole = families.buckets[0].family.serves_all_samples
        return None if is_whole else "it runs other operators for some sizes"
