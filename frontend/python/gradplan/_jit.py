"""Compiles a step as it is called."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

from torch import nn
from typing_extensions import Unpack

from ._dry_run.frozen import FrozenStep
from ._options import Keywords, Options
from ._program import Program, signature_of
from ._replay import by_modules
from ._replay import pulling_back as pulling_back
from ._replay.paths import Paths

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Jitted:
    """What `jit` makes of a function."""

    def __init__(
        self,
        function: Callable[..., Any],
        keywords: Keywords,
        expects_backward: Callable[[], bool] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._keywords = function, keywords
        options, signature = Options(keywords, None, is_target_known=False), signature_of(function)
        self._paths = Paths(
            Program(function, {}, [], lambda *_: signature), options, is_strict=options.frozen
        )
        self._paths.expects_backward = expects_backward
        self._frozen = FrozenStep(self._paths) if options.frozen else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._frozen is not None:
            return self._frozen(args, kwargs)
        return by_modules.run(self._paths, args, kwargs)

    def gather_optimizer_state(self) -> None:
        """Makes sharded optimizer state whole until the next call. All ranks must call it."""
        self._paths.gather_optimizer_state()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A function is pickled by its name. A copy of anything else compiles its own plans."""
        if isinstance(self._function, FunctionType):
            return self._function.__qualname__
        return Jitted, (self._function, self._keywords, self._paths.expects_backward)


@overload
def jit(function: _Function, /, **options: Unpack[Keywords]) -> _Function: ...
@overload
def jit(**options: Unpack[Keywords]) -> Callable[[_Function], _Function]: ...


def jit(function: Any = None, /, **options: Unpack[Keywords]) -> Any:
    """Compiles a training step, any other function of tensors, or a module, as it is written.

    The function's Python still runs in every call. Its work on tensors is collected and runs as one compiled
    program, a plan. A call that cannot be compiled runs in eager, and `gradplan.explain` says why.

    Write `@gradplan.jit`, `@gradplan.jit(memory_budget="8GiB")` or `model = gradplan.jit(model)`.

    Args:
        function: A function, a method or an `nn.Module`.
        **options: Any of the options in docs/options.md, such as `memory_budget` or `frozen`.

    Returns:
        A function to call as the original was called. For a module it is that same module, whose `forward`
            is now compiled.
    """
    if function is None:
        Options(options, None, is_target_known=False)  # so that a wrong one is reported at its line
        return functools.partial(jit, **options)
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"jit takes a function or a module, not {function!r}")
    if not isinstance(function, nn.Module):
        return Jitted(function, options)
    own = vars(function).get("forward")
    forward = (
        own._function
        if isinstance(own, Jitted)
        else own or functools.partial(type(function).forward, function)
    )
    function.forward = Jitted(forward, options, functools.partial(getattr, function, "training"))
    return function
