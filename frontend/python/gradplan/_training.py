"""The training step that `gradplan.compile` makes of a module."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._caller import find_caller
from ._capture.base import internals
from ._errors import CaptureError
from ._program import Program, signature_of

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    signature = signature_of(function)
    return (
        list(signature.parameters.values()) if signature else [Parameter("inputs", Parameter.VAR_POSITIONAL)]
    )


def _takes_any_number(parameters: list[Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters)


class _WithLoss:
    """Calls `loss(module(*inputs), *targets)`, where the targets are the call's last arguments."""

    def __init__(self, module: nn.Module, loss: Callable[..., Any]) -> None:
        self._module, self._loss = module, loss
        self._module_takes = _parameters(module)
        self._loss_takes = _parameters(loss)
        if self._loss_takes and self._loss_takes[0].kind in _POSITIONAL:
            del self._loss_takes[0]  # the module's outputs
        self._loss_keywords = {p.name for p in self._loss_takes} - {p.name for p in self._module_takes}

    def _input_count(self, positional: int, keywords: Mapping[str, Any]) -> int:
        """The module gets as many as it takes, short of those that the loss cannot do without."""
        needed = [p for p in self._loss_takes if p.kind in _POSITIONAL and p.default is p.empty]
        count = max(0, positional - sum(p.name not in keywords for p in needed))
        if _takes_any_number(self._module_takes):
            return count
        return min(count, sum(p.kind in _POSITIONAL for p in self._module_takes))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for_loss = {name: kwargs.pop(name) for name in list(kwargs) if name in self._loss_keywords}
        count = self._input_count(len(args), for_loss)
        return self._loss(self._module(*args[:count], **kwargs), *args[count:], **for_loss)

    def signature(self, positional: int, keywords: Mapping[str, Any]) -> inspect.Signature:
        """Names each argument of such a call as the function that gets it does."""
        count = self._input_count(positional, keywords)
        inputs = [p.name for p in self._module_takes if p.kind in _POSITIONAL][:count]
        if len(inputs) < count:
            return inspect.Signature(_open_ended(self._module_takes))
        targets = [p.name for p in self._loss_takes if p.kind in _POSITIONAL][: positional - count]
        targets += [f"target_{i}" if i else "target" for i in range(len(targets), positional - count)]
        names = inputs + [f"loss_{name}" if name in inputs or name in keywords else name for name in targets]
        return inspect.Signature(_open_ended([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]))


def _open_ended(parameters: list[Parameter]) -> list[Parameter]:
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
        return parameters
    return [*parameters, Parameter("_keywords", Parameter.VAR_KEYWORD)]


def _leading_loss(result: Any, source: str) -> Tensor:
    loss = result
    while isinstance(loss, tuple | list | Mapping) and loss:
        if isinstance(loss, Mapping) and "loss" in list(loss)[1:]:
            raise CaptureError(
                f"{find_caller()}: {source} returns a dict whose 'loss' is not first. Put it first", "usage"
            )
        loss = next(iter(loss.values() if isinstance(loss, Mapping) else loss))
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
        if not loss.requires_grad:
            raise CaptureError(
                f"{find_caller()}: the loss depends on nothing that requires grad, so there is nothing to "
                "train. To compile an evaluation, use gradplan.compile_function",
                "usage",
            )
        return loss
    found = (
        f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
        if isinstance(loss, Tensor)
        else type(loss).__name__
    )
    raise CaptureError(
        f"{find_caller()}: {source} must return a scalar loss, or a tuple or dict led by one, not {found}. "
        "Reduce it with mean() or sum(), or derive the loss with gradplan.compile(..., loss=criterion)",
        "usage",
    )


def training_program(
    module: nn.Module,
    optimizers: Sequence[Optimizer] | Mapping[str, Optimizer],
    loss: Callable[..., Any] | None,
) -> Program:
    modules = {"": module}
    if isinstance(loss, nn.Module) and all(loss is not each for each in module.modules()):
        name = "criterion"
        while hasattr(module, name):
            name += "_"
        modules[name] = loss
    with_loss = None if loss is None else _WithLoss(module, loss)

    def trained_tensors() -> Any:
        """In a form that `nn.Module.zero_grad` takes, which under a plan is one entry for all of them."""
        tensors = (
            [x for each in modules.values() for x in internals.parameters_in(each)] if optimizers else []
        )
        tensors += [
            x for each in program.each_optimizer() for group in each.param_groups for x in group["params"]
        ]
        return SimpleNamespace(parameters={id(each): each for each in tensors}.values)

    def step(*args: Any, **kwargs: Any) -> Any:
        nn.Module.zero_grad(trained := trained_tensors())
        with torch.enable_grad():
            result = (with_loss or module)(*args, **kwargs)
            _leading_loss(result, "the module" if loss is None else "`loss`").backward()  # type: ignore[no-untyped-call]
        for optimizer in program.each_optimizer():
            optimizer.step()
        nn.Module.zero_grad(trained)
        return result

    def signature(positional: int, keywords: Mapping[str, Any]) -> inspect.Signature | None:
        return with_loss.signature(positional, keywords) if with_loss else signature_of(module)

    program = Program(step, modules, optimizers, signature, first_output="loss")
    return program
