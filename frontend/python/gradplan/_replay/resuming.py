"""A backward pass that eager code makes through a call's results, as the second half of that call's plan.

Any other pass goes to the plan's `pull_back`, which repeats the forward pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._capture.base import internals
from .._capture.eager.history import History, Rerun
from .._capture.graph.sources import Bindings
from .._capture.log.entries import Marker
from .._capture.tracing.second_half import Expected
from .._execution.executable import Run
from .paths import Paths, active
from .tree import Node, PathPlan

_MOST_REVISIONS = 2  # of a path's plan, so that passes which take turns do not keep it compiling
_CALLBACKS = (Marker.END_FUNCTION, Marker.HOOK, Tensor.retain_grad)  # a backward pass needs Python for them
_TRAINING = (Marker.BACKWARD, Marker.STEP, Marker.OWN_STEP)


def may_have_second_half(paths: Paths, end: Node, history: History) -> bool:
    if paths.is_strict or end.is_replicated or history.obstacle is not None:
        return False
    functions = {each.function for each in end.path()}
    return functions.isdisjoint((*_CALLBACKS, *_TRAINING))


def expected_pass(paths: Paths, end: Node, history: History, ranking: Sequence[int]) -> Expected | None:
    """`ranking` has the results from the likeliest to be differentiated on."""
    is_expected = paths.owner is not None or (paths.expects_backward and paths.expects_backward())
    if end.differentiated is None and is_expected:
        end.differentiated = (ranking[0],)
    results = end.differentiated or ()
    return Expected(results, history.sources) if results and set(results) <= set(history.results) else None


def give_up(end: Node) -> bool:
    """From now on the path's plans have no second half. Tells whether one was expected."""
    was_expected, end.differentiated, end.revisions = bool(end.differentiated), (), _MOST_REVISIONS
    return was_expected


class Resumption:
    """A PullBack for the results of one call."""

    def __init__(self, paths: Paths, plan: PathPlan, run: Run | None) -> None:
        self._paths, self._plan, self._run = paths, plan, run
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        """The second half may read what the first has given to Python."""
        return [] if self._run is None else list(map(internals.version_of, self._run.outputs))

    def __call__(
        self, rerun: Rerun, sources: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        paths, plan = self._paths, self._plan
        given = {a: b for a, b in zip(rerun.history.results, cotangents, strict=True) if b is not None}
        # A step that has gone on in eager holds its lock, which a GPU's autograd thread could wait for.
        if rerun.history is plan.history and not torch.is_grad_enabled() and not active:
            with paths.lock, paths.arena:
                half = plan.outcome.second_half
                if half is None or tuple(given) != tuple(half.results):
                    self._expect(tuple(given))
                elif (outputs := self._resume(list(given.values()))) is not None:
                    pairs = zip(half.gradients, sources, strict=True)
                    return [None if index is None else outputs[index].to(x.device) for index, x in pairs]
                self._run = None
        return plan.pull_back(rerun, sources, cotangents)

    def _resume(self, cotangents: list[Tensor]) -> list[Tensor] | None:
        run = self._run
        if (
            run is None
            or not run.is_intact
            or run.has_lost_tensors()
            or self._versions != self._versions_now()
        ):
            return None
        self._run, bindings = None, Bindings()
        bindings.cotangents = cotangents
        run.advance(bindings)
        return run.outputs

    def _expect(self, results: tuple[int, ...]) -> None:
        """The path's next call compiles it again."""
        paths, plan, end = self._paths, self._plan.shared or self._plan, self._plan.end
        if plan in paths.plans and end.revisions < _MOST_REVISIONS:
            end.differentiated, end.revisions = results, end.revisions + 1
            paths.plans.remove(plan)
            for buckets in [each for each in paths.families.buckets if plan in each.plans.values()]:
                paths.drop_family(buckets)
            end.endings = [each for each in end.endings or () if each is not plan]
