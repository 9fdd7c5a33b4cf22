"""The calls that make tensors of Python's data, or index with it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._capture.base import internals
from .._capture.base.internals import aten
from .._capture.base.trees import RunTimeNumber
from .._capture.log.entries import Marker, fill, parts_of
from .._capture.log.proxies import Proxy
from . import masked_copies
from .call import Call
from .handlers import handles, inside
from .keys import Data
from .matcher import InEager

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CPU = torch.device("cpu")
_MOST_COPIED_BYTES = 16 << 20


def _with_default_device(kwargs: Kwargs) -> Kwargs:
    device = internals.default_device()
    return kwargs if device is None or kwargs.get("device") is not None else kwargs | {"device": device}


@handles(*internals.constructors())
def _construct(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    return call.emit(function, args, _with_default_device(kwargs), False, True)


@handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function is Tensor.new_tensor:
        like, *rest = args
        options = {"dtype": like.dtype, "device": like.device} | {
            k: v for k, v in kwargs.items() if v is not None
        }
        function, args, kwargs = torch.tensor, tuple(rest), options
    kwargs = _with_default_device(kwargs)
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if parts_of(data, (Tensor, RunTimeNumber)):
        return call.emit(function, args, kwargs)
    device = torch.device(kwargs.get("device") or _CPU)
    plain = {key: each for key, each in kwargs.items() if key not in ("requires_grad", "pin_memory")}
    with internals.no_operator_modes():
        real = function(*args, **plain | {"device": _CPU})
    if isinstance(data, np.ndarray) and device == _CPU and internals.has_foreign_memory(real):
        return _shared_with_numpy(call, real.requires_grad_(bool(kwargs.get("requires_grad"))))
    result = call.emit(Marker.DATA, (Data(real), device))
    return call.emit(Tensor.requires_grad_, (result, True)) if kwargs.get("requires_grad") else result


def _shared_with_numpy(call: Call, tensor: Tensor) -> Any:
    """A plan that runs with no Python has its contents as constants."""
    if not call.is_symbolic or call.rehearsal is None:
        return tensor
    result = call.emit(Marker.DATA, (Data(tensor), _CPU))
    call.rehearsal.from_numpy[call.node.first_made] = tensor.data_ptr()
    call.rehearsal.differs_from_calls = True
    return call.emit(Tensor.requires_grad_, (result, True)) if tensor.requires_grad else result


@handles(aten.lift_fresh.default)
def _lift(call: Call, _: Any, args: Args, __: Kwargs) -> Any:
    """`torch.from_numpy` and the old constructors, such as `torch.FloatTensor`, are no torch functions."""
    (tensor,) = args
    if type(tensor) is Proxy or not tensor.is_cpu:
        return tensor
    if internals.has_foreign_memory(tensor):
        return _shared_with_numpy(call, tensor)
    return call.emit(Marker.DATA, (Data(tensor), _CPU))


def _is_data_set(call: Call, tensor: Tensor) -> bool:
    """Too large to copy in each call, as other memory that NumPy shares is, or to upload to a GPU."""
    if type(tensor) is not Tensor or tensor.requires_grad or id(tensor) in call.refs or call.rehearsal:
        return False
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or tensor.nbytes <= _MOST_COPIED_BYTES:
        return False
    uses_gpu = torch.cuda.is_initialized() and not call.paths.is_strict  # type: ignore[no-untyped-call]
    return uses_gpu or internals.has_foreign_memory(tensor)


@handles(Tensor.__getitem__)
def _get_item(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is not Proxy and _is_data_set(call, args[0]):
        args = fill(args, call.read, Tensor)
        if call.is_eager:
            raise InEager
        with internals.no_operator_modes():
            return function(*args)
    if isinstance(args[1], Tensor) and (selection := masked_copies.put_off(*args)) is not None:
        return selection
    return call.emit(function, args, None, True, True)


@handles(Tensor.record_stream, Tensor.is_pinned)
def _ask_allocator(_: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A plan's tensors are not the allocator's."""
    if type(args[0]) is Proxy:
        return False if function is Tensor.is_pinned else None
    with internals.no_operator_modes():
        return function(*args, **kwargs)


@handles(Tensor.__setitem__)
def _set_item(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(args[2]) is masked_copies.Selection:
        with inside(call):
            return masked_copies.assign(*args)
    return call.emit(function, args, None, True, True)
