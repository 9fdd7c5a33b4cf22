"""Watches the eager call for the tensors that it writes, and for the precision in which it computes."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from .._caller import find_caller
from .._capture.base.internals import ThreadMode, no_operator_modes
from .._capture.base.operators import operator_for
from .._capture.base.trees import items_of
from .start import Start, is_dense

_STATISTICS = ("running_mean", "running_var")  # a batch norm's schema does not say that it writes them


def _dense_in(value: Any) -> list[Tensor]:
    return [each for each in items_of(Tensor, value) if is_dense(each)]


class Watch(ThreadMode):
    def __init__(self, start: Start) -> None:
        self._start = start
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()
        storages = (
            (each.untyped_storage(), each.nbytes) for each in start.tensors() if 0 not in each.stride()
        )
        self._saved = {storage for storage, size in storages if size == storage.nbytes()}
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        operator, given = operator_for(func), _dense_in([*args, *kwargs.values()])
        arguments = operator.bind(args, kwargs)
        for tensor in _dense_in([arguments.get(name) for name in (*operator.written, *_STATISTICS)]):
            self._note(tensor, is_written=True)
        for tensor in given:
            if tensor.requires_grad and tensor.is_leaf:
                self._note(tensor, is_written=False)
        result = func(*args, **kwargs)
        old = [] if operator.family == "lift_fresh" else [each.untyped_storage() for each in given]
        for tensor in _dense_in(result):
            if (storage := tensor.untyped_storage()) not in old:
                self._made.add(storage)
                if tensor.dim():  # counters are often float32 in any model
                    self.dtypes.add(tensor.dtype.to_real())
        return result

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with no_operator_modes():
            self._start.add_optimizer(optimizer)

    def _note(self, tensor: Tensor, is_written: bool) -> None:
        storage = tensor.untyped_storage()
        if storage in self._made or storage in self._saved:
            return
        tensor = tensor if tensor._base is None else tensor._base
        if not self._start.knows(tensor):
            self._start.unnamed[id(tensor)] = f"a tensor at {find_caller()}", tensor
        self._start.save(tensor, is_written)
