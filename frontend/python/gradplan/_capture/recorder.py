"""Records the operators that reach the dispatcher."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from . import autocast, decomposing, internals, special_operators, torch_functions
from .assumptions import Assumptions
from .custom_functions import Application
from .evaluating import Fingerprints
from .failures import blame, judge_by_eager
from .gradients import Gradients
from .graph import Graph, Value, type_of
from .internals import Overload, aten
from .locations import refuse
from .memory import Memory, Record, View
from .operators import Arguments, Operator, operator_for
from .replication import Replication
from .scalars import Scalars
from .shadows import Layout, Shadows
from .sources import INPUT, Held, Outside, Source, Sources
from .tensors import Number, StandIn, Traced, refuse_escaped
from .tf32 import Tf32
from .trees import items_of, map_items

_MAY_COPY = ("reshape", "reshape_as", "flatten", "contiguous")  # whether they do depends on the strides


def require_ordinary(tensor: Tensor, name: str) -> None:
    if isinstance(tensor, StandIn):
        refuse_escaped()
    if nn.parameter.is_lazy(tensor):
        refuse("usage", f"'{name}' has no shape yet", "Run the lazy module once before compiling it")
    if tensor.layout != torch.strided or tensor.is_nested or internals.computes_its_own_way(tensor):
        refuse(
            "dtype", f"'{name}' is not an ordinary dense tensor", "Convert it to a dense torch.Tensor first"
        )


class Recorder:
    """Its methods expect to run with the interception suspended, as its handlers do."""

    def __init__(
        self,
        device: torch.device,
        native_operators: frozenset[str],
        identify: Callable[[Tensor], tuple[Held, str, str]],
        replacements: Mapping[Any, Callable[..., Any]],
        replicas: int | None,
        modules: Iterable[nn.Module],
    ) -> None:
        """`identify` gives the holder, the name and the role of a tensor that becomes state."""
        self.device = device
        self.replacements = replacements
        self.graph = Graph()
        self.memory = Memory(self.graph)
        self.sources = Sources(self.graph)
        self.shadows = Shadows()
        self.fingerprints = Fingerprints()
        self.assumptions = Assumptions(self.sources, self.fingerprints)
        self.scalars = Scalars(self)
        self.gradients = Gradients(self)
        self.replication = Replication(self, replicas, modules)
        self.outside: dict[int, Outside] = {}  # by the id of the tensor that the code sees
        self.decomposing: list[Operator] = []
        self.native_autograd = False  # whether PyTorch's autograd is running above the recorder
        self.in_transform = False  # whether one of torch.func's is
        self.tf32 = Tf32()  # where every operator so far has allowed it
        self.functions: set[type] = set()  # the autograd.Functions that were recorded
        self.applications: list[Application] = []
        self.interception = internals.Interception(self._on_operator, self._on_function)
        self._native_operators = native_operators
        self._identify = identify
        self._records: dict[int, tuple[Tensor, Record]] = {}  # of the user's own tensors
        self._is_open = True

    def suspended(self) -> AbstractContextManager[None]:
        if not self._is_open:
            refuse_escaped()
        return self.interception.suspend()

    def close(self) -> None:
        """Autograd's nodes hide their references from the garbage collector, so those cycles are cut."""
        self._is_open = False
        for application in self.applications:
            vars(application).clear()

    # Tensors

    def wrap(self, record: Record) -> Traced:
        # The flag makes a custom function that we did not see leave its node. Autograd sets its own.
        flag = record.shadow.requires_grad and not (self.native_autograd or self.in_transform)
        tensor: Traced = internals.tensor_without_data(Traced, record.shadow, self.device, flag)
        tensor.recorder, tensor.record = self, record
        return tensor

    def new_tensor(self, value: Value, shadow: Tensor | None = None) -> Traced:
        if shadow is None:
            shadow = torch.empty(value.shape, dtype=value.dtype, device="meta")
        return self.wrap(self.memory.new(shadow, value))

    def new_number(self, value: Value) -> Number:
        if value.dtype != torch.bool:
            value = self.graph.convert(value, torch.float64 if value.dtype.is_floating_point else torch.int64)
        if value.shape:
            value = self.graph.apply(aten.reshape.default, (value.dtype, ()), value, [])
        like = torch.empty((), dtype=value.dtype, device="meta")
        number: Number = internals.tensor_without_data(Number, like, self.device)
        number.recorder, number.value = self, self.graph.stop_gradient(value)
        return number

    def admit(self, example: Tensor, source: Source) -> Outside:
        """Each argument gets a stand-in of its own, since the next call's may be different tensors."""
        shadow = Layout(example).make().requires_grad_(example.requires_grad)
        record = self.memory.new_outside(shadow, source.value)
        tensor = self.wrap(record) if source.role == INPUT else example
        outside = self.outside[id(tensor)] = Outside(source, example, tensor, record)
        self.gradients.admit(outside)
        return outside

    def record_of(self, tensor: Tensor) -> Record:
        """A tensor of the user's becomes state when it is first seen."""
        if isinstance(tensor, StandIn):
            if tensor.recorder is not self:
                return self.record_of(special_operators.constant(self, tensor.materialize()))
            if type(tensor) is Traced:
                if internals.has_foreign_gradient(tensor, self.functions):
                    refuse(
                        "native_code",
                        "this tensor comes from compiled code that has its own backward",
                        "Name a PyTorch equivalent with replace={function: equivalent}",
                    )
                return tensor.record
            assert type(tensor) is Number
            return self.new_tensor(tensor.value).record
        if id(tensor) not in self._records:
            held, name, role = self._identify(tensor)
            require_ordinary(tensor, name)
            held.is_used = True
            source = self.sources.add(name, role, type_of(tensor), held.fetch, active=tensor.requires_grad)
            source.peek = held.fetch
            self._records[id(tensor)] = tensor, self.admit(tensor, source).record
        return self._records[id(tensor)][1]

    def rebind(self, tensor: Tensor, record: Record) -> None:
        """From now on the tensor is what `record` describes."""
        old = self.record_of(tensor).shadow
        if type(tensor) is Number or (id(tensor) in self.outside and type_of(old) != type_of(record.shadow)):
            refuse(
                "side_effect",
                "this changes the shape or dtype of a parameter, buffer or argument in place",
                "Use the out-of-place form, or make the change before compiling",
            )
        if type(tensor) is Traced:
            if type_of(old) != type_of(record.shadow) or old.stride() != record.shadow.stride():
                internals.take_layout(tensor, self.wrap(record))
            tensor.record = record
        else:
            self._records[id(tensor)] = tensor, record

    def data_of(self, tensor: Tensor) -> Value:
        if type(tensor) is Number and tensor.recorder is self:
            return tensor.value
        return self.memory.read(self.record_of(tensor))

    def detach(self, tensor: Tensor) -> Traced:
        record = self.record_of(tensor)
        return self.wrap(self.memory.new_detached(record.shadow.detach(), record))

    def assign(self, target: Tensor, source: Tensor) -> None:
        """Writes in place what has the target's shape."""
        if type(target) is Number:
            refuse(
                "side_effect",
                "this writes to a hyperparameter or a float",
                "Set it outside the step, before the call",
            )
        to, new = self.record_of(target), self.record_of(source)
        if any(
            stride == 0 and size > 1 for size, stride in zip(target.shape, to.shadow.stride(), strict=True)
        ):
            raise RuntimeError("more than one element of the written-to tensor refers to a single location")
        is_float = to.shadow.is_floating_point()
        tracked = (
            is_float and torch.is_grad_enabled() and (to.shadow.requires_grad or new.shadow.requires_grad)
        )
        value = self.memory.read_tracked(new) if tracked else self.memory.read(new)
        self.memory.write(to, self.graph.convert(value, to.shadow.dtype), tracked)
        if tracked:
            to.shadow.copy_(new.shadow)
            if type(target) is Traced and target.is_leaf:
                target.requires_grad_()
        else:
            torch.autograd.graph.increment_version(to.shadow)

    # Operators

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
            if not self.decomposing:
                self.tf32 = self.tf32.strictest(Tf32.now())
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

    def call(self, overload: Overload, *args: Any, **kwargs: Any) -> Any:
        operator = operator_for(overload)
        return self.apply(operator, operator.bind(args, kwargs))

    def apply(self, operator: Operator, arguments: Arguments, under_autocast: bool = False) -> Any:
        if arguments.get("generator") not in (None, torch.default_generator):
            refuse(
                "side_effect",
                "a plan cannot draw from a torch.Generator",
                "Leave `generator` out, or pass the noise in",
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
        if is_native:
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
        """Adds the operator's node. It gets further results that are written to the tensors of `extra`."""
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
        if operator.family in _MAY_COPY:
            next(iter(operands.values()))[1].root.layout_matters = True
        if all(id(each) in unchanged for each in flat):
            return self._pack(operator, [unchanged[id(each)] for each in flat])

        tracked = any(each is not None and each.requires_grad for each in flat)
        has_floats = any(each is not None and each.is_floating_point() for each in flat)
        memory = self.memory
        read = memory.read_tracked if tracked else memory.read_untracked if has_floats else memory.read
        values = {key: read(record) for key, (_, record, _) in operands.items()}
        args = map_items(
            Tensor, lambda each: each.value if type(each) is Number else values[id(each)], arguments
        )
        args.update(dict.fromkeys(operator.placement))
        node = self.graph.add(operator, args, [None if t is None else type_of(t) for t in (*flat, *extra)])

        def tensor_for(index: int, shadow: Tensor | None, value: Value | None) -> Tensor | None:
            if shadow is None or value is None or id(shadow) in unchanged:
                return unchanged.get(id(shadow))
            for key, (_, record, operand) in () if is_new else operands.items():
                if internals.is_alias(shadow, operand) or operator.overload is aten.view.default:
                    parent = self.graph.localize(values[key])
                    return self.wrap(memory.new_view(shadow, value, record, View(node, index, parent)))
            tensor = self.new_tensor(value, shadow)
            tensor.record.layout_matters = operator.family in _MAY_COPY
            return tensor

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
