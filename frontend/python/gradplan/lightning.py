"""Compiles the steps of a LightningModule.

    trainer = lightning.Trainer(callbacks=[gradplan.lightning.CompileSteps()])

`jit` takes Lightning's own code for a batch, from `training_step` to the update. So the hooks, precision,
accumulation and strategy within it are Lightning's, and nothing here repeats them.
"""

import importlib
import importlib.util
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from torch import nn
from typing_extensions import Unpack

from ._capture.base.internals import needs_own_reducer
from ._jit import jit
from ._options import Keywords, Options

__all__ = ["CompileSteps"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Lightning is published under two names, and the trainer of each knows only its own classes.
    _MODULES = [
        name
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    ]
    if not _MODULES:
        raise ModuleNotFoundError("gradplan.lightning needs `pip install lightning`", name="lightning")

    class _Callback(*(importlib.import_module(name).Callback for name in _MODULES)):
        pass


_STEPS_OF = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class _LogsLater:
    """Mixed into the trainer's collection of logged values. It sums them once the step ends, or reads them.

    The sums start anew in each epoch and may wait for other ranks, which within the step would cost plans.
    """

    waiting: deque[Callable[[], None]]

    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        log = partial(super().log, hook, name, value, **options)  # type: ignore[misc]
        is_metric = isinstance(value, nn.Module)  # the step may update it again
        self.waiting.append(partial(_log_as_it_was, value, value._forward_cache, log) if is_metric else log)

    def reset(self, *args: Any, **options: Any) -> None:
        self.waiting.append(partial(super().reset, *args, **options))  # type: ignore[misc]

    def metrics(self, on_step: bool) -> Any:
        self.catch_up()
        return super().metrics(on_step)  # type: ignore[misc]

    def __bool__(self) -> bool:
        return bool(self.waiting or len(self))  # type: ignore[arg-type]

    def catch_up(self) -> None:
        while self.waiting:
            self.waiting.popleft()()


def _log_as_it_was(metric: Any, batch_value: Any, log: Callable[[], None]) -> None:
    latest, metric._forward_cache = metric._forward_cache, batch_value
    log()
    metric._forward_cache = latest


@cache
def _logging_later(kind: type) -> type:
    return type(kind.__name__, (_LogsLater, kind), {})


@contextmanager
def _logs_put_off(results: Any) -> Iterator[None]:
    kind: Any = type(results)
    results.waiting = deque()
    results.__class__ = _logging_later(kind)
    try:
        yield
        results.catch_up()
    finally:
        results.__class__ = kind
        del results.waiting


@contextmanager
def _without_reducer(strategy: Any) -> Iterator[None]:
    """In manual optimization Lightning drives the wrapper's reducer, whose work the step does itself.

    It also leaves each rank its own buffers.
    """
    wrapper = strategy.model
    broadcasts, wrapper.broadcast_buffers = wrapper.broadcast_buffers, False
    strategy.pre_backward = strategy.post_backward = lambda loss: None
    try:
        yield
    finally:
        wrapper.broadcast_buffers, wrapper.require_forward_param_sync = broadcasts, False
        del strategy.pre_backward, strategy.post_backward


def _run(module: nn.Module, function: Callable[..., Any], *batch: Any) -> Any:
    """The module is an argument so that its tensors have names."""
    return function(*batch)


def _run_batch(trainer: Any, method: Callable[..., Any], step: Callable[..., Any], *args: Any) -> Any:
    """Stands for the method of a loop or a strategy that runs one batch."""
    module = trainer.lightning_module
    with ExitStack() as stack:
        if trainer._results is not None:
            stack.enter_context(_logs_put_off(trainer._results))
        is_wrapped = isinstance(trainer.model, nn.parallel.DistributedDataParallel)
        is_manual = trainer.training and not module.automatic_optimization
        if is_wrapped and is_manual and needs_own_reducer(trainer.model) is None:
            stack.enter_context(_without_reducer(trainer.strategy))
        return step(module, method, *args)


def _batch_methods(trainer: Any) -> list[tuple[str, Any, str]]:
    """For each step of the module, the object and the name of a method that runs it."""
    loop, strategy = trainer.fit_loop.epoch_loop, trainer.strategy
    return [
        ("training_step", loop.automatic_optimization, "run"),
        ("training_step", loop.manual_optimization, "run"),
        *((name, strategy, name) for name in ("validation_step", "test_step", "predict_step")),
    ]


class CompileSteps(_Callback):
    """A Lightning callback that compiles the training, validation, test and prediction steps.

    Args:
        **options: The options of `gradplan.jit`. `frozen` has no effect, since Lightning's hooks must run.

    Attributes:
        steps: The compiled steps by their methods' names, such as `"training_step"`, to give to
            `gradplan.explain`. Each is from the latest `fit`, `validate`, `test` or `predict` that used it.
    """

    def __init__(self, **options: Unpack[Keywords]) -> None:
        Options(options, None, is_target_known=False)  # so that a wrong one is reported at its line
        self._options: Keywords = {**options, "frozen": False}  # the hooks' Python must run
        self.steps: dict[str, Callable[..., Any]] = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for name in _STEPS_OF[stage]:  # anew, so that the stage's first call is compiled
            self.steps.pop(name, None)
        for name, owner, method in _batch_methods(trainer):
            if name not in self.steps:
                self.steps[name] = jit(_run, **self._options)
                self.steps[name].__qualname__ = name
            setattr(owner, method, partial(_run_batch, trainer, getattr(owner, method), self.steps[name]))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for _, owner, method in _batch_methods(trainer):
            vars(owner).pop(method, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a spawned rank, compiles its own plans."""
        return vars(self) | {"steps": {}}
