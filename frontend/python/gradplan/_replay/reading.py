"""The calls that give Python what a tensor holds."""

import copy
import sys
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from .._capture.base import internals
from .._capture.base.internals import aten
from .._capture.base.locations import is_model_code
from .._capture.base.raising import NO_MESSAGE, Assertion, asking_frame, assertion_at
from .._capture.log.entries import Marker, fill
from .._capture.log.proxies import Proxy
from .autograd import requires_grad
from .call import Call
from .handlers import getter, handles, inside
from .tree import Cause

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_PICKLING = "_reduce_ex_internal"


def _is_symbolic(call: Call) -> bool:
    """Then the recorder answers, with a run-time number or a refusal, where a real call would read."""
    if call.is_symbolic and call.rehearsal is not None:
        call.rehearsal.differs_from_calls = True
    return call.is_symbolic


@handles(Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__complex__, Tensor.__index__)
@handles(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose, Tensor.__contains__)
@handles(aten._local_scalar_dense.default, aten.item.default, aten.equal.default)
def _read(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if _is_symbolic(call):
        return call.emit(function, args, kwargs)
    args, kwargs = fill((args, kwargs), call.read, Tensor)
    with internals.no_operator_modes():
        if sum(isinstance(each, Tensor) for each in args) > 1:
            args = fill(args, Tensor.cpu, Tensor)
        return function(*args, **kwargs)


def _holds_tensors(value: Any) -> bool:
    parts = vars(value).values() if isinstance(value, Constraint) else value if type(value) is list else ()
    return isinstance(value, Tensor) or any(map(_holds_tensors, parts))


def _describe(constraint: Constraint) -> str:
    return type(constraint).__name__.lstrip("_") if _holds_tensors(constraint) else repr(constraint)


def _rule_of_distribution(frame: FrameType) -> tuple[Tensor, str, Tensor | None] | None:
    """PyTorch's own messages print whole tensors."""
    if frame.f_globals["__name__"] != Distribution.__module__:
        return None
    names = frame.f_locals
    valid, value, kind = names["valid"], names["value"], type(names["self"]).__name__
    if not isinstance(value, Tensor):
        return None
    if "param" in names:
        rule = f"the '{names['param']}' of {kind} must satisfy {_describe(names['constraint'])}"
    else:
        rule = f"a value of {kind} must satisfy {_describe(names['support'])}"
    is_shown = valid.shape == value.shape and not any(map(internals.is_transformed, (valid, value)))
    return valid, rule, value if is_shown else None


def _assertion(call: Call) -> tuple[FrameType, Assertion] | None:
    """PyTorch's own checks never pause a plan, nor do any in a strict step."""
    frame = asking_frame()
    if frame is None or (not call.paths.is_strict and is_model_code(frame.f_code.co_filename)):
        return None
    if frame.f_code.co_name == internals.DISTRIBUTION_CHECK and frame.f_back is not None:
        return frame.f_back, Assertion(True, NO_MESSAGE)
    assertion = assertion_at(frame)
    return None if assertion is None else (frame, assertion)


@handles(Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero, aten.is_nonzero.default)
def truth(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if (found := _assertion(call)) is None:
        return _read(call, function, args, kwargs)
    frame, assertion = found
    valid, message, shown = _rule_of_distribution(frame) or (None, assertion.message, None)
    if shown is not None:
        return call.emit(Marker.CHECK, (valid, True, message, shown)) == assertion.passes_if
    return call.emit(Marker.CHECK, (args[0], assertion.passes_if, message, None))


def _as_in_eager(call: Call, tensor: Tensor) -> Tensor:
    """Its value, with its device and its flag."""
    if (value := call.read(tensor)) is tensor:
        return tensor
    with internals.no_operator_modes():
        device = tensor.device if torch.cuda.is_available() else value.device
        return value.detach().to(device).requires_grad_(requires_grad(call, tensor))


@handles(Tensor.__repr__, Tensor.__format__)
def _text(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    if _is_symbolic(call):
        return call.emit(function, args, kwargs)
    value = _as_in_eager(call, tensor)
    history = None if value is tensor else call.node.reading.history
    with internals.no_operator_modes():
        text = function(value, *rest, **kwargs)
    return text if history is None else text.replace("requires_grad=True", f"grad_fn=<{history}>")


@handles(Tensor.numpy, Tensor.__array__)
def _array(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    if _is_symbolic(call):
        return call.emit(function, args, kwargs)
    value = _as_in_eager(call, tensor)
    if tensor.is_cpu and call.rehearsal is None and not value.requires_grad:
        value = _shared_with_python(call, tensor, value)
    with internals.no_operator_modes():
        return function(value, *rest, **kwargs)


def _shared_with_python(call: Call, tensor: Tensor, value: Tensor) -> Tensor:
    """Gives its value in memory that Python may change, and that follows the tensor from now on."""
    if (position := call.position_of(tensor)) is None:
        return value
    if value is tensor:
        call.share_outside(position)
        return value
    base, geometry = call.node.reading.base, call.node.reading.geometry
    if base is None:
        return call.shared.add_made(position, call.root_of(position), tensor, value)
    if geometry is None:
        call.leave(Cause.here("aliasing", "this array's place in its tensor changes. Take it of a clone"))
    if base not in call.shared:
        whole = value if base == position else call.read(call.tensors[base])
        call.share_outside(base)
        if call.has_bit(call.node.written, call.tensors[base]):
            call.shared.land(base, whole)
    with internals.no_operator_modes():
        memory = call.shared[base].live
        return memory.as_strided(geometry.shape, geometry.strides, memory.storage_offset() + geometry.offset)


@handles(Tensor.__array_wrap__)
def _from_array(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    array = np.asarray(args[1] if len(args) > 1 else kwargs["array"])
    with inside(call):
        return torch.from_numpy(array.astype("uint8") if array.dtype == bool else array)


@handles(Tensor.__deepcopy__)
def _deep_copy(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, memo = args
    with inside(call):
        if not tensor.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        result = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if tensor.requires_grad and tensor.grad is not None:
            result.grad = copy.deepcopy(tensor.grad, memo)
        vars(result).update(copy.deepcopy(vars(tensor), memo))
    return result


@handles(Tensor.__reduce_ex__)
def _pickle(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if call.is_symbolic:
        _leave_for_address(call, function, args, kwargs)
    tensor, protocol = args
    if type(tensor) is not Proxy and not call.has_bit(call.node.written, tensor):
        value = call.read(tensor)
    else:
        with internals.no_operator_modes():
            value = _as_in_eager(call, tensor).detach().clone().requires_grad_(requires_grad(call, tensor))
        vars(value).update(vars(tensor))
        if vars(value).pop("_is_param", False):
            value = torch.nn.Parameter(value, value.requires_grad)
    with internals.no_operator_modes():
        return function(value, protocol)


@handles(Tensor.untyped_storage, Tensor.storage)
def _storage(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """A plain tensor pickles itself with no torch function of its own."""
    (tensor,) = args
    frame: FrameType | None = sys._getframe()
    for _ in range(6):
        frame = frame and (frame if frame.f_code.co_name == _PICKLING else frame.f_back)
    if frame is None or frame.f_code.co_name != _PICKLING or type(tensor) is Proxy or call.is_symbolic:
        _leave_for_address(call, function, args, kwargs)
    if (value := call.read(tensor)) is tensor:
        return function(tensor)
    with internals.no_operator_modes():
        storage = tensor.untyped_storage().clone()
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return function(tensor.new_empty(0).set_(storage, *geometry).copy_(value))


@handles(Tensor.data_ptr, Tensor.__dlpack__, Tensor.share_memory_, getter("__cuda_array_interface__"))
def _leave_for_address(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    call.leave(Cause.address())


@handles(Tensor.apply_, Tensor.map_, Tensor.map2_, getter("_version"), getter("_base"), Tensor.is_set_to)
def _leave_for_insides(call: Call, function: Any, args: Args, kwargs: Kwargs) -> Any:
    problem = "a plan cannot use a tensor's apply_, map_, is_set_to, _version or _base"
    call.leave(Cause.here("operator", f"{problem}. Do this outside the step"))
