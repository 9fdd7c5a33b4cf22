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
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import InternalError
from . import branches, internals, optimizer_samples, stock_optimizers
from .assumptions import Assumption
from .branches import Outcome
from .call import Call
from .failures import is_our_bug
from .graph import Value
from .locations import collected_refusals, describe_here, refuse
from .memory import Record
from .optimizer_parameters import Parameter, entry_for, records_of
from .optimizer_state import (
    KERNEL_CHOICES,
    Kind,
    Layout,
    ParameterState,
    cell_for,
    dtype_for,
    entries_of,
    fresh_value,
    is_setting,
    kind_of,
)
from .patching import Patches
from .recorder import Recorder
from .sources import Setting, Source

_STARTED = "started"


@dataclass
class _Recording:
    """One version of the update. Its outcome has a Record for a tensor, and (parameter, key) for state."""

    outcome: Outcome
    layouts: dict[Parameter, Layout]
    assumptions: dict[Assumption, None]


def _read_option(optimizer: Optimizer, group: int, key: str, index: int | None, call: Call) -> float:
    value = optimizer.param_groups[group][key]
    return float(value if index is None else value[index])


class OptimizerCapture:
    def __init__(
        self, recorder: Recorder, optimizer: Optimizer, prefix: str, name_of: Callable[[Tensor], str]
    ) -> None:
        self._recorder, self.optimizer, self._prefix = recorder, optimizer, prefix
        self._step = optimizer.step
        self.is_running = self.has_updated = False
        self.stepped_at: str | None = None
        self.skips: Value | None = None  # while set, a step leaves the optimizer's state alone if it holds
        self.skipped: Value | None = None  # if every step so far could be skipped: whether all were
        self._groups = [
            self._stand_in_for(index, group) for index, group in enumerate(optimizer.param_groups)
        ]
        self._parameters = []
        for index, group in enumerate(optimizer.param_groups):
            on_device = bool(group.get("fused") or group.get("capturable"))
            for tensor in group["params"]:
                parameter = Parameter(
                    tensor, index, ParameterState(optimizer, tensor, name_of(tensor), on_device)
                )
                self._parameters.append(parameter)
                self._declare(parameter, self._layout_of(optimizer.state.get(tensor)))

    def install(self, patches: Patches) -> None:
        """The code gets copies of the optimizer's containers, which hold stand-ins."""
        self._shown_groups = [dict(group) for group in self._groups]
        self._shown_state = defaultdict(
            dict, {p.tensor: dict(p.entries) for p in self._parameters if p.entries}
        )
        patches.attribute(self.optimizer, "param_groups", self._shown_groups)
        patches.attribute(self.optimizer, "state", self._shown_state)
        patches.attribute(self.optimizer, "step", self.step)

    def _stand_in_for(self, number: int, group: Mapping[str, Any]) -> dict[str, Any]:
        def stand_in(key: str, index: int | None, value: Any) -> Any:
            if not is_setting(key, value):
                return value
            name = self._prefix + ".".join(
                str(part) for part in (key, index, number or None) if part is not None
            )
            cell = cell_for(self.optimizer, (number, key, index), torch.float64)
            read = partial(_read_option, self.optimizer, number, key, index)
            source = self._recorder.sources.add_setting(
                name, "hyperparameter", cell, Setting(read, float(value))
            )
            return self._recorder.new_number(source.value)

        options = dict(group)
        for key, value in group.items():
            if key in KERNEL_CHOICES:
                options[key] = False
            elif key != "params" and type(value) in (tuple, list):
                options[key] = type(value)(stand_in(key, index, item) for index, item in enumerate(value))
            else:
                options[key] = stand_in(key, None, value)
        return options

    # State

    def _layout_of(self, state: Mapping[str, Any] | None) -> Layout:
        layout = {}
        for key, value in entries_of(state).items():
            if (kind := kind_of(value)) is None:
                refuse(
                    "optimizer",
                    f"{type(self.optimizer).__name__} keeps a {type(value).__name__} as its '{key}'",
                    "Use an optimizer whose state is tensors and numbers",
                )
            layout[key] = kind
        return layout

    def _source(self, parameter: Parameter, key: str, kind: Kind, fetch: Callable[[Call], Tensor]) -> Source:
        name = f"{self._prefix}optimizer.{parameter.state.name}.{key}"
        source = parameter.sources[key] = self._recorder.sources.add(
            name, "optimizer", dtype_for(kind), fetch
        )
        source.fresh = fresh_value(self.optimizer, key)
        return source

    def _declare(self, parameter: Parameter, layout: Layout) -> None:
        state = parameter.state
        state.layout = layout
        for key, kind in layout.items():
            if parameter.is_sample:
                parameter.entries[key] = entry_for(
                    self._recorder, kind, self._recorder.graph.placeholder(dtype_for(kind))
                )
                continue
            if not isinstance(kind, tuple):
                state.numbers[key] = state.cell(key, dtype_for(kind)[0])
            source = self._source(parameter, key, kind, partial(state.fetch, key))
            source.peek = partial(state.peek, key)
            parameter.entries[key] = entry_for(self._recorder, kind, source.value)

    def _declare_started(self, parameter: Parameter) -> Value:
        if parameter.is_sample:
            return self._recorder.graph.placeholder((torch.bool, ()))
        cell, is_started = parameter.state.cell(_STARTED, torch.bool), parameter.state.is_started
        source = self._source(parameter, _STARTED, (torch.bool, ()), lambda call: cell.fill(is_started()))
        source.final = self._recorder.graph.constant(1, (torch.bool, ()))
        source.is_refilled = True
        return source.value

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
            for key, kind in parameter.state.layout.items()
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
        closure: Callable[[], Any] | None,
        layouts: dict[Parameter, Layout],
    ) -> Outcome:
        """Steps these parameters from the given state, and undoes that."""
        recorder, optimizer = self._recorder, self.optimizer
        groups = [
            group | {"params": [p.tensor for p in parameters if p.group == i]}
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
                    self._step() if closure is None else self._step(closure)
                self._require_unchanged(
                    before | {"param_groups": shown, "state": state}, vars(optimizer), True
                )
                for old, new in zip(groups, shown, strict=True):
                    self._require_unchanged(old, new)
                for parameter, record, grad in zip(parameters, records, grads, strict=True):
                    if recorder.gradients.get(parameter.tensor) is not grad:
                        refuse(
                            "optimizer", "the optimizer replaces a .grad", "Do that after optimizer.step()"
                        )
                    if recorder.record_of(parameter.tensor) is not record:
                        outcome[record] = recorder.data_of(parameter.tensor)
                    layouts[parameter] = self._layout_of(state[parameter.tensor])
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

    def _require_unchanged(
        self, old: Mapping[str, Any], new: Mapping[str, Any], but_flags: bool = False
    ) -> None:
        for key, value in new.items():
            if value is not old.get(key) and not (
                but_flags and key.startswith("_") and type(value) in (bool, str)
            ):
                refuse(
                    "optimizer",
                    f"the step changes the optimizer's '{key}', which a plan cannot do",
                    "Change it between the calls of the step; each call reads the hyperparameters anew",
                )

    def _record(
        self,
        parameters: list[Parameter],
        start: Callable[[Parameter], dict[str, Any]],
        closure: Callable[[], Any] | None,
    ) -> _Recording:
        recorder = self._recorder
        layouts: dict[Parameter, Layout] = {}

        def run(some: list[Parameter]) -> Callable[[], Outcome]:
            return partial(self._run, some, start, closure, layouts)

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
        return _Recording(outcome, layouts, assumptions)

    def _agree(self, a: Outcome, b: Outcome, keys: Any) -> bool:
        fingerprints = self._recorder.fingerprints
        shared = [key for key in keys if key in a or key in b]
        return all(key in a and key in b and fingerprints[a[key]] == fingerprints[b[key]] for key in shared)

    def _record_first_step(
        self, parameters: list[Parameter], closure: Callable[[], Any] | None
    ) -> _Recording | None:
        """None for an optimizer that cannot do without the state that it has, such as Adagrad."""
        if not any(parameter.entries for parameter in parameters):
            return self._record(parameters, lambda _: {}, closure)
        with collected_refusals():
            try:
                return self._record(parameters, lambda _: {}, closure)
            except Exception as error:
                if isinstance(error, InternalError) or is_our_bug(error):
                    raise
                return None

    def _update(self, parameters: list[Parameter], closure: Callable[[], Any] | None) -> Outcome:
        recorder = self._recorder
        first = self._record_first_step(parameters, closure)
        new = []
        for parameter in parameters:
            layout = first.layouts[parameter] if first and not parameter.is_updated else {}
            if layout and not parameter.entries:
                self._declare(parameter, layout)
            if layout and layout.keys() == parameter.state.layout.keys():
                parameter.state.may_be_new = True
                new.append(parameter)
        is_stateless = not any(parameter.entries for parameter in parameters)
        later = first if first and is_stateless else self._record(parameters, self._copies, closure)
        recorder.assumptions.made |= later.assumptions
        for parameter, layout in later.layouts.items():
            if layout != parameter.state.layout:
                refuse(
                    "optimizer",
                    "the optimizer changes the form of its state",
                    "Make all state on the first step",
                )
        if first is None or not new:
            return later.outcome

        from_zeros = self._record(parameters, partial(self._zeros, first.layouts), closure)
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
            *((parameter, key) for key in parameter.state.layout),
        ]

    def _update_all(self, closure: Callable[[], Any] | None) -> Outcome:
        recorder, parameters = self._recorder, self._parameters
        is_stock = stock_optimizers.treats_parameters_apart(self.optimizer, self._step)
        if not is_stock or not optimizer_samples.can_stand_for(recorder, parameters):
            return self._update(parameters, closure)
        samples = optimizer_samples.make_samples(recorder, parameters)
        outcome = self._update(list(dict.fromkeys(samples.values())), closure)
        for parameter, sample in samples.items():
            parameter.state.may_be_new = sample.state.may_be_new
            if not parameter.entries:
                self._declare(parameter, optimizer_samples.layout_like(sample, parameter))
        for parameter, sample in samples.items():
            if sample.started and not parameter.started:
                parameter.started = self._declare_started(parameter)
        return optimizer_samples.copy_updates(recorder, samples, outcome)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Stands for `optimizer.step`."""
        recorder = self._recorder
        if internals.has_step_hooks(self.optimizer):
            refuse(
                "optimizer",
                "an optimizer's step hook cannot run inside a plan",
                "Remove it, and call it around step()",
            )
        self._require_untouched()
        with torch.enable_grad():
            loss = closure() if closure else None

        def closure_again() -> Any:
            if not recorder.memory.is_trial_clean or isinstance(self.optimizer, torch.optim.LBFGS):
                refuse(
                    "optimizer",
                    "the optimizer evaluates its closure at several points",
                    "Compile the closure alone, with no optimizer, and give the step to optimizer.step",
                )
            return loss

        self.is_running = True
        try:
            with recorder.suspended():
                self._apply(self._update_all(closure and closure_again))
        finally:
            self.is_running = False
        self.stepped_at = describe_here()
        return loss

    def _apply(self, outcome: Outcome) -> None:
        recorder, skips = self._recorder, self.skips
        if skips is not None and self.skipped is not None:
            self.skipped = recorder.graph.select(self.skipped, skips, self.skipped)
        else:
            self.skipped = None if self.stepped_at else skips
        self.has_updated |= any(value is not self._unchanged(key) for key, value in outcome.items())
        for parameter in self._parameters:
            parameter.is_updated |= recorder.gradients.get(parameter.tensor) is not None
        for key, value in outcome.items():
            if isinstance(key, Record):
                recorder.memory.write(key, value, tracked=False)
            elif value is not self._unchanged(key):
                assert isinstance(key, tuple)
                parameter, name = key
                kept = value if skips is None else recorder.graph.select(skips, self._unchanged(key), value)
                parameter.entries[name] = entry_for(self._recorder, parameter.state.layout[name], kept)
                parameter.is_updated = True
        self._shown_state.update({p.tensor: dict(p.entries) for p in self._parameters if p.entries})

    def _require_untouched(self) -> None:
        """By anything but `step`."""
        optimizer = self.optimizer
        shown = {"param_groups": self._shown_groups, "state": self._shown_state}
        self._require_unchanged(shown, {name: getattr(optimizer, name) for name in shown})
        if len(self._groups) != len(self._shown_groups):
            self._require_unchanged({}, shown)
        for old, new in zip(self._groups, self._shown_groups, strict=True):
            self._require_unchanged(old, new)
        for parameter in self._parameters:
            entries = self._shown_state.get(parameter.tensor, {})
            self._require_unchanged(parameter.entries, dict.fromkeys(parameter.entries) | entries)

    def conclude(self) -> list[ParameterState]:
        """Gives the sources their final values. Returns the state that the step updates."""
        self._require_untouched()
        for parameter in self._parameters:
            for key, entry in parameter.entries.items():
                if (value := self._recorder.data_of(entry)) is not parameter.sources[key].value:
                    parameter.sources[key].final = value
            if self.skipped is not None and (started := parameter.sources.get(_STARTED)) and started.final:
                started.final = self._recorder.graph.select(self.skipped, started.value, started.final)
        return [each.state for each in self._parameters if each.is_updated and each.state.layout]

    def state_in_use(self, used: set[Source]) -> list[ParameterState]:
        return [p.state for p in self._parameters if p.is_updated or not used.isdisjoint(p.sources.values())]


def step_unless(
    recorder: Recorder, captures: Sequence[OptimizerCapture], skips: Tensor, step: Callable[[], Any]
) -> Any:
    """Records `step`, which steps optimizers, so that it changes nothing in a call where `skips` holds."""
    with recorder.suspended():
        condition = recorder.data_of(skips)
    try:
        for capture in captures:
            capture.skips = condition
        with recorder.memory.trial() as written:
            result = step()
    finally:
        for capture in captures:
            capture.skips = None
    with recorder.suspended():
        for record, value in written.items():
            kept = recorder.graph.select(condition, recorder.memory.read(record), value)
            recorder.memory.write(record, kept, tracked=False)
    return result


def require_an_update(recorder: Recorder, captures: Sequence[OptimizerCapture]) -> None:
    """A step that can never train is a mistake, of the user's or in what the capture saw of `backward`."""
    stepped = [each for each in captures if each.stepped_at]
    # The gradients of a step that only updates come from earlier calls.
    awaits_gradients = any(each.found is False for each in recorder.gradients.accumulators.values())
    if stepped and not awaits_gradients and not any(each.has_updated for each in stepped):
        refuse(
            "usage",
            "optimizer.step() updates nothing, since none of its parameters has a gradient here",
            "Call backward() between zero_grad() and step(), on a loss that depends on those parameters",
            stepped[0].stepped_at,
        )
