"""The two modes through which a call sees what its Python does."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._capture.base import internals
from .._capture.base.internals import aten, in_transform, operator_mode_count
from .._capture.log.entries import fill, parts_of
from .._capture.log.proxies import Proxy, successor_of
from .._native import matching
from . import autograd as autograd
from . import data as data
from . import factorizing as factorizing
from . import functions as functions
from . import lacking
from . import packing as packing
from . import reading as reading
from .call import Call, thread
from .handlers import HANDLERS, inside, query
from .keys import Beneath, Diversion
from .matcher import InEager, Lacking
from .paths import active
from .tree import Cause

_BENEATH = (aten.lift_fresh, aten._local_scalar_dense, aten.item, aten.equal, aten.is_nonzero)
OPERATOR_MODE = "a TorchDispatchMode cannot see the operators of a plan"
_PATIENCE_SECONDS = 0.02
_AS_USUAL = object()

matching().bound.update(
    handlers=HANDLERS,
    query=query,
    as_usual=_AS_USUAL,
    operator_mode_count=operator_mode_count,
    in_transform=in_transform,
)


class Interception(TorchFunctionMode):
    """Nearly all comes as a torch function. The rest, as under torch.func, is caught as operators."""

    def __init__(self, call: Call) -> None:
        self._call, call.mode = call, self
        self._listener: Any = internals.Listener(self._on_operator)
        self._is_listening, call.operator_modes = False, operator_mode_count() + 1
        self._was_inference = torch.is_inference_mode_enabled()

    __torch_function__ = matching().torch_function

    def _handle_unusual(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._call
        if call.replacements and (equivalent := self._replacement(func)):
            with inside(call):
                return equivalent(*args, **kwargs)
        if operator_mode_count() > call.operator_modes:
            call.leave(Cause.here("usage", OPERATOR_MODE))
        if in_transform() and func is not internals.COND:
            raise Beneath
        return _AS_USUAL

    def _divert(
        self, kind: type[Diversion], cause: Cause, func: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if kind is Lacking:
            try:
                return lacking.run(self._call, func, args, kwargs, cause)
            except (Beneath, InEager) as diversion:
                kind = type(diversion)
        if kind is Beneath:
            # On a GPU, a transform's backward pass would run in a thread that is not the call's.
            with torch.autograd.set_multithreading_enabled(False):
                return func(*args, **kwargs)
        return self._run_in_eager(func, args, kwargs)

    def _run_in_eager(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_listening:
            self.stop_listening()
        return func(*args, **kwargs)

    def stop_listening(self) -> None:
        """Once the call is in eager, as soon as that is possible."""
        if self._is_listening and torch.is_inference_mode_enabled() == self._was_inference:
            self._is_listening = not internals.pop_operator_mode(self._listener)

    def _replacement(self, function: Any) -> Any:
        known = self._call.replacements
        return known.get(function) or known.get(getattr(function, "overloadpacket", None))

    def _on_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._call
        if call.is_passive or func.namespace == "profiler":
            return func(*args, **kwargs)
        was_beneath, call.is_beneath = call.is_beneath, True
        try:
            with internals.function_modes_aside():
                if call.is_eager:
                    return args[0] if func is aten.lift_fresh.default else call.emit(func, args, kwargs)
                return self._log(func, args, kwargs)
        except Beneath:
            call.leave_quietly(Cause.here("operator", f"a plan cannot take the arguments of {func}"))
        except InEager:
            pass
        finally:
            call.is_beneath = was_beneath
        return func(*args, **kwargs) if call.is_passive else self._on_operator(func, args, kwargs)

    def _log(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket not in _BENEATH or func not in HANDLERS:
            return self._call.emit(func, args, kwargs)
        is_truth = func is aten._local_scalar_dense.default and args[0].dtype == torch.bool
        return (reading.truth if is_truth else HANDLERS[func])(self._call, func, args, kwargs)

    def start(self) -> None:
        """The step's calls pass through the modes that are there already, before they come to us."""
        above = _pop_modes_until(internals.sets_default_device)
        for mode in (self, *above):
            internals.push_function_mode(mode)
        internals.push_operator_mode(self._listener)
        self._is_listening, thread.call = True, self._call
        active.add(self._call)

    def stop(self) -> None:
        thread.call = None
        if self._is_listening:
            self._is_listening = not internals.pop_operator_mode(self._listener)
        above = _pop_modes_until(lambda mode: mode is self)
        internals.pop_function_mode()
        for mode in above:
            internals.push_function_mode(mode)

    def close(self) -> None:
        active.discard(self._call)
        self._call.mode = self._listener = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For code that is no part of the step, such as a data loader's."""
        call, was_listening = self._call, self._is_listening and internals.pop_operator_mode(self._listener)
        call.is_passive, thread.call = True, None
        try:
            with internals.function_modes_aside():
                yield
        finally:
            call.is_passive, thread.call = call.is_eager and not call.has_proxies_in_eager, call
            if was_listening:
                internals.push_operator_mode(self._listener)


def _pop_modes_until(is_kept: Any) -> list[Any]:
    """Gives them in the order in which to push them again."""
    modes: list[Any] = []
    while internals.function_mode_count():
        if is_kept(mode := internals.pop_function_mode()):
            internals.push_function_mode(mode)
            break
        modes.insert(0, mode)
    return modes


def _on_stray_use(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The proxy's call may be about to end. If it is waiting for this thread instead, it goes on in eager."""
    args, kwargs = fill((args, kwargs), successor_of, Proxy)
    strays = parts_of((args, kwargs), Proxy)
    if (
        torch.is_grad_enabled()
        and any(each.requires_grad for each in strays)
        and func not in _WITHOUT_GRADIENT
    ):
        raise RuntimeError(
            "only the thread that runs a compiled step can compute with its differentiable tensors"
        )
    for call in list(active):
        if any(id(each) in call.refs for each in strays):
            node = None
            while call in active and thread.call is not call and node is not call.node:
                node = call.node
                time.sleep(_PATIENCE_SECONDS)
            with call.lock, internals.function_modes_aside():
                if call in active and not call.has_ended:
                    why = "another thread uses a tensor that the step has yet to compute. Return it"
                    call.leave_from_now_on(Cause.here("side_effect", why))
    if any(type(each) is Proxy for each in strays):
        raise RuntimeError(internals.NO_DATA)
    return func(*args, **kwargs)


_WITHOUT_GRADIENT = (aten.detach.default, aten._local_scalar_dense.default)
Proxy.on_stray_use = staticmethod(_on_stray_use)
