"""Makes the calls of a comparison."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._caller import find_caller
from .._capture.base import trees
from .._capture.base.modes import Tf32
from .._capture.base.seeds import draw_seed
from .._capture.eager.draws import PlanDraws
from .._errors import Error
from .._explain import name_of, paths_of
from .._replay.call import thread
from .._replay.paths import NEW_PATH, Paths
from .outcome import Outcome, gradients, outcome_of, results_in
from .report import ROUNDING, Comparison, Difference, Rounding, difference, distance, widened
from .start import Start, host_copy, is_dense
from .watching import Watch


@dataclass
class _Ending:
    outcome: Outcome
    pulled: tuple[str, ...] = ()  # the results through which a backward pass has then run
    gradients: Outcome | None = None  # after that pass

    def beside(self, other: "_Ending") -> Outcome:
        return self.outcome | (self.gradients or {}) if self.pulled == other.pulled else self.outcome


@contextmanager
def _in_eager() -> Iterator[None]:
    """With a plan's draws, and with nothing compiled, not even the steps and modules within."""
    thread.is_plain = True
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_multithreading_enabled(False),
            PlanDraws(draw_seed),
        ):
            yield
    finally:
        thread.is_plain = False


def _cotangent(result: Tensor) -> Tensor:
    """Of about unit length, and the same in each call."""
    waves = torch.arange(result.numel(), dtype=torch.float64, device="cpu").square().cos()
    return (waves / math.sqrt(max(1, result.numel()))).view(result.shape).to(result)


def _shift_gradients(share: float, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Adam moves a weight by its gradient's sign, which rounding decides where that is nearly zero."""
    for group in optimizer.param_groups:
        for gradient in (each.grad for each in group["params"] if each.grad is not None):
            if is_dense(gradient) and gradient.numel():
                gradient.data.add_(share * gradient.data.abs().max())


class _Caller:
    def __init__(self, step: Callable[..., Any], paths: Paths, start: Start) -> None:
        self._step, self._paths, self._start = step, paths, start
        self.eager_causes: list[str] = []

    def _call(self, contexts: Callable[[], ExitStack], like: _Ending | None) -> _Ending:
        """Then it differentiates the results that still can be: all, or those that `like` has."""
        start = self._start
        with contexts():
            result = self._step(*start.args, **start.kwargs)
        is_loss = isinstance(result, Tensor) and self._paths.program.first_output
        results = dict(results_in(result, is_loss or "output"))
        ending = _Ending(outcome_of(results, start))
        names = tuple(name for name, each in results.items() if each.grad_fn is not None)
        if names and (like is None or names == like.pulled):
            cotangents = [_cotangent(results[name]) for name in names]
            # Eager does not tell which of its results the step has differentiated itself, except by failing.
            with suppress(*[RuntimeError] * (like is None)):
                with contexts():
                    torch.autograd.backward([results[name] for name in names], cotangents)
                ending.pulled, ending.gradients = names, gradients(start)
        return ending

    def in_eager(self, like: _Ending | None = None, watch: Watch | None = None) -> _Ending:
        def contexts() -> ExitStack:
            stack = ExitStack()
            stack.enter_context(_in_eager())
            if watch is not None:
                stack.enter_context(register_optimizer_step_pre_hook(watch.before_step))
                stack.enter_context(watch)
            return stack

        return self._call(contexts, like)

    def compiled(self, like: _Ending) -> _Ending:
        for _ in range(2):  # a path is compiled by its second call
            self._start.restore()
            known = Counter(self._paths.tally.eager_calls)
            ending = self._call(ExitStack, like)
            causes = list(self._paths.tally.eager_calls - known)
            if all(each.why != NEW_PATH for each in causes):
                break
        self.eager_causes = [f"{each.where}, because {each.why}" for each in causes]
        return ending

    def shaken(self, eager: _Ending, rounding: Rounding, sign: int) -> dict[str, float]:
        """How far eager's values move if its weights and gradients are off by a rounding error."""
        self._start.restore()
        floats = [each for each in self._start.tensors() if each.is_floating_point() and each.dim()]
        generator, offsets = torch.Generator().manual_seed(sign), {}
        for tensor in [each for each in floats if each.requires_grad or type(each) is nn.Parameter] or floats:
            if 0 not in tensor.stride() and not tensor.is_inference():
                before = host_copy(tensor)
                noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
                tensor.data.copy_(before * (1 - 2 * rounding.shake * noise))  # so it stays within its range
                offsets[id(tensor)] = host_copy(tensor) - before
        with register_optimizer_step_pre_hook(partial(_shift_gradients, sign * rounding.gradient_shift)):
            ending = self.in_eager(eager)
        expected = eager.beside(ending)
        return {
            name: distance(widened(each.now) - offsets.get(each.source, 0), widened(expected[name].now))
            for name, each in ending.beside(eager).items()
            if name in expected and each.now.shape == expected[name].now.shape
        }


def _rounding(dtypes: set[torch.dtype], paths: Paths, start: Start) -> Rounding:
    """That of the narrowest type in which either call computes."""
    settings = paths.options.settings
    if settings["target"] == "cuda" or any(each.is_cuda for each in start.tensors()):
        precision = settings.get("precision")
        if precision == "bf16" and torch.float32 in dtypes:
            dtypes = dtypes | {torch.bfloat16}
        elif torch.float32 in dtypes and (precision == "tf32" or any(Tf32.now())):
            dtypes = dtypes | {torch.float16}
    return max((ROUNDING[each] for each in dtypes & ROUNDING.keys()), default=ROUNDING[torch.float32])


def _differences(got: Outcome, expected: Outcome, rounding: Rounding) -> dict[str, Difference]:
    differences = {}
    for name in expected | got:
        ours, theirs = got.get(name), expected.get(name)
        if not (ours and theirs and ours.now is theirs.now):  # else neither call has changed it
            differences[name] = difference(
                ours and ours.now, theirs and theirs.now, theirs and theirs.before, rounding
            )
    return differences


def _as_leaf(tensor: Tensor) -> Tensor:
    """A backward pass would free the graph that has made an argument."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


def _with_leaves(arguments: Mapping[Any, Any]) -> dict[Any, Any]:
    has_graph = any(each.grad_fn is not None for each in trees.items_of(Tensor, [*arguments.values()]))
    return {
        key: trees.map_items(Tensor, _as_leaf, each) if has_graph else each for key, each in arguments.items()
    }


def compare(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs one call of a step both in eager and compiled, and reports whether the two agree within rounding.

    Both calls start from the same state and get the same random draws. Afterwards the tensors, gradients,
    optimizers, schedulers and random generators are put back, and so are the variables and attributes that
    the step can reach. What the step prints or writes to files happens in each call. An iterator gives each
    call the same items, and stays advanced.

    The eager call must fit the device. About four copies of the state are kept in host memory. With
    `DistributedDataParallel` under `jit`, every rank must call `compare`. A step with `replicas=N` and a
    `Step` for several ranks are refused, since eager has nothing to compare them with.

    Args:
        step: A function, method or module that `jit` has compiled, or a `Step`.
        *args: The step's positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        A report to print. Its `ok` is the verdict.
    """
    paths = paths_of(step, "compare")
    if thread.call is not None or thread.is_plain:
        raise Error(f"{find_caller()}: compare cannot be called within a step. Call it between steps")
    if (paths.options.replicas or 1) > 1 or (paths.is_strict and paths.is_replicated):
        raise Error(
            f"{find_caller()}: this step averages over its replicas, which in eager it would not. Compare a "
            "step for one rank, or a jit step that calls DistributedDataParallel"
        )
    owner = getattr(step, "__self__", None)
    modules = {"": step} if isinstance(step, nn.Module) else paths.program.modules
    others = [] if owner is None else [("self", owner)]
    args, kwargs = tuple(_with_leaves(dict(enumerate(args))).values()), _with_leaves(kwargs)
    with Start(paths.program, modules, others, args, kwargs) as start:
        caller, watch = _Caller(step, paths, start), Watch(start)
        eager = caller.in_eager(watch=watch)
        compiled = caller.compiled(eager)
        rounding = _rounding(watch.dtypes, paths, start)
        differences = _differences(compiled.beside(eager), eager.beside(compiled), rounding)
        for sign in (1, -1):
            # Ranks must make the same calls.
            if paths.is_replicated or not all(each.ok for each in differences.values()):
                for name, moved in caller.shaken(eager, rounding, sign).items():
                    if name in differences and math.isfinite(moved):
                        differences[name] = differences[name].allowing(moved)
    worst_first = sorted(differences.items(), key=lambda pair: -pair[1].excess())
    return Comparison(name_of(step), dict(worst_first), caller.eager_causes)
