"""Records an operator that the compiler lacks as PyTorch's own formula for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..base import internals
from ..base.functions import Marks
from ..base.locations import refuse
from ..base.operators import Arguments, Operator
from ..base.trees import items_of, map_items
from .custom_functions import Application
from .failures import judge_by_eager
from .formulas import FORMULAS, VALUES
from .recording import Recording

_LINEAR = (
    "addbmm addmm addmv addr baddbmm block_diag dot index_add index_copy index_fill mv rot90 take trace vdot"
)
_SMOOTH = "_weight_norm_interface"
_SAME_DERIVATIVE = frozenset(f"{_LINEAR} {_SMOOTH}".split())
"""Operators whose formulas are known to have their derivatives."""


def _refuse_unknown(recorder: Recording, operator: Operator) -> NoReturn:
    outermost = recorder.decomposing[0] if recorder.decomposing else operator
    needs = "" if outermost is operator else f" (it needs {operator.name})"
    refuse(
        "operator",
        f"the operator {outermost.name} is not supported{needs}",
        "Write it with other operators, or name a PyTorch equivalent with replace={function: equivalent}",
    )


@contextmanager
def _under_native_autograd(recorder: Recording, enabled: bool = True) -> Iterator[None]:
    outer, recorder.native_autograd = recorder.native_autograd, enabled
    try:
        yield
    finally:
        recorder.native_autograd = outer


def decompose(
    recorder: Recording,
    operator: Operator,
    arguments: Arguments,
    under_autocast: bool = False,
    formula: Callable[..., Any] | None = None,
) -> Any:
    exact = formula or FORMULAS.get(operator.name) or internals.composite_kernel(operator.overload)
    kernel = exact or VALUES.get(operator.name) or internals.reference_kernel(operator.overload)
    if kernel is None or recorder.decomposing.count(operator) > 2:
        _refuse_unknown(recorder, operator)

    def run(arguments: Arguments) -> Any:
        args, kwargs = operator.unbind(arguments)
        recorder.decomposing.append(operator)
        try:
            with (
                recorder.interception.resume(recorder.device.type if under_autocast else None),
                internals.portable_kernels(),
                _under_native_autograd(recorder, False),
            ):
                results = kernel(*args, **kwargs)
            if results is NotImplemented:
                _refuse_unknown(recorder, operator)
            return results
        except Exception as error:
            with recorder.suspended():
                judge_by_eager(error, operator, arguments)
        finally:
            recorder.decomposing.pop()

    tensors = items_of(Tensor, arguments)
    tracked = torch.is_grad_enabled() and any(
        recorder.record_of(each).shadow.requires_grad for each in tensors
    )
    if exact or not tracked or operator.family in _SAME_DERIVATIVE or operator.namespace == "prims":
        return run(arguments)
    if operator.written or operator.is_random:
        _refuse_unknown(recorder, operator)
    return _with_own_derivative(recorder, operator, arguments, run)


def _with_own_derivative(
    recorder: Recording, operator: Operator, arguments: Arguments, run: Callable[[Arguments], Any]
) -> Any:
    """A formula may differ from its operator at a kink, a tie or an overflow, so eager's backward is kept."""

    def with_tensors(tensors: Any) -> Arguments:
        remaining = iter(tensors)
        replaced: Arguments = map_items(Tensor, lambda _: next(remaining), arguments)
        return replaced

    tensors = items_of(Tensor, arguments)
    needed = [recorder.record_of(each).shadow.requires_grad for each in tensors]

    def backward(saved: Sequence[Any], cotangents: Sequence[Tensor | None]) -> Any:
        recorder.decomposing.append(operator)
        try:
            return _native_backward(recorder, operator, with_tensors, saved, needed, cotangents)
        finally:
            recorder.decomposing.pop()

    application = Application(recorder, operator.name, tensors, backward)
    with torch.no_grad():
        results = run(arguments)
    is_single = isinstance(results, Tensor)
    outputs = application.attach([results] if is_single else results, Marks(tuple(tensors), (), (), False))
    if is_single:
        return outputs[0]
    return (
        outputs if operator.results[0].startswith("List") and len(operator.results) == 1 else tuple(outputs)
    )


def _native_backward(
    recorder: Recording,
    operator: Operator,
    with_tensors: Callable[[Any], Arguments],
    saved: Sequence[Tensor],
    needs: Sequence[bool],
    cotangents: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    create_graph = torch.is_grad_enabled()
    with recorder.suspended():
        operands = [recorder.wrap(recorder.record_of(each)) for each in saved]
    with internals.no_torch_function(), internals.native_autograd(), _under_native_autograd(recorder):
        wanted = [each.requires_grad_() for each, needed in zip(operands, needs, strict=True) if needed]
        args, kwargs = operator.unbind(with_tensors(operands))
        with torch.enable_grad():
            results = items_of(Tensor, operator.overload(*args, **kwargs))
        pairs = [
            (a, b) for a, b in zip(results, cotangents, strict=False) if b is not None and a.requires_grad
        ]
        if not pairs:
            return (None,) * len(operands)
        outputs, weights = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(outputs, wanted, weights, create_graph=create_graph, allow_unused=True)
        )
    return tuple(next(found) if needed else None for needed in needs)
