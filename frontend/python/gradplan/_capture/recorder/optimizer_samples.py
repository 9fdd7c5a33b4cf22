"""Lets an optimizer that treats its parameters apart run on one sample for each kind of parameter.

A sample's values are placeholders, so what is recorded for it holds for any data. It is copied for each
parameter of that kind.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import torch

from ..graph.memory import Record
from ..graph.nodes import DATA, Shape, Value
from ..graph.templates import Template
from . import shadows
from .branches import Outcome
from .optimizer_parameters import Parameter, entry_for, records_of
from .recording import Recording


def can_stand_for(recorder: Recording, parameters: Sequence[Parameter]) -> bool:
    """Not if two of the tensors may share memory, for then one update affects another."""
    records = [record for parameter in parameters for record in records_of(recorder, parameter)]
    return (
        recorder.graph.is_outermost()
        and len(set(records)) == len(records)
        and all(each.parent is None and each.value.depends_on == DATA for each in records)
    )


def _operands_of(recorder: Recording, parameter: Parameter) -> list[Value]:
    """All that its update can depend on, besides the hyperparameters."""
    return [
        *map(recorder.memory.read, records_of(recorder, parameter)),
        *map(recorder.data_of, parameter.entries.values()),
        *filter(None, [parameter.started]),
    ]


def _kind_of(recorder: Recording, parameter: Parameter, ignores_shapes: bool) -> Hashable:
    """Parameters of one kind make the optimizer run the same operators."""
    tensors = [each.shadow for each in records_of(recorder, parameter)]
    operands = _operands_of(recorder, parameter)
    shape = operands[0].shape
    any_shape_will_do = (
        ignores_shapes
        and tensors[0].numel() > 1
        and not tensors[0].is_complex()  # its update has other shapes too
        and all(each.is_contiguous() for each in tensors)
        and all(each.shape in (shape, ()) for each in operands)
    )
    return (
        parameter.group,
        parameter.is_updated,
        parameter.may_be_new,
        len(tensors),
        *((key, isinstance(kind, tuple)) for key, kind in parameter.layout.items()),
        *(
            (each.dtype, each.active, bool(each.shape) if any_shape_will_do else each.shape)
            for each in operands
        ),
        None if any_shape_will_do else tuple(each.stride() for each in tensors),
    )


def _sample_of(recorder: Recording, parameter: Parameter) -> Parameter:
    placeholders = iter(
        [recorder.graph.placeholder(v.type, v.active) for v in _operands_of(recorder, parameter)]
    )
    tensor, *gradient = (
        recorder.new_tensor(next(placeholders), shadows.Layout(each.shadow).make())
        for each in records_of(recorder, parameter)
    )
    if gradient:
        recorder.gradients.set(tensor, *gradient)
    entries = {key: entry_for(recorder, kind, next(placeholders)) for key, kind in parameter.layout.items()}
    started = next(placeholders, None)
    return replace(parameter, tensor=tensor, entries=entries, started=started, is_sample=True)


def make_samples(
    recorder: Recording, parameters: Sequence[Parameter], ignores_shapes: bool
) -> dict[Parameter, Parameter]:
    """The sample that stands for each parameter."""
    by_kind: dict[Hashable, Parameter] = {}
    samples = {}
    for parameter in parameters:
        kind = _kind_of(recorder, parameter, ignores_shapes)
        if kind not in by_kind:
            by_kind[kind] = _sample_of(recorder, parameter)
        samples[parameter] = by_kind[kind]
    return samples


def _traded_shapes(sample: Parameter, parameter: Parameter) -> dict[Shape, Shape]:
    return {tuple(sample.tensor.shape): tuple(parameter.tensor.shape)}


def copy_updates(recorder: Recording, samples: Mapping[Parameter, Parameter], of_samples: Outcome) -> Outcome:
    def places_of(parameter: Parameter) -> list[Hashable]:
        return [*records_of(recorder, parameter), *((parameter, key) for key in parameter.entries)]

    templates = {}
    for sample in dict.fromkeys(samples.values()):
        places = places_of(sample)
        results = [of_samples[each] for each in places if each in of_samples]
        templates[sample] = (
            Template(_operands_of(recorder, sample), results),
            [p in of_samples for p in places],
        )
    outcome: Outcome = {}
    for parameter, sample in samples.items():
        template, are_set = templates[sample]
        operands, shapes = _operands_of(recorder, parameter), _traded_shapes(sample, parameter)
        results = template.apply(recorder.graph, operands, shapes)
        outcome.update(zip(compress(places_of(parameter), are_set), results, strict=True))
    # As in eager, a later backward pass must notice that what it saved has changed.
    torch.autograd.graph.increment_version([each.shadow for each in outcome if isinstance(each, Record)])
    return outcome
