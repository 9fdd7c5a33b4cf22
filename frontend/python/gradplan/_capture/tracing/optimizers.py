"""Records the entries that step an optimizer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..base import internals, stock_optimizers
from ..base.locations import Line, refuse
from ..graph.nodes import Value, type_of
from ..graph.optimizer_state import Layout, Place, cell_for, dtype_for, name_of_place
from ..graph.own_state import OwnState
from ..graph.sources import Fetch, NumberCell, Source
from ..log.entries import NumberRef, fill
from ..recorder.optimizer_parameters import Parameter, entry_for
from ..recorder.sparse_rows import refuse_sparse
from ..recorder.tensors import Number
from ..recorder.updates import Update, layout_of
from .feed import Feed, number_at

_FLAG = (torch.bool, ())


class Steps:
    """All of one optimizer's steps on a path."""

    def __init__(self, feed: Feed, optimizer: Optimizer) -> None:
        self._feed, self._recorder, self.optimizer = feed, feed.recorder, optimizer
        self.line: Line | None = None  # of the last
        self.has_updated = False
        self.skipped: Value | None = None  # if every step so far could be skipped: whether all were
        self.own_state: dict[Parameter, OwnState] = {}
        self._parameters: dict[tuple[int, ...], Parameter] = {}
        self._settings: dict[Place, Number] = {}
        self._is_started: dict[Parameter, Fetch] = {}
        self._started: list[Source] = []
        self._sources: dict[tuple[Parameter, str], Source] = {}

    def setting(self, place: Place, ref: NumberRef) -> Number:
        """In a dry run a hyperparameter keeps its value, so all steps share it."""
        request = self._feed.request
        if not request.is_dry or place not in self._settings:
            name = request.names.prefix_of(self.optimizer) + name_of_place(place)
            cell = self._cell(place, torch.float64)
            self._settings[place] = self._feed.setting(ref, name, "hyperparameter", cell)
        return self._settings[place]

    def _cell(self, key: Any, dtype: torch.dtype) -> NumberCell:
        """The entries of a saved plan share the state whose tensor is the same."""
        return cell_for(self.optimizer, key, dtype) if self._feed.request.is_saved else NumberCell(dtype)

    def _options(self, number: int, names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
        def option(key: str, index: int | None, value: Any) -> Any:
            if type(value) in (tuple, list) and index is None:
                return type(value)(option(key, i, item) for i, item in enumerate(value))
            if type(value) is NumberRef:
                return self.setting((number, key, index), value)
            return False if key in stock_optimizers.KERNEL_CHOICES else fill(value, self._feed.value_of)

        return {key: option(key, None, value) for key, value in zip(names, values, strict=True)}

    def _name_of(self, parameter: Tensor) -> str:
        outside = self._feed.outside.get(self._feed.positions[id(parameter)])
        return outside.source.name if outside else f"tensor.{self._feed.positions[id(parameter)]}"

    def _real(self, parameter: Tensor) -> Tensor:
        real: Tensor = self._feed.bindings.tensors[self._feed.positions[id(parameter)]]
        return real

    def name_state(self, groups: Sequence[Any]) -> None:
        """Before the entry's tensors are admitted."""
        feed = self._feed
        for _, _, parameters, layouts, state, _ in groups:
            refs = iter(state)
            for parameter, layout in zip(parameters, layouts, strict=True):
                for key in layout.names:
                    name = feed.request.names.of_state(
                        self.optimizer, self._name_of(feed.value_of(parameter)), key
                    )
                    feed.request.names.add(feed.bindings.tensors[next(refs).index], name)

    def step_stock(
        self, kind: type, groups: Sequence[Any], skips: Tensor | None, scale: Tensor | None
    ) -> None:
        """`groups` still hold references."""
        recorder, value_of = self._recorder, self._feed.value_of
        options, parameters, tensors = [], [], []
        for number, (names, values, refs, layouts, state, started) in enumerate(groups):
            options.append(self._options(number, names, values))
            remaining = map(value_of, state)
            for ref, layout, flag in zip(refs, layouts, started, strict=True):
                tensor, entries = value_of(ref), {key: next(remaining) for key in layout.names}
                key = (id(tensor), *map(id, entries.values()))
                if (parameter := self._parameters.get(key)) is None:
                    kinds: Layout = {name: type_of(each) for name, each in entries.items()}
                    parameter = self._parameters[key] = Parameter(tensor, number, kinds)
                    self._is_started[parameter] = partial(number_at, flag.index)  # type: ignore[assignment]
                parameter.entries = dict(entries)
                parameters.append(parameter)
                tensors.append(entries)
        sparse = [each for each in parameters if recorder.gradients.accumulator(each.tensor).lookups]
        for number in {each.group for each in sparse}:
            names, values = groups[number][:2]
            self._require_sparse_update(kind, options[number], dict(zip(names, values, strict=True)))
        if scale is not None:
            with recorder.interception.resume(), torch.no_grad():
                for parameter in parameters:
                    parameter.tensor.grad.div_(scale)  # type: ignore[union-attr]
        optimizer = stock_optimizers.build(kind, options, {})
        step = torch.no_grad()(partial(stock_optimizers.step, optimizer))
        with recorder.gradients.as_dense([each.tensor for each in sparse]):
            self._update(optimizer, step, options, parameters, skips)
        for parameter, entries in zip(parameters, tensors, strict=True):
            for name, tensor in entries.items():
                if parameter.entries[name] is not tensor:
                    value = recorder.data_of(parameter.entries[name])
                    recorder.memory.write(recorder.record_of(tensor), value, tracked=False)

    def _require_sparse_update(self, kind: type, options: dict[str, Any], given: dict[str, Any]) -> None:
        """Eager refuses any other, or keeps a sparse momentum."""
        with self._recorder.interception.resume():
            moves_every_row = any(options.get(key, 0) != 0 for key in ("momentum", "weight_decay"))
        if kind not in (torch.optim.SGD, torch.optim.Adagrad) or moves_every_row or given.get("fused"):
            refuse_sparse("give this optimizer")

    def step_own(self, groups: Sequence[Any], skips: Tensor | None, closure_results: list[Any]) -> None:
        """Runs any optimizer's own code, for a plan that will have no Python to do so."""
        recorder, optimizer = self._recorder, internals.copy_of(self.optimizer)
        options, parameters = [], []
        for number, (names, values, refs) in enumerate(groups):
            options.append(self._options(number, names, values))
            for tensor in (self._feed.bindings.tensors[ref.index] for ref in refs):
                if (parameter := self._parameters.get((id(tensor),))) is None:
                    parameter = self._parameters[id(tensor),] = Parameter(tensor, number)
                    self.own_state[parameter] = state = OwnState(self.optimizer, tensor)
                    self._is_started[parameter] = lambda _, state=state: state.is_started()  # type: ignore[misc]
                    self.declare_state(parameter, layout_of(optimizer, self.optimizer.state.get(tensor)))
                parameters.append(parameter)

        def closure() -> Any:
            if not recorder.memory.is_trial_clean or isinstance(optimizer, torch.optim.LBFGS):
                refuse(
                    "optimizer",
                    "the optimizer evaluates its closure at several points",
                    "Compile the closure alone, with no optimizer, and give the step to optimizer.step",
                )
            return closure_results[0]

        step = partial(type(optimizer).step, optimizer, *[closure] * len(closure_results))
        self._update(optimizer, step, options, parameters, skips)

    def _update(
        self,
        optimizer: Optimizer,
        step: Any,
        groups: list[Any],
        parameters: list[Parameter],
        skips: Tensor | None,
    ) -> None:
        graph = self._recorder.graph
        flag = None if skips is None else graph.as_flag(self._recorder.data_of(skips))
        self.has_updated |= Update(self._recorder, optimizer, step, groups, self).run(parameters, flag)
        if flag is not None and self.skipped is not None:
            self.skipped = graph.select(self.skipped, flag, self.skipped)
        else:
            self.skipped = None if self.line else flag
        self.line = self._feed.entry.line

    def _source(self, parameter: Parameter, key: str, kind: Any, fetch: Fetch) -> Source:
        name = self._feed.request.names.of_state(self.optimizer, self._name_of(parameter.tensor), key)
        source = self._recorder.sources.add(name.text, "optimizer", kind, fetch)
        source.fresh = name.fresh
        return source

    def declare_state(self, parameter: Parameter, layout: Layout) -> None:
        parameter.layout, state = layout, self.own_state[parameter]
        for key, kind in layout.items():
            source = self._source(parameter, key, dtype_for(kind), partial(state.fetch, key))
            source.traits = state.declare(key, kind)
            self._sources[parameter, key] = source
            parameter.entries[key] = entry_for(self._recorder, kind, source.value)

    def declare_started(self, parameter: Parameter) -> Value:
        cell = self._cell((id(self._real(parameter.tensor)), "started"), torch.bool)
        is_started = self._is_started[parameter]
        source = self._source(parameter, "started", _FLAG, lambda bindings: cell.fill(is_started(bindings)))  # type: ignore[arg-type]
        source.is_refilled = True
        self._started.append(source)
        return source.value

    def conclude(self) -> None:
        """Gives the sources their final values."""
        graph = self._recorder.graph
        for (parameter, key), source in self._sources.items():
            if (value := self._recorder.data_of(parameter.entries[key])) is not source.value:
                source.final = value
        for source in self._started:
            source.final = graph.constant(1, _FLAG)
            if self.skipped is not None:
                source.final = graph.select(self.skipped, source.value, source.final)
        for parameter, state in self.own_state.items():
            state.may_be_new, state.is_updated = parameter.may_be_new, parameter.is_updated
