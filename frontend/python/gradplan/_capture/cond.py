"""Records `torch.cond` as a `cond` node, which holds both branches."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import internals, trees
from .graph import CONSTANTS, Region, Value
from .locations import refuse
from .patching import Patches
from .recorder import Recorder
from .special_operators import only_element


class _Branch(NamedTuple):
    region: Region
    structure: trees.Structure
    values: list[Value]
    shadows: list[Tensor]


def _record_branch(recorder: Recorder, function: Callable[..., Any], operands: Sequence[Any]) -> _Branch:
    region, tensors = recorder.graph.new_branch(), list[Tensor]()
    with recorder.graph.within(region):
        structure = trees.flatten(function(*operands), tensors, floats=False)
        with recorder.suspended():
            memory, records = recorder.memory, [recorder.record_of(each) for each in tensors]
            read = memory.read_tracked if torch.is_grad_enabled() else memory.read_untracked
            return _Branch(region, structure, list(map(read, records)), [each.shadow for each in records])


def _shadow_of_result(like: Value, sources: list[Tensor]) -> Tensor:
    """As in eager, whatever either branch could have used gets a gradient, if only zeros."""
    shadow = torch.empty(like.shape, dtype=like.dtype, device="meta")
    for source in sources:
        if source.requires_grad and shadow.is_floating_point():
            shadow = shadow + source.sum().to(like.dtype)
    return shadow


def _require_plain_autograd(recorder: Recorder) -> None:
    region = recorder.graph.region
    while region is not None and region.is_branch:
        region = region.outer
    if region is not None or internals.in_transform():
        refuse(
            "autograd",
            "torch.cond is not supported in a custom backward or under torch.func",
            "Choose with torch.where",
        )


def _cond(recorder: Recorder, predicate: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any]) -> Any:
    _require_plain_autograd(recorder)
    with recorder.suspended():
        condition = only_element(recorder, predicate) if isinstance(predicate, Tensor) else None
        given = [recorder.record_of(each) for each in trees.items_of(Tensor, operands)]
        for record in given:
            recorder.memory.read(record)  # a stale view is rebuilt here, where both branches can see it
    if condition is None or condition.depends_on == CONSTANTS:
        return (true_fn if predicate else false_fn)(*operands)

    first, second = (_record_branch(recorder, each, operands) for each in (true_fn, false_fn))
    if first.structure != second.structure:
        raise RuntimeError("the branches of torch.cond must return the same structure")
    if [each.type for each in first.values] != [each.type for each in second.values]:
        refuse(
            "data_dependence",
            "the branches of torch.cond return tensors of different shapes or dtypes",
            "Pad or convert one of them",
        )
    with recorder.suspended():
        graph = recorder.graph
        results = graph.add_cond(
            graph.as_flag(condition), (first.region, second.region), first.values, second.values
        )
        tensors = [
            recorder.new_tensor(value, _shadow_of_result(value, [a, b, *(each.shadow for each in given)]))
            for value, a, b in zip(results, first.shadows, second.shadows, strict=True)
        ]
    return trees.unflatten(first.structure, iter(tensors))


def _is_dynamo_compiling(original: Callable[[], bool]) -> bool:
    """Told so, `torch.cond` calls its operator at once, under whatever name it was imported."""
    return sys._getframe(2).f_code is torch.cond.__code__ or original()


def patch(patches: Patches, recorder: Recorder) -> None:
    record = partial(_cond, recorder)
    patches.function(torch.compiler, "is_dynamo_compiling", _is_dynamo_compiling)
    patches.function(*internals.COND_OPERATOR_CALL, lambda _original, _operator, *args: record(*args))
