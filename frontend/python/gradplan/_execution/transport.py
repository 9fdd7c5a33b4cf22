"""A plan's collectives on a process group of torch.distributed: `gp_replicas` of runtime/c/gradplan.h."""

import atexit
import ctypes
import json
import signal
import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._caller import find_caller
from .._capture.base import internals
from .._errors import Error
from .._native import Communicator

_ALL_REDUCE, _BROADCAST, _ALL_GATHER, _REDUCE_SCATTER = range(4)
_COMBINERS = ("SUM", "MAX", "MIN")
_LARGE_BYTES = 64 << 10  # of a part
_DTYPES = {
    b"f32": torch.float32,
    b"f64": torch.float64,
    b"i64": torch.int64,
    b"i32": torch.int32,
    b"u8": torch.uint8,
}


class _Exchange(ctypes.Structure):
    _fields_ = (
        ("collective", c_int),
        ("combiner", c_int),
        ("dtype", c_char_p),
        ("count", c_size_t),
        ("root", c_size_t),
        ("source", c_void_p),
        ("target", c_void_p),
    )


_Start = CFUNCTYPE(c_int, c_void_p, POINTER(_Exchange))
_Finish = CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_int))


class _Table(ctypes.Structure):
    _fields_ = (
        ("context", c_void_p),
        ("rank", c_size_t),
        ("count", c_size_t),
        ("start", _Start),
        ("finish", _Finish),
    )


def _tensor_at(address: int, count: int, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)


def _let_group_threads_finish() -> None:
    """A thread of gloo frees a collective's tensors after `wait` has returned, for which it takes the GIL.

    If Python has begun to exit by then, the process aborts. PyTorch gives no way to wait for that thread, and
    holding on to the tensors does not help: the thread still takes the GIL when it drops its reference.
    """
    for _ in range(20):  # in pieces, as the whole process may be paused during one
        time.sleep(0.01)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect at its end."""
    handler, interrupts = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *args: interrupts.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupts:
            handler(*interrupts[0])


class _OwnTraffic(threading.local):
    """Within it, the calls of torch.distributed are ours, and no part of a step."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


own_traffic = _OwnTraffic()


class Transport:
    """Carries a plan's exchanges, and the few that Python makes around them, over a process group."""

    def __init__(self, group: Any) -> None:
        atexit.unregister(_let_group_threads_finish)
        atexit.register(_let_group_threads_finish)
        self.group = group
        self.gpu = torch.device("cuda")  # the step's, which need not be PyTorch's current one
        self._device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._table = _Table(None, self.rank, self.size, _Start(self._start), _Finish(self._finish))
        self.communicator = Communicator(self._table)
        self.first_runner: Any = None  # on GPUs it holds NCCL's communicator, which no rank may drop alone
        self._rounds: Iterator[list[Any]] = iter(())
        self._works: list[Any] = []
        self._failure: BaseException | None = None

    def carrier(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy on a device that the group serves: one for NCCL alone takes no CPU tensor."""
        if tensor.device.type in self._device_types:
            return tensor
        return tensor.to(self.gpu if tensor.is_cpu else "cpu")

    def all_gather(self, own: Tensor) -> Tensor:
        """A row for each rank."""
        carrier = self.carrier(own)
        rows = carrier.new_empty(self.size, *own.shape)
        with self._in_contact():
            dist.all_gather(list(rows), carrier, self.group)
        return rows.to(own.device)

    def gather_numbers(self, own: Sequence[int]) -> list[list[int]]:
        with internals.no_torch_function(), internals.no_operator_modes():
            rows: list[list[int]] = self.all_gather(
                torch.frombuffer(array("q", own), dtype=torch.int64)
            ).tolist()
        return rows

    def gather_json(self, own: Any) -> list[Any]:
        text = json.dumps(own).encode()
        words = -(-max(size for (size,) in self.gather_numbers([len(text)])) // 8)
        rows = self.gather_numbers(array("q", text.ljust(8 * words)))
        return [json.loads(array("q", row).tobytes()) for row in rows]

    def broadcast(self, tensor: Tensor) -> None:
        """In place, from rank 0, and unseen by autograd."""
        carrier = self.carrier(tensor.data).contiguous()
        with self._in_contact():
            dist.broadcast(carrier.view(-1).view(torch.uint8), group_src=0, group=self.group)
        tensor.data.copy_(carrier)

    def send_to_first(self, tensor: Tensor, sender: int) -> None:
        """Rank 0 receives it in place. The other ranks but the sender take no part."""
        carrier = self.carrier(tensor)
        with self._in_contact():
            if self.rank == sender:
                dist.send(carrier.view(torch.uint8), group=self.group, group_dst=0)
            else:
                dist.recv(carrier.view(torch.uint8), group=self.group, group_src=sender)
                tensor.copy_(carrier)

    def average(self, tensor: Tensor) -> None:
        """In place."""
        share = tensor.detach().div_(self.size)
        carrier = share if share.is_sparse else self.carrier(share).contiguous()
        with self._in_contact():
            dist.all_reduce(carrier, group=self.group)
        tensor.copy_(carrier) if tensor.is_sparse else tensor.data.copy_(carrier)

    @contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            with own_traffic:
                yield
        except RuntimeError as error:
            raise Error(
                f"{find_caller()}: rank {self.rank} lost contact with the other ranks: {error}"
            ) from error

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around a call of the plan. Ctrl-C waits for its end, or it would strike in a callback."""
        with interrupts_deferred(), own_traffic:
            try:
                yield
            except Error as error:
                failure, self._failure = self._failure, None
                if failure is None:
                    raise
                raise Error(
                    f"{find_caller()}: {error}, and the step may be half done: {failure}"
                ) from failure

    def _start(self, _: int, pointer: Any) -> int:
        try:
            self._rounds = self._carry(pointer.contents)
            self._works = next(self._rounds)
        except BaseException as error:  # none can cross the runtime
            self._failure = error
            return 1
        return 0

    def _carry(self, exchange: _Exchange) -> Iterator[list[Any]]:
        """Yields the work that it has started, and goes on when that has ended."""
        kind, dtype, group = exchange.collective, _DTYPES[exchange.dtype], self.group
        op = getattr(dist.ReduceOp, _COMBINERS[exchange.combiner])
        target = _tensor_at(
            exchange.target, exchange.count * (self.size if kind == _ALL_GATHER else 1), dtype
        )
        carrier = self.carrier(target)
        if kind == _ALL_REDUCE:
            yield [dist.all_reduce(carrier, op, group, async_op=True)]
        elif kind == _BROADCAST:
            yield [dist.broadcast(carrier, group_src=exchange.root, group=group, async_op=True)]
        elif kind == _ALL_GATHER:
            yield self._gather(self.carrier(_tensor_at(exchange.source, exchange.count, dtype)), carrier)
        else:
            source = self.carrier(_tensor_at(exchange.source, exchange.count * self.size, dtype))
            yield from self._scatter_sums(list(source.chunk(self.size)), carrier)
        if carrier is not target:
            target.copy_(carrier)

    # gloo's own forms of these two copy the whole tensor, which no budget counts. Its scatter sends all.

    def _gather(self, own: Tensor, target: Tensor) -> list[Any]:
        rows = list(target.chunk(self.size))
        if not target.is_cpu or own.nbytes < _LARGE_BYTES:
            return [dist.all_gather(rows, own, self.group, async_op=True)]
        ctypes.memmove(rows[self.rank].data_ptr(), own.data_ptr(), own.nbytes)
        return [
            dist.broadcast(row, group_src=rank, group=self.group, async_op=True)
            for rank, row in enumerate(rows)
        ]

    def _scatter_sums(self, rows: list[Tensor], target: Tensor) -> Iterator[list[Any]]:
        if not target.is_cpu or target.nbytes < _LARGE_BYTES:
            yield [dist.reduce_scatter(target, rows, group=self.group, async_op=True)]
            return

        def only(rank: int) -> list[int]:
            return [len(target) * (each == rank % self.size) for each in range(self.size)]

        room = target
        for distance in range(1, self.size):
            room = torch.empty_like(target) if distance == 2 else room
            sent, splits = (
                rows[(self.rank + distance) % self.size],
                (only(self.rank - distance), only(self.rank + distance)),
            )
            yield [dist.all_to_all_single(room, sent, *splits, group=self.group, async_op=True)]
            target.add_(rows[self.rank] if distance == 1 else room)

    def _finish(self, _: int, may_block: int, is_done: Any) -> int:
        try:
            while self._works and (may_block or all(each.is_completed() for each in self._works)):
                for each in self._works:
                    each.wait()
                self._works = next(self._rounds, [])
            is_done[0] = not self._works
        except BaseException as error:
            self._failure = error
            return 1
        return 0
