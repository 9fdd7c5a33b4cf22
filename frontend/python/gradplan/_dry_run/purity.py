"""Refuses a step whose Python does what a plan could not repeat by itself."""

import enum
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._caller import find_caller
from .._capture.base import internals, trees
from .._capture.base.locations import describe_here, is_model_code, refuse
from .._capture.base.traits import Ghost, traits_of
from .._capture.log.entries import Marker
from .._capture.log.proxies import Proxy
from .._replay.symbols import Symbol
from .generators import NUMPYS, PYTHONS, refuse_draw
from .snapshot import Change, ContainerPart, StatePart
from .stage import DryRun, Stage

_RETURNABLE = (*trees.PLAIN, type, FunctionType)


class Verdict(enum.Enum):
    REPEATED = enum.auto()  # by each call: an assignment of tensors, or train() or eval()
    CACHE = enum.auto()  # harmless, if a second run bears that out
    OURS = enum.auto()  # PyTorch's own bookkeeping, which we know of
    REFUSED = enum.auto()


def _is_draw(change: Change) -> bool:
    return isinstance(change.part, StatePart) and not isinstance(change.part.owner, np.ndarray)


def _is_optimizers(change: Change) -> bool:
    return isinstance(change.part.owner, (Optimizer, LRScheduler))


def judge(change: Change) -> Verdict:
    owner, key = change.part.owner, change.name.rpartition(".")[2]
    is_attribute = isinstance(change.part, ContainerPart) and change.part.container.are_attributes
    if isinstance(owner, GradScaler) or (isinstance(owner, Optimizer) and is_attribute and key[:1] == "_"):
        return Verdict.OURS
    if (
        isinstance(owner, Optimizer) and type(change.new) is dict and not change.new
    ):  # to look into its state has made an entry
        return Verdict.OURS
    if change.put is None or _is_optimizers(change):
        return Verdict.REFUSED
    if key == "training" and type(change.new) is bool:
        return Verdict.REPEATED
    tensors: list[Any] = []
    structure = trees.flatten(change.new, tensors, floats=False)
    constants = [end.value for _, end in trees.walk(structure) if isinstance(end, trees.Constant)]
    is_parameter = any(isinstance(each, nn.Parameter) for each in (change.old, *tensors))
    if tensors and not is_parameter and all(each is None for each in constants):
        return Verdict.REPEATED
    holds_proxy = any(type(each) is Proxy or type(each) is Symbol for each in tensors)
    fills_default = change.old is None and type(change.new) in (str, int, float, bool)
    return Verdict.CACHE if (change.is_new_key and not holds_proxy) or fills_default else Verdict.REFUSED


def assignments(run: DryRun) -> list[Change]:
    return [each for each in run.changes if judge(each) is Verdict.REPEATED]


class SideEffect(Exception):
    """A change that cannot be allowed, made at a line that is not known yet."""

    def __init__(self, change: Change) -> None:
        self.name, self._is_draw = change.name, _is_draw(change)
        self._is_optimizers = _is_optimizers(change)

    def refuse(self, where: str) -> NoReturn:
        if self._is_draw:
            is_global = self.name in (PYTHONS, NUMPYS)
            refuse_draw(self.name if is_global else f"the random generator '{self.name}'", where)
        problem = f"this changes '{self.name}' in Python, which a plan cannot do at each call"
        if self._is_optimizers:
            refuse("optimizer", problem, "Step a scheduler, or set a hyperparameter, between calls", where)
        refuse("side_effect", problem, "Do that outside the step, or keep it in a buffer", where)

    def locate(self, stage: Stage) -> NoReturn:
        """Runs the step again, and refuses at the first line after which the change has happened."""
        with stage:
            parts = [each for each in stage.snapshot.parts if self.name.startswith(each.name)]

            def has_happened() -> bool:
                with internals.function_modes_aside(), internals.no_operator_modes():
                    return any(change.name == self.name for part in parts for change in part.changes())

            for _ in range(2):  # a cache that goes on growing shows only then
                stage.end(stage.run(lambda: _stopping_when(has_happened, self.refuse)))
        self.refuse(find_caller())


@contextmanager
def _stopping_when(has_happened: Callable[[], bool], refuse_at: Callable[[str], NoReturn]) -> Iterator[None]:
    where = describe_here()

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal where
        if has_happened():
            refuse_at(where)
        where = describe_here(frame.f_back if event == "return" else frame)
        return on_line

    def on_call(frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        is_generated = file == "<string>"  # as the methods of dataclasses are
        return on_line if is_model_code(file) and not is_generated else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def require_plain_effects(run: DryRun, stage: Stage) -> None:
    if refused := [each for each in run.changes if judge(each) is Verdict.REFUSED]:
        raise SideEffect(max(refused, key=_is_optimizers))
    if (tensor := stage.changed_in_secret()) is not None:
        name = run.call.names().get(tensor)
        refuse(
            "native_code",
            f"something other than a torch call has changed '{name.text if name else 'a tensor'}'",
            "Name a PyTorch equivalent of the native code with replace={function: equivalent}",
            find_caller(),
        )
    if any(each.function in (Marker.STEP, Marker.OWN_STEP) for each in run.call.node.path()):
        _require_an_update(run)


def _require_an_update(run: DryRun) -> None:
    """A step that can never train is a mistake, of the user's or in what we saw of `backward`."""
    path = run.call.node.path()
    steps = [each for each in path if each.function in (Marker.STEP, Marker.OWN_STEP)]
    # The gradients of a step that only updates come from earlier calls.
    awaits_gradients = any(grad is None for _, grad in run.rehearsal.gradients_found.values())
    if not awaits_gradients and not any(each.writes for each in steps):
        refuse(
            "usage",
            "optimizer.step() updates nothing, since none of its parameters has a gradient here",
            "Call backward() between zero_grad() and step(), on a loss that depends on those parameters",
            str(steps[0].line),
        )


def require_self_contained(run: DryRun, stage: Stage) -> None:
    """Of a step that will run with no Python."""
    for _, end in trees.walk(trees.flatten(run.result, [], floats=False)):
        if isinstance(end, trees.Constant) and not isinstance(end.value, _RETURNABLE):
            way_out = "Return tensors and numbers, in tuples, lists, dicts or dataclasses"
            refuse("usage", f"the step returns a {type(end.value).__name__}", way_out, find_caller())
    from_numpy = run.rehearsal.from_numpy
    for node in run.call.node.path() if from_numpy else ():
        for address in (from_numpy[each] for each in node.writes & from_numpy.keys()):
            for name, array in stage.reachable.of_kind(np.ndarray):
                low, high = np.lib.array_utils.byte_bounds(array)
                if low <= address < high:
                    problem = f"this writes to the NumPy array '{name}', which needs the step's Python"
                    refuse("side_effect", problem, "Keep it in a buffer", str(node.line))


def _is_same_tensor(a: Tensor, b: Tensor) -> bool:
    if a is b or type(a) is Ghost or type(b) is Ghost:
        return True
    return internals.has_memory(a) and internals.has_memory(b) and a.data_ptr() == b.data_ptr() != 0


def _difference(first: DryRun, second: DryRun, carried: set[int]) -> tuple[str, str] | None:
    """Where and how the second does not repeat the first."""
    a, b = first.call, second.call
    old, new = a.node.path(), b.node.path()
    for before, now in zip(old, new, strict=False):
        if before is not now and before.key != now.key:
            return str(now.line), "this differs between two runs of the step"
        assert now.parent is not None
        numbers, objects = (slice(now.parent.counts[i], now.counts[i]) for i in (1, 2))
        if now.function is not Marker.STEP and repr(a.numbers[numbers]) != repr(b.numbers[numbers]):
            source = "an iterator or a random generator"
            return str(now.line), f"this gets another number in each run of the step, as from {source}"
        if before is not now:
            return str(now.line), "this differs between two runs of the step"
        if a.objects[objects] != b.objects[objects]:
            return str(now.line), "this gets another optimizer in each run of the step"
        for position, _ in now.admitted:
            tensor = second.outside[position]
            if id(tensor) not in carried and not _is_same_tensor(first.outside[position], tensor):
                return str(now.line), "this gets another tensor in each run of the step, as from an iterator"
    if len(old) != len(new):
        extra = max(old, new, key=len)[min(len(old), len(new))]
        return str(extra.line), "only one of two runs of the step does this"
    return None


def _left_by(run: DryRun) -> tuple[set[int], list[Any]]:
    """The ids of the tensors that it has assigned, and the form of all that it has."""
    leaves: list[Any] = []
    structure = trees.flatten([each.new for each in assignments(run)], leaves, floats=False)
    return set(map(id, leaves)), [structure, *(traits_of(x) for x in leaves if isinstance(x, Tensor))]


def require_repetition(first: DryRun, stage: Stage, repeats: int) -> None:
    """Runs the step so many times more, with nothing put back."""
    stage.end(first)
    carried, form = _left_by(first)
    filled = {each.name for each in first.changes if judge(each) is Verdict.CACHE}
    last = stage.run()
    stage.end(last)
    caches = [each for each in last.changes if judge(each) is Verdict.CACHE]
    difference = _difference(first, last, carried)
    has_filled = bool(carried) or first.keeps_constants  # what the later runs then use
    if caches and (len(caches) > len(filled) or (difference is not None and not has_filled)):
        raise SideEffect(caches[0])
    if difference is not None and has_filled:
        if _left_by(last)[1] != form:  # as a memory that is still growing: each call has a path of its own
            return
        difference, repeats = None, repeats + 1
    for _ in range(repeats - 1):
        if difference is None:
            before, last = last, stage.run()
            stage.end(last)
            difference = _difference(before, last, _left_by(before)[0])
    if difference is not None:
        where, problem = difference
        refuse("side_effect", f"{problem}, so a plan cannot repeat it", "Pass in what changes", where)


def require_nothing_kept(stage: Stage) -> bool:
    """After its end. Returns whether Python has kept constants, as a functools.cache of masks does."""
    survivors = stage.survivors()
    for line in (line for each, line in survivors if type(each) is not Tensor):
        for _, each in stage.reachable.objects:
            if hasattr(type(each), "cache_clear"):
                each.cache_clear()
        refuse(
            "side_effect",
            "the step keeps this result where its next call could find it, as in a functools.cache",
            "Return it, or keep it in a buffer",
            str(line),
        )
    return bool(survivors)
