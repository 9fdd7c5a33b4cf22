"""Runs entries in PyTorch, with its own autograd."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import DataError, add_note
from ..base import internals, stock_optimizers
from ..base.functions import Marks
from ..base.internals import aten
from ..base.modes import Modes
from ..graph.sources import Bindings
from ..log import proxies
from ..log.entries import UNANSWERED, DataRef, Entry, Marker, NumberRef, Ref, TensorRef, fill
from . import functions
from .collectives import Collectives
from .draws import PlanDraws
from .steps import Segment, Step

Callbacks = Callable[[Hashable], Callable[[Any], Any] | None]
"""Finds the user's code for a callback's key."""

_ONLY_FOR_PLANS = frozenset(
    (
        *(Marker.READ, Marker.FIND_GRADIENTS, Marker.BEGIN_FUNCTION, Marker.BEGIN_COND, Marker.OTHERWISE),
        *(Marker.BEGIN_CHECKPOINT, Marker.END_CHECKPOINT, Marker.NODE_NAME, Marker.JOIN),
    )
)
_PRIMALS = (aten._make_dual.default, aten._fw_primal.default)  # torch.func keeps the tangents above us


def run_hooks(hooks: Mapping[int, Callable[..., Any]], argument: Any) -> Any:
    """As the engine runs a tensor's. Gives None if none of them replaces the gradient."""
    replaced = None
    for hook in list(hooks.values()):
        returned = hook(argument if replaced is None else replaced)
        replaced = replaced if returned is None else returned
    return replaced


class _Route:
    """What PyTorch's engine calls. It outlives the interpreter, in the graphs that the step leaves behind."""

    def __init__(self) -> None:
        self.logged: Callable[[Hashable, Any], Any] | None = None

    def __call__(self, key: Hashable, own: Callable[[Any], Any] | None, argument: Any) -> Any:
        if self.logged is not None and (returned := self.logged(key, argument)) is not UNANSWERED:
            return returned
        if own is None and key[0] == "function":  # type: ignore[index]
            raise RuntimeError("Trying to backward through the graph a second time")
        return own and own(argument)


class Interpreter:
    attach = staticmethod(functions.attach)

    def __init__(self, bindings: Bindings, values: dict[int, Any], callbacks: Callbacks) -> None:
        """`values` has the outside tensors by position, and gains the results."""
        self.values, self._bindings, self._callbacks = values, bindings, callbacks
        self._given = set(values)
        self._route, self._stand_ins = _Route(), dict[int, Tensor]()
        self._passes: list[tuple[dict[Hashable, Segment], bool]] = []  # and whether the log has all of it
        self._result: Any = None
        self.skipped: list[Optimizer] = []
        self.collectives = Collectives()
        self.adopters: dict[int, Tensor] = {}  # by position, the proxies that are to become their values
        self.wait: Callable[[Any], Any]
        """Called where the log ends within a callback. It takes the last result, and gives the callback's."""

    def stand_in(self, flags: Mapping[int, bool]) -> None:
        """These values may be no leaves, but stand for leaves that had such a `requires_grad`."""
        self._stand_ins = {position: self.values[position] for position in flags}
        for position, flag in flags.items():
            self._set_flag(position, flag)

    def _set_flag(self, position: int, flag: bool) -> None:
        own = self._stand_ins[position]
        self.values[position] = own if own.requires_grad == flag else own.detach().requires_grad_(flag)

    def run(self, steps: Sequence[Step], kept: Collection[int] | None = None) -> Any:
        """Frees what is not `kept` after its last use. Gives the last step's result."""
        last_uses: dict[int, Step] = {}
        for step in steps if kept is not None else ():
            for entry in step.entries():
                made = range(entry.first_made, entry.first_made + len(entry.made))
                last_uses.update(dict.fromkeys((*made, *entry.positions()), step))
        freed: dict[Step, list[int]] = {}
        for position, step in last_uses.items():
            if position not in (kept or ()) and position not in self._given:
                freed.setdefault(step, []).append(position)

        modes, self._route.logged = Modes.now(), self._call_back
        try:
            with self._outside_hooks_routed():
                for step in steps:
                    self._run_step(step)
                    for position in freed.get(step, ()):
                        self.values.pop(position, None)
            return self._result
        finally:
            self._route.logged = self._result = None
            modes.apply()
            torch.clear_autocast_cache()

    @contextmanager
    def _outside_hooks_routed(self) -> Iterator[None]:
        """They have run once already, on proxies."""
        with ExitStack() as stack:
            for position in self._given:
                for name, is_after in ("leaf", False), ("accumulated", True):
                    if (hooks := internals.hooks_of(self.values[position], is_after)) is not None:
                        own = dict(hooks)
                        stack.callback(hooks.update, own)
                        stack.callback(hooks.pop, -1)
                        hooks.clear()
                        hooks[-1] = partial(self._route, (name, position), partial(run_hooks, own))
            yield

    def value_of(self, ref: Ref) -> Any:
        if type(ref) is TensorRef:
            return self.values[ref.index]
        if type(ref) is NumberRef:
            return self._bindings.numbers[ref.index]
        if isinstance(ref, DataRef):
            return ref.tensor(self._bindings).clone()
        found = self._bindings.objects[ref.index]
        return None if isinstance(found, torch.Generator) else found

    def _bind(self, template: Any, result: Any, operands: Sequence[Any] = ()) -> None:
        if type(template) is TensorRef:
            if template.index not in self._given and self.values.get(template.index) is not result:
                # Where PyTorch returns an operand and the recorder did not, Python has two objects.
                is_operand = isinstance(result, Tensor) and any(result is each for each in operands)
                self.values[template.index] = result.view_as(result) if is_operand else result
        elif isinstance(template, (tuple, list)) and isinstance(result, (tuple, list)):
            for part, item in zip(template, result, strict=False):
                self._bind(part, item, operands)

    def _run_step(self, step: Step) -> None:
        entry = step.entry
        if entry.function in _ONLY_FOR_PLANS:
            return
        entry.modes.apply()
        if entry.function is Tensor.requires_grad_ and entry.args[0].index in self._stand_ins:
            self._set_flag(entry.args[0].index, entry.args[1])
            return
        if entry.function is Tensor.retain_grad or entry.function is Marker.BACKWARD:
            self._adopt_early(entry.args[2] if entry.function is Marker.BACKWARD else entry.args)
        args, kwargs = fill(entry.args, self.value_of), fill(entry.kwargs, self.value_of)
        self._passes.append((dict(step.segments), step.result is not UNANSWERED))
        try:
            if type(entry.function) is Marker:
                result = getattr(self, f"_{entry.function.name.lower()}")(entry, *args)
            elif entry.draws:
                with self.drawing(iter(self._bindings.seeds[entry.first_seed :][: entry.draws])):
                    result = entry.function(*args, **kwargs)
            else:
                result = call(entry.function, args, kwargs)
        except Exception as error:
            if not step.segments and not isinstance(error, DataError):
                add_note(error, f"That is from {entry.line}, which gradplan had put off.")
            raise
        finally:
            self._passes.pop()
        self._bind(step.result, result, args)
        self._result = result

    def drawing(self, seeds: Iterator[int]) -> AbstractContextManager[Any]:
        return PlanDraws(lambda *_: next(seeds, None))

    def _adopt_early(self, refs: Sequence[Ref]) -> None:
        """Once a tensor retains its gradient, it can no longer move into another object."""
        for position in (each.index for each in refs):
            if position in self.adopters and not self.values[position].is_leaf:
                self.values[position] = proxies.adopt(self.adopters.pop(position), self.values[position])

    def _call_back(self, key: Hashable, argument: Any) -> Any:
        segments, is_whole = self._passes[-1]
        if (segment := segments.pop(key, None)) is None:
            return None if is_whole and key[0] != "function" else UNANSWERED  # type: ignore[index]
        modes = Modes.now()
        self._bind(segment.callback.arguments, argument)
        for step in segment.steps:
            self._run_step(step)
        modes.apply()
        if segment.returned is None:
            return self.wait(self._result)
        return fill(segment.returned.args[0], self.value_of)

    # Markers

    def _data(self, _: Entry, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def _symbol(self, _: Entry, number: float, __: Any) -> float:
        return number

    def _check(self, entry: Entry, condition: Any, passes_if: bool, message: str, shown: Any) -> None:
        if bool(condition if shown is None else condition.all()) != passes_if:
            raise DataError(f"{entry.line}: {message}")

    def _get_gradient(self, _: Entry, tensor: Tensor, __: Any) -> Tensor | None:
        return tensor.grad

    def _sparse_gradients(self, _: Entry, tensors: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
        def mask(grad: Tensor) -> Tensor:
            none = torch.zeros(len(grad), 1, dtype=torch.bool, device=grad.device)
            return none.index_fill(0, grad.coalesce().indices()[0], True)

        grads = [each.grad for each in tensors]
        dense = [None if each is None else each.to_dense() for each in grads]
        return dense, [None if each is None else mask(each) for each in grads]

    def _set_gradients(self, _: Entry, tensors: Sequence[Tensor], grad: Tensor | None) -> None:
        for tensor in tensors:
            tensor.grad = grad

    def _backward(
        self, _: Entry, outputs: Any, cotangents: Any, inputs: Any, keep: bool, create: bool
    ) -> None:
        run = partial(torch.autograd.backward, outputs, cotangents, keep, create, inputs=inputs or None)
        self.collectives.backward(outputs, run)

    def _wrapper(self, _: Entry, wrapper: Any, syncs: bool) -> None:
        self.collectives.enter_wrapper(wrapper, syncs)

    def _exchange(self, _: Entry, group: Any, op: str, tensor: Tensor, __: bool, options: Any) -> Tensor:
        return self.collectives.exchange(group, op, tensor, **dict(options))

    def _hook(self, entry: Entry, tensor: Tensor, key: tuple[str, int]) -> None:
        if entry.args[0].index not in self._given:
            register: Any = (
                tensor.register_post_accumulate_grad_hook if key[0] == "accumulated" else tensor.register_hook
            )
            register(partial(self._route, key, self._callbacks(key)))

    def _end_function(self, _: Entry, key: Hashable, args: Any, outputs: Any, *marks: Any) -> list[Any]:
        return self.attach(partial(self._route, key, self._callbacks(key)), args, outputs, Marks(*marks))

    def _end_cond(self, _: Entry, predicate: Tensor, first: Any, second: Any) -> list[Tensor]:
        return [each.clone() for each in (first if predicate else second)]

    def _step(self, _: Entry, own: Optimizer, kind: type, groups: Any, skips: Any, scale: Any) -> None:
        if skips is not None and skips.item():
            self.skipped.append(own)
            return
        options, state, unborn = [], dict[Any, Any](), dict[Any, Any]()
        for names, values, parameters, layouts, tensors, started in groups:
            options.append(dict(zip(names, values, strict=True), params=parameters))
            remaining = iter(tensors)
            for parameter, layout, is_started in zip(parameters, layouts, started, strict=True):
                (state if is_started else unborn)[parameter] = {key: next(remaining) for key in layout.names}
        optimizer = stock_optimizers.build(kind, options, state)
        with torch.no_grad():
            for parameter in (*state, *unborn) if scale is not None else ():
                parameter.grad.div_(scale)
            stock_optimizers.step(optimizer)
            for parameter, entries in unborn.items():
                for key, tensor in entries.items():
                    tensor.copy_(optimizer.state[parameter][key])


def call(function: Any, args: Any, kwargs: Any) -> Any:
    return args[0].view_as(args[0]) if function in _PRIMALS else function(*args, **kwargs)
