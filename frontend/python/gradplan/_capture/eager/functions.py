"""Gives the outputs of a custom forward, which has already run, their custom backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..base import internals
from ..base.functions import Marks

Backward = Callable[[Any], Any]
"""Takes the saved tensors and the cotangents, as a pair."""


class CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, given: list[Any], *_: Any) -> Any:
        outputs, marks = given
        ctx.run = backward
        ctx.save_for_backward(*marks.saved)
        ctx.mark_non_differentiable(*marks.non_differentiable)
        ctx.mark_dirty(*marks.dirty)
        ctx.set_materialize_grads(marks.materializes)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        returned = ctx.run((ctx.saved_tensors, list(cotangents)))
        return None, None, *(returned if isinstance(returned, (tuple, list)) else [returned])


def attach(backward: Backward, args: Sequence[Any], outputs: Sequence[Any], marks: Marks) -> list[Any]:
    return list(internals.apply_natively(CustomFunction, backward, [outputs, marks], *args))
