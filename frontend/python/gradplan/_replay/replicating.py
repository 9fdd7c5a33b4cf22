"""Does for `replicas=N` and DistributedDataParallel what no plan does: before a call, in eager and after.

The wrapper's own reducer takes no part. Its collectives depend on its past, which differs between a rank that
catches up and one that was in eager from the start.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._caller import find_caller
from .._capture.base import internals, trees
from .._capture.base.arguments import FlatArguments
from .._capture.base.reachable import Reachable
from .._capture.eager.collectives import Collectives
from .._capture.graph.trace import Replicas
from .._capture.log.entries import Marker
from .._capture.recorder.gradients import nodes_from
from .._capture.recorder.replication import broadcast_by, managed_by
from .._errors import Error
from .._execution import peers
from .._execution.exchanges import digest_of
from .._execution.transport import Transport, own_traffic
from .matcher import Matcher
from .tree import PathPlan
from .voting import Voting

Named = dict[str, Tensor]


def _gpu_among(tensors: Iterable[Tensor]) -> torch.device | None:
    return next((each.device for each in tensors if each.is_cuda), None)


class _Gradients:
    """Some parameters' gradients before a backward pass, by names that every rank has for them."""

    def __init__(self, transport: Transport, parameters: Named, finds_unused: bool = False) -> None:
        self.transport, self._parameters, self._finds_unused = transport, parameters, finds_unused
        self.look()

    def look(self) -> None:
        grads = {name: each.grad for name, each in self._parameters.items()}
        self._before = {name: (x, internals.version_of(x)) for name, x in grads.items() if x is not None}

    def reached(self) -> list[str]:
        def has_changed(name: str, grad: Tensor) -> bool:
            old, version = self._before.get(name, (None, 0))
            return grad is not old or internals.version_of(grad) != version

        return [
            name for name, x in self._parameters.items() if x.grad is not None and has_changed(name, x.grad)
        ]

    def average(self) -> None:
        """Those that the pass has reached on any rank."""
        transport = self.transport
        everyone = transport.gather_json(self.reached())
        names = {name for reached in everyone for name in reached}
        for rank, reached in enumerate(everyone):
            if not self._finds_unused and (missing := names.difference(reached)):
                raise Error(
                    f"{find_caller()}: rank {rank} has no gradient for '{min(missing)}', and another rank "
                    "has. Wrap the model in DistributedDataParallel with find_unused_parameters=True"
                )
        self._before = {}
        for name in sorted(names):
            parameter = self._parameters[name]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            transport.average(parameter.grad)


class Replicating(Collectives):
    """For one call."""

    def __init__(self, call: Matcher, votes: Voting) -> None:
        self._call, self._votes, self._peers = call, votes, call.paths.peers
        self._count = call.paths.options.replicas or 1
        self._wrappers: dict[Any, bool] = {}  # that eager has trained, and whether each syncs
        self._awaiting: dict[Any, None] = {}  # those that sync, and have had no backward pass since
        self._flags: dict[Any, bool] = {}  # that the call has changed, as they were
        self._has_averaged_unwrapped = False
        self._is_in_pass = False
        self._found: Reachable | None = None

    # The state that no wrapper has

    def _reachable(self, kind: type) -> list[Any]:
        if self._found is None:
            program = self._call.paths.program
            self._found = Reachable(program.modules, program.roots(self._call.args, self._call.kwargs))
        return [each for _, each in self._found.of_kind(kind)]

    def _unwrapped(self, tensors: Iterable[Tensor]) -> Named:
        """By the names that a plan has for them."""
        wrappers = (*self._reachable(DistributedDataParallel), *self._wrappers)
        wrapped = {id(x) for each in wrappers for x in (*each.parameters(), *each.buffers())}
        names, unnamed, named = self._call.names(), 0, {}
        for tensor in {id(each): each for each in tensors if id(each) not in wrapped}.values():
            if (name := names.get(tensor)) is not None and name.role in (None, "parameter", "buffer"):
                named[name.text] = tensor
            elif isinstance(tensor, nn.Parameter):
                named[f"unnamed.{unnamed}"], unnamed = tensor, unnamed + 1
        return named

    def _parameters(self, outputs: Sequence[Any] = ()) -> Named:
        starts = [each.grad_fn for each in outputs if isinstance(each, Tensor)]
        leaves = [node.variable for node in nodes_from(starts) if hasattr(node, "variable")]
        trained = [each for each in self._reachable(Tensor) if each.requires_grad and each.is_leaf]
        return self._unwrapped((*trained, *leaves))

    def _buffers(self) -> Named:
        return self._unwrapped(
            each for module in self._reachable(nn.Module) for each in module.buffers(False)
        )

    def start(self) -> None:
        """Gives every rank the state of rank 0, as the constructor of DistributedDataParallel does."""
        paths = self._call.paths
        if self._count == 1 or self._peers.has_started or not dist.is_initialized():
            return
        planned = {
            x for each in paths.plans if each.executable for x in each.executable.trace.replicas.first_shared
        }
        if not (planned if paths.is_strict else torch.is_grad_enabled()):
            return
        state = self._unwrapped(self._reachable(nn.Parameter)) | self._parameters() | self._buffers()
        state = {name: each for name, each in state.items() if not nn.parameter.is_lazy(each)}
        state = {name: state[name] for name in state if name in planned} if paths.is_strict else state
        for number, optimizer in enumerate(self._reachable(Optimizer)):
            for name, tensor in list(state.items()):
                for key, each in optimizer.state.get(tensor, {}).items():
                    state |= {f"optimizer {number} {name} {key}": each} if isinstance(each, Tensor) else {}
        self._votes.is_over = True  # the ranks fail here together
        self._peers.start(self._transport(state.values()), state)
        self._votes.is_over, self._found = False, None

    def _transport(self, tensors: Iterable[Tensor]) -> Transport:
        return self._peers.transport(Replicas(self._count), _gpu_among(tensors))

    # In eager

    @contextmanager
    def together(self, group: Any, what: str, *tensors: Tensor) -> Iterator[None]:
        if dist.get_world_size(group) > 1:
            fingerprint = digest_of(what, [(each.dtype, tuple(each.shape)) for each in tensors])
            self._votes.await_eager(self._peers.over(group, _gpu_among(tensors)), fingerprint)
        with own_traffic:
            yield

    def enter_wrapper(self, wrapper: Any, syncs: bool) -> None:
        if not torch.is_grad_enabled() or wrapper.process_group.size() == 1:
            return
        self._wrappers[wrapper] = syncs
        self._awaiting |= {wrapper: None} if syncs else {}
        if syncs and (buffers := broadcast_by(wrapper)):
            with self.together(wrapper.process_group, "buffers", *buffers):
                for buffer in buffers:
                    self._peers.over(wrapper.process_group).broadcast(buffer)

    def _wrapped_gradients(self, wrapper: Any) -> _Gradients:
        parameters = {
            name: each
            for name, each in managed_by(wrapper, wrapper.module.named_parameters())
            if each.requires_grad
        }
        transport = self._peers.over(wrapper.process_group, _gpu_among(parameters.values()))
        return _Gradients(transport, parameters, wrapper.find_unused_parameters or wrapper.static_graph)

    def backward(self, outputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        if self._is_in_pass or not (self._wrappers or self._count > 1 or self._votes.has_voted):
            return run()
        before = {each: self._wrapped_gradients(each) for each, syncs in self._wrappers.items() if syncs}
        if self._count > 1 and (parameters := self._parameters(outputs)):
            before[None] = _Gradients(self._transport(parameters.values()), parameters)
        self._is_in_pass = True
        try:
            # The code's own collectives must vote, which only the call's thread does.
            with torch.autograd.set_multithreading_enabled(False):
                result = run()
        finally:
            self._is_in_pass = False
        for wrapper, gradients in before.items():
            if gradients.reached():
                with self.together(gradients.transport.group, "gradients"):
                    gradients.average()
                self._awaiting.pop(wrapper, None)
                self._has_averaged_unwrapped |= wrapper is None
        return result

    def set_buffers_due(self, wrapper: Any, is_due: bool) -> None:
        """Whether the wrapper's next forward pass starts from rank 0's buffers, in a step or outside."""
        self._flags.setdefault(wrapper, wrapper.require_forward_param_sync)
        wrapper.require_forward_param_sync = is_due

    # The end

    def figures_in(self, result: Any, plan: PathPlan | None) -> list[Any]:
        """The float scalars of a training step's result that no plan averages."""
        if plan is not None and not (plan.executable and plan.executable.trace.replicas.first_shared):
            return []
        if plan is None and not self._has_averaged_unwrapped:
            return []
        leaves: list[Any] = []
        trees.flatten(result, leaves)
        return [
            x
            for x in leaves
            if not isinstance(x, Tensor) or (plan is None and not x.dim() and x.is_floating_point())
        ]

    def conclude(self, result: Any, plan: PathPlan | None) -> Any:
        """Gives the call's result. `plan` is None if the call has ended in eager."""
        if plan is None:
            self._votes.end_in_eager(len(self.figures_in(result, None)))
            if self._has_averaged_unwrapped:
                peers.share(self._votes.transport, self._buffers())
        if self._votes.figures:
            result = self._with_means(result, self.figures_in(result, plan))
        if plan is None or plan.history is not None:
            self._average_later(result, list(self._awaiting) if plan is None else self._awaiting_in(plan))
        return result

    def _with_means(self, result: Any, figures: list[Any]) -> Any:
        rows = self._votes.transport.gather_json(
            [x.item() if isinstance(x, Tensor) else float(x) for x in figures]
        )
        means = []
        for own, column in zip(figures, zip(*rows, strict=True), strict=True):
            mean = column[0] if len(set(column)) == 1 or math.isnan(column[0]) else sum(column) / len(column)
            means.append(own.new_tensor(mean) if isinstance(own, Tensor) else type(own)(mean))
        leaves: list[Any] = []
        structure, remaining, ids = trees.flatten(result, leaves), iter(means), set(map(id, figures))
        return trees.unflatten(structure, (next(remaining) if id(each) in ids else each for each in leaves))

    @staticmethod
    def _awaiting_in(plan: PathPlan) -> list[Any]:
        wrappers, node = [], plan.end
        while node.is_replicated and node.parent is not None and node.function is not Marker.BACKWARD:
            if node.function is Marker.WRAPPER and node.args[1] and node.modes.has_gradients:
                wrappers.append(node.args[0])
            node = node.parent
        return list(dict.fromkeys(reversed(wrappers)))

    def _average_later(self, result: Any, wrappers: list[Any]) -> None:
        """For a backward pass that eager code starts from the result."""
        if not wrappers and (self._count == 1 or not dist.is_initialized()):
            return
        outputs = [
            x
            for x in FlatArguments((result,), {}, False).leaves
            if isinstance(x, Tensor) and x.grad_fn is not None
        ]
        groups = [self._wrapped_gradients(each) for each in wrappers if outputs]
        if self._count > 1 and outputs and (parameters := self._parameters(outputs)):
            groups.append(_Gradients(self._transport(parameters.values()), parameters))
        pending = _PendingAverage(groups)
        for output in outputs:
            output.register_hook(pending.begin)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        for wrapper, flag in self._flags.items() if self._votes.has_failed else ():
            wrapper.require_forward_param_sync = flag
        self._found = None
        del self._call


class _PendingAverage:
    def __init__(self, groups: list[_Gradients]) -> None:
        self._groups, self._is_queued = groups, False

    def begin(self, _: Tensor) -> None:
        if not self._is_queued:
            self._is_queued = True
            for each in self._groups:
                each.look()
            internals.after_backward_pass(self._end)

    def _end(self) -> None:
        self._is_queued = False
        for each in self._groups:
            if each.reached():
                each.average()
