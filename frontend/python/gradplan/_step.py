"""A compiled step: its retained plans, and the choice among them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from . import _saving, _shards
from ._arena import Arena
from ._caller import find_caller
from ._capture import Call, Captured, capture
from ._draft import Draft
from ._errors import CaptureError, DataError
from ._executable import ENTRY, Executable
from ._native import StrPath
from ._next_step import require_repeatable
from ._options import Options
from ._peers import Peers
from ._program import Program
from ._schedulers import Schedulers, check_schedulers
from ._source_names import SourceNames


class _Unclaimed(NamedTuple):
    """A plan's first call has found state, such as a closure's, that another step's arena may serve."""

    executable: Executable
    state: list[Tensor]


class Step:
    """What `compile` and `compile_function` return. Call it as the module or function would be called."""

    def __init__(
        self, program: Program, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
    ) -> None:
        self._program = program
        self._options = options
        self._example = (args, kwargs)
        self._arena = Arena()
        self._peers = Peers()
        self._executables: list[Executable] = []  # the latest to run comes first
        self._arena.claim(program.tensors())
        first, _ = self._arena.exclusively(self._executable_for, args, kwargs)
        self._modes = first.captured.modes  # then those of the latest call
        if options.settings.get("shard_optimizer"):
            for optimizer in program.each_optimizer():
                _shards.guard_state_dict(optimizer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        while isinstance(result := self._arena.exclusively(self._run, args, kwargs), _Unclaimed):
            self._arena.claim(result.state)
            result.executable.is_claimed = True
        return result

    @property
    def report(self) -> dict[str, Any]:
        """What `gradplan inspect --json` would print about the plan for the example inputs."""
        return self._arena.exclusively(self._report)

    def save(
        self, path: StrPath, *, schedulers: Schedulers | None = None, max_steps: int | None = None
    ) -> None:
        """Writes the plan for the example inputs as the entry `train`. See `gradplan.save`."""
        save(path, {ENTRY: self}, schedulers=schedulers, max_steps=max_steps)

    def gather_optimizer_state(self) -> None:
        """Makes sharded optimizer state whole until the next call. All ranks must call it."""
        for optimizer in self._program.each_optimizer():
            self._arena.exclusively(_shards.gather, _shards.state_of(optimizer))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a compiled step cannot be pickled or copied. Compile the copied module, or use save()"
        )

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        executable, call = self._executable_for(args, kwargs)
        if not executable.is_claimed:
            return _Unclaimed(executable, executable.captured.bind(call).state)
        self._modes = executable.captured.modes
        try:
            return executable(call, self._arena, self._peers)
        except DataError as error:
            SourceNames([executable.captured.entry(ENTRY)]).restore_in(error)
            raise

    def _executable_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Executable, Call]:
        call = Call(args, kwargs)
        executables = self._executables
        for index, executable in enumerate(executables):
            if executable.captured.mismatch(call) is None:
                if index:
                    executables.insert(0, executables.pop(index))
                return executable, call
        self._check_limit(call)
        captured = self._capture(call, args, kwargs)
        executables.insert(0, Executable(captured, call, self._options.settings_for(captured)))
        return executables[0], call

    def _capture(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Captured:
        program = self._program
        return capture(
            program.function,
            call,
            modules=program.modules,
            optimizers=program.optimizers,
            signature=program.signature(len(args), kwargs),
            replace=self._options.replace,
            first_output=program.first_output,
            replicas=self._options.replicas,
        )

    def _check_limit(self, call: Call) -> None:
        count = len(self._executables)
        if count < self._options.max_plans:
            return
        ((change, _),) = Counter(each.captured.mismatch(call) for each in self._executables).most_common(1)
        raise CaptureError(
            f"{find_caller()}: the step has {count} plan{'s' * (count > 1)} already, and this would need "
            f"another: {change}. Pass a number that keeps changing as a float argument or a tensor, pad "
            "inputs to a few shapes, or raise max_plans",
            "too_many_plans",
        )

    def _report(self) -> dict[str, Any]:
        with self._modes.restored():
            executable, call = self._executable_for(*self._example)
        report = executable.report()
        report["hyperparameters"] |= executable.captured.hyperparameters(call)
        return report

    def _draft(self) -> Draft:
        """For the example inputs. The modules may have been switched since, so it takes its own modes."""
        with self._modes.restored():
            executable, call = self._executable_for(*self._example)
            require_repeatable(executable.captured, partial(self._capture, call, *self._example))
        return Draft(executable.captured, call, executable.settings, self._program.modules)


def save(
    path: StrPath,
    steps: Mapping[str, Step],
    *,
    schedulers: Schedulers | None = None,
    max_steps: int | None = None,
) -> None:
    """Writes the steps as the entries of one plan, which starts from the current state.

    schedulers: `{scheduler: n}` for one that advances after every n steps, and `{}` for none. By default the
        plan keeps each optimizer's scheduler, and advances it after each step.
    max_steps: how far to follow a scheduler that runs your own code, such as LambdaLR.
    """
    if not isinstance(steps, Mapping) or not steps:
        raise TypeError("save takes a path and a dict of steps by entry name, such as {'train': step}")
    for name, step in steps.items():
        if not isinstance(name, str) or not name or not isinstance(step, Step):
            raise TypeError(f"save takes steps by entry name, not {name!r}: {type(step).__name__}")
    optimizers = list(
        dict.fromkeys(each for step in steps.values() for each in step._program.each_optimizer())
    )
    check_schedulers(schedulers, optimizers)
    if max_steps is not None and (type(max_steps) is not int or max_steps < 1):
        raise ValueError(f"max_steps must be a whole number from 1, not {max_steps!r}")
    entries = {name: step._arena.exclusively(step._draft) for name, step in steps.items()}
    _saving.complete(entries, optimizers, schedulers, max_steps)
    joined = _saving.join(entries)
    # No call may change the state while it is written.
    arena = Arena()
    arena.claim(joined.tensors.values())
    arena.exclusively(joined.write, path)
