"""Operators that are not recorded as they come. A handler may decline with NotImplemented."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.internals import aten
from ..base.locations import refuse
from ..base.operators import Arguments, Operator
from ..base.trees import items_of, map_items
from ..graph.bounds import bound_of
from ..graph.nodes import DATA, Value, require_supported, type_of
from . import checks, decomposing, factorizations, strided
from .formulas.counting import put_rows
from .recording import Recording
from .sparse_rows import Lookup, refuse_sparse
from .tensors import Number, StandIn

Handler = Callable[[Recording, Operator, Arguments], Any]
HANDLERS: dict[str, Handler] = {}

_LARGEST = 2  # a mode of embedding_bag
_WINDOWS = ("bartlett", "blackman", "hamming", "hann", "kaiser")


def _handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for name in names.split():
            HANDLERS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = handler
        return handler

    return register


def only_element(recorder: Recording, tensor: Tensor) -> Value:
    if tensor.numel() != 1:
        raise RuntimeError(f"a tensor with {tensor.numel()} elements cannot be converted to one value")
    return recorder.data_of(tensor)


def constant(recorder: Recording, tensor: Tensor) -> Tensor:
    require_supported(tensor.dtype, "this tensor")
    return recorder.new_tensor(recorder.graph.constant(tensor.detach().to("cpu", copy=True), type_of(tensor)))


def query(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """An operator that returns no tensor, and asks only about shapes and types."""
    return operator.run_on("meta", map_items(Tensor, lambda each: recorder.record_of(each).shadow, arguments))


@_handles("lift_fresh lift_fresh_copy")
def _lift(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    tensor = arguments["self"]
    return tensor if isinstance(tensor, StandIn) else constant(recorder, tensor)


@_handles("detach")
def _detach(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    if recorder.native_autograd:  # which detaches what it saves, and attaches it again itself
        return recorder.wrap(recorder.record_of(arguments["self"]))
    return recorder.detach(arguments["self"])


@_handles("resolve_conj resolve_neg")
def _resolve(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    tensor = arguments["self"]
    has_bit = recorder.record_of(tensor).is_conjugate and tensor.is_complex() == (
        operator.family == "resolve_conj"
    )
    return recorder.call(aten.clone.default, tensor) if has_bit else tensor


@_handles("_make_dual _fw_primal")
def _primal(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    if not recorder.in_transform:
        refuse("autograd", "torch.autograd.forward_ad is not supported", "Use torch.func.jvp")
    return recorder.call(aten.alias.default, arguments[operator.parameters[0].name])


@_handles("_new_zeros_with_same_feature_meta")
def _zeros_for_tangent(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """Forward mode copies into these a tangent that lies otherwise in memory than its primal."""
    shadow = query(recorder, operator, arguments).detach()
    return recorder.new_tensor(recorder.graph.constant(0, type_of(shadow)), shadow)


@_handles("copy")
def _copy(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """PyTorch has a derivative only for `copy_`."""
    target, source = arguments["self"], arguments["src"]
    if not isinstance(source, Tensor):
        return recorder.call(aten.full_like.default, target, source)
    if source.shape != target.shape:
        source = recorder.call(aten.expand.default, source, target.shape)
    return recorder.call(aten.to.dtype, source, target.dtype, copy=True)


@_handles("is_nonzero")
def _truth(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    return checks.truth(recorder, only_element(recorder, arguments["self"]))


@_handles("_assert_async _assert_async.msg")
def _assert(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    checks.assert_true(recorder, only_element(recorder, arguments["self"]), arguments.get("assert_msg"))


@_handles("_assert_tensor_metadata record_stream")
def _ignore(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    return None


@_handles("allclose nonzero unique_dim unique_consecutive _unique _unique2")
@_handles("fft_fftfreq fft_rfftfreq kaiser_window.beta")
@_handles("hamming_window.periodic_alpha hamming_window.periodic_alpha_beta")
@_handles(" ".join(f"{name}_window {name}_window.periodic" for name in _WINDOWS))
def _evaluate(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    use = f"the {'shape' if operator.returns_tensors else 'result'} of {operator.family}"
    known = map_items(
        Tensor, lambda each: recorder.assumptions.tensor(recorder.data_of(each), use), arguments
    )
    results = map_items(Tensor, lambda each: constant(recorder, each), operator.run_on("cpu", known))
    return tuple(results) if isinstance(results, list) else results


@_handles("equal")
def _equal(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    if not recorder.decomposing or recorder.decomposing[-1].family != "istft":
        return _evaluate(recorder, operator, arguments)
    # Its one question is whether to raise.
    differs = recorder.call(aten.ne.Tensor, arguments["self"], arguments["other"])
    checks.assert_true(recorder, recorder.data_of(differs), "the windows of istft leave a gap")
    return False


@_handles("repeat_interleave.Tensor")
def _repeat_interleave(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    return _evaluate(recorder, operator, arguments) if arguments["output_size"] is None else NotImplemented


@_handles("bincount")
def _bincount(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """Its formula gives `minlength` bins. A step that cannot run in eager has to take that for a promise."""
    numbers, length = recorder.data_of(arguments["self"]), arguments["minlength"]
    is_enough = bound_of(numbers) <= length or (recorder.is_strict and length > 0)
    if numbers.depends_on == DATA and is_enough:
        return NotImplemented
    if numbers.depends_on == DATA or arguments["weights"] is None:
        return _evaluate(recorder, operator, arguments)
    length = len(recorder.assumptions.tensor(numbers, "the shape of bincount").bincount(minlength=length))
    return decomposing.decompose(recorder, operator, arguments | {"minlength": length})


@_handles("as_strided")
def _as_strided(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    return strided.view(recorder, *arguments.values())


@_handles("linalg_inv_ex linalg_det linalg_slogdet linalg_cholesky_ex")
def _factorize(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    return factorizations.record(recorder, operator, arguments)


@_handles("_linalg_det _linalg_slogdet _linalg_solve_ex")
def _with_lu_factors(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    return factorizations.record_without_factors(recorder, operator, arguments)


@_handles("linalg_solve_triangular")
def _solve_triangular(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    factorizations.require_worth_inverting(recorder, operator, arguments)
    return NotImplemented


@_handles("masked_select")
def _masked_select(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    with recorder.interception.resume():
        tensor, mask = torch.broadcast_tensors(arguments["self"], arguments["mask"])  # type: ignore[no-untyped-call]
        return tensor[mask]


@_handles("one_hot")
def _one_hot(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    if arguments["num_classes"] >= 0:
        return NotImplemented
    if recorder.data_of(arguments["self"]).depends_on == DATA:
        refuse("data_dependence", "the shape of one_hot depends on a tensor's data", "Give it num_classes")
    return _evaluate(recorder, operator, arguments)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(recorder: Recording, indices: list[Tensor | None]) -> list[Tensor | None]:
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            mask = recorder.assumptions.tensor(recorder.data_of(index), "the shape of what this mask selects")
            expanded += [constant(recorder, each) for each in mask.nonzero().unbind(1)]
        else:
            expanded.append(index)
    return expanded


def _check_masks(tensor: Tensor, indices: list[Tensor | None]) -> None:
    dim = 0
    for index in indices:
        is_mask = index is not None and _is_mask(index)
        if index is not None and is_mask and index.shape != tensor.shape[dim : dim + index.dim()]:
            raise IndexError(f"the shape of the mask {index.shape} does not match that of {tensor.shape}")
        dim += index.dim() if index is not None and is_mask else 1


@_handles("index.Tensor")
def _index(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    if not any(map(_is_mask, arguments["indices"])):
        return NotImplemented
    _check_masks(arguments["self"], arguments["indices"])
    return recorder.apply(operator, arguments | {"indices": _without_masks(recorder, arguments["indices"])})


@_handles("index_put")
def _index_put(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """`x[mask] = value` is a select, if the value is the same wherever the mask holds."""
    tensor, indices, values = arguments["self"], arguments["indices"], arguments["values"]
    if not any(map(_is_mask, indices)):
        return NotImplemented
    _check_masks(tensor, indices)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    trailing = tensor.dim() - dim - mask.dim()
    if len(given) > 1 or any(size != 1 for size in values.shape[: max(0, values.dim() - trailing)]):
        is_rows = len(given) == 1 and values.dim() > trailing and values.shape[-trailing - 1] != 1
        if is_rows and recorder.data_of(mask).depends_on == DATA:
            with recorder.interception.resume():
                return put_rows(tensor, dim, mask.bool(), values, arguments["accumulate"])
        return recorder.apply(operator, arguments | {"indices": _without_masks(recorder, indices)})
    with recorder.interception.resume():
        mask = mask.bool().reshape(*mask.shape, *[1] * trailing)
        values = values.reshape(values.shape[max(0, values.dim() - trailing) :]).to(tensor.dtype)
        return torch.where(mask, tensor + values if arguments["accumulate"] else values, tensor)


@_handles("batch_norm instance_norm")
def _normalize(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    """Their schemas hide that they write the running statistics."""
    updates = arguments["training" if operator.family == "batch_norm" else "use_input_stats"]
    running = (arguments["running_mean"], arguments["running_var"]) if updates else (None, None)
    return recorder.record(operator, arguments, running)


@_handles("embedding embedding_bag embedding_bag.padding_idx")
def _look_up(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    if not arguments["sparse"]:
        return NotImplemented
    results = recorder.apply(operator, arguments | {"sparse": False})
    table = recorder.record_of(arguments["weight"]).shadow
    if recorder.is_strict or not table.requires_grad or not torch.is_grad_enabled():
        return results
    node: Any = recorder.record_of(items_of(Tensor, results)[0]).shadow.grad_fn
    is_direct = node is not None and getattr(node.next_functions[0][0], "variable", None) is table
    if not is_direct or arguments.get("mode") == _LARGEST or recorder.in_transform or recorder.graph.region:
        refuse_sparse("give this")
    padding = arguments.get("padding_idx")
    if padding is not None and padding < 0:
        padding = None if operator.family == "embedding" else padding + len(table)
    recorder.gradients.lookups[node] = Lookup(recorder.data_of(arguments["indices"]), padding)
    return results


@_handles("dropout")
def _dropout(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    x, p = arguments["input"], arguments["p"]
    if type(p) is not Number:
        return NotImplemented
    with recorder.interception.resume():
        is_probability = (p >= 0) & (p <= 1)
    recorder.graph.require(
        recorder.data_of(is_probability),
        "dropout's p must be from 0 to 1, but is {}",
        p.value,
    )
    if not arguments["train"]:
        return x
    with recorder.interception.resume():
        kept = torch.empty(x.shape, dtype=torch.float32).bernoulli_(1 - p).bool()
        return x * torch.where(kept, 1 / (1 - p + (p == 1)), x.new_zeros(()))


@_handles("broadcast_tensors")
def _broadcast(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    tensors = items_of(Tensor, arguments)
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))  # type: ignore[no-untyped-call]
    return [
        each if each.shape == shape else recorder.call(aten.expand.default, each, shape) for each in tensors
    ]


@_handles("expand_as view_as reshape_as")
def _shaped_as(recorder: Recording, operator: Operator, arguments: Arguments) -> Any:
    overload = getattr(aten, operator.family.removesuffix("_as")).default
    return recorder.call(overload, arguments["self"], list(arguments["other"].shape))
