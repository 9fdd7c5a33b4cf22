"""The torch functions and tensor attributes that are not just operators.

A handler runs with the interception suspended, and may decline with NotImplemented.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..base import internals
from ..base.internals import aten
from ..base.locations import refuse
from ..base.trees import items_of, map_items
from ..graph.memory import Record
from ..graph.nodes import CONSTANTS, DATA, SETTINGS
from . import checks, indexing
from .assumptions import refuse_data
from .recording import Recording
from .special_operators import only_element
from .tensors import Number

Handler = Callable[..., Any]
_HANDLERS: dict[Any, Handler] = {Tensor.__getitem__: indexing.get_item, Tensor.__setitem__: indexing.set_item}
_Tensor: Any = Tensor
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def handle(recorder: Recording, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = _HANDLERS.get(function)
    if handler is not None:
        with recorder.suspended():
            result = handler(recorder, *args, **kwargs)
        if result is not NotImplemented:
            return result
    name = getattr(function, "__name__", "")
    if name.startswith("_foreach_"):
        return _for_each(name.removeprefix("_foreach_").partition(".")[0], args, kwargs)
    if function is Tensor.to:
        args = [recorder.device if isinstance(a, (str, torch.device)) else a for a in args]
    if kwargs.get("device") is not None:
        # Data from Python becomes a constant, and need not go to a GPU for that.
        is_data = function in _FROM_DATA and not items_of(Tensor, [args, kwargs])
        kwargs = kwargs | {"device": "cpu" if is_data else recorder.device}
    if kwargs.get("requires_grad"):
        result = function(*args, **kwargs | {"requires_grad": False})
        with recorder.suspended():
            return _requires_grad_(recorder, result)
    try:
        return function(*args, **kwargs)
    except TypeError:
        if not items_of(Number, [args, kwargs]):
            raise
    # Some parameters, such as lists of floats, take no tensor.
    return function(*(_fixed(recorder, each) for each in args), **_fixed(recorder, kwargs))


def _fixed(recorder: Recording, argument: Any) -> Any:
    with recorder.suspended():
        return map_items(
            Number, lambda each: recorder.assumptions.tensor(each.value, "this argument").item(), argument
        )


def _for_each(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(
        name.rstrip("_"), name.rstrip("_")
    ) + "_" * name.endswith("_")
    results = []
    for index in range(len(args[0] if isinstance(args[0], (list, tuple)) else args[1])):
        first, *rest = (each[index] if isinstance(each, (list, tuple)) else each for each in args)
        if name == "norm":
            results.append(torch.linalg.vector_norm(first, *rest, **kwargs))
        elif name.startswith("addc") and len(rest) == 3:
            scalar = rest[2][index] if isinstance(rest[2], Tensor) and rest[2].dim() else rest[2]
            results.append(getattr(first, name)(*rest[:2], value=scalar))
        else:
            results.append(
                (getattr(Tensor, name) if isinstance(first, Tensor) else getattr(torch, name))(
                    first, *rest, **kwargs
                )
            )
    return results


# Autograd


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _cotangents(given: Any, outputs: list[Tensor]) -> list[Tensor | None]:
    return [None] * len(outputs) if given is None else _listed(given)


@_handles(torch.autograd.grad)
def _grad(
    recorder: Recording,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,
) -> Any:
    outputs, inputs = _listed(outputs), _listed(inputs)
    if not (create_graph if retain_graph is None else retain_graph):
        recorder.gradients.spend(outputs)
    records = [recorder.record_of(each) for each in inputs]
    cotangents = _cotangents(grad_outputs, outputs)

    def pull_back(weights: Sequence[Tensor | None]) -> list[Tensor | None]:
        return recorder.gradients.grad(outputs, weights, records, create_graph, bool(allow_unused))

    if is_grads_batched:
        rows = zip(*(recorder.call(aten.unbind.int, each) for each in cotangents), strict=True)
        columns = zip(*map(pull_back, rows), strict=True)
        grads = [None if each[0] is None else recorder.call(aten.stack.default, each) for each in columns]
    else:
        grads = pull_back(cotangents)
    for index, grad in enumerate(grads):
        if grad is None and materialize_grads:
            zeros = recorder.call(aten.zeros_like.default, inputs[index])
            grads[index] = _requires_grad_(recorder, zeros, create_graph)
    return tuple(grads)


@_handles(Tensor.backward)
def _backward(
    recorder: Recording, tensor: Tensor, gradient: Any, create_graph: bool, inputs: Any, **_: Any
) -> None:
    inputs = None if inputs is None else _listed(inputs) or None
    recorder.gradients.backward([tensor], _cotangents(gradient, [tensor]), inputs, create_graph)


@_handles(_Tensor.grad.__get__)
def _get_grad(recorder: Recording, tensor: Tensor) -> Tensor | None:
    return recorder.gradients.get(tensor)


@_handles(_Tensor.grad.__set__, _Tensor.grad.__delete__)
def _set_grad(recorder: Recording, tensor: Tensor, grad: Tensor | None = None) -> None:
    recorder.gradients.set(tensor, grad)


@_handles(_Tensor.requires_grad.__get__)
def _requires_grad(recorder: Recording, tensor: Tensor) -> bool:
    return recorder.record_of(tensor).shadow.requires_grad


@_handles(Tensor.requires_grad_, _Tensor.requires_grad.__set__)
def _requires_grad_(recorder: Recording, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    recorder.gradients.set_requires_grad(tensor, requires_grad)
    return tensor


@_handles(_Tensor.is_leaf.__get__)
def _is_leaf(recorder: Recording, tensor: Tensor) -> bool:
    return recorder.record_of(tensor).shadow.is_leaf


@_handles(Tensor.retain_grad)
def _retain_grad(recorder: Recording, tensor: Tensor) -> None:
    recorder.gradients.retain(tensor)


@_handles(_Tensor.data.__get__)
def _get_data(recorder: Recording, tensor: Tensor) -> Tensor:
    """Unlike eager's, it shares the version counter. So a backward pass tells if it would see a write."""
    recorder.gradients.has_met_data = True
    return recorder.detach(tensor)


@_handles(_Tensor.data.__set__)
def _set_data(recorder: Recording, tensor: Tensor, data: Tensor) -> None:
    """The tensor keeps its gradient and shares the other's data. Its old views keep the old data."""
    if data is tensor:
        return
    old, new = recorder.record_of(tensor), recorder.record_of(data)
    if old.identity is not None and (data.shape, data.dtype) != (tensor.shape, tensor.dtype):
        refuse(
            "autograd",
            "this gives a tensor that requires grad data of another shape or dtype",
            "Make a new tensor",
        )
    is_alike = (data.shape, data.dtype) == (tensor.shape, tensor.dtype)
    record: Record = recorder.memory.new_detached(old.shadow if is_alike else new.shadow.data, new)
    record.identity = old.identity
    recorder.memory.written.append(old.root)
    if old.is_consumed:  # eager's backward would use the new data
        recorder.gradients.has_met_data = True
        torch.autograd.graph.increment_version(old.shadow)
    recorder.rebind(tensor, record)


@_handles(Tensor.detach_, torch.detach_)
def _detach_(recorder: Recording, tensor: Tensor) -> Tensor:
    if _is_leaf(recorder, tensor):
        recorder.gradients.set_requires_grad(tensor, False)
    else:
        recorder.rebind(tensor, recorder.detach(tensor).record)
    return tensor


@_handles(Tensor.__deepcopy__)
def _deep_copy(recorder: Recording, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if type(tensor) is Number:
        return tensor
    copy: Tensor = recorder.call(aten.clone.default, recorder.detach(tensor))
    recorder.gradients.set_requires_grad(copy, _requires_grad(recorder, tensor))
    memo[id(tensor)] = copy
    return copy


# Data


def _known(recorder: Recording, tensor: Tensor, use: str) -> Tensor:
    return recorder.assumptions.tensor(recorder.data_of(tensor), use).clone()


@_handles(Tensor.item)
def _item(recorder: Recording, tensor: Tensor) -> Any:
    value = only_element(recorder, tensor)
    return (
        _known(recorder, tensor, "").item() if value.depends_on == CONSTANTS else recorder.new_number(value)
    )


@_handles(Tensor.__bool__)
def _bool(recorder: Recording, tensor: Tensor) -> bool:
    return checks.truth(recorder, only_element(recorder, tensor))


@_handles(Tensor.__float__)
def _float(recorder: Recording, tensor: Tensor) -> float:
    if type(tensor) is not Number and recorder.data_of(tensor).depends_on == DATA:
        refuse(
            "data_dependence",
            "this needs a Python float of a tensor's data, which is not known while compiling",
            "Keep it a tensor, or call .item(), whose result can be computed with and returned",
        )
    return float(_known(recorder, tensor, "this use of a number"))


def _reading(method: Any, use: str) -> None:
    @_handles(method)
    def read(recorder: Recording, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return method(_known(recorder, tensor, use), *args, **kwargs)


_reading(Tensor.__int__, "this int")
_reading(Tensor.__index__, "this size or index")
_reading(Tensor.tolist, "tolist()")
_reading(Tensor.numpy, "numpy()")
_reading(Tensor.__array__, "this NumPy array")


class _UnknownText(str):
    """It may be printed, but nothing may depend on it."""

    def __hash__(self) -> NoReturn:
        refuse_data("this text")

    def __eq__(self, other: object) -> NoReturn:
        refuse_data("this text")

    __ne__ = __eq__


@_handles(Tensor.__repr__, Tensor.__format__)
def _text(recorder: Recording, tensor: Tensor, format_spec: str | None = None, **_: Any) -> str:
    """To print a float argument or a hyperparameter ties the plan to its value only if it has a format."""
    if recorder.data_of(tensor).depends_on > (SETTINGS if format_spec else CONSTANTS):
        what = "number" if type(tensor) is Number else f"{tensor.dtype} tensor of shape {tuple(tensor.shape)}"
        return _UnknownText(f"<{what}, being compiled>")
    known = _known(recorder, tensor, "this text")
    known = known.item() if type(tensor) is Number else known  # type: ignore[assignment]
    return repr(known) if format_spec is None else format(known, format_spec)


def refuse_pointer(where: str | None = None) -> NoReturn:
    refuse(
        "native_code",
        "this takes the address of a tensor's data, as a compiled extension does, which a plan cannot call",
        "Name a PyTorch equivalent with replace={function: equivalent}; the model can stay as it is",
        where,
    )


@_handles(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__, Tensor.__reduce_ex__)
@_handles(_Tensor.__cuda_array_interface__.__get__)
def _pointer(recorder: Recording, *_: Any, **__: Any) -> NoReturn:
    refuse_pointer()


# GradScaler


@_handles(internals.UNSCALE)
def _unscale(recorder: Recording, grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    recorder.scales_gradients = True
    with recorder.interception.resume(), torch.no_grad():
        are_finite = torch.stack([grad.isfinite().all() for grad in grads]).all()
        found_inf.masked_fill_(~are_finite, 1.0)
        for grad in grads:
            grad.mul_(inverse.reshape(()))


@_handles(internals.UPDATE_SCALE)
def _update_scale(
    recorder: Recording,
    scale: Tensor,
    tracker: Tensor,
    found_inf: Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> Tensor:
    with recorder.interception.resume(), torch.no_grad():
        overflowed, is_due = found_inf != 0, tracker + 1 == interval
        grown, shrunk = (scale.double() * growth).float(), (scale.double() * backoff).float()
        scale.copy_(torch.where(overflowed, shrunk, torch.where(is_due & grown.isfinite(), grown, scale)))
        tracker.copy_(torch.where(overflowed | is_due, 0, tracker + 1))
    return scale


# Devices and constructors


@_handles(Tensor.cuda, Tensor.cpu, Tensor.pin_memory)
def _move(recorder: Recording, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    return tensor


@_handles(Tensor.type)
def _type(recorder: Recording, tensor: Tensor, dtype: Any = None, *_: Any, **__: Any) -> Any:
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype.rpartition(".")[2])
    if dtype is None:
        return NotImplemented
    return recorder.call(aten.to.dtype, tensor, dtype if isinstance(dtype, torch.dtype) else dtype.dtype)


@_handles(*_FROM_DATA)
def _tensor(recorder: Recording, data: Any, dtype: torch.dtype | None = None, *_: Any, **options: Any) -> Any:
    """Of run-time numbers, or of lists of tensors."""
    tensors = items_of(Tensor, data)
    if not tensors or (data is tensors[0] and type(data) is not Number):
        return NotImplemented

    def example(tensor: Tensor) -> Any:
        return tensor.example if type(tensor) is Number else torch.zeros((), dtype=tensor.dtype)

    like = torch.tensor(map_items(Tensor, example, data), dtype=dtype, device="cpu")

    def build(part: Any) -> Any:
        if isinstance(part, (list, tuple)):
            return recorder.call(aten.stack.default, [build(each) for each in part])
        if not isinstance(part, Tensor):
            return recorder.new_tensor(
                recorder.graph.constant(torch.tensor(part, dtype=like.dtype), (like.dtype, ()))
            )
        value = recorder.new_number(only_element(recorder, part)).value
        return recorder.new_tensor(recorder.graph.convert(value, like.dtype))

    return _requires_grad_(recorder, build(data), options.get("requires_grad", False))


@_handles(Tensor.new_tensor)
def _new_tensor(
    recorder: Recording, like: Tensor, data: Any, dtype: torch.dtype | None = None, **options: Any
) -> Any:
    with recorder.interception.resume():
        return torch.tensor(data, dtype=dtype or like.dtype, **options)
