"""Records the operators that reach the dispatcher."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..base import internals
from ..base.internals import Overload, aten
from ..base.locations import refuse
from ..base.operators import Arguments, Operator, operator_for
from ..base.seeds import seed_count
from ..base.trees import items_of, map_items
from ..graph.memory import Record, View
from ..graph.nodes import Value, is_inexact, type_of
from . import autocast, complex_operators, decomposing, limits, special_operators, torch_functions
from .failures import blame, judge_by_eager
from .recording import Recording
from .sparse_rows import refuse_sparse
from .tensors import Number, Outside


class Recorder(Recording):
    def __init__(
        self,
        native_operators: frozenset[str],
        admit_unknown: Callable[[Tensor], Outside],
        replicas: int | None,
        modules: Iterable[nn.Module],
    ) -> None:
        super().__init__(admit_unknown, replicas, modules)
        self.interception = internals.Interception(self._on_operator, self._on_function)
        self._native_operators = native_operators

    def _on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        return torch_functions.handle(self, function, args, kwargs)

    def _on_operator(self, overload: Overload, args: Any, kwargs: Any) -> Any:
        try:
            return self._intercept(overload, args, kwargs)
        except Exception as error:
            blame(error)  # at once, since PyTorch takes a TypeError for a mismatch of operands

    def _intercept(self, overload: Overload, args: Any, kwargs: Any) -> Any:
        device = self.device.type
        is_missed = torch.is_autocast_enabled(device) and internals.escapes_autocast(overload, device)
        with self.suspended():
            operator = operator_for(overload)
            if operator.namespace == "profiler":
                return overload(*args, **kwargs)
            arguments = operator.bind(args, kwargs)
            if operator.family in ("item", "_local_scalar_dense"):
                return self.scalars.placeholder(special_operators.only_element(self, args[0]))
            if self.scalars.pending:
                arguments = self.scalars.restore(arguments)
            if is_missed:
                return autocast.apply(self, operator, arguments, torch.get_autocast_dtype(device))
            return self.apply(operator, arguments)

    def apply(self, operator: Operator, arguments: Arguments, under_autocast: bool = False) -> Any:
        if arguments.get("generator") not in (None, torch.default_generator):
            refuse(
                "side_effect",
                "a plan that runs with no Python cannot draw from a torch.Generator",
                "Leave `generator` out, pass the noise in, or use gradplan.jit",
            )
        if operator.written and operator.functional is not None:
            return self._apply_in_place(operator, operator.functional, arguments)
        is_native = operator.name in self._native_operators
        if items_of(Number, arguments):
            arguments = self.scalars.settle(operator, arguments, is_native)
        special = special_operators.HANDLERS.get(operator.name)
        if special is not None and (result := special(self, operator, arguments)) is not NotImplemented:
            return result
        if operator.results and not operator.returns_tensors:
            return special_operators.query(self, operator, arguments)
        if complex_operators.involves_complex(operator, arguments):
            return complex_operators.apply(self, operator, arguments, is_native)
        if is_native:
            if not self.is_strict:
                limits.require_within(operator, arguments)
            return self.record(operator, arguments)
        return decomposing.decompose(self, operator, arguments, under_autocast)

    def _apply_in_place(self, operator: Operator, functional: Operator, arguments: Arguments) -> Any:
        targets = [arguments[name] for name in operator.written]
        is_out = operator.written != [operator.parameters[0].name]
        operands = {
            name: each for name, each in arguments.items() if not is_out or name not in operator.written
        }
        operands = functional.bind((), operands)
        if operator.changes_layout:
            self.rebind(targets[0], self.record_of(self.apply(functional, operands)))
            return targets[0]
        if is_out and "dtype" in operands and operands["dtype"] is None:
            operands["dtype"] = targets[0].dtype
        if not is_out and torch.is_grad_enabled():
            # The shadow's backward pass may need the old contents, which the write would invalidate.
            record = self.record_of(targets[0])
            old = self.new_tensor(self.memory.read_tracked(record), record.shadow.clone())
            operands = map_items(Tensor, lambda each: old if each is targets[0] else each, operands)
        results = items_of(Tensor, self.apply(functional, operands))
        for target, result in zip(targets, results, strict=True):
            if not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(
                    f"result type {result.dtype} can't be cast to the output type {target.dtype}"
                )
            if result.shape == target.shape:
                self.assign(target, result)
            elif is_out:
                self.rebind(target, self.record_of(self.call(aten.to.dtype, result, target.dtype, copy=True)))
            else:
                raise RuntimeError(f"output with shape {target.shape} doesn't match the shape {result.shape}")
        return targets[0] if len(targets) == 1 else tuple(targets)

    def record(self, operator: Operator, arguments: Arguments, extra: tuple[Tensor | None, ...] = ()) -> Any:
        grad_enabled = torch.is_grad_enabled()
        operands: dict[int, tuple[Tensor, Record, Tensor]] = {}

        def shadow_of(tensor: Tensor) -> Any:
            if type(tensor) is Number:
                return tensor.example
            if id(tensor) not in operands:
                record = self.record_of(tensor)
                shadow = (
                    record.shadow.detach()
                    if record.shadow.requires_grad and not grad_enabled
                    else record.shadow
                )
                operands[id(tensor)] = tensor, record, shadow
            return operands[id(tensor)][2]

        shadows = map_items(Tensor, shadow_of, arguments)
        try:
            results, is_new = self.shadows.run(operator, shadows, [each[2] for each in operands.values()])
        except Exception as error:
            judge_by_eager(error, operator, shadows)
        flat = list(results) if isinstance(results, (list, tuple)) else [results]
        unchanged = {id(shadow): tensor for tensor, _, shadow in operands.values()}
        if all(id(each) in unchanged for each in flat):
            return self._pack(operator, [unchanged[id(each)] for each in flat])

        tracked = any(each is not None and each.requires_grad for each in flat)
        if tracked and not self.is_strict and arguments.get("sparse_grad"):
            refuse_sparse("give this")
        has_floats = any(each is not None and is_inexact(each.dtype) for each in flat)
        memory = self.memory
        read = memory.read_tracked if tracked else memory.read_untracked if has_floats else memory.read
        values = {key: read(record) for key, (_, record, _) in operands.items()}
        args = map_items(
            Tensor, lambda each: each.value if type(each) is Number else values[id(each)], arguments
        )
        args.update(dict.fromkeys(operator.placement))
        if operator.is_random and self.new_seed and (count := seed_count(operator.overload, args)):
            args["seeds"] = [self.new_seed() for _ in range(count)]
        for _, record, _ in operands.values() if tracked else ():
            record.is_consumed = True
        node = self.graph.add(operator, args, [None if t is None else type_of(t) for t in (*flat, *extra)])

        def tensor_for(index: int, shadow: Tensor | None, value: Value | None) -> Tensor | None:
            if shadow is None or value is None or id(shadow) in unchanged:
                return unchanged.get(id(shadow))
            for key, (_, record, operand) in () if is_new else operands.items():
                if internals.is_alias(shadow, operand) or operator.overload is aten.view.default:
                    parent = self.graph.localize(values[key])
                    return self.wrap(memory.new_view(shadow, value, record, View(node, index, parent)))
            return self.new_tensor(value, shadow)

        tensors = [tensor_for(index, shadow, node.out[index]) for index, shadow in enumerate(flat)]
        for target, value in zip(extra, node.out[len(flat) :], strict=True):
            if target is not None and value is not None:
                memory.write(self.record_of(target), value, tracked=False)
        return self._pack(operator, tensors)

    @staticmethod
    def _pack(operator: Operator, tensors: list[Any]) -> Any:
        if len(operator.results) > 1:
            return tuple(tensors)
        return tensors if operator.results[0].startswith("List") else tensors[0]
