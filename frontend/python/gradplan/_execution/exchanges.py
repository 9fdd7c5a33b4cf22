"""What a plan exchanges, in a form that ranks with different plans can compare.

The recorder names each exchange, the compiler gives that name to its buffer, and the report lists those.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from .._capture.graph.sources import Bindings, Fetch
from .._capture.graph.trace import Trace
from .._native import Settings

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "from_replica")
_MOST_FINGERPRINTS = 64


def digest_of(*parts: object) -> int:
    """It fits an int64, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big", signed=True)


def _names_in(json: Any) -> Iterator[str]:
    if isinstance(json, dict) and json.get("op") in (*_COLLECTIVES, "parameter_gradient"):
        yield json["args"]["name"]
    elif isinstance(json, (dict, list)):
        for part in json.values() if isinstance(json, dict) else json:
            yield from _names_in(part)


class Naming(NamedTuple):
    bindings: Bindings
    name_of: Callable[[Tensor], str | None]  # as every rank calls that parameter or buffer


class _Part(NamedTuple):
    shape: int  # a digest of all but the names
    names: list[str]
    fetches: list[Fetch]  # of the tensors that the names depend on
    fingerprints: dict[tuple[int, ...], int]  # by their ids


NO_EXCHANGES = digest_of(digest_of([]), [], [])
"""The fingerprint of a plan that ends with none."""


class Exchanges:
    def __init__(self, trace: Trace, settings: Settings, reported: Sequence[dict[str, Any]]) -> None:
        self._trace, self._settings = trace, settings
        self._stretches: list[list[Any]] = [[] for _ in range(trace.pauses + 1)]
        for each in reported:
            self._stretches[each.pop("stretch")].append(each)
        self._parts: dict[tuple[int, int], _Part] = {}

    def within(self, first: int, last: int) -> list[Any]:
        """From the pause `first`, or the top, to the pause `last`, or the end."""
        return [each for stretch in self._stretches[first : last or None] for each in stretch]

    def fingerprint(self, first: int, last: int, naming: Naming | None) -> int:
        """Ranks that have the same one can run those parts of their plans together."""
        if (part := self._parts.get((first, last))) is None:
            part = self._parts[first, last] = self._describe(first, last)
        key = tuple([id(fetch(naming.bindings)) for fetch in part.fetches]) if naming else ()
        if (known := part.fingerprints.get(key)) is None:
            if len(part.fingerprints) >= _MOST_FINGERPRINTS:
                part.fingerprints.clear()
            # The compiler sends equal values only once, so the names of all count too.
            everything = None if last else self.names(naming)
            sent = [self._actual(name, naming) for name in part.names]
            known = part.fingerprints[key] = digest_of(part.shape, sent, everything)
        return known

    def _describe(self, first: int, last: int) -> _Part:
        shape, names, subjects = [], [], self._trace.replicas.subjects
        for exchange in self.within(first, last):
            shape.append([self._settings["target"], exchange | {"results": len(exchange["results"])}])
            for result in exchange["results"]:
                name, _, strides = result["name"].partition(".by.")
                is_lost = name in _COLLECTIVES or name.startswith("d.")
                shape.append(
                    [result["dtype"], result["shape"], strides, is_lost and self._trace.body["nodes"]]
                )
                names.append(name)
        used = dict.fromkeys((*names, *(() if last else self._recorded_names)))
        return _Part(digest_of(shape), names, [subjects[each][1] for each in used if each in subjects], {})

    def _actual(self, name: str, naming: Naming | None) -> str:
        """A plan serves whatever tensors a call has in the places of those that it was recorded with."""
        if naming is None or (subject := self._trace.replicas.subjects.get(name)) is None:
            return name
        stem, fetch = subject
        own = naming.name_of(fetch(naming.bindings))
        return name if own is None else stem + own

    @cached_property
    def _recorded_names(self) -> set[str]:
        return set(_names_in(self._trace.body["nodes"]))

    def names(self, naming: Naming | None) -> list[str]:
        """Of the exchanges that the recorder has asked for."""
        return sorted(self._actual(each, naming) for each in self._recorded_names)

    @cached_property
    def shapes_and_options(self) -> int:
        """What the ranks of a strict step must also share, unless the code calls torch.distributed."""
        if self._trace.replicas.has_own_calls:
            return 0
        shapes = [slot.shape for slot, supply in self._trace.inputs.items() if supply.traits is not None]
        return digest_of(shapes, sorted(x for x in self._settings.items() if x[0] != "max_threads"))


def without_pauses(trace: Trace) -> Trace:
    """For when Python has ended. Pauses shape the buckets, so ranks that pause differently may need it.

    It leaves the outputs of the pauses unwritten, since even to compute them could change when it gathers.
    """

    def plain(node: dict[str, Any]) -> dict[str, Any]:
        if node["op"] in ("input", "read"):
            return node | {"args": {key: each for key, each in node["args"].items() if key != "after"}}
        return node

    return replace(
        trace,
        body=trace.body | {"nodes": [plain(each) for each in trace.body["nodes"] if each["op"] != "pause"]},
        inputs={slot: replace(supply, after=0) for slot, supply in trace.inputs.items()},
        state={slot: replace(supply, after=0) for slot, supply in trace.state.items()},
        pauses=0,
    )
