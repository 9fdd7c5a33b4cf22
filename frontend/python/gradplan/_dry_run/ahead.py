"""Compiles a step from its example, ahead of its first call."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from .._capture.base.locations import refuse
from .._capture.graph.trace import Trace
from .._errors import InternalError
from .._replay.call import Call, thread
from .._replay.paths import Paths
from .._replay.tree import PathPlan
from . import purity
from .purity import SideEffect
from .snapshot import Change
from .stage import DryRun, Stage

_Taken = TypeVar("_Taken")


def rehearse(
    paths: Paths,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    take: Callable[[DryRun, Stage], _Taken],
    *,
    is_pure: bool,
    repeats: bool = True,
) -> _Taken:
    """Gives what `take` makes of a symbolic run, once a second run has borne that out."""
    if thread.call is not None:
        refuse("usage", "a step cannot be compiled inside another", "Compile it first, or use gradplan.jit")
    new_stage = partial(Stage, paths, args, kwargs, True, is_pure)
    for _ in range(2):
        try:
            with new_stage() as stage:
                run = stage.run()
                purity.require_plain_effects(run, stage)
                taken = take(run, stage)
                if repeats:
                    purity.require_repetition(run, stage)
                else:
                    stage.end(run)
        except SideEffect as error:
            effect = error.with_traceback(None)
            break
        if not purity.require_nothing_kept(stage):
            return taken
    else:
        return taken
    return effect.locate(new_stage())


def _conclude(run: DryRun, stage: Stage) -> tuple[Call, PathPlan, Trace, bool, list[Change]]:
    places = [each.emptied() for each in purity.assignments(run, stage)]
    return run.call, *run.call.conclude(run.escaped, run.result), run.rehearsal.differs_from_calls, places


def compile_for_calls(paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Change]:
    """Leaves in the tree the plan that a call with the example will use. Gives the places that it assigns to."""
    call, plan, trace, differs, places = rehearse(paths, args, kwargs, _conclude, is_pure=False)
    if differs:
        try:
            with Stage(paths, args, kwargs, False, False) as stage:
                run = stage.run()
                call, plan, trace, *_ = _conclude(run, stage)
                stage.end(run)
        except InternalError:
            raise
        except Exception:  # Its reads gave made-up values, which the step need not accept.
            paths.compile(trace)
            return places
    plan.why = "the example"
    call.install(plan, trace)
    return places
