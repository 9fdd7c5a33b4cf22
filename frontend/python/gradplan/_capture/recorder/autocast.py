"""Autocast for composite operators.

PyTorch casts the operands of the operators on its lists before they reach the recorder. It leaves the others
alone, and catches the listed ones that they call. The recorder takes many of those whole, so it must make up
for the casts within.
"""

from typing import Any

import torch
from torch import Tensor

from ..base.internals import aten
from ..base.operators import Arguments, Operator
from ..base.trees import map_items
from .decomposing import decompose
from .recording import Recording
from .tensors import Number

# The compiler's own operators that call listed ones. tools/check_autocast.py finds any that are missing.
# These would be far slower in parts. Eager gives their results in float32, or in the narrow type.
_IN_FLOAT32 = {"cross_entropy_loss"}
_IN_NARROW = {"cuda": {"lstm", "gru", "rnn_tanh", "rnn_relu"}, "cpu": {"lstm", "rnn_tanh", "rnn_relu"}}
# These are recorded as what they call.
_OPENED = {"conv1d", "conv2d", "conv3d", "_convolution_mode", "nll_loss_nd", "square", "gru"}
_OPENED_PREFIXES = ("upsample_", "_upsample_")


def apply(recorder: Recording, operator: Operator, arguments: Arguments, dtype: torch.dtype) -> Any:
    """For a composite operator that is on no list, in a region that casts to `dtype`."""
    family = operator.family
    if family in _IN_FLOAT32:
        arguments = _cast(recorder, arguments, torch.float32)
    elif family in _IN_NARROW[recorder.device.type]:
        arguments = _cast(recorder, arguments, dtype)
    elif family in _OPENED or family.startswith(_OPENED_PREFIXES):
        return decompose(recorder, operator, recorder.scalars.settle(operator, arguments, False), True)
    return recorder.apply(operator, arguments, under_autocast=True)


def _cast(recorder: Recording, arguments: Arguments, dtype: torch.dtype) -> Arguments:
    def cast(tensor: Tensor) -> Any:
        is_eligible = type(tensor) is not Number and tensor.is_floating_point() and tensor.itemsize <= 4
        return recorder.call(aten.to.dtype, tensor, dtype) if is_eligible else tensor

    casted: Arguments = map_items(Tensor, cast, arguments)
    return casted
