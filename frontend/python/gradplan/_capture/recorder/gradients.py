"""`autograd.grad`, `backward`, `.grad` and hooks.

A backward pass becomes a `grad` node, which the compiler expands. PyTorch's own engine runs on the shadows,
to find out which gradients are None and which hooks fire.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base import internals
from ..base.internals import aten
from ..base.locations import refuse
from ..base.traits import HAS_HOOKED_ACCUMULATOR, NOT_LEAF
from ..graph.memory import Record
from ..graph.nodes import Value, type_of
from .backward_pass import BackwardPass, Hook
from .failures import refuse_if_data_was_needed
from .replication import Replication
from .shadows import Shadows
from .sparse_rows import Lookup, Lookups, refuse_sparse, sparse_leaves
from .tensors import Outside, StandIn, Tensors


@dataclass(eq=False)
class Accumulator:
    """A tensor's `.grad`, and the hooks of a leaf."""

    record: Record
    outside: Outside | None = None
    grad: Tensor | None = None
    is_on_top: bool = False  # `grad` is yet to be added to whatever the call finds in `.grad`
    found: Tensor | None = None  # what it found there, once that is known
    awaits_average: bool = False  # over the replicas, which is put off so that several passes share one
    is_shown: bool = False  # the code may hold `grad`
    lookups: Lookups | None = None  # if eager's `grad` would be sparse
    hooks: list[Hook] = field(default_factory=list)
    hooks_after: list[Callable[[], object]] = field(default_factory=list)


class Gradients:
    def __init__(self, recorder: Tensors, shadows: Shadows, replication: Replication) -> None:
        self._recorder, self._shadows, self._replication = recorder, shadows, replication
        self._accumulators: dict[int, Accumulator] = {}  # by the id of the shadow
        self._admitted = 0
        self._retained: set[Accumulator] = set()
        self.running: list[BackwardPass] = []  # a custom backward or a hook may start another
        self.changed: list[Outside] = []  # whose `.grad` a pass has added to, for the caller to take
        self.spent: list[Any] = []  # the shadows' nodes from which a pass has started that frees the graph
        self.lookups: dict[Any, Lookup] = {}  # with sparse gradients, by their shadows' nodes
        self.has_met_data = self._has_created_graph = False

    def close(self) -> None:
        vars(self).clear()

    def accumulators(self) -> dict[int, Accumulator]:
        if self._admitted < len(self._recorder.outside):
            for outside in list(self._recorder.outside.values())[self._admitted :]:
                record = outside.record
                self._accumulators[id(record.shadow)] = Accumulator(record, outside, is_on_top=True)
            self._admitted = len(self._recorder.outside)
        return self._accumulators

    def accumulator(self, tensor: Tensor) -> Accumulator:
        record = self._recorder.record_of(tensor)
        if (found := self._accumulators.get(id(record.shadow))) is not None:
            return found
        return self.accumulators().setdefault(id(record.shadow), Accumulator(record))

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool) -> None:
        recorder = self._recorder
        record = recorder.record_of(tensor)
        if requires_grad and record.shadow.requires_grad and not record.shadow.is_leaf:
            return
        record.shadow.requires_grad_(requires_grad)
        if isinstance(tensor, StandIn) and tensor.is_leaf:
            tensor.requires_grad_(requires_grad)
        if requires_grad and record.identity is None:
            value = recorder.memory.read_untracked(record)
            record.value = record.identity = recorder.graph.add(
                "variable", {"value": value}, [value.type]
            ).value
            record.detached = True
            self.accumulator(tensor).record = record

    def retain(self, tensor: Tensor) -> None:
        shadow, accumulator = self._recorder.record_of(tensor).shadow, self.accumulator(tensor)
        shadow.retain_grad()  # for its errors
        if not shadow.is_leaf and accumulator not in self._retained:
            self._retained.add(accumulator)
            self._on_gradient(shadow, lambda grad: self.running[-1].passed.update({accumulator: grad}))

    def spend(self, outputs: Sequence[Tensor]) -> None:
        self.spent += [self._recorder.record_of(each).shadow.grad_fn for each in outputs]

    # .grad

    def tell(self, tensor: Tensor, found: Tensor | None) -> None:
        """What the call has found in an outside tensor's `.grad`."""
        accumulator = self.accumulator(tensor)
        if accumulator.is_on_top:
            accumulator.is_on_top, accumulator.found = False, found
            if found is not None:
                added, accumulator.grad, accumulator.lookups = accumulator.grad, found, None
                if added is not None:
                    self._accumulate(accumulator, added)

    def get(self, tensor: Tensor) -> Tensor | None:
        accumulator = self.accumulator(tensor)
        if accumulator.is_on_top and accumulator.outside is not None:
            name = accumulator.outside.source.name
            refuse(
                "optimizer",
                f"the optimizer reads the gradient of '{name}', which is not its own",
                "Use gradplan.jit",
            )
        if accumulator.lookups is not None:
            refuse_sparse("show")
        self._average(accumulator)
        accumulator.is_shown = accumulator.grad is not None
        return accumulator.grad

    def set(self, tensor: Tensor, grad: Tensor | None) -> None:
        if grad is not None and type_of(grad) != type_of(tensor):
            raise RuntimeError("a gradient must have the shape and dtype of its tensor")
        accumulator = self.accumulator(tensor)
        accumulator.grad, accumulator.is_on_top, accumulator.lookups = grad, False, None
        accumulator.awaits_average, accumulator.is_shown = False, grad is not None

    @contextmanager
    def as_dense(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """For an update that does with a dense gradient just what it would with a sparse one."""
        lookups = {each: each.lookups for each in map(self.accumulator, tensors)}
        for accumulator in lookups:
            accumulator.lookups = None
        try:
            yield
        finally:
            for accumulator, own in lookups.items():
                accumulator.lookups = own

    def _sparse_leaves(self, ends: Sequence[Record]) -> dict[int, Lookups]:
        nodes = nodes_from([each.shadow.grad_fn for each in ends])
        return sparse_leaves(nodes, self.lookups) if self.lookups else {}

    def _accumulate(self, accumulator: Accumulator, grad: Tensor) -> None:
        if accumulator.grad is None:
            accumulator.grad = grad
        elif self._recorder.record_of(grad).shadow.requires_grad:
            with torch.enable_grad():
                accumulator.grad = self._recorder.call(aten.add.Tensor, accumulator.grad, grad)
        else:
            with torch.no_grad():
                self._recorder.call(aten.add_.Tensor, accumulator.grad, grad)

    def _average(self, accumulator: Accumulator) -> None:
        if not accumulator.awaits_average or accumulator.grad is None:
            return
        accumulator.awaits_average = False
        recorder = self._recorder
        record = recorder.record_of(accumulator.grad)
        own = recorder.memory.read_tracked(record)
        mean = self._replication.mean_gradient(accumulator.outside, own)
        if accumulator.is_shown or accumulator.grad is accumulator.found:
            recorder.memory.write(record, mean, tracked=record.shadow.requires_grad)
        else:
            with torch.enable_grad():
                shadow = record.shadow.clone()
            accumulator.grad = recorder.wrap(recorder.memory.new(shadow, mean), accumulator.grad.device)

    def finish_averaging(self) -> None:
        for accumulator in list(self.accumulators().values()):
            self._average(accumulator)

    # Hooks

    def add_hook(self, tensor: Tensor, hook: Hook) -> None:
        record = self._recorder.record_of(tensor)
        if record.shadow.is_leaf:
            self.accumulator(tensor).hooks.append(hook)
        elif (identity := self._identity(record)) is not None:
            self._on_gradient(record.shadow, partial(self._note_hook, identity, hook))

    def _on_gradient(self, shadow: Tensor, note: Callable[[Tensor | None], None]) -> None:
        """Where eager's derivative uses the result, as tanh's does, a second pass adds to that gradient."""
        saves_itself = internals.saves_its_result(shadow.grad_fn)

        def hook(grad: Tensor | None) -> None:
            if saves_itself and self._has_created_graph:
                refuse(
                    "autograd",
                    "this second backward pass reaches an activation whose gradient is hooked or retained",
                    "Hook a clone of it",
                )
            note(grad)

        shadow.register_hook(hook)  # type: ignore[no-untyped-call]

    def _note_hook(self, identity: Value, hook: Hook, shadow: Tensor | None) -> None:
        if shadow is not None:
            self.running[-1].fired.setdefault(identity, (shadow, []))[1].append(hook)

    # Backward passes

    def grad(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        inputs: Sequence[Record],
        create_graph: bool,
        allow_unused: bool,
        is_partial: bool = False,
        takes_sparse: bool = False,
    ) -> list[Tensor | None]:
        """Also adds to the `.grad` of the tensors on its way that retain theirs.

        `is_partial` if PyTorch's own pass goes on from the inputs, and so will run their hooks.
        """
        recorder = self._recorder
        graph, memory = recorder.graph, recorder.memory
        if graph.region is not None and graph.region.is_branch:
            refuse("autograd", "a branch of torch.cond cannot take gradients", "Take them outside torch.cond")
        ends = [recorder.record_of(each) for each in outputs]
        weights = [None if each is None else recorder.record_of(each) for each in cotangents]
        if not takes_sparse and self._sparse_leaves(ends).keys() & {id(each.shadow) for each in inputs}:
            refuse_sparse("return")
        if not is_partial:
            self._require_no_eager_history(ends, inputs)

        def cotangent(end: Record, weight: Record | None) -> Value:
            if weight is None:
                return graph.constant(1.0, type_of(end.shadow))
            return graph.convert(memory.read_tracked(weight), end.shadow.dtype)

        starts = [(memory.read_tracked(a), cotangent(a, b)) for a, b in zip(ends, weights, strict=False)]
        self.running.append(this := BackwardPass(recorder, starts, create_graph))
        try:
            shadows = self._run_engine(ends, weights, inputs, create_graph, allow_unused)
        finally:
            self.running.pop()
        self._has_created_graph |= create_graph
        passed = [
            (each, shadow, identity)
            for each, shadow in this.passed.items()
            if shadow is not None and (identity := self._identity(each.record)) is not None
        ]
        identities = [None if s is None else self._identity(r) for r, s in zip(inputs, shadows, strict=True)]
        if not any(identities):
            return [None] * len(inputs)

        this.run_fired_hooks()
        values = this.gradients_of([*filter(None, identities), *(each[2] for each in passed)])
        for retainer, like, value in passed:
            self._accumulate(retainer, this.tensor_for(values[value], like, like))

        grads: list[Tensor | None] = []
        for record, identity, shadow in zip(inputs, identities, shadows, strict=True):
            grad = (
                None
                if identity is None or shadow is None
                else this.tensor_for(values[identity], shadow, record.shadow)
            )
            leaf = self._accumulators.get(id(record.shadow))
            if grad is not None and leaf is not None and leaf.hooks and not is_partial:
                changed = this.through_hooks(grad, leaf.hooks)
                with torch.set_grad_enabled(create_graph):  # the hook may keep the tensor that it has seen
                    grad = recorder.call(aten.clone.default, grad if changed is None else changed)
            grads.append(grad)
        return grads

    def _run_engine(
        self,
        ends: Sequence[Record],
        weights: Sequence[Record | None],
        inputs: Sequence[Record],
        create_graph: bool,
        allow_unused: bool,
    ) -> Sequence[Tensor | None]:
        try:
            with self._shadows.remembering_kernels():
                return torch.autograd.grad(
                    [each.shadow for each in ends],
                    [each.shadow for each in inputs],
                    [each and each.shadow for each in weights],  # type: ignore[misc]
                    retain_graph=True,
                    create_graph=create_graph,
                    allow_unused=allow_unused,
                )
        except RuntimeError as error:
            refuse_if_data_was_needed(error)
            if self.has_met_data and "modified by an inplace operation" in str(error):
                refuse_changed_since_forward()
            raise

    def _require_no_eager_history(self, ends: Sequence[Record], inputs: Sequence[Record]) -> None:
        """An outside tensor that eager code has computed may depend on any other."""
        accumulators = self.accumulators()
        continued = {
            id(each.record.shadow): each.source.name
            for each in self._recorder.outside.values()
            if each.traits.oddities & NOT_LEAF
        }
        if not continued:
            return
        wanted = {id(each.shadow) for each in inputs}
        outer = {key for key in wanted if key in accumulators and accumulators[key].outside is not None}
        for node in nodes_from([each.shadow.grad_fn for each in ends]):
            key = id(getattr(node, "variable", None))
            if key in continued and outer - {key}:
                _refuse_eager_history(continued[key])

    def _identity(self, record: Record) -> Value | None:
        if not self._recorder.graph.is_within(record.region):
            return None  # a leaf that an earlier custom backward made for itself
        if not record.detached:
            self._recorder.memory.read(record)  # a stale view gets a new identity
        return record.identity

    def backward(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        inputs: Sequence[Tensor] | None,
        create_graph: bool,
    ) -> None:
        if inputs is None:
            targets = [
                each
                for each in self.accumulators().values()
                if each.record.shadow.requires_grad and each.record.shadow.is_leaf
            ]
        else:
            targets = list(dict.fromkeys(map(self.accumulator, inputs)))
        if not targets:
            raise RuntimeError("backward() was called on a tensor that does not require grad")
        self.spend(outputs)
        sparse = self._sparse_leaves([self._recorder.record_of(each) for each in outputs])
        for target in targets:
            is_hooked = target.hooks or target.hooks_after
            is_plain = target.outside is not None and not (
                is_hooked or create_graph or self._replication.count > 1
            )
            if id(target.record.shadow) in sparse and not is_plain:
                refuse_sparse("give this tensor")
        records = [each.record for each in targets]
        grads = self.grad(outputs, cotangents, records, create_graph, True, takes_sparse=True)
        reached = [(target, grad) for target, grad in zip(targets, grads, strict=True) if grad is not None]
        for target, grad in reached:
            self._require_plain(target)
            earlier = () if target.grad is None else target.lookups
            added = sparse.get(id(target.record.shadow))
            target.lookups = None if earlier is None or added is None else earlier + added
            if target not in self._retained:
                self._accumulate_on_replicas(target, grad)
        for target, _ in reached:
            for hook in target.hooks_after:
                with self._recorder.interception.resume(), torch.set_grad_enabled(create_graph):
                    hook()

    def _require_plain(self, target: Accumulator) -> None:
        if target.record.region is not self._recorder.graph.region:
            refuse(
                "autograd",
                "backward() inside a custom backward adds to the .grad of a tensor from outside",
                "Pass that tensor to the Function, and return its gradient from torch.autograd.grad",
            )
        if (outside := target.outside) is None:
            return
        self.changed.append(outside)
        if outside.traits.oddities & NOT_LEAF:
            _refuse_eager_history(outside.source.name)
        if outside.traits.oddities & HAS_HOOKED_ACCUMULATOR:
            refuse(
                "autograd",
                f"a hook on the autograd node of '{outside.source.name}' cannot run inside a plan",
                "Put it on the tensor, with register_hook or register_post_accumulate_grad_hook",
            )

    def _accumulate_on_replicas(self, target: Accumulator, grad: Tensor) -> None:
        averages = self._replication.averages(target.outside)
        if not averages:
            self._average(target)
        self._accumulate(target, grad)
        target.awaits_average = averages
        if target.is_shown:
            self._average(target)


def refuse_changed_since_forward() -> None:
    refuse(
        "autograd",
        "this backward pass needs a tensor that has been changed since the forward pass used it",
        "Change it, or its .data, after the backward pass",
    )


def _refuse_eager_history(name: str) -> None:
    refuse(
        "autograd",
        f"the gradient of '{name}' would go on into eager code",
        "Detach that tensor, or compute it inside the step",
    )


def nodes_from(starts: Sequence[Any]) -> Iterator[Any]:
    """Each node of an autograd graph, once."""
    waiting = [each for each in starts if each is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                waiting.append(following)
