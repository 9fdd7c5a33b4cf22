"""What `compile` and `compile_function` return, and how it is saved."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

from torch import Tensor

from ._capture.base.arguments import FlatArguments
from ._capture.base.patching import refill
from ._capture.graph.optimizer_state import count_step
from ._dry_run.ahead import compile_for_calls, compile_for_ranges, pointing_to_jit, rehearse
from ._dry_run.frozen import FrozenStep
from ._execution import shards
from ._execution.arena import Arena
from ._execution.executable import ENTRY
from ._native import StrPath
from ._options import Options
from ._program import Program
from ._ranges import Example, Ranges
from ._replay import running
from ._replay.novelty import aliases_among
from ._replay.optimizers import stock_class
from ._replay.paths import Paths
from ._saving import joining, sampling, sweeping
from ._saving.draft import Draft
from ._saving.entry import SavedEntry, saved_entry
from ._saving.next_step import require_repeatable
from ._saving.report import Reporter, settings_for
from ._saving.schedulers import Schedulers, check_schedulers

_MOST_REPEATS = 16


class Step:
    """What `compile` and `compile_function` return. Call it as you would call the module or the function.

    Each call runs one plan or raises an error, and never falls back to eager. It updates the tensors of your
    modules and optimizers in place. A step cannot be pickled or copied.
    """

    def __init__(
        self,
        program: Program,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        dynamic_shapes: Any = None,
    ) -> None:
        self._paths = paths = Paths(program, options, is_strict=True)
        self._example, self._reporter = _kept_apart(program, args, kwargs), Reporter(paths)
        self._ranges: Ranges | None = None
        if dynamic_shapes is not None:
            if options.frozen:
                raise TypeError("dynamic_shapes cannot go with frozen=True")
            self._ranges = Ranges(dynamic_shapes, self._example, program.signature(len(args), kwargs))
        self._own_optimizers = [each for each in program.each_optimizer() if stock_class(type(each)) is None]
        paths.example_aliases = aliases_among(args, kwargs)
        paths.arena.claim(program.tensors())
        self._frozen = FrozenStep(paths) if options.frozen else None
        if self._frozen is None:
            with pointing_to_jit(options):
                self._assigned, self._switches = compile_for_calls(paths, args, kwargs)
            if self._ranges is not None:
                compile_for_ranges(paths, self._ranges)
            self._latest = self._switches.now()
        else:
            self._frozen.prepare(args, kwargs)
        for optimizer in program.each_optimizer() if not options.allows_eager else ():
            shards.guard_state_dict(optimizer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._frozen is not None:
            return self._frozen(args, kwargs)
        self._latest = self._switches.now()
        result = running.run(self._paths, args, kwargs, self._prepare_undo)
        for optimizer in self._own_optimizers:
            count_step(optimizer)
        return result

    def _prepare_undo(self) -> list[Callable[[], None]]:
        """A call that fails leaves no tensor without a value where the next call needs one."""
        undo: list[Callable[[], None]] = [
            partial(each.put, each.get()) for each in self._assigned if each.get and each.put
        ]
        for optimizer in self._own_optimizers:
            state = {
                key: dict(each) if isinstance(each, dict) else each for key, each in optimizer.state.items()
            }
            undo.append(partial(refill, optimizer.state, state))
        return undo

    @property
    def report(self) -> dict[str, Any]:
        """The memory and the work of the plan for the example inputs, as from `gradplan inspect --json`."""
        with self._as_last_called():
            return self._reporter.report(*self._example)

    def save(
        self,
        path: StrPath,
        *,
        schedulers: Schedulers | None = None,
        max_steps: int | None = None,
        pin: bool = False,
    ) -> None:
        """Writes the plan for the example inputs, as the entry `train`. The keywords are those of `save`."""
        save(path, {ENTRY: self}, schedulers=schedulers, max_steps=max_steps, pin=pin)

    def gather_optimizer_state(self) -> None:
        """Makes sharded optimizer state whole until the next call. All ranks must call it."""
        self._paths.gather_optimizer_state()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a compiled step cannot be pickled or copied. Compile the copied module, or use save()"
        )

    def _as_last_called(self) -> AbstractContextManager[None]:
        return self._switches.set_to(self._latest) if self._frozen is None else self._frozen.as_last_called()

    def _entry(self, example: Example, repeats: int) -> SavedEntry:
        return rehearse(self._paths, *example, saved_entry, is_pure=True, repeats=repeats)

    def _drafts(self) -> tuple[list[Draft], list[Any]]:
        """With ranges they are samples, and come with their sizes."""
        if self._ranges is None:
            return [self._draft(self._example)], []
        with self._as_last_called():
            unusual = sweeping.unusual_points(self._paths, self._ranges)
        return sampling.sample(self._ranges, unusual, self._draft)

    def _draft(self, example: Example) -> Draft:
        """The modules may have been switched since, so it takes its own modes."""
        calls = self._paths.tally.calls
        # If calls have differed, the step may do something else now and then, for a reason that it hides.
        were_alike = calls == max((each.calls for each in self._paths.plans), default=0)
        with self._as_last_called():
            entry = self._entry(example, repeats=1 if were_alike else min(calls, _MOST_REPEATS))
            require_repeatable(entry, partial(self._entry, example, repeats=0))
        return Draft(entry, settings_for(self._paths, entry), self._paths.program.modules)


def _kept_apart(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The example as it is now. A call with it may change its containers, or its tensors' flags."""
    arguments, state = FlatArguments(args, kwargs), set(map(id, program.tensors()))
    leaves = [
        each.detach() if type(each) is Tensor and not each.requires_grad and id(each) not in state else each
        for each in arguments.leaves
    ]
    return arguments.with_leaves(leaves)


def save(
    path: StrPath,
    steps: Mapping[str, Step],
    *,
    schedulers: Schedulers | None = None,
    max_steps: int | None = None,
    pin: bool = False,
) -> None:
    """Writes one or more steps to a plan file, which `gradplan-run` and the C API run with no Python.

    The file starts from the present weights and optimizer state. The steps share their common tensors and
    their working memory, within the smallest of their budgets.

    Args:
        path: The file to write, usually named `*.gplan`.
        steps: The steps by name, such as `{"train": step, "eval": evaluate}`. Each becomes an entry of the
            plan. Where different tensors would get one name, their entries' names go in front, as in `d.lr`.
        schedulers: `{scheduler: n}` for one that advances after every n steps, or `{}` to keep the present
            learning rate. By default the plan advances each optimizer's scheduler after each step.
        max_steps: How many advances to record of a scheduler that runs your own code, such as `LambdaLR`.
            The default is 100,000.
        pin: For CUDA, whether to also store the kernels and library algorithms that this GPU has chosen.
    """
    if not isinstance(steps, Mapping) or not steps:
        raise TypeError("save takes a path and a dict of steps by entry name, such as {'train': step}")
    for name, step in steps.items():
        if not isinstance(name, str) or not name or not isinstance(step, Step):
            raise TypeError(f"save takes steps by entry name, not {name!r}: {type(step).__name__}")
    if max_steps is not None and (type(max_steps) is not int or max_steps < 1):
        raise ValueError(f"max_steps must be a whole number from 1, not {max_steps!r}")
    drafts = {name: step._drafts() for name, step in steps.items()}
    entries = {name: first for name, ((first, *_), _) in drafts.items()}
    samples = [(name, each) for name, ((_, *others), _) in drafts.items() for each in others]
    listed = (each for step in steps.values() for each in step._paths.program.each_optimizer())
    stepped = (each for entry in entries.values() for each in entry.saved.stepped)
    optimizers = list(dict.fromkeys((*listed, *stepped)))
    check_schedulers(schedulers, optimizers)
    joining.complete(
        entries | {f"{name} {i}": each for i, (name, each) in enumerate(samples)},
        optimizers,
        schedulers,
        max_steps,
    )
    joined = joining.join(entries, samples, {name: sizes for name, (_, sizes) in drafts.items() if sizes})
    joined = joined.pinned() if pin else joined
    # No call may change the state while it is written.
    arena = Arena()
    arena.claim(joined.tensors.values())
    with arena:
        joined.write(path)
