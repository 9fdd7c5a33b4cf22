"""Runs an unchanged LightningModule on compiled steps.

    trainer = lightning.Trainer(callbacks=[gradplan.lightning.CompileSteps()])

The compiled `training_step` also runs the backward pass and the update. Lightning's own optimizer step then
finds no gradients and changes nothing, but still drives its counters, schedulers and checkpoints.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, Unpack

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ._compile import compile_function
from ._errors import CaptureError, Error
from ._options import Keywords
from ._step import Step

__all__ = ["CompileSteps"]

_STEPS = ("training_step", "validation_step", "test_step")
# These expect to run between the backward pass and the update.
_CALLBACK_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
_MODULE_HOOKS = (
    *_CALLBACK_HOOKS,
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
)


class _NoTrainer:
    """What a frozen step reads from the trainer, such as `global_step`, would stay as it was."""

    def __getattr__(self, name: str) -> NoReturn:
        raise CaptureError(
            f"a frozen step cannot read the trainer's '{name}'. Copy it to a buffer in on_train_batch_start",
            "side_effect",
        )


def _refuse(what: str) -> NoReturn:
    raise Error(f"CompileSteps does not support {what}. Write the step with gradplan.compile_function")


def _check_training(trainer: Trainer, module: LightningModule) -> None:
    hooks = [hook for hook in _MODULE_HOOKS if is_overridden(hook, module)]
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    hooks += [hook for hook in _CALLBACK_HOOKS for callback in callbacks if is_overridden(hook, callback)]
    if hooks:
        _refuse(f"the hook {hooks[0]}")
    if not module.automatic_optimization:
        _refuse("manual optimization")


def _update(trainer: Trainer, result: Any) -> None:
    for optimizer in trainer.optimizers if result is not None else ():
        optimizer.zero_grad()
        (result if isinstance(result, torch.Tensor) else result["loss"]).backward()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(parameters, trainer.gradient_clip_val)
        elif trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(parameters, trainer.gradient_clip_val)
        optimizer.step()
        optimizer.zero_grad()


def _compiled(trainer: Trainer, module: LightningModule, name: str, options: Keywords) -> Callable[..., Any]:
    method, trains = getattr(module, name), name == "training_step"
    step: Step | None = None

    @wraps(method)
    def with_logs(*args: Any) -> Any:
        logs = []
        vars(module)["log"] = lambda *args, **kwargs: logs.append((args, kwargs))
        if options.get("frozen"):
            module.trainer = _NoTrainer()  # type: ignore[assignment]
        try:
            result = method(*args)
        finally:
            module.trainer = trainer
            del module.log
        if trains:
            _update(trainer, result)
        return result, logs

    @wraps(method)
    def run(batch: Any, *indices: int) -> Any:
        nonlocal step
        if trains and trainer.accumulate_grad_batches != 1:  # a callback may set it at any epoch
            _refuse("accumulate_grad_batches")
        # As a tensor, batch_idx is an input from the first call on, and of a frozen step too.
        args = (batch, *map(torch.tensor, indices[:1]), *indices[1:])
        if step is None:
            optimizers = trainer.optimizers if trains else None
            step = compile_function(with_logs, args, modules=module, optimizers=optimizers, **options)
        result, logs = step(*args)
        for log_args, log_kwargs in logs:
            module.log(*log_args, **log_kwargs)
        return result

    return run


class CompileSteps(Callback):
    """Compiles the training, validation and test steps. It takes the options of `gradplan.compile`."""

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._options = options

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1 or trainer.precision not in ("32-true", "64-true"):
            raise Error("CompileSteps needs one device, and a precision of 32 or 64")
        if stage == "fit":
            _check_training(trainer, pl_module)
            vars(pl_module)["backward"] = lambda *_, **__: None
        for name in _STEPS:
            if is_overridden(name, pl_module):
                vars(pl_module)[name] = _compiled(trainer, pl_module, name, self._options)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for name in (*_STEPS, "backward"):
            vars(pl_module).pop(name, None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
