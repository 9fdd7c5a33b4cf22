"""Runs operators on the shadows.

A shadow has no data. It only needs the operator's result types, and to depend on the same operands. So
another operator can stand in for one whose kernel or derivative PyTorch cannot run on the meta device.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from . import internals
from .graph import frozen
from .operators import Arguments, Operator
from .trees import items_of, map_items

# PyTorch differentiates the samplers only once, and the products in a loop over their elements.
_AWKWARD_DERIVATIVES = ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "cumprod", "prod")
_NO_REDUCTION = 0


def _loss(scores: Tensor, examples: tuple[int, ...], arguments: Arguments) -> Tensor:
    total = scores.square().sum()
    return total.expand(examples).clone() if arguments["reduction"] == _NO_REDUCTION else total


def _ctc_loss(arguments: Arguments) -> Tensor:
    return _loss(arguments["log_probs"], arguments["log_probs"].shape[1:-1], arguments)


def _multi_margin_loss(arguments: Arguments) -> Tensor:
    return _loss(arguments["self"], arguments["target"].shape, arguments)


def _multilabel_margin_loss(arguments: Arguments) -> Tensor:
    return _loss(arguments["self"], arguments["self"].shape[:-1], arguments)


def _fractional_max_pool3d(arguments: Arguments) -> Any:
    return torch.nn.functional.adaptive_max_pool3d(
        arguments["self"], arguments["output_size"], return_indices=True
    )


def _index_fill(arguments: Arguments) -> Tensor:
    x: Tensor = arguments["self"]
    return x + torch.as_tensor(arguments["value"], device="meta").to(x.dtype)


_SUBSTITUTES: dict[str, Callable[[Arguments], Any]] = {
    "aten.ctc_loss.IntList": _ctc_loss,
    "aten.ctc_loss.Tensor": _ctc_loss,
    "aten.multi_margin_loss.default": _multi_margin_loss,
    "aten.multilabel_margin_loss.default": _multilabel_margin_loss,
    "aten.fractional_max_pool3d.default": _fractional_max_pool3d,
    "aten.index_fill.int_Tensor": _index_fill,
}


def _with_any_derivative(operator: Operator, arguments: Arguments) -> Any:
    with torch.no_grad():
        result = operator.run_on("meta", arguments)
    varied = [each.sum() for each in items_of(Tensor, arguments) if each.requires_grad]
    return result + torch.stack(varied).sum().exp().to(result.dtype) if varied else result


def _run(operator: Operator, arguments: Arguments) -> Any:
    if operator.name in _SUBSTITUTES:
        return _SUBSTITUTES[operator.name](arguments)
    if operator.family in _AWKWARD_DERIVATIVES:
        return _with_any_derivative(operator, arguments)
    return operator.run_on("meta", arguments)


class Layout:
    """Enough of a tensor to make its shadow."""

    __slots__ = ("dtype", "shape", "strides")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.strides, self.dtype = tensor.shape, tensor.stride(), tensor.dtype

    def make(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class Shadows:
    """Meta kernels are slow, so it remembers the results that autograd has no part in."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, Any] = {}

    def run(self, operator: Operator, arguments: Arguments, operands: list[Tensor]) -> tuple[Any, bool]:
        """Also tells whether all results are new tensors."""
        key = None
        if not any(each.requires_grad for each in operands):
            layouts = map_items(Tensor, lambda each: (each.dtype, each.shape, each.stride()), arguments)
            key = (operator, frozen(layouts), torch.get_default_dtype())
            if key in self._layouts:
                return map_items(Layout, Layout.make, self._layouts[key]), True
        try:
            results = _run(operator, arguments)
        except (RuntimeError, ValueError):
            if operator.overload is not internals.aten.view.default:
                raise
            # Meta kernels do not always give the strides that eager's do.
            return operands[0].reshape(arguments["size"]), False
        is_new = not any(internals.is_alias(a, b) for a in items_of(Tensor, results) for b in operands)
        if is_new and key is not None:
            self._layouts[key] = map_items(Tensor, Layout, results)
        return results, is_new
