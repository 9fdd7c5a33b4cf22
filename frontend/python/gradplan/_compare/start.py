"""The state from which each call of a comparison starts."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._caller import find_caller
from .._capture.base.patching import Patches
from .._capture.base.reachable import Reachable
from .._dry_run.snapshot import Snapshot
from .._errors import Error
from .._jit import Jitted
from .._program import Program
from .._step import Step
from .iterators import Replay, is_opaque_iterator

_MOST_DATA_BYTES = 64 << 20  # a larger tensor that is no parameter is copied only if eager writes to it


def host_copy(tensor: Tensor) -> Tensor:
    """On the host, since a model may nearly fill its GPU."""
    plain = tensor.detach()
    return (plain if plain.layout is torch.strided else plain.to_dense()).to("cpu", copy=True)


def is_dense(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout is torch.strided and not is_special


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


class _Saved:
    """One tensor: its memory, that memory's contents, and its gradient."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._data, self._requires_grad = tensor, tensor.data, tensor.requires_grad
        self._gradient = tensor.grad if tensor.is_leaf else None
        self.contents: Tensor | None = None

    def copy_contents(self) -> None:
        if self.contents is None:
            self.contents = host_copy(self._data)

    def restore(self) -> None:
        if self.contents is not None:
            with torch.inference_mode(self._data.is_inference()):
                kept = tuple(map(slice, _without_repeats(self._data).shape))
                if not torch.equal(self._data.cpu(), self.contents):  # its memory may be read-only
                    self._data[kept].copy_(self.contents[kept])
        if self.tensor.is_leaf and not self.tensor.is_inference():
            if not self.tensor.is_set_to(self._data) or self.tensor.dtype != self._data.dtype:
                self.tensor.data = self._data.data
            self.tensor.requires_grad_(self._requires_grad).grad = self._gradient


def _generator_states(generators: Iterable[torch.Generator]) -> list[Callable[[], object]]:
    """What puts each back."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    return [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        *(
            partial(each.set_state, each.get_state())
            for each in (torch.default_generator, *gpus, *generators)
        ),
    ]


class Start:
    """Within `with`, the step's iterators repeat their items. On leaving, all else is as it was."""

    def __init__(
        self,
        program: Program,
        modules: Mapping[str, nn.Module],
        others: list[tuple[str, Any]],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._program, self._modules, self._others = program, modules, others
        self.args, self.kwargs = list(args), dict(kwargs)
        self._saved: dict[int, _Saved] = {}
        self._snapshots: list[Snapshot] = []
        self._seen: set[int] = set()
        self.unnamed: dict[int, tuple[str, Tensor]] = {}  # those that only the eager call has shown
        self._replays: list[Replay] = []
        self._patches = Patches()

    def reach(self) -> Reachable:
        """It also looks into the compiled steps that this one calls."""
        roots, inner = self._others + self._program.roots(self.args, self.kwargs), dict[int, Any]()
        while True:
            reachable = Reachable(self._modules, roots)
            new = [pair for pair in reachable.of_kind((Jitted, Step)) if id(pair[1]) not in inner]
            if not new:
                return reachable
            inner.update((id(step), step) for _, step in new)
            roots += [(name, step._paths.program.function) for name, step in new]
            roots += [(name, each) for name, step in new for each in step._paths.program.modules.values()]

    def __enter__(self) -> "Start":
        reachable = self.reach()
        for name, tensor in reachable.of_kind(Tensor):
            if nn.parameter.is_lazy(tensor):
                raise Error(f"{find_caller()}: {name} is not initialized. Call the step once before compare")
        self._generators = [each for _, each in reachable.of_kind(torch.Generator)]
        self._rewinds = _generator_states(self._generators)
        for _, each in reachable.objects:
            if is_opaque_iterator(each):
                self._replays.append(Replay(each, self._generators_aside))
                self._patches.everywhere(each, self._replays[-1], spare=None)
        self._patches.__enter__()
        self._add(self.reach() if self._replays else reachable)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.restore()
        finally:
            self._patches.__exit__()

    @contextmanager
    def _generators_aside(self) -> Iterator[None]:
        rewinds = _generator_states(self._generators)
        try:
            yield
        finally:
            for rewind in rewinds:
                rewind()

    def _add(self, reachable: Reachable) -> None:
        self._snapshots.append(Snapshot(reachable, {}))
        self._seen.update(id(each) for _, each in reachable.objects)
        for _, tensor in reachable.of_kind(Tensor):
            self.save(tensor, is_written=False)

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """It is about to step, and may lie too deep in a library to have been found."""
        if id(optimizer) not in self._seen:
            self._add(Reachable({}, [("optimizer", optimizer)]))

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._saved

    def save(self, tensor: Tensor, is_written: bool) -> None:
        if not is_dense(tensor):
            return
        if (saved := self._saved.get(id(tensor))) is None:
            saved = self._saved[id(tensor)] = _Saved(tensor)
            if tensor.is_leaf and tensor.grad is not None:
                self.save(tensor.grad, is_written=False)
        if is_written or tensor.requires_grad or tensor.nbytes <= _MOST_DATA_BYTES:
            saved.copy_contents()

    def contents_of(self, tensor: Tensor) -> Tensor | None:
        saved = self._saved.get(id(tensor))
        return None if saved is None else saved.contents

    def is_data(self, tensor: Tensor) -> bool:
        """Whether it is large, and only read."""
        return self.knows(tensor) and self.contents_of(tensor) is None

    def tensors(self) -> list[Tensor]:
        """Those whose contents it puts back."""
        return [each.tensor for each in self._saved.values() if each.contents is not None]

    def restore(self) -> None:
        # Backwards, since memory that several share may have been written between their copies.
        for snapshot in reversed(self._snapshots):
            snapshot.restore()
        for saved in reversed(self._saved.values()):
            saved.restore()
        for rewind in self._rewinds:
            rewind()
        for replay in self._replays:
            replay.position = 0
