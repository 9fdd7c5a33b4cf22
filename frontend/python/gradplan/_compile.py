"""The two ways to make a step."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from typing_extensions import Unpack

from ._capture.base.arguments import FlatArguments
from ._options import Keywords, Options
from ._program import Modules, Optimizers, Program, listed_optimizers, named_modules, signature_of
from ._step import Step
from ._training import training_program


def _fit(signature: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> bool:
    try:
        return signature is not None and signature.bind(*args, **kwargs) is not None
    except TypeError:
        return False


def _arguments(
    program: Program, example: Any, kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A dict or a named tuple is one argument, unless its items fit the signature."""
    if isinstance(example, list) or type(example) is tuple:
        return tuple(example), kwargs
    if isinstance(example, tuple) and _fit(program.signature(len(example), kwargs), example, kwargs):
        return example, kwargs
    if isinstance(example, Mapping) and _fit(program.signature(0, example), (), {**example, **kwargs}):
        return (), {**example, **kwargs}
    return (example,), kwargs


def _make_step(
    program: Program,
    example: Any,
    example_kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    keywords: Keywords,
) -> Step:
    args, kwargs = _arguments(program, example, dict(example_kwargs or {}))
    tensors = [*program.tensors()] or FlatArguments(args, kwargs).leaves
    gpus = (each.device for each in tensors if isinstance(each, Tensor) and each.is_cuda)
    return Step(
        program, args, kwargs, Options(keywords, next(gpus, None), is_target_known=True), dynamic_shapes
    )


def compile(
    module: nn.Module,
    example_inputs: Any = (),
    *,
    optimizer: Optimizers | None = None,
    loss: Callable[..., Any] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Unpack[Keywords],
) -> Step:
    """Compiles a module's training step ahead of time: the forward pass, the backward pass and the update.

    Compiling runs no step, changes no value and allocates no activations. If you only want the step's
    `report`, the module may be on the meta device.

    Args:
        module: It returns a scalar loss, or a tuple or dict whose first item is one. Otherwise give `loss`.
        example_inputs: A tuple or list of positional arguments, a dict of keywords, or one argument. A dict
            or a named tuple whose items do not fit the signature counts as one argument.
        optimizer: One or several. A call then does `zero_grad`, both passes and `step`, and leaves each
            `.grad` as `None`. Without an optimizer, a call adds to each `.grad` as `backward()` does.
        loss: A function or a criterion, so that a call returns `loss(module(*inputs), *targets)`. The
            targets are the last arguments: as many as `loss` requires, and any more that `forward` cannot
            take. A keyword goes to `loss` if only `loss` names it.
        example_kwargs: Keyword arguments to go with positional `example_inputs`.
        dynamic_shapes: The axes whose size may change, as for `torch.export`. Each `Dim` needs a `max`.
        **options: Any of the options in docs/options.md, such as `memory_budget` or `target`.

    Returns:
        The step. A call of it returns what the module, or `loss`, returns.

    Raises:
        CaptureError: If the step does something that cannot be compiled ahead of time.
        BudgetError: If no plan fits the `memory_budget`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"compile takes an nn.Module, not {type(module).__name__}; see compile_function")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise TypeError(f"loss must be a function or a criterion, such as nn.MSELoss(), not {loss!r}")
    program = training_program(module, listed_optimizers(optimizer, "optimizer"), loss)
    return _make_step(program, example_inputs, example_kwargs, dynamic_shapes, options)


def compile_function(
    fn: Callable[..., Any],
    example_inputs: Any = (),
    *,
    modules: Modules | None = None,
    optimizers: Optimizers | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Unpack[Keywords],
) -> Step:
    """Compiles any function of tensors ahead of time, such as an evaluation or your own training step.

    Args:
        fn: The function. It may take gradients and step optimizers.
        example_inputs: Its arguments, as for `compile`.
        modules: The modules that it uses: one, a list or a dict. In a saved plan, a dict's keys or a longer
            list's positions go in front of the tensors' names. The default is `fn` itself if that is a
            module, or else the module that it is a method of.
        optimizers: The optimizers that it steps: one, a list or a dict.
        example_kwargs: Keyword arguments to go with positional `example_inputs`.
        dynamic_shapes: The axes whose size may change, as for `torch.export`. Each `Dim` needs a `max`.
        **options: Any of the options in docs/options.md, such as `memory_budget` or `target`.

    Returns:
        The step. A call of it returns what `fn` returns.

    Raises:
        CaptureError: If the function does something that cannot be compiled ahead of time.
        BudgetError: If no plan fits the `memory_budget`.
    """
    if not callable(fn):
        raise TypeError(f"compile_function takes a function, not {type(fn).__name__}")
    if modules is None and isinstance(owner := getattr(fn, "__self__", fn), nn.Module):
        modules = owner
    signature = signature_of(fn)
    program = Program(
        fn, named_modules(modules), listed_optimizers(optimizers, "optimizers"), lambda *_: signature
    )
    return _make_step(program, example_inputs, example_kwargs, dynamic_shapes, options)
