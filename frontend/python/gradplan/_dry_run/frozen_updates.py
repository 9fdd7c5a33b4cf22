"""Finds the optimizers' hyperparameters and state, for a call that skips their Python."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._capture.base import internals
from .._capture.base.traits import Traits, TraitsGuard, traits_of
from .._capture.graph.optimizer_state import (
    Place,
    count_step,
    entries_of,
    map_settings,
    read_place,
)
from .._capture.graph.sources import Bindings
from .._capture.log.entries import Marker, NumberRef
from .._execution.shards import first_zeros
from .._options import Options
from .._replay.tree import Node, PathPlan
from .stage import DryRun, Stage

_NO_STATE: Mapping[str, Any] = {}


class _State(NamedTuple):
    """What a stock optimizer keeps for one parameter."""

    optimizer: Optimizer
    parameter: Tensor
    started: int  # the index of the number that says whether it has any yet
    entries: list[tuple[str, int, Traits]]  # each with its key and its position


Born = list[tuple[Optimizer, Tensor, dict[str, Tensor]]]
"""The state that a call has made, and that the optimizers get if it steps them."""


def _scaling_of(scaler: GradScaler) -> tuple[float, ...]:
    if not scaler.is_enabled():
        return ()
    return scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()


class Updates:
    def __init__(self, run: DryRun, stage: Stage, traits: Mapping[int, Traits]) -> None:
        """`traits` are those of the outside tensors, by position."""
        self._objects: list[Any] = list(run.call.objects)
        self._scalers = [each for _, each in stage.reachable.of_kind(GradScaler)]
        self._stepped: list[Optimizer] = []
        self._option_names: dict[Optimizer, list[Sequence[str]]] = {}  # for each group
        self._settings: list[tuple[int, Optimizer, Place]] = []
        self._state: list[_State] = []
        for node in run.call.node.path():
            if node.function is Marker.SYMBOL and not isinstance(origin := node.args[1], str):
                self._settings.append((node.args[0].index, self._objects[origin[0].index], origin[1]))
            elif node.function in (Marker.STEP, Marker.OWN_STEP):
                self._add_step(node, run, traits)
        entries = [entry for each in self._state for entry in each.entries]
        self.positions = [position for _, position, _ in entries]
        self.started = [each.started for each in self._state]
        self._keys = [
            (each.optimizer, each.parameter, [key for key, *_ in each.entries]) for each in self._state
        ]
        self._guard = TraitsGuard([each for *_, each in entries])
        self._parameters_and_options: Any = None

    def _add_step(self, node: Node, run: DryRun, traits: Mapping[int, Traits]) -> None:
        optimizer, is_stock = self._objects[node.args[0].index], node.function is Marker.STEP
        groups = node.args[2 if is_stock else 1]
        self._stepped.append(optimizer)
        self._option_names[optimizer] = [names for names, *_ in groups]
        for number, (names, values, *_) in enumerate(groups):
            for key, value in zip(names, values, strict=True):
                items: Iterable[Any] = enumerate(value) if type(value) in (tuple, list) else [(None, value)]
                for index, item in items:
                    if type(item) is NumberRef:
                        self._settings.append((item.index, optimizer, (number, key, index)))
        known = {each.entries[0][1] for each in self._state}
        for _, _, parameters, layouts, state, started in groups if is_stock else ():
            positions = (ref.index for ref in state)
            for parameter, layout, flag in zip(parameters, layouts, started, strict=True):
                entries = [(key, at := next(positions), traits[at]) for key in layout.names]
                if entries and entries[0][1] not in known:  # a later step of the call has the same state
                    self._state.append(_State(optimizer, run.outside[parameter.index], flag.index, entries))

    def _form(self) -> list[Any]:
        """All that shapes the updates, but the hyperparameters' values."""
        form: list[Any] = list(map(_scaling_of, self._scalers))
        for optimizer, names in self._option_names.items():
            form.append(len(optimizer.param_groups))
            for group, keys in zip(optimizer.param_groups, names, strict=False):
                options = map_settings(0, {key: group.get(key) for key in keys}, lambda *_: None)
                form += (list(map(id, group["params"])), options)
        return form

    def settle(self) -> None:
        """Once the dry run's stage has given the optimizers their own numbers back."""
        self._parameters_and_options = self._form()

    def bind(self, bindings: Bindings) -> list[Any] | str:
        """Gives the state for `positions`, with None for what is not there yet, or else what has changed.

        The numbers at `started` must be 1.
        """
        if self._form() != self._parameters_and_options:
            return "the options or the parameters of an optimizer or a scaler"
        numbers, bindings.objects = bindings.numbers, self._objects
        for index, optimizer, place in self._settings:
            numbers[index] = read_place(optimizer, place)
        found: list[Any] = []
        for optimizer, parameter, keys in self._keys:
            found += map(optimizer.state.get(parameter, _NO_STATE).get, keys)
        if self._guard.holds(found):
            return found
        for optimizer, parameter, started, entries in self._state:
            if not (state := entries_of(optimizer.state.get(parameter))):
                numbers[started] = 0.0
            for key, _, traits in entries if state else ():
                if not isinstance(tensor := state.get(key), Tensor) or traits_of(tensor) != traits:
                    return f"the form of an optimizer's '{key}'"
        return found

    def bear(self, bindings: Bindings, options: Options) -> Born:
        """Fills in, as zeros, the state that is not there yet."""
        born: Born = []
        tensors, has_all = bindings.tensors, all(map(bindings.numbers.__getitem__, self.started))
        for optimizer, parameter, _, entries in () if has_all else self._state:
            if tensors[entries[0][1]] is None:
                for _, position, traits in entries:
                    tensors[position] = first_zeros(traits, options.may_move(traits.device))
                born.append((optimizer, parameter, {key: tensors[at] for key, at, _ in entries}))
        return born

    def commit(self, plan: PathPlan, outputs: Sequence[Tensor], born: Born) -> None:
        own_state, skipped = plan.outcome.own_state, []
        # To ask waits for the device, so it asks only while state is new.
        if born or not all(each.is_started() for each in own_state if each.is_updated):
            skipped = [self._objects[i] for i, at in plan.outcome.skipped.items() if outputs[at].item()]
        for optimizer, parameter, state in born:
            if optimizer not in skipped:
                optimizer.state[parameter] = state
        for each in own_state:
            if each.optimizer not in skipped:
                each.commit()
        for optimizer in self._stepped:
            setattr(optimizer, internals.STEP_WAS_CALLED, True)
            count_step(optimizer)
