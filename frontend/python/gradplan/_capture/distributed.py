"""Records DistributedDataParallel, SyncBatchNorm and the calls of torch.distributed.

Every function of torch.distributed ends in a method of its process group, so those are what is patched.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import internals
from .graph import Value
from .locations import refuse
from .patching import Patches
from .recorder import Recorder

# A method with one of these in its name exchanges data. Releases add and rename them, so they are not listed.
_EXCHANGES = re.compile("gather|scatter|reduce|broadcast|all_?to_?all|barrier|send|recv")


def patch(patches: Patches, recorder: Recorder) -> None:
    if not dist.is_available():
        return
    patches.function(DistributedDataParallel, "forward", partial(_wrapper_forward, recorder))
    patches.function(nn.SyncBatchNorm, "forward", partial(_sync_batch_norm, recorder))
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
            patches.function(dist.ProcessGroup, name, partial(_own_call, recorder, calls[name]))
        elif _EXCHANGES.search(name) and not name.startswith("__"):
            patches.function(dist.ProcessGroup, name, partial(_refuse_call, name))


def _wrapper_forward(
    recorder: Recorder, _: Any, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any
) -> Any:
    if internals.has_communication_hooks(wrapper):
        refuse(
            "replicas",
            "a communication hook of DistributedDataParallel cannot run inside a plan",
            "Remove it",
        )
    replication, module = recorder.replication, wrapper.module
    replication.join(vars(wrapper)["process_group"])
    if torch.is_grad_enabled():
        syncs, ignored = wrapper.require_backward_grad_sync, vars(wrapper)["parameters_to_ignore"]
        for named, is_shared in (
            (list(module.named_parameters()), syncs),
            (list(module.named_buffers()), syncs and wrapper.broadcast_buffers),
        ):
            replication.add_wrapped([each for name, each in named if name not in ignored], is_shared)
            replication.add_wrapped([each for name, each in named if name in ignored], False)
    return module(*args, **kwargs)


class _Exchange:
    def __init__(self, recorder: Recorder, record: Callable[..., Value]) -> None:
        self._recorder, self._record = recorder, record
        self.count = recorder.replication.count

    def __call__(self, op: str, tensor: Tensor, **args: Any) -> Tensor:
        """A new tensor, which has a gradient if `tensor` does."""
        recorder = self._recorder
        with recorder.suspended():
            record = recorder.record_of(tensor)
            shadow = (
                record.shadow.expand(self.count, *record.shadow.shape)
                if op == "all_gather"
                else record.shadow
            )
            shadow = shadow.sum(0, dtype=shadow.dtype) if op == "reduce_scatter" else shadow
            shadow = shadow.clone(memory_format=torch.contiguous_format)
            memory = recorder.memory
            value = memory.read_tracked(record) if shadow.requires_grad else memory.read_untracked(record)
            return recorder.new_tensor(self._record(op, value, tuple(shadow.shape), **args), shadow)


def _sync_batch_norm(
    recorder: Recorder, original: Callable[..., Tensor], norm: nn.SyncBatchNorm, x: Tensor
) -> Tensor:
    """One gather of each rank's moments. Its derivatives follow, to any order."""
    if not norm.training or (count := recorder.replication.join(norm.process_group)) == 1:
        return original(norm, x)
    if x.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {x.dim()}D input)")
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    x_wide = x.to(torch.promote_types(x.dtype, torch.float32))
    own_variance, own_mean = torch.var_mean(x_wide, axes, correction=0)
    exchange = _Exchange(recorder, recorder.replication.exchange)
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


def _own_call(recorder: Recorder, call: Callable[..., None], _: Any, group: Any, *args: Any) -> _Done:
    recorder.replication.join(group)
    recorder.replication.has_own_calls = True
    with torch.no_grad():
        call(_Exchange(recorder, recorder.replication.exchange_in_turn), *args)
    return _Done()


def _refuse_call(name: str, *_: Any, **__: Any) -> NoReturn:
    refuse(
        "replicas",
        f"a plan cannot make torch.distributed's call '{name}'",
        "Make it outside the step, or use all_reduce, all_gather, reduce_scatter, broadcast or scatter",
    )


def _combiner(options: Any, *allowed: str) -> str:
    names = {"sum": "SUM", "mean": "AVG", "max": "MAX", "min": "MIN"}
    for combiner in allowed:
        if options.reduceOp == getattr(dist.ReduceOp, names[combiner]):
            return combiner
    return refuse(
        "replicas",
        "a plan cannot reduce with this op",
        f"Use one of {', '.join(names[each] for each in allowed)}",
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
        refuse("replicas", "this gathers tensors of different shapes", "Pad them to one shape")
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
    output.copy_(total if _combiner(options, "sum", "mean") == "sum" else total / len(rows))


def _scatter(
    exchange: _Exchange, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any
) -> None:
    """The other ranks add zeros to the source's rows."""
    output = outputs[0]
    rows = torch.stack(list(inputs[0])) if inputs else output.new_zeros(exchange.count, *output.shape)
    output.copy_(exchange("reduce_scatter", rows))
