"""Records an `autograd.Function` as its forward operators and a `custom_vjp`.

The backward is recorded when a backward pass over the shadows reaches it, just when eager would run it. So a
Function whose backward applies itself is followed only as deep as it is differentiated.
"""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import internals
from .gradients import refuse_hook
from .graph import Region, Value
from .locations import describe_here, refuse
from .memory import Record
from .tensors import Number, Traced

if TYPE_CHECKING:
    from .recorder import Recorder


class _Context(torch.autograd.function.FunctionCtx):
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.to_save = self.non_differentiable = self.dirty_tensors = ()
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.materialize_grads = True

    @property
    def saved_variables(self) -> tuple[Tensor | None, ...]:
        return self.saved_tensors


class ShadowFunction(torch.autograd.Function):
    """Stands for an application in the shadows' autograd graph."""

    @staticmethod
    def forward(ctx: Any, application: "Application", likes: list[Tensor], *inputs: Tensor) -> Any:
        ctx.application = application
        ctx.set_materialize_grads(False)
        return tuple(torch.empty_like(each) for each in likes)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        needed = [internals.backward_needs(node) for node, _ in ctx.next_functions]
        return None, None, *ctx.application.backward(cotangents, needed)


class Application:
    """One call of `Function.apply`."""

    def __init__(self, recorder: "Recorder", function: Any, args: tuple[Any, ...]) -> None:
        self._recorder, self._function, self._args = recorder, function, args
        self._where, self._start = describe_here(), recorder.graph.next_serial()
        self.context = _Context(tuple(_requires_grad(recorder, each) for each in args))
        needs = self.context.needs_input_grad if torch.is_grad_enabled() else ()
        self.positions = [position for position, needed in enumerate(needs) if needed]
        records = [recorder.record_of(args[position]) for position in self.positions]
        self._inputs = [recorder.memory.read_tracked(each) for each in records]
        # The engine does not say whether it needs a leaf's gradient, so none of these is one.
        self._input_shadows = [each.shadow.clone() for each in records]
        self._differentiable: set[int] = set()  # the gradients that were recorded with create_graph
        self._withheld: set[int] = set()  # those that a pass needed, but got None for

    def attach(self, outputs: list[Any]) -> list[Any]:
        """Gives the forward's outputs their gradient."""
        recorder, context = self._recorder, self.context
        excluded = set(map(id, context.non_differentiable))
        floats = [i for i, each in enumerate(outputs) if _is_tensor(each) and each.is_floating_point()]
        self._slots = [i for i in floats if id(outputs[i]) not in excluded]
        self._outputs = outputs = list(outputs)
        self._saved = [None if each is None else self._snapshot(each) for each in context.to_save]
        if not self._slots:
            return outputs
        records = [recorder.record_of(outputs[i]) for i in self._slots]
        values = [recorder.memory.read_untracked(each) for each in records]
        node = recorder.graph.add(
            "custom_vjp", {"outputs": values, "inputs": self._inputs}, [v.type for v in values]
        )
        self._region: Region = recorder.graph.add_backward(node)
        shadows = ShadowFunction.apply(self, [each.shadow for each in records], *self._input_shadows)  # type: ignore[no-untyped-call]
        for slot, old, value, shadow in zip(self._slots, records, self._region.results, shadows, strict=True):
            tensor, result = outputs[slot], recorder.new_tensor(value, shadow)
            if any(tensor is each for each in context.dirty_tensors):
                recorder.assign(tensor, result)
            elif type(tensor) is Traced and not any(tensor is each for each in self._args):
                if old.root.serial > self._start:
                    recorder.rebind(tensor, result.record)
                else:
                    outputs[slot] = result
            else:
                outputs[slot] = result
                continue
            for index, saved in enumerate(context.to_save):
                if saved is tensor:
                    self._saved[index] = self._snapshot(result)
        return outputs

    def _snapshot(self, tensor: Tensor) -> Record:
        record = self._recorder.record_of(tensor)
        snapshot = self._recorder.memory.new(record.shadow, self._recorder.memory.read(record))
        snapshot.identity = record.identity if record.shadow.requires_grad else None
        return snapshot

    def _restore(self, saved: Record | None) -> Tensor | None:
        if saved is None:
            return None
        shadow = saved.shadow if saved.identity else saved.shadow.detach()
        region, serial = self._region, self._recorder.graph.next_serial()
        return self._recorder.wrap(Record(shadow, saved.value, saved.identity, region, serial))

    def _cotangents(self, shadows: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        recorder = self._recorder
        cotangents: list[Tensor | None] = [None] * len(self._outputs)
        for slot, output in enumerate(self._outputs):
            if _is_tensor(output) and slot not in self._slots and self.context.materialize_grads:
                cotangents[slot] = recorder.new_tensor(
                    recorder.graph.constant(0, (output.dtype, tuple(output.shape)))
                )
        for slot, value, shadow in zip(self._slots, self._region.cotangents, shadows, strict=True):
            if shadow is not None or self.context.materialize_grads:
                # One region serves every pass, so it must not matter which cotangents require grad.
                own = torch.empty(
                    value.shape, dtype=value.dtype, device="meta", requires_grad=torch.is_grad_enabled()
                )
                cotangents[slot] = recorder.new_tensor(value, own.clone() if shadow is None else own + shadow)
        return cotangents

    def backward(self, shadows: tuple[Tensor | None, ...], needed: list[bool]) -> list[Tensor | None]:
        recorder, function = self._recorder, self._function
        backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
        with recorder.suspended(), recorder.graph.within(self._region):
            self.context.saved_tensors = tuple(map(self._restore, self._saved))
            cotangents = self._cotangents(shadows)
            with recorder.interception.resume():
                given = [cotangents] if getattr(function, "boxed_grads_call", False) else cotangents
                gradients = self._fit(backward(self.context, *given))
            records = [None if each is None else recorder.record_of(each) for each in gradients]
            for index, record in enumerate(records):
                value = recorder.graph.localize(recorder.memory.read_tracked(record)) if record else None
                self._keep(index, value, needed[index])
            return [record.shadow if record else None for record in records]

    def _fit(self, returned: Any) -> list[Tensor | None]:
        """Checks what the backward returned, and gives each gradient its input's type, as the engine does."""
        gradients = list(returned) if isinstance(returned, tuple) else [returned]
        count = len(self._args)
        if len(gradients) < count or any(each is not None for each in gradients[count:]):
            refuse(
                "autograd",
                f"{self._function.__name__}.backward returned {len(gradients)} gradients, not {count}",
                "Return a gradient or None for each argument",
                self._where,
            )
        return [
            None if gradients[i] is None else gradients[i].sum_to_size(value.shape).to(value.dtype)
            for i, value in zip(self.positions, self._inputs, strict=True)
        ]

    def _keep(self, index: int, new: Value | None, needed: bool) -> None:
        """One gradient must serve every pass. Each pass may leave out those that it does not need."""
        gradients, fingerprints = self._region.gradients, self._recorder.fingerprints
        old = gradients[index]
        if new is None and needed:
            self._withheld.add(index)
        agrees = not (index in self._withheld and (old or new))
        if old and new:
            both = torch.is_grad_enabled() and index in self._differentiable
            agrees = old is new if both else fingerprints[old] == fingerprints[new]
        if not agrees:
            refuse(
                "autograd",
                f"{self._function.__name__}.backward computes different things in two backward passes",
                "Make it depend only on its arguments and on what the forward saved",
                self._where,
            )
        if new and index not in self._differentiable:
            gradients[index] = new
            if torch.is_grad_enabled():
                self._differentiable.add(index)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) is not Number


def _requires_grad(recorder: "Recorder", value: Any) -> bool:
    return _is_tensor(value) and recorder.record_of(value).shadow.requires_grad


def runs_natively(function: type) -> bool:
    return function is ShadowFunction or internals.in_transform()


def _positional(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    context = () if internals.has_setup_context(function) else (None,)
    if context and not kwargs:
        return args
    bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
    if not context:
        bound.apply_defaults()
    if bound.kwargs:
        refuse(
            "autograd",
            f"{function.__name__}.apply gets arguments that only keywords can give",
            "Pass them by position",
        )
    return bound.args[len(context) :]


def apply(recorder: "Recorder", function: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for `function.apply`."""
    if runs_natively(function) or any(map(internals.is_transformed, args)):
        return internals.apply_natively(function, *args, **kwargs)
    if internals.is_backward_hook(function):
        refuse_hook("a module's backward hook")
    if internals.is_reentrant_checkpoint(function):
        return _reentrant_checkpoint(recorder, *args)
    args = _positional(function, args, kwargs)
    with recorder.suspended():
        application = Application(recorder, function, args)
        recorder.applications.append(application)
    with torch.no_grad():
        if internals.has_setup_context(function):
            results = function.forward(*args)
            function.setup_context(application.context, args, results)
        else:
            results = function.forward(application.context, *args)
    if not application.positions:
        return results
    with recorder.suspended():
        outputs = application.attach(list(results) if isinstance(results, tuple) else [results])
    return tuple(outputs) if isinstance(results, tuple) else outputs[0]


def _reentrant_checkpoint(recorder: "Recorder", function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    torch.utils.checkpoint.check_backward_validity(args)
    tracked = torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in args
    )
    with torch.set_grad_enabled(tracked), recorder.graph.checkpoint():
        return function(*args)


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *gradients: Tensor | None) -> Any:
        return gradients

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        refuse(
            "autograd",
            "this differentiates twice through a backward that is marked once_differentiable",
            "Write that backward in differentiable operators, and remove the mark",
        )


def not_differentiable(recorder: "Recorder", *gradients: Tensor | None) -> Any:
    """What `once_differentiable` does to a backward's results."""
    return apply(recorder, _NotDifferentiable, *gradients)
