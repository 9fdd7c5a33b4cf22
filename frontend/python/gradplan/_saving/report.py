"""Describes the plan that saving a step would write."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _cache
from .._capture.base.traits import traits_of
from .._capture.graph.sources import Bindings, Fetch
from .._capture.log.entries import Marker
from .._dry_run.ahead import rehearse
from .._dry_run.stage import DryRun, Stage
from .._execution.executable import ENTRY
from .._native import Settings
from .._replay.paths import Paths
from .entry import SavedEntry, saved_entry

_WITH_RUN_TIME_NUMBERS = (Marker.STEP, Marker.OWN_STEP, Marker.SYMBOL)


def settings_for(paths: Paths, entry: SavedEntry) -> Settings:
    return {**paths.options.settings_for(entry.trace), "replicas": entry.trace.replicas.count}


def _key_of(run: DryRun, stage: Stage) -> Any:
    """Equal for the runs that would be saved as the same plan."""
    numbers = [
        run.call.numbers[node.parent.counts[1] : node.counts[1]]
        for node in run.call.node.path()
        if node.parent and node.function not in _WITH_RUN_TIME_NUMBERS
    ]
    state = [(id(each), traits_of(each)) for each in stage.state]
    return run.call.node, repr(numbers), state, [each.name for each in run.changes]


class Reporter:
    """Each report needs a dry run, since the step may have changed. Mostly that finds the same path."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._key: Any = None
        self._report: dict[str, Any] = {}
        self._hyperparameters: dict[str, Fetch] = {}

    def report(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        def take(run: DryRun, stage: Stage) -> tuple[Any, SavedEntry | None, list[Any]]:
            key = _key_of(run, stage)
            return key, None if key == self._key else saved_entry(run, stage), run.call.numbers

        with self._paths.lock:
            bindings = Bindings()
            key, entry, bindings.numbers = rehearse(self._paths, args, kwargs, take, is_pure=True, repeats=0)
            if entry is not None:
                self._learn(entry)
                self._key = key
            report = copy.deepcopy(self._report)
            report["hyperparameters"] |= {
                name: float(x(bindings)) for name, x in self._hyperparameters.items()
            }
            return report

    def _learn(self, entry: SavedEntry) -> None:
        trace = entry.trace
        state = [slot.to_json() for slot in trace.state]
        self._report = _cache.plan_for(state, [trace.entry(ENTRY)], settings_for(self._paths, entry)).report()
        self._hyperparameters = {
            slot.name: supply.fetch for slot, supply in trace.state.items() if slot.role == "hyperparameter"
        }
