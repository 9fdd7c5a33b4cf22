"""Compiles a step from its example, ahead of its first call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._capture.base.locations import refuse
from .._capture.graph.trace import Trace
from .._errors import CaptureError, InternalError
from .._options import Options
from .._ranges import Ranges
from .._replay.call import thread
from .._replay.paths import Paths
from .._replay.sizes.deriving import points_between
from . import purity
from .purity import SideEffect
from .snapshot import Change
from .stage import DryRun, Stage
from .switches import Switches

_Taken = TypeVar("_Taken")


@contextmanager
def pointing_to_jit(options: Options) -> Iterator[None]:
    """Adds to each refusal the way out that all of them have."""
    try:
        yield
    except CaptureError as error:
        (message,) = error.args
        if error.reason not in ("usage", "replicas", "too_many_plans") and "gradplan.jit" not in message:
            message += ". Or use gradplan.jit, which runs any step that eager runs"
        if options.frozen:
            message = message.replace("gradplan.jit", "gradplan.jit without frozen=True")
        error.args = (message,)
        raise


def rehearse(
    paths: Paths,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    take: Callable[[DryRun, Stage], _Taken],
    *,
    is_pure: bool,
    repeats: int = 1,
) -> _Taken:
    """Gives what `take` makes of a symbolic run, once so many more runs have borne that out."""
    if thread.call is not None:
        refuse("usage", "a step cannot be compiled inside another", "Compile it first, or use gradplan.jit")
    new_stage = partial(Stage, paths, args, kwargs, is_symbolic=True, is_pure=is_pure)
    for is_first in (True, False):
        try:
            with new_stage(is_first=is_first) as stage:
                run = stage.run()
                purity.require_plain_effects(run, stage)
                taken = take(run, stage)
                if repeats:
                    purity.require_repetition(run, stage, repeats)
                else:
                    stage.end(run)
        except SideEffect as error:
            effect = error.with_traceback(None)
            break
        if not purity.require_nothing_kept(stage):
            return taken
    else:
        return taken
    return effect.locate(new_stage(is_first=False))


class Compiled(NamedTuple):
    assigned: list[Change]  # the places that the step assigns to
    switches: Switches


def _conclude(run: DryRun) -> Callable[[], object]:
    """Gives what compiles its path."""
    plan, trace = run.call.conclude(run.escaped, run.result)
    plan.why = "the example"
    return partial(run.call.install, plan, trace)


def compile_for_calls(paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Compiled:
    """Leaves in the tree the plan that a call with the example will use."""

    def take(run: DryRun, stage: Stage) -> tuple[Compiled, Callable[[], object] | None]:
        places = [each.emptied() for each in purity.assignments(run)]
        install = None if run.rehearsal.differs_from_calls else _conclude(run)
        return Compiled(places, Switches(stage.reachable)), install

    compiled, install = rehearse(paths, args, kwargs, take, is_pure=False)
    if install is None:
        install = _conclude_as_called(paths, args, kwargs)
    if install is None:  # The first call compiles its own plan. This one shows the errors that it would have.
        paths.compile(rehearse(paths, args, kwargs, _trace_of, is_pure=False, repeats=0))
    else:
        install()
    return compiled


def compile_for_ranges(paths: Paths, ranges: Ranges) -> None:
    """Leaves a padded plan for all of their sizes."""
    lows, highs = ranges.corners
    for point in reversed(points_between(highs, lows, highs)):
        with Stage(
            paths, *ranges.example_at(point), is_symbolic=False, is_pure=False, is_first=False
        ) as stage:
            run = stage.run()
            obstacle = run.call.pad_ahead(run.escaped, run.result, is_last=point == highs)
            stage.end(run)
    if obstacle is not None:
        refuse(
            "usage",
            f"no one plan serves all of dynamic_shapes, because {obstacle}",
            "Narrow the ranges, or leave them out",
        )


def _trace_of(run: DryRun, _: Stage) -> Trace:
    return run.call.conclude(run.escaped, run.result)[1]


def _conclude_as_called(
    paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[], object] | None:
    """With plain numbers. Its reads give made-up values, and so it is None if the step rejects those."""
    try:
        with Stage(paths, args, kwargs, is_symbolic=False, is_pure=False, is_first=False) as stage:
            install = _conclude(run := stage.run())
            stage.end(run)
            return install
    except InternalError:
        raise
    except Exception:
        return None
