"""Logs DistributedDataParallel, SyncBatchNorm and the calls of torch.distributed.

Every function of torch.distributed ends in a method of its process group, so those are what is patched.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._capture.base import internals
from .._capture.log.entries import Marker
from .call import Call
from .keys import Opaque
from .matcher import InEager
from .tree import Cause

# A method with one of these in its name exchanges data. Releases add and rename them, so they are not listed.
_EXCHANGES = re.compile("gather|scatter|reduce|broadcast|all_?to_?all|barrier|send|recv")


def replacements() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each takes the call and the original first."""
    if not dist.is_available():
        return
    yield DistributedDataParallel, "forward", _wrapper_forward
    yield nn.SyncBatchNorm, "forward", _sync_batch_norm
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
        if name in calls:
            yield dist.ProcessGroup, name, partial(_own_call, calls[name])
        elif _EXCHANGES.search(name) and not name.startswith("__"):
            yield dist.ProcessGroup, name, partial(_unknown_call, name)


def _emit(call: Call, marker: Marker, *args: Any) -> Any:
    with internals.function_modes_aside():
        return call.emit(marker, args)


def _refuse(call: Call, why: str) -> Any:
    with internals.function_modes_aside():
        call.leave(Cause.here("replicas", why))


def _wrapper_forward(
    call: Call, original: Callable[..., Any], wrapper: DistributedDataParallel, *args: Any, **kwargs: Any
) -> Any:
    try:
        _emit(call, Marker.WRAPPER, Opaque(wrapper), wrapper.require_backward_grad_sync)
    except InEager:
        return original(wrapper, *args, **kwargs)
    call.has_wrapper |= call.node.is_replicated and wrapper.require_backward_grad_sync
    return wrapper.module(*args, **kwargs)


class _Exchange:
    def __init__(self, call: Call, group: Any, is_own_call: bool) -> None:
        self.call, self._is_own_call = call, is_own_call
        self.count: int = _emit(call, Marker.JOIN, Opaque(group))

    def __call__(self, op: str, tensor: Tensor, **options: Any) -> Tensor:
        """A new tensor, which has a gradient if `tensor` does."""
        result: Tensor = _emit(
            self.call, Marker.EXCHANGE, op, tensor, self._is_own_call, tuple(options.items())
        )
        return result


def _sync_batch_norm(
    call: Call, original: Callable[..., Tensor], norm: nn.SyncBatchNorm, x: Tensor
) -> Tensor:
    """One gather of each rank's moments. Its derivatives follow, to any order."""
    try:
        exchange = _Exchange(call, norm.process_group, False) if norm.training else None
    except InEager:
        exchange = None
    if exchange is None or (count := exchange.count) == 1:
        return original(norm, x)
    if x.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {x.dim()}D input)")
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    x_wide = x.to(torch.promote_types(x.dtype, torch.float32))
    own_variance, own_mean = torch.var_mean(x_wide, axes, correction=0)
    means, variances = exchange("all_gather", torch.stack([own_mean, own_variance])).unbind(1)
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0)
    if norm.track_running_stats:
        _track(norm, mean, variance, count * x.numel() // x.size(1))
    scale = torch.rsqrt(variance + norm.eps)
    y = (x_wide - mean.view(shape)) * (scale if norm.weight is None else scale * norm.weight).view(shape)
    return (y if norm.bias is None else y + norm.bias.view(shape)).to(x.dtype)


def _track(norm: Any, mean: Tensor, variance: Tensor, samples: int) -> None:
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

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _own_call(
    perform: Callable[..., None], call: Call, original: Callable[..., Any], group: Any, *args: Any
) -> Any:
    try:
        with torch.no_grad():
            perform(_Exchange(call, group, True), *args)
    except InEager:
        return original(group, *args)
    return _Done()


def _unknown_call(name: str, call: Call, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        _refuse(
            call,
            f"a plan cannot make torch.distributed's call '{name}'. "
            "Make it outside the step, or use all_reduce, all_gather, reduce_scatter, broadcast or scatter",
        )
    except InEager:
        return original(*args, **kwargs)


def _combiner(exchange: _Exchange, options: Any, *allowed: str) -> Any:
    names = {"sum": "SUM", "mean": "AVG", "max": "MAX", "min": "MIN"}
    for combiner in allowed:
        if options.reduceOp == getattr(dist.ReduceOp, names[combiner]):
            return combiner
    choices = ", ".join(names[each] for each in allowed)
    return _refuse(exchange.call, f"a plan cannot reduce with this op. Use one of {choices}")


def _all_reduce(exchange: _Exchange, tensors: Sequence[Tensor], options: Any) -> None:
    for tensor in tensors:
        tensor.copy_(
            exchange("all_reduce", tensor, combiner=_combiner(exchange, options, "sum", "mean", "max", "min"))
        )


def _broadcast(exchange: _Exchange, tensors: Sequence[Tensor], options: Any) -> None:
    tensors[0].copy_(exchange("from_replica", tensors[0], root=options.rootRank))


def _all_gather(
    exchange: _Exchange, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], _: Any
) -> None:
    if any(each.shape != inputs[0].shape for each in outputs[0]):
        _refuse(exchange.call, "this gathers tensors of different shapes. Pad them to one shape")
    for output, row in zip(outputs[0], exchange("all_gather", inputs[0]), strict=True):
        output.copy_(row)


def _all_gather_into_tensor(exchange: _Exchange, output: Tensor, tensor: Tensor, _: Any) -> None:
    output.copy_(exchange("all_gather", tensor).reshape(output.shape))


def _reduce_scatter(
    exchange: _Exchange, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any
) -> None:
    _reduce_scatter_tensor(exchange, outputs[0], torch.stack(list(inputs[0])), options)


def _reduce_scatter_tensor(exchange: _Exchange, output: Tensor, tensor: Tensor, options: Any) -> None:
    rows = tensor.reshape(-1, *output.shape)
    total = exchange("reduce_scatter", rows)
    output.copy_(total if _combiner(exchange, options, "sum", "mean") == "sum" else total / len(rows))


def _scatter(
    exchange: _Exchange, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any
) -> None:
    """The other ranks add zeros to the source's rows."""
    output = outputs[0]
    rows = torch.stack(list(inputs[0])) if inputs else output.new_zeros(exchange.count, *output.shape)
    output.copy_(exchange("reduce_scatter", rows))
