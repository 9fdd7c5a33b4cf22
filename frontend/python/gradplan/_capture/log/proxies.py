"""The tensors without data that a step's Python computes with, and how they become real."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from ..._errors import add_note
from ..base import internals
from .entries import Layout

_SUCCESSOR = "_gradplan_successor"


class _LikeTensor(type(Tensor)):  # type: ignore[misc]
    """So that `type(x) == torch.Tensor` holds for a proxy, and tables by type find it."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    def __hash__(cls) -> int:
        return hash(Tensor)


def _part(name: str) -> Any:
    """PyTorch's own setter is no torch function."""
    get = getattr(Tensor, name).__get__
    return property(get, lambda tensor, value: get(tensor).__setitem__(..., value))


class Proxy(Tensor, metaclass=_LikeTensor):
    __torch_function__ = internals.NO_TORCH_FUNCTION
    real, imag = _part("real"), _part("imag")

    on_stray_use: ClassVar[Callable[[Any, Any, Any], Any]]
    """Takes an operator that meets a proxy where no call of a step sees it, as on another thread."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.on_stray_use(func, args, kwargs or {})


Proxy.__module__, Proxy.__name__, Proxy.__qualname__ = (
    "torch",
    "Tensor",
    "Tensor",
)  # for code that goes by names


class Lost(Tensor):
    """What a proxy becomes if its call fails."""

    error: BaseException

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__repr__:
            return "<a tensor that a failed step has not computed>"
        with internals.no_torch_function():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operands = [each for arg in args for each in (arg if isinstance(arg, (list, tuple)) else [arg])]
        next(each for each in operands if type(each) is Lost).raise_again()

    def raise_again(self) -> None:
        error = self.error.with_traceback(None)
        note = "That was in an earlier call of a compiled step, which therefore has not computed this tensor."
        add_note(error, note)
        raise error


def new_proxy(layout: Layout) -> Proxy:
    proxy: Proxy = internals.tensor_without_data(Proxy, *layout)  # type: ignore[arg-type]
    return proxy


def update(proxy: Proxy, layout: Layout) -> None:
    """After a call that has changed it in place."""
    if (proxy.dtype, proxy.shape, proxy.stride()) != layout[:3]:
        internals.take_layout(proxy, new_proxy(layout._replace(requires_grad=False)))
    if proxy.requires_grad != layout.requires_grad and proxy.is_leaf:
        proxy.requires_grad = layout.requires_grad


def adopt(proxy: Tensor, real: Tensor) -> Tensor:
    """The proxy becomes the real tensor, in place. Nobody else may hold `real`, which is left empty."""
    is_parameter = vars(proxy).pop("_is_param", False)  # as nn.Parameter marks a tensor of another class
    internals.swap_contents(proxy, real)
    proxy.__class__, real.__class__ = nn.Parameter if is_parameter else Tensor, Proxy
    vars(real)[_SUCCESSOR] = proxy
    return proxy


def successor_of(tensor: Tensor) -> Tensor:
    """PyTorch's C++ may still hold what a proxy was, as the graphs of torch.func do. Gives what it is now."""
    successor: Tensor = vars(tensor).get(_SUCCESSOR, tensor) if type(tensor) is Proxy else tensor
    return successor


def lose(proxy: Tensor, error: BaseException) -> None:
    proxy.__class__ = Lost
    vars(proxy)["error"] = error
