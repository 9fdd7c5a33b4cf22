"""The two ways to make a step."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor, nn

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
    """Compiles the training step of a module: forward, backward and, with an optimizer, the update.

    `module(*example_inputs)` returns a scalar loss, or a tuple or dict led by one. Otherwise `loss` derives
    it from the module's outputs and the last inputs. Without an optimizer, a call adds to each `.grad`.

    Compiling runs no step and changes no value. docs/python.md describes the options.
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
    """Compiles any function of tensors, such as an evaluation or a whole hand-written training step.

    `modules` and `optimizers` are those that `fn` uses. The keys of a dict of modules prefix the state names.
    A call returns what `fn` returns.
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
