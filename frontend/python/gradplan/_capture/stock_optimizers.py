"""What is known of PyTorch's own optimizers: each updates a parameter from its gradient and state alone."""

from collections.abc import Callable
from typing import Any

from torch import optim
from torch.optim import Optimizer

from . import internals
from .locations import Author, author_of

_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.SGD),
)
_OTHERS = (optim.Adafactor, optim.Muon, optim.Rprop)


def _is_pytorchs(function: Any) -> bool:
    """With every wrapper around it, such as a scheduler's."""
    code = getattr(function, "__code__", None)
    if code is None or author_of(code.co_filename) is not Author.FRAMEWORK:
        return False
    return not hasattr(function, "__wrapped__") or _is_pytorchs(function.__wrapped__)


def treats_parameters_apart(optimizer: Optimizer, step: Callable[..., Any]) -> bool:
    """Any other code, be it a subclass, a wrapper or a hook, may look at a parameter's name or neighbours."""
    return (
        type(optimizer) in (*_ELEMENTWISE, *_OTHERS)
        and all(map(_is_pytorchs, (step, *internals.global_step_hooks())))
        and not any(name != "step" and hasattr(type(optimizer), name) for name in vars(optimizer))
        and not optimizer.defaults.get("differentiable")
    )


def ignores_shapes(optimizer: Optimizer) -> bool:
    """Whether its operators and their arguments are the same for parameters of any shape."""
    return type(optimizer) in _ELEMENTWISE
