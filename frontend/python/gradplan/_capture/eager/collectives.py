"""What a log exchanges with the other ranks, done by torch.distributed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..base import internals

_COMBINERS = {"sum": "SUM", "mean": "SUM", "max": "MAX", "min": "MIN"}


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, collectives: "Collectives", group: Any, tensor: Tensor) -> Tensor:
        ctx.way = collectives, group
        rows = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
        with collectives.together(group, "all_gather", tensor):
            dist.all_gather(list(rows), tensor.contiguous(), group)
        return rows

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, None, internals.apply_natively(_ReduceScatter, *ctx.way, cotangent)


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, collectives: "Collectives", group: Any, rows: Tensor) -> Tensor:
        ctx.way = collectives, group
        total = rows.new_empty(rows.shape[1:])
        with collectives.together(group, "reduce_scatter", rows):
            dist.reduce_scatter(total, list(rows.contiguous()), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, None, internals.apply_natively(_AllGather, *ctx.way, cotangent)


class Collectives:
    """It serves a part of a log that runs again after its call. A call that catches up adds the rest."""

    @contextmanager
    def together(self, group: Any, what: str, *tensors: Tensor) -> Iterator[None]:
        """Around each collective. Every rank must give the same `what`, and tensors of the same types."""
        yield

    def enter_wrapper(self, wrapper: Any, syncs: bool) -> None:
        """Before the forward pass of a DistributedDataParallel."""

    def backward(self, outputs: Sequence[Any], run: Callable[[], Any]) -> Any:
        return run()

    def exchange(self, group: Any, op: str, tensor: Tensor, combiner: str = "sum", root: int = 0) -> Tensor:
        """A new tensor. Those of `all_gather` and `reduce_scatter` have derivatives."""
        if op in ("all_gather", "reduce_scatter"):
            function = _AllGather if op == "all_gather" else _ReduceScatter
            return internals.apply_natively(function, self, group, tensor)  # type: ignore[no-any-return]
        result = tensor.detach().clone(memory_format=torch.contiguous_format)
        with self.together(group, f"{op} {combiner} {root}", tensor):
            if op == "from_replica":
                dist.broadcast(result, group=group, group_src=root)
            else:
                dist.all_reduce(result, getattr(dist.ReduceOp, _COMBINERS[combiner]), group)
        return result.div_(dist.get_world_size(group)) if combiner == "mean" else result
