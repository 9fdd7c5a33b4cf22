"""Runs a call's log in PyTorch, so that its Python can go on in eager."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._capture.base import internals
from .._capture.base.modes import Modes
from .._capture.eager import interpreter
from .._capture.eager.interpreter import Interpreter, run_hooks
from .._capture.eager.steps import nest
from .._capture.log import proxies
from .._capture.log.entries import UNANSWERED, Layout, fill
from .._capture.log.proxies import Proxy
from .._capture.log.worker import Worker
from .escapes import Census
from .matcher import InEager, Matcher
from .paths import NEW_PATH, Paths
from .rehearsal import Rehearsal
from .replicating import Replicating
from .tree import Cause
from .voting import Voting

_LOGGER = logging.getLogger("gradplan")


def _current_stream() -> AbstractContextManager[Any]:
    return torch.cuda.stream(torch.cuda.current_stream()) if torch.cuda.is_initialized() else nullcontext()  # type: ignore[no-untyped-call]


class CatchingUp(Matcher):
    def __init__(
        self, paths: Paths, args: Sequence[Any], kwargs: Mapping[str, Any], rehearsal: Rehearsal | None
    ) -> None:
        super().__init__(paths, args, kwargs, rehearsal)
        self.is_passive = False  # whether torch calls go straight to PyTorch
        self.callbacks: dict[Hashable, Callable[[Any], Any]] = {}  # of custom functions, and proxies' hooks
        self.born: list[tuple[Optimizer, Tensor]] = []  # whose optimizer state the call has made
        self.cause: Cause | None = None
        self.votes = Voting(self)
        self.replicas = Replicating(self, self.votes)
        self._worker: Worker | None = None  # while a backward pass waits for a callback's end
        self._values: dict[int, Tensor] = {}  # by a proxy's id, while proxies still stand for real tensors

    def callback_for(self, key: Any) -> Callable[[Any], Any] | None:
        kind, position = key
        if kind in ("leaf", "accumulated") and key not in self.callbacks:
            tensor = self.tensors[position]
            hooks = internals.hooks_of(tensor, kind == "accumulated") or {}
            return partial(run_hooks, hooks) if kind == "leaf" else lambda _: run_hooks(hooks, tensor)
        return self.callbacks.get(key)

    @abstractmethod
    def claim_thread(self) -> None:
        """Makes the collectives of the code that this thread goes on to run the call's."""

    def escaped(self) -> list[int]:
        node = self.node
        census: Census = node.census or Census(node)
        node.census = None if node.is_loose else census  # the cycle would keep its nodes past the call
        return census.escaped(self.tensors, self.held)

    def leave_from_now_on(self, cause: Cause) -> None:
        """For what only a call that is being recorded can notice."""
        if self.paths.may_run_eagerly and not self.is_eager:
            self.node.leaves = cause
            self.node.give_up_proxies(self.held)
        self.leave_quietly(cause)

    def on_misled(self, cause: Cause) -> None:
        if not self.is_passive:
            with internals.function_modes_aside():
                self.leave_from_now_on(cause)

    def leave(self, cause: Cause) -> NoReturn:
        with self.lock:
            if self.is_eager:
                if not self._holds_proxies_natively():
                    self.adopt_values()
                raise InEager
            if self.failure is None and not self.paths.may_run_eagerly:
                self.failure = cause.error(
                    () if self.paths.is_strict else self.paths.options.forbidding_eager
                )
            if self.failure is not None:
                raise self.failure
            self.close_tracer()
            self.stop_watch()
            self._note(cause)
            self.is_eager = self.is_passive = True
            self._catch_up()
        raise InEager

    def _note(self, cause: Cause) -> None:
        self.cause, paths = cause, self.paths
        if cause.reason == "too_many_plans":
            paths.warn(f"{cause.where}: {cause.why}")
        elif cause.why != NEW_PATH and paths.tally.eager_calls[cause] == 1 and not paths.has_logged:
            paths.has_logged = True
            _LOGGER.warning("gradplan finishes this step in eager. %s: %s", cause.where, cause.advice)

    def _catch_up(self) -> None:
        if not (path := self.node.path()):
            return
        for node in path:
            if node.reading is not None and node.plan is None and not node.is_replicated:
                node.detour = self.cause
        live = self.escaped()
        outside = {position: self.tensors[position] for node in path for position, _ in node.admitted}
        eager, steps = Interpreter(self, dict(outside), self.callbacks.get), nest(path)
        eager.collectives = self.replicas
        eager.adopters = {position: self.tensors[position] for position in live}

        def run(stream: AbstractContextManager[Any]) -> Any:
            if self._worker is not None:
                self.claim_thread()
            # A callback that waited on a GPU's autograd thread would block the passes that Python starts.
            with internals.plain_pytorch(), stream, torch.autograd.set_multithreading_enabled(False):
                later = self.shared.put_back()
                for position, traits in (pair for node in path for pair in node.admitted):
                    if traits.requires_grad != outside[position].requires_grad:
                        outside[position].requires_grad_(traits.requires_grad)
                try:
                    return eager.run(steps, set(live))
                finally:
                    for tensor, contents in later:
                        tensor.data.copy_(contents)

        try:
            if steps[-1].result is UNANSWERED:
                self._worker = Worker(partial(run, _current_stream()))
                eager.wait = partial(_wait, self._worker)
                self._worker.send()
            else:
                run(nullcontext())
        except BaseException as error:
            self.failure, self._worker = error, None
            raise
        finally:
            self.unbear(each for each in self.born if each[0] in eager.skipped)
            self.born.clear()
            self._take_values(list(eager.adopters), eager.values, outside.values())
            if self.is_passive and self.failure is None:
                self.shared.join([self.tensors[each] for each in (*live, *outside)])

    def _take_values(self, live: list[int], values: dict[int, Tensor], outside: Iterable[Tensor]) -> None:
        taken = set(map(id, outside))
        with internals.plain_pytorch(), torch.enable_grad():
            for position in live:
                if (value := values.pop(position, None)) is None:
                    proxies.lose(self.tensors[position], self.failure or RuntimeError(internals.NO_DATA))
                    continue
                self._values[id(self.tensors[position])] = (
                    value.view_as(value) if id(value) in taken else value
                )
                taken.add(id(value))
        if self._holds_proxies_natively() and self.failure is None:
            self.is_passive = False
        else:
            self.adopt_values()

    def _holds_proxies_natively(self) -> bool:
        """Then they cannot become real, until PyTorch's C++ is back among the torch functions."""
        return self.is_beneath or internals.in_transform()

    @property
    def has_proxies_in_eager(self) -> bool:
        return bool(self._values)

    def adopt_values(self) -> None:
        self.is_passive = True
        for proxy in self.tensors if self._values else ():
            if (value := self._values.pop(id(proxy), None)) is not None:
                proxies.adopt(proxy, value)

    def in_eager(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.is_passive or not self.is_beneath:
            self.adopt_values()
            raise InEager
        given: dict[int, Tensor] = {}

        def value_of(tensor: Tensor) -> Tensor:
            value = self._values[id(tensor)] if type(tensor) is Proxy else tensor
            given[id(value)] = tensor
            return value

        def proxy_for(value: Tensor) -> Tensor:
            if value.is_nested or value.layout is not torch.strided or value.is_quantized:
                return value  # no proxy can stand for it
            if id(value) not in given:
                offset = int(value.storage_offset())
                proxy = proxies.new_proxy(
                    Layout(value.dtype, value.shape, value.stride(), value.device, False, offset)
                )
                self.tensors.append(proxy)
                self._values[id(proxy)], given[id(value)] = value, proxy
            return given[id(value)]

        modes = Modes.now()
        with internals.plain_pytorch():
            modes.apply()
            result = interpreter.call(function, *fill((args, kwargs or {}), value_of, Tensor))
            return fill(result, proxy_for, Tensor)

    def resume_pass(self, returned: Any, error: BaseException | None) -> Any:
        """Ends the callback within which the call has left, and gives the result of its backward pass."""
        if self._worker is None:
            raise error or self.failure or InEager
        return self._worker.send((returned, error))

    @staticmethod
    def unbear(born: Iterable[tuple[Optimizer, Tensor]]) -> None:
        """A step that has not happened leaves no state."""
        for optimizer, parameter in born:
            optimizer.state.pop(parameter, None)

    def close(self) -> None:
        self.close_tracer()
        if self._worker is not None:
            self._worker.close()
        self.replicas.close()
        self.votes.close()


def _wait(worker: Worker, result: Any) -> Any:
    returned, error = worker.reply(result)
    if error is not None:
        raise error
    return returned
