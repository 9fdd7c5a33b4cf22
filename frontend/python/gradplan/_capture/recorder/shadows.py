"""Runs operators on the shadows.

A shadow has no data. It only needs the operator's result types, and to depend on the same operands. So
another operator can stand in for one whose kernel or derivative PyTorch cannot run on the meta device.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..base import internals
from ..base.operators import Arguments, Operator, operator_for
from ..base.seeds import RECURRENT
from ..base.trees import items_of, map_items
from ..graph.nodes import frozen

# PyTorch differentiates the samplers only once, and the products in a loop over their elements.
_AWKWARD_DERIVATIVES = ("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "cumprod", "prod")
_OVER_SEQUENCES = frozenset(f"aten.{name}.input" for name in RECURRENT)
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


def _packed_recurrence(arguments: Arguments) -> tuple[Tensor, ...]:
    rows, states = arguments["data"], items_of(Tensor, arguments["hx"])
    total = torch.stack([each.sum() for each in (rows, *states, *arguments["params"])]).sum().sin()
    width = states[0].shape[-1] * (2 if arguments["bidirectional"] else 1)
    return tuple(total.expand(shape).clone() for shape in [(len(rows), width), *(x.shape for x in states)])


_SUBSTITUTES: dict[str, Callable[[Arguments], Any]] = {
    "aten.ctc_loss.IntList": _ctc_loss,
    "aten.ctc_loss.Tensor": _ctc_loss,
    "aten.multi_margin_loss.default": _multi_margin_loss,
    "aten.multilabel_margin_loss.default": _multilabel_margin_loss,
    "aten.fractional_max_pool3d.default": _fractional_max_pool3d,
    "aten.index_fill.int_Tensor": _index_fill,
    "aten.zero.default": lambda arguments: arguments["self"].clone().zero_(),
    "aten._conj.default": lambda arguments: internals.aten.alias(arguments["self"]),  # its record has the bit
    **{f"aten.{name}.data": _packed_recurrence for name in RECURRENT},
}


def _with_any_derivative(operator: Operator, arguments: Arguments) -> Any:
    with torch.no_grad():
        result = operator.run_on("meta", arguments)
    varied = [each.sum() for each in items_of(Tensor, arguments) if each.requires_grad]
    return result + torch.stack(varied).sum().exp().to(result.dtype) if varied else result


def _recurrence(operator: Operator, arguments: Arguments) -> Any:
    """PyTorch would loop over the whole sequence, and its first element tells as much."""
    sequence, time = arguments["input"], int(arguments["batch_first"])
    if sequence.dim() != 3 or sequence.shape[time] < 2:
        return operator.run_on("meta", arguments)
    first, *states = operator.run_on("meta", arguments | {"input": sequence.narrow(time, 0, 1)})
    outputs = first.transpose(0, time).repeat(sequence.shape[time], 1, 1)
    return (outputs.transpose(0, 1) if time else outputs), *states


def _run(operator: Operator, arguments: Arguments) -> Any:
    if operator.name in _OVER_SEQUENCES:
        return _recurrence(operator, arguments)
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


def _key(arguments: Any) -> Hashable:
    layouts = map_items(Tensor, lambda each: (each.dtype, *each.shape, *each.stride()), arguments)
    return frozen(layouts), torch.get_default_dtype()


def _is_shadow(tensor: Tensor) -> bool:
    return tensor.is_meta and tensor.layout == torch.strided


def _are_new(results: Any, operands: list[Tensor]) -> bool:
    return not any(internals.is_alias(a, b) for a in items_of(Tensor, results) for b in operands)


def _with_positive_dims(x: Tensor, order: Any = 2, dims: list[int] | None = None, *others: Any) -> Any:
    """The meta kernel of vector_norm keeps an axis of size 1 that a negative number names."""
    return x, order, dims and [dim + x.ndim if -x.ndim <= dim < 0 else dim for dim in dims], *others


class Shadows:
    """Many meta kernels are slow Python, so it remembers the layouts of their results."""

    def __init__(self) -> None:
        self._of_operators: dict[Hashable, Any] = {}  # for calls that autograd has no part in
        self._of_kernels: dict[Hashable, Any] = {}  # beneath autograd

    def remembering_kernels(self) -> AbstractContextManager[None]:
        return internals.kernels_through(self._run_kernel)

    def _run_kernel(self, overload: internals.Overload, args: Any, kwargs: Any) -> Any:
        if overload is internals.aten.linalg_vector_norm.default:
            args = _with_positive_dims(*args)
        operands = (
            [] if overload.is_view or operator_for(overload).written else items_of(Tensor, [args, kwargs])
        )
        if not operands or not all(map(_is_shadow, operands)):
            return overload(*args, **kwargs)
        key = (overload, *kwargs, _key([args, kwargs]))
        if key in self._of_kernels:
            results = map_items(Layout, Layout.make, self._of_kernels[key])
            return tuple(results) if len(operator_for(overload).results) > 1 else results
        results = overload(*args, **kwargs)
        tensors = items_of(Tensor, results)
        if tensors and all(map(_is_shadow, tensors)) and _are_new(tensors, operands):
            self._of_kernels[key] = map_items(Tensor, Layout, results)
        return results

    def run(self, operator: Operator, arguments: Arguments, operands: list[Tensor]) -> tuple[Any, bool]:
        """Also tells whether all results are new tensors."""
        key = None if any(each.requires_grad for each in operands) else (operator, _key(arguments))
        if key in self._of_operators:
            return map_items(Layout, Layout.make, self._of_operators[key]), True
        try:
            with nullcontext() if operator.overload.is_view else self.remembering_kernels():
                results = _run(operator, arguments)
        except (RuntimeError, ValueError):
            if operator.overload is not internals.aten.view.default:
                raise
            # Meta kernels do not always give the strides that eager's do.
            return operands[0].reshape(arguments["size"]), False
        is_new = _are_new(results, operands)
        if is_new and key is not None:
            self._of_operators[key] = map_items(Tensor, Layout, results)
        return results, is_new
