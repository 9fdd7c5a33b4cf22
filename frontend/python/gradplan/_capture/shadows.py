"""Shadows for the operators whose kernel or derivative PyTorch cannot run on the meta device.

A shadow has no data. It only needs the operator's result types, and to depend on the same operands.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .operators import Arguments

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


SHADOWS: dict[str, Callable[[Arguments], Any]] = {
    "aten.ctc_loss.IntList": _ctc_loss,
    "aten.ctc_loss.Tensor": _ctc_loss,
    "aten.multi_margin_loss.default": _multi_margin_loss,
    "aten.multilabel_margin_loss.default": _multilabel_margin_loss,
    "aten.fractional_max_pool3d.default": _fractional_max_pool3d,
    "aten.index_fill.int_Tensor": _index_fill,
}
