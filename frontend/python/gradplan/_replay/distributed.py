"""Logs DistributedDataParallel, SyncBatchNorm and the calls of torch.distributed.

Every function of torch.distributed ends in a method of its process group, so those are what is patched.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._capture.base import internals
from .._capture.base.patching import Patches
from .._capture.log.entries import Marker
from .._capture.recorder.replication import broadcast_by
from .._execution.transport import own_traffic
from .call import Call, thread
from .keys import Opaque
from .matcher import InEager
from .tree import Cause

# A method with one of these in its name exchanges data. Releases add and rename them, so they are not listed.
_EXCHANGES = re.compile("gather|scatter|reduce|broadcast|all_?to_?all|barrier|send|recv")
_BETWEEN_TWO = re.compile("send|recv")


def install(patches: Patches) -> None:
    """Unlike the other patches, these also serve a call that has gone on in eager."""
    if not dist.is_available():
        return
    patches.function(DistributedDataParallel, "forward", partial(_within_call, _wrapper_forward))
    patches.function(nn.SyncBatchNorm, "forward", partial(_within_call, _sync_batch_norm))
    calls: dict[str, Callable[..., None]] = {
        "allreduce": _all_reduce,
        "broadcast": _broadcast,
        "allgather": _all_gather,
        **dict.fromkeys(internals.ALL_GATHER_INTO_TENSOR, _all_gather_into_tensor),
        "reduce_scatter": _reduce_scatter,
        **dict.fromkeys(internals.REDUCE_SCATTER_TENSOR, _reduce_scatter_tensor),
        "scatter": _scatter,
    }
    for name in dir(dist.ProcessGroup):
        if _EXCHANGES.search(name) and not name.startswith("__"):
            handler = partial(_own_call, name, calls.get(name))
            patches.function(dist.ProcessGroup, name, partial(_within_call, handler))
    # Some of the functions would otherwise come to the call's mode whole, as torch functions.
    patches.function(
        dist.distributed_c10d, "has_torch_function", lambda own, args: not thread.call and own(args)
    )


def _within_call(handler: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (call := thread.call) is None or own_traffic.depth or call.votes.is_left_to_pytorch:
        return original(*args, **kwargs)
    return handler(call, original, *args, **kwargs)


def _leave(call: Call, why: str) -> None:
    with internals.function_modes_aside():
        call.leave_quietly(Cause.here("replicas", why))


def _join(call: Call, group: Any) -> int:
    """Gives its size."""
    if not call.is_eager:
        with suppress(InEager), internals.function_modes_aside():
            count: int = call.emit(Marker.JOIN, (Opaque(group),))
            call.votes.group = group
            return count
    return dist.get_world_size(group) if dist.is_initialized() else 1


class _Exchange:
    def __init__(self, call: Call, group: Any, is_own_call: bool) -> None:
        self.call, self._group, self._is_own_call = call, group, is_own_call
        self.count = _join(call, group)

    def __call__(self, op: str, tensor: Tensor, **options: Any) -> Tensor:
        """A new tensor, which has a gradient if `tensor` does."""
        args = (Opaque(self._group), op, tensor, self._is_own_call, tuple(options.items()))
        with suppress(InEager), internals.function_modes_aside():
            result: Tensor = self.call.emit(Marker.EXCHANGE, args)
            return result
        return self.call.replicas.exchange(self._group, op, tensor, **options)


def _wrapper_forward(
    call: Call, original: Callable[..., Any], wrapper: DistributedDataParallel, *args: Any, **kwargs: Any
) -> Any:
    if (feature := internals.needs_own_reducer(wrapper)) is not None:
        _leave(call, f"{feature} of DistributedDataParallel cannot run inside a plan. Remove it")
        call.votes.leave_to_pytorch()
        return original(wrapper, *args, **kwargs)
    group, syncs = wrapper.process_group, wrapper.require_backward_grad_sync
    trains = syncs and torch.is_grad_enabled() and group.size() > 1
    try:
        with internals.function_modes_aside():
            call.emit(Marker.WRAPPER, (Opaque(wrapper), syncs))
    except InEager:
        call.replicas.enter_wrapper(wrapper, syncs)
    call.votes.group = group
    call.votes.wrappers |= {wrapper: None} if torch.is_grad_enabled() else {}
    call.votes.expects_others |= trains
    call.has_wrapper |= trains
    if not call.paths.is_strict and group.size() > 1:
        if wrapper.require_forward_param_sync and not torch.is_grad_enabled():
            exchange = _Exchange(call, group, False)
            for buffer in broadcast_by(wrapper):
                buffer.copy_(exchange("from_replica", buffer, root=0))
        call.replicas.set_buffers_due(wrapper, trains)
        call.votes.finds_unused |= wrapper.find_unused_parameters or wrapper.static_graph
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        args, kwargs = torch.utils._pytree.tree_map_only(
            Tensor, lambda x: x if x.device == device else x.to(device), (args, kwargs)
        )
    return wrapper.module(*args, **kwargs)


def _sync_batch_norm(
    call: Call, original: Callable[..., Tensor], norm: nn.SyncBatchNorm, x: Tensor
) -> Tensor:
    """One gather of each rank's moments and count. Its derivatives follow, to any order."""
    if not norm.training or (exchange := _Exchange(call, norm.process_group, False)).count == 1:
        return original(norm, x)
    if x.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {x.dim()}D input)")
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    x_wide = x.to(torch.promote_types(x.dtype, torch.float32))
    own_variance, own_mean = (
        torch.var_mean(x_wide, axes, correction=0) if x.numel() else [x_wide.sum(axes)] * 2
    )
    own_count = torch.full_like(own_mean, x.numel() // x.size(1))
    means, variances, counts = exchange(
        "all_gather", torch.stack([own_mean, own_variance, own_count])
    ).unbind(1)
    samples = counts.detach().sum(0)
    weights = counts.detach() / samples
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean).square())).sum(0)
    if norm.track_running_stats:
        _track(norm, mean, variance, samples)
    scale = torch.rsqrt(variance + norm.eps)
    y = (x_wide - mean.view(shape)) * (scale if norm.weight is None else scale * norm.weight).view(shape)
    return (y if norm.bias is None else y + norm.bias.view(shape)).to(x.dtype)


def _track(norm: Any, mean: Tensor, variance: Tensor, samples: Tensor) -> None:
    with torch.no_grad():
        norm.num_batches_tracked.add_(1)
        weight = 1.0 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum
        for running, latest in (
            (norm.running_mean, mean),
            (norm.running_var, variance * (samples / (samples - 1))),
        ):
            running.mul_(1 - weight).add_(latest * weight)


# The code's own calls. They write their results in place, and autograd does not see them.


class _Done:
    """The work that an asynchronous call returns. The plan waits where the result is needed."""

    def __init__(self, results: Any) -> None:
        self._results = [results] if isinstance(results, Tensor) else results

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._results)
        return future

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class _NotInPlans(Exception):
    """Says why. It is raised before anything is exchanged, and on every rank."""


def _own_call(
    name: str,
    perform: Callable[..., None] | None,
    call: Call,
    original: Callable[..., Any],
    group: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A rank in eager makes a call as the log has it, since the others may be catching up."""
    try:
        if perform is None or kwargs or len(args) != perform.__code__.co_argcount - 1:
            raise _NotInPlans(
                f"a plan cannot make torch.distributed's call '{name}'. Make it outside the step, "
                "or use all_reduce, all_gather, reduce_scatter, broadcast or scatter"
            )
        with torch.no_grad():
            perform(_Exchange(call, group, True), *args)
        return _Done(args[0])
    except _NotInPlans as refusal:
        why = str(refusal)
    _leave(call, why)
    with own_traffic if _BETWEEN_TWO.search(name) else call.replicas.together(group, name):
        return original(group, *args, **kwargs)


def _combiner(options: Any, *allowed: str) -> str:
    names = {"sum": "SUM", "mean": "AVG", "max": "MAX", "min": "MIN"}
    for combiner in allowed:
        if options.reduceOp == getattr(dist.ReduceOp, names[combiner]):
            return combiner
    raise _NotInPlans(
        f"a plan cannot reduce with this op. Use one of {', '.join(map(names.__getitem__, allowed))}"
    )


def _all_reduce(exchange: _Exchange, tensors: Sequence[Tensor], options: Any) -> None:
    for tensor in tensors:
        tensor.copy_(exchange("all_reduce", tensor, combiner=_combiner(options, "sum", "mean", "max", "min")))


def _broadcast(exchange: _Exchange, tensors: Sequence[Tensor], options: Any) -> None:
    tensors[0].copy_(exchange("from_replica", tensors[0], root=options.rootRank))


def _all_gather(
    exchange: _Exchange, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], _: Any
) -> None:
    if any(each.shape != inputs[0].shape for each in outputs[0]):
        raise _NotInPlans("this gathers tensors of different shapes. Pad them to one shape")
    for output, row in zip(outputs[0], exchange("all_gather", inputs[0]), strict=True):
        output.copy_(row)


def _all_gather_into_tensor(exchange: _Exchange, output: Tensor, tensor: Tensor, _: Any) -> None:
    output.copy_(exchange("all_gather", tensor).reshape(output.shape))


def _reduce_scatter(
    exchange: _Exchange, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any
) -> None:
    _reduce_scatter_tensor(exchange, outputs[0], torch.stack(list(inputs[0])), options)


def _reduce_scatter_tensor(exchange: _Exchange, output: Tensor, tensor: Tensor, options: Any) -> None:
    combiner, rows = _combiner(options, "sum", "mean"), tensor.reshape(-1, *output.shape)
    total = exchange("reduce_scatter", rows)
    output.copy_(total if combiner == "sum" else total / len(rows))


def _scatter(
    exchange: _Exchange, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any
) -> None:
    """The other ranks add zeros to the source's rows."""
    output = outputs[0]
    rows = torch.stack(list(inputs[0])) if inputs else output.new_zeros(exchange.count, *output.shape)
    output.copy_(exchange("reduce_scatter", rows))
