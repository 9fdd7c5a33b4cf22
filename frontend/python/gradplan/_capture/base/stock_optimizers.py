"""What is known of PyTorch's own optimizers: each updates a parameter from its gradient and state alone."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from . import internals

_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.SGD),
)
STOCK: tuple[type[Optimizer], ...] = (*_ELEMENTWISE, optim.Adafactor, optim.Muon, optim.Rprop)

KERNEL_CHOICES = ("foreach", "fused", "capturable")
"""Options that choose among PyTorch's kernels, and mean nothing to a plan."""

_OWN_STEPS: dict[type, Callable[..., Any]] = {kind: internals.step_cell(kind).cell_contents for kind in STOCK}


def ignores_shapes(optimizer: Optimizer) -> bool:
    """Whether its operators and their arguments are the same for parameters of any shape."""
    return type(optimizer) in _ELEMENTWISE


def build(kind: type[Optimizer], groups: Sequence[Mapping[str, Any]], state: Mapping[Tensor, Any]) -> Any:
    """One that is only good for `step`. The constructor would check its arguments, and make state."""
    optimizer = object.__new__(kind)
    vars(optimizer).update(param_groups=groups, state=defaultdict(dict, state), defaults=dict(groups[0]))
    return optimizer


def step(optimizer: Optimizer) -> None:
    """The class's own code, with no hooks. Gradients must be off."""
    _OWN_STEPS[type(optimizer)](optimizer)
