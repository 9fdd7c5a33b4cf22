"""Records `optimizer.step()` so that one plan serves every step, the first included.

The optimizer's own code runs several times: without state, to learn what it makes; on zeros; and on the
plan's state. If the first two agree, the plan simply starts from zeros. Otherwise a flag for each parameter
selects between its first step and a later one. Branches on counters are recorded both ways.

One of PyTorch's own optimizers runs only on samples, one for each kind of parameter. Its record is then
copied for each parameter.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import InternalError
from ..base import stock_optimizers
from ..base.locations import collected_refusals, refuse
from ..graph.memory import Record
from ..graph.nodes import Value
from ..graph.optimizer_state import Layout, dtype_for, entries_of, kind_of
from . import branches, optimizer_samples
from .assumptions import Assumption
from .branches import Outcome
from .failures import is_our_bug
from .optimizer_parameters import Parameter, entry_for, records_of
from .recording import Recording

_FLAG = (torch.bool, ())
_JIT = "Use gradplan.jit, which runs any optimizer"


@dataclass
class _Version:
    """One version of the update. Its outcome has a Record for a tensor, and (parameter, key) for state."""

    outcome: Outcome
    layouts: dict[Parameter, Layout]
    assumptions: dict[Assumption, None]


class Declarer(Protocol):
    """Adds to the plan's state what an update turns out to need."""

    def declare_state(self, parameter: Parameter, layout: Layout) -> None: ...

    def declare_started(self, parameter: Parameter) -> Value: ...


def layout_of(optimizer: Optimizer, state: Mapping[str, Any] | None) -> Layout:
    layout = {}
    for key, value in entries_of(state).items():
        if (kind := kind_of(value)) is None:
            refuse(
                "optimizer", f"{type(optimizer).__name__} keeps a {type(value).__name__} as its '{key}'", _JIT
            )
        layout[key] = kind
    return layout


def _require_unchanged(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    for key, value in new.items():
        if value is not old.get(key):
            refuse("optimizer", f"the optimizer changes its '{key}', which a plan cannot do", _JIT)


class Update:
    """One `step()` of an optimizer that is ours to change. `groups` hold run-time numbers."""

    def __init__(
        self,
        recorder: Recording,
        optimizer: Optimizer,
        step: Callable[[], object],
        groups: Sequence[Mapping[str, Any]],
        declarer: Declarer,
    ) -> None:
        self._recorder, self.optimizer, self._step = recorder, optimizer, step
        self._groups, self._declarer = groups, declarer

    def _declare_started(self, parameter: Parameter) -> Value:
        if parameter.is_sample:
            return self._recorder.graph.placeholder(_FLAG)
        return self._declarer.declare_started(parameter)

    def _zeros(self, layouts: Mapping[Parameter, Layout], parameter: Parameter) -> dict[str, Any]:
        return {
            key: entry_for(self._recorder, kind, self._recorder.graph.constant(0, kind))
            if isinstance(kind, tuple)
            else kind()
            for key, kind in layouts[parameter].items()
        }

    def _copies(self, parameter: Parameter) -> dict[str, Any]:
        return {
            key: entry_for(self._recorder, kind, self._unchanged((parameter, key)))
            for key, kind in parameter.layout.items()
        }

    def _unchanged(self, key: Any) -> Value:
        if isinstance(key, Record):
            return self._recorder.memory.read(key)
        parameter, name = key
        if name not in parameter.entries:
            refuse(
                "optimizer",
                f"the optimizer makes its '{name}' on some steps only",
                "Make all state on the first step",
            )
        return self._recorder.data_of(parameter.entries[name])

    # Recording

    def _run(
        self,
        parameters: list[Parameter],
        start: Callable[[Parameter], dict[str, Any]],
        layouts: dict[Parameter, Layout],
    ) -> Outcome:
        """Steps these parameters from the given state, and undoes that."""
        recorder, optimizer = self._recorder, self.optimizer
        groups = [
            {**group, "params": [p.tensor for p in parameters if p.group == i]}
            for i, group in enumerate(self._groups)
        ]
        records = [recorder.record_of(each.tensor) for each in parameters]
        grads = [recorder.gradients.get(each.tensor) for each in parameters]
        before = dict(vars(optimizer))
        outcome: Outcome = {}
        with recorder.memory.trial() as written:
            state = defaultdict(dict, {each.tensor: start(each) for each in parameters})
            shown = [dict(group) for group in groups]
            vars(optimizer).update(param_groups=shown, state=state)
            try:
                with recorder.interception.resume():
                    self._step()
                _require_unchanged(before | {"param_groups": shown, "state": state}, vars(optimizer))
                _require_unchanged({}, {str(key): 1 for key in state if not isinstance(key, Tensor)})
                for old, new in zip(groups, shown, strict=True):
                    _require_unchanged(old, new)
                for parameter, record, grad in zip(parameters, records, grads, strict=True):
                    if recorder.gradients.get(parameter.tensor) is not grad:
                        refuse(
                            "optimizer", "the optimizer replaces a .grad", "Do that after optimizer.step()"
                        )
                    if recorder.record_of(parameter.tensor) is not record:
                        outcome[record] = recorder.data_of(parameter.tensor)
                    layouts[parameter] = layout_of(optimizer, state[parameter.tensor])
                    for key, kind in layouts[parameter].items():
                        entry = state[parameter.tensor][key]
                        is_tensor = isinstance(entry, Tensor)
                        value = (
                            recorder.data_of(entry)
                            if is_tensor
                            else recorder.graph.constant(entry, dtype_for(kind))
                        )
                        outcome[parameter, key] = value
            finally:
                vars(optimizer).clear()
                vars(optimizer).update(before)
                for parameter, record in zip(parameters, records, strict=True):
                    recorder.rebind(parameter.tensor, record)
        return dict([*written.items(), *outcome.items()])

    def _record(
        self,
        parameters: list[Parameter],
        start: Callable[[Parameter], dict[str, Any]],
    ) -> _Version:
        recorder = self._recorder
        layouts: dict[Parameter, Layout] = {}

        def run(some: list[Parameter]) -> Callable[[], Outcome]:
            return partial(self._run, some, start, layouts)

        with recorder.assumptions.set_aside() as assumptions:
            outcome, conditions = branches.run_along(recorder, run(parameters), [])
            if conditions:
                # Every parameter has branches of its own, which are too many to combine.
                apart: Outcome = {}
                for parameter in parameters:
                    apart |= branches.run_along(recorder, run([parameter]), [])[0]
                if not self._agree(outcome, apart, outcome | apart):
                    refuse(
                        "optimizer",
                        "the optimizer branches on data of several parameters",
                        "Choose with torch.where",
                    )
                for parameter in parameters:
                    outcome |= branches.explore(recorder, run([parameter]), self._unchanged)
        return _Version(outcome, layouts, assumptions)

    def _agree(self, a: Outcome, b: Outcome, keys: Any) -> bool:
        fingerprints = self._recorder.fingerprints
        shared = [key for key in keys if key in a or key in b]
        return all(key in a and key in b and fingerprints[a[key]] == fingerprints[b[key]] for key in shared)

    def _record_first_step(self, parameters: list[Parameter]) -> _Version | None:
        """None for an optimizer that cannot do without the state that it has, such as Adagrad."""
        if not any(parameter.entries for parameter in parameters):
            return self._record(parameters, lambda _: {})
        with collected_refusals():
            try:
                return self._record(parameters, lambda _: {})
            except Exception as error:
                if isinstance(error, InternalError) or is_our_bug(error):
                    raise
                return None

    def _update(self, parameters: list[Parameter]) -> Outcome:
        recorder = self._recorder
        first = self._record_first_step(parameters)
        new = []
        for parameter in parameters:
            layout = first.layouts[parameter] if first and not parameter.is_updated else {}
            if layout and not parameter.entries:
                self._declarer.declare_state(parameter, layout)
            if layout and layout.keys() == parameter.layout.keys():
                parameter.may_be_new = True
                new.append(parameter)
        is_stateless = not any(parameter.entries for parameter in parameters)
        later = first if first and is_stateless else self._record(parameters, self._copies)
        recorder.assumptions.made |= later.assumptions
        for parameter, layout in later.layouts.items():
            if layout != parameter.layout:
                refuse(
                    "optimizer",
                    "the optimizer changes the form of its state",
                    "Make all state on the first step",
                )
        if first is None or not new:
            return later.outcome

        from_zeros = self._record(parameters, partial(self._zeros, first.layouts))
        for parameter in new:
            keys = self._keys_of(parameter)
            if not self._agree(first.outcome, from_zeros.outcome, keys):
                recorder.assumptions.made |= first.assumptions
                own_later, own_first = (
                    {k: o[k] for k in keys if k in o} for o in (later.outcome, first.outcome)
                )
                started = parameter.started = self._declare_started(parameter)
                later.outcome |= branches.join(recorder, started, own_later, own_first, self._unchanged)
        owned = {key for parameter in parameters for key in self._keys_of(parameter)}
        if not self._agree(
            first.outcome, from_zeros.outcome, (first.outcome | from_zeros.outcome).keys() - owned
        ):
            refuse(
                "optimizer",
                "the optimizer's first step changes tensors other than its own",
                "Take that step eagerly",
            )
        return later.outcome

    def _keys_of(self, parameter: Parameter) -> list[Hashable]:
        records = records_of(self._recorder, parameter)
        return [
            *records,
            *(each.root for each in records),
            *((parameter, key) for key in parameter.layout),
        ]

    def _update_by_samples(self, parameters: list[Parameter]) -> Outcome:
        recorder = self._recorder
        ignores_shapes = stock_optimizers.ignores_shapes(self.optimizer)
        samples = optimizer_samples.make_samples(recorder, parameters, ignores_shapes)
        outcome = self._update(list(dict.fromkeys(samples.values())))
        for parameter, sample in samples.items():
            if sample.started and not parameter.started:
                parameter.started = self._declare_started(parameter)
        return optimizer_samples.copy_updates(recorder, samples, outcome)

    def run(self, parameters: list[Parameter], skips: Value | None) -> bool:
        """Writes the parameters, and replaces their entries. Returns whether that changes anything."""
        recorder = self._recorder
        is_stock = type(self.optimizer) in stock_optimizers.STOCK
        if is_stock and optimizer_samples.can_stand_for(recorder, parameters):
            outcome = self._update_by_samples(parameters)
        else:
            outcome = self._update(parameters)
        for parameter in parameters:
            parameter.is_updated |= recorder.gradients.get(parameter.tensor) is not None
        changed = {key: value for key, value in outcome.items() if value is not self._unchanged(key)}
        for key, value in changed.items():
            kept = value if skips is None else recorder.graph.select(skips, self._unchanged(key), value)
            if isinstance(key, Record):
                recorder.memory.write(key, kept, tracked=False)
            else:
                assert isinstance(key, tuple)
                parameter, name = key
                parameter.entries[name] = entry_for(recorder, parameter.layout[name], kept)
                parameter.is_updated = True
        return bool(changed)
