"""The factorizations whose errors code may catch, as to try again with more on the diagonal.

A plan would fail only at the call's end. So within a `try`, PyTorch runs them at a pause.
"""

from typing import Any

import torch
from torch import Tensor, linalg

from .._capture.base.raising import asking_frame, is_within_try
from .call import Call
from .handlers import handles
from .matcher import Lacking
from .tree import Cause


@handles(linalg.cholesky, linalg.inv, linalg.solve, torch.cholesky, torch.inverse, torch.cholesky_inverse)
@handles(Tensor.cholesky, Tensor.inverse, Tensor.cholesky_inverse)
def _factorize(call: Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not call.paths.is_strict and is_within_try(asking_frame()):
        raise Lacking(Cause.here("operator", "a plan cannot raise an error that the step catches"))
    return call.emit(function, args, kwargs, False, True)
