"""Compiles a backward pass through the results of an earlier call, as a step of its own.

That step runs the earlier call's entries again, on proxies. Its results are differentiable in turn.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from .._capture.base.functions import Marks
from .._capture.eager.functions import Backward, CustomFunction
from .._capture.eager.history import Rerun, pull_back
from .._capture.eager.interpreter import Interpreter
from .._errors import CaptureError
from .._options import Options
from .._program import Program
from . import running
from .call import thread
from .paths import Paths, active


class _OnProxies(Interpreter):
    @staticmethod
    def attach(backward: Backward, args: Sequence[Any], outputs: Sequence[Any], marks: Marks) -> list[Any]:
        return list(CustomFunction.apply(backward, [outputs, marks], *args))  # type: ignore[no-untyped-call]

    @contextmanager
    def drawing(self, seeds: Iterator[int]) -> Iterator[None]:
        call = thread.call
        assert call is not None
        call.given_seeds = seeds
        try:
            yield
        finally:
            call.given_seeds = None


class CompiledPullBack:
    def __init__(self, options: Options) -> None:
        program = Program(partial(pull_back, interpreter=_OnProxies), {}, [], lambda *_: None)
        self.paths = Paths(program, options, is_strict=False)
        self.paths.may_run_eagerly = False  # eager would not go on with the same draws
        self._is_refused = False

    def __call__(self, rerun: Rerun, *tensors: Sequence[Any]) -> list[Tensor | None]:
        rerun.require_unchanged(tensors[0])
        # A step that has gone on in eager holds its lock, which a GPU's autograd thread could wait for.
        if not self._is_refused and not any(each.is_eager for each in list(active)):
            try:
                return running.run(self.paths, (rerun, *tensors), {})  # type: ignore[no-any-return]
            except CaptureError:
                if not self.paths.options.allows_eager:
                    raise
                self._is_refused = True
        return pull_back(rerun, *tensors)  # type: ignore[arg-type]


Paths.compile_pull_back = CompiledPullBack
