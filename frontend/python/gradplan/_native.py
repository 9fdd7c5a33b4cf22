"""The compiler and the runtime, through the C interface in frontend/python/native/api.h.

ctypes releases the GIL for every call.
"""

import ctypes
import importlib.util
import json
import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ._caller import find_caller
from ._errors import BudgetError, CaptureError, DataError, Error, InternalError
from ._progress import run_watched
from ._version import __version__

StrPath = str | os.PathLike[str]
Settings = Mapping[str, Any]  # the compiler's options by name, which driver/options.cpp declares

_log = logging.getLogger("gradplan")


class RunnerCall(ctypes.Structure):
    """See api.h. `is_done` tells the truth even after a KeyboardInterrupt."""

    _fields_ = (
        ("block", c_void_p),
        ("tensors", c_void_p),
        ("stream", c_void_p),
        ("threads", c_int32),
        ("is_done", c_bool),
        ("from_pause", c_int32),
        ("to_pause", c_int32),
    )


_FILE_NAME = "libgradplan_python.so"
_OUT = POINTER(c_void_p)
_FALLIBLE: dict[str, list[Any]] = {
    "describe_host": [],
    "operators": [],
    "describe_options": [],
    "resolve_target": [c_char_p],
    "parse_bytes": [c_char_p, POINTER(c_int64)],
    "hash_memory": [c_void_p, c_int64, POINTER(c_int64)],
    "monitor_create": [_OUT],
    "monitor_doing": [c_void_p],
    "monitor_timings": [c_void_p],
    "monitor_cancel": [c_void_p],
    "compare_samples": [c_char_p],
    "fit_series": [c_char_p],
    "compile": [c_char_p, c_char_p, c_char_p, c_void_p, _OUT, POINTER(c_int64)],
    "plan_load": [c_char_p, _OUT],
    "plan_save": [c_void_p, c_char_p, c_void_p, c_void_p, c_bool],
    "plan_pin": [c_void_p, c_int32, c_bool, _OUT],
    "plan_report": [c_void_p],
    "communicator_create": [c_void_p, _OUT],
    "runner_create": [c_void_p, c_void_p, c_bool, c_int32, c_bool, c_char_p, _OUT, POINTER(c_int64)],
    "runner_run": [c_void_p, POINTER(RunnerCall)],
    "runner_tuning": [c_void_p],
    "arena_allocate": [c_int64, _OUT, _OUT],
    "pinned_allocate": [c_int32, c_int64, _OUT, _OUT],
}
_USER_ERROR, _DATA_ERROR, _BUDGET_ERROR, _OUT_OF_MEMORY = 1, 2, 3, 4


def _library_path() -> Path:
    """A wheel holds the library. A checkout has it in its build folder."""
    package = Path(__file__).resolve().parent
    if (package / _FILE_NAME).exists():
        return package / _FILE_NAME
    build = os.environ.get("GRADPLAN_BUILD_DIR") or package.parents[2] / "build"
    return Path(build).resolve() / "lib" / _FILE_NAME


def _check_version(library: ctypes.CDLL) -> None:
    """Another release's functions may take other arguments, and calling one would crash."""
    found = "unknown"
    if hasattr(library, "gradplan_version"):
        library.gradplan_version.restype = c_char_p
        found = library.gradplan_version().decode(errors="replace")
    if found != __version__:
        raise Error(
            f"this is gradplan {__version__}, but the version of {_library_path()} is {found}. "
            "Install gradplan again or, in a checkout, run tools/setup"
        )


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_library_path()))
    except OSError as error:
        raise Error(f"cannot load gradplan's compiler: {error}. In a checkout, run tools/setup") from None
    _check_version(library)
    library.gradplan_text.restype = c_char_p
    for name, arguments in _FALLIBLE.items():
        getattr(library, f"gradplan_{name}").argtypes = arguments
    for kind in ("monitor", "plan", "communicator", "runner", "arena", "pinned"):
        free = getattr(library, f"gradplan_{kind}_free")
        free.argtypes, free.restype = [c_void_p], None
    return library


@cache
def matching() -> Any:
    """The extension in frontend/python/matching."""
    _library()  # it words what is wrong with an installation
    spec = importlib.util.spec_from_file_location(
        "gradplan_matching", _library_path().with_name("libgradplan_matching.so")
    )
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def _text() -> str:
    return str(_library().gradplan_text().decode(errors="replace"))


def _check(outcome: int, user_error: type[Exception] = Error) -> None:
    if outcome == _USER_ERROR:
        raise user_error(_text())
    if outcome == _DATA_ERROR:
        raise DataError(_text())
    if outcome == _OUT_OF_MEMORY:
        raise MemoryError("gradplan ran out of memory")
    if outcome:
        raise InternalError(_text())


def _c_string(text: StrPath) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} holds a null character")
    return encoded


class _Owner:
    """Frees a native object with itself, but not at exit, when another thread may still be using it."""

    def __init__(self, handle: c_void_p, free: Any) -> None:
        self._handle = handle
        weakref.finalize(self, free, handle).atexit = False


class Host(NamedTuple):
    identity: str  # differs between any two builds of the compiler
    cores: int


def describe_host() -> Host:
    _check(_library().gradplan_describe_host())
    identity, cores = _text().split()
    return Host(identity, int(cores))


@cache
def operators() -> frozenset[str]:
    """The ATen operators that the compiler reads, such as "aten.relu.default"."""
    _check(_library().gradplan_operators())
    return frozenset(_text().split())


class Option(NamedTuple):
    kind: str  # "flag", "count", "bytes", "choice" or "text"
    highest: int
    choices: list[str]


@cache
def options() -> dict[str, Option]:
    _check(_library().gradplan_describe_options())
    return {name: Option(**fields) for name, fields in json.loads(_text()).items()}


def to_json(settings: Settings) -> bytes:
    return json.dumps(settings, ensure_ascii=False, sort_keys=True).encode(errors="replace")


def resolve_target(settings: Settings) -> dict[str, str]:
    """The target and the arch, checked, with the default for either that is missing."""
    _check(_library().gradplan_resolve_target(to_json(settings)))
    return dict(zip(("target", "arch"), _text().split(), strict=True))


def parse_bytes(text: str) -> int:
    count = c_int64()
    _check(_library().gradplan_parse_bytes(_c_string(text), byref(count)), ValueError)
    return count.value


def hash_memory(address: int, size: int) -> int:
    found = c_int64()
    _check(_library().gradplan_hash_memory(address, size, byref(found)))
    return found.value


def compare_samples(state: list[Any], entries: list[Any]) -> None:
    """Takes the two parts of a trace. Raises CaptureError unless its entries compile to the same ops."""
    _check(_library().gradplan_compare_samples(to_json({"state": state, "entries": entries})), CaptureError)


def fit_series(
    series: Sequence[tuple[bool, Sequence[int]]], is_guess: bool
) -> tuple[list[str | None], list[int]]:
    """See frontend/python/native/sizes.h."""
    _check(_library().gradplan_fit_series(to_json({"is_guess": is_guess, "series": series})))
    answer = json.loads(_text())
    return answer["formulas"], answer["doubt"]


class _Monitor(_Owner):
    def __init__(self) -> None:
        handle = c_void_p()
        _check(_library().gradplan_monitor_create(byref(handle)))
        super().__init__(handle, _library().gradplan_monitor_free)

    def doing(self) -> str:
        _check(_library().gradplan_monitor_doing(self._handle))
        return _text()

    def timings(self) -> str:
        _check(_library().gradplan_monitor_timings(self._handle))
        return _text()

    def cancel(self) -> None:
        _check(_library().gradplan_monitor_cancel(self._handle))


class Plan(_Owner):
    def __init__(self, handle: c_void_p) -> None:
        super().__init__(handle, _library().gradplan_plan_free)

    @staticmethod
    def compile(trace: bytes, settings: Settings, sizes: Mapping[str, Any] | None = None) -> "Plan":
        monitor, caller = _Monitor(), find_caller()

        def work() -> Plan:
            handle, minimum = c_void_p(), c_int64()
            results = byref(handle), byref(minimum)
            outcome = _library().gradplan_compile(
                trace, to_json(sizes or {}), to_json(settings), monitor._handle, *results
            )
            if outcome == _BUDGET_ERROR:
                raise BudgetError(f"{caller}: {_text()}", minimum.value)
            _check(outcome, CaptureError)
            return Plan(handle)

        plan = run_watched(work, monitor.doing, monitor.cancel)
        _log.debug("compiled the step of %s\n%s", caller, monitor.timings())
        return plan

    @staticmethod
    def load(path: StrPath) -> "Plan":
        handle = c_void_p()
        _check(_library().gradplan_plan_load(_c_string(path), byref(handle)))
        return Plan(handle)

    def save(
        self,
        path: StrPath,
        values: Sequence[int] = (),
        aliases: Sequence[Sequence[str]] = (),
        *,
        is_cached: bool = False,
    ) -> None:
        """Writes atomically. `values` has the address of each state slot's row-major first value, or 0.

        `aliases` has each slot's other names.
        """
        table = (c_void_p * len(values))(*values) if values else None
        lines = [_c_string("\n".join(names)) for names in aliases]
        texts = (c_char_p * len(lines))(*lines) if lines else None
        _check(_library().gradplan_plan_save(self._handle, _c_string(path), table, texts, is_cached))

    def pinned(self, device: int, is_deterministic: bool) -> "Plan":
        handle = c_void_p()
        _check(_library().gradplan_plan_pin(self._handle, device, is_deterministic, byref(handle)))
        return Plan(handle)

    def report(self) -> dict[str, Any]:
        _check(_library().gradplan_plan_report(self._handle))
        return dict(json.loads(_text()))


class Communicator(_Owner):
    def __init__(self, table: ctypes.Structure) -> None:
        """Takes a `gp_replicas` of runtime/c/gradplan.h."""
        handle = c_void_p()
        _check(_library().gradplan_communicator_create(byref(table), byref(handle)))
        super().__init__(handle, _library().gradplan_communicator_free)


class ReplicaGroup(NamedTuple):
    """The other replicas, if a plan has collectives."""

    communicator: Communicator | None = None
    allows_other_plans: bool = False


class Placement(IntEnum):
    """Where a tensor lies. See runtime/embedded_runner.h."""

    DEVICE = 0
    HOST = 1
    HOST_ONE_WAY = 2


class Runner(_Owner):
    """Runs a plan's one entry on the caller's memory. One thread at a time may use it."""

    def __init__(
        self,
        plan: Plan,
        group: ReplicaGroup,
        device: int = 0,
        placements: Sequence[Placement] = (),
        is_deterministic: bool = False,
    ) -> None:
        """A CUDA plan needs the placement of each state slot, input and output."""
        handle, size = c_void_p(), c_int64()
        communicator = group.communicator._handle if group.communicator else None
        arguments = plan._handle, communicator, group.allows_other_plans, device, is_deterministic
        _check(_library().gradplan_runner_create(*arguments, bytes(placements), byref(handle), byref(size)))
        super().__init__(handle, _library().gradplan_runner_free)
        self._run = _library().gradplan_runner_run
        self.block_bytes = size.value

    def run(self, call: RunnerCall) -> None:
        if outcome := self._run(self._handle, call):
            _check(outcome)

    def tuning(self) -> list[dict[str, Any]]:
        _check(_library().gradplan_runner_tuning(self._handle))
        return list(json.loads(_text()))


class Block(_Owner):
    """Memory that is aligned for an arena."""

    def __init__(self, size: int) -> None:
        handle, address = c_void_p(), c_void_p()
        _check(_library().gradplan_arena_allocate(size, byref(handle), byref(address)))
        super().__init__(handle, _library().gradplan_arena_free)
        self.address = address.value or 0
        self.size = size


class PinnedBlock(_Owner):
    """Host memory that a GPU copies to and from while it computes."""

    def __init__(self, size: int, gpu: int) -> None:
        handle, address = c_void_p(), c_void_p()
        _check(_library().gradplan_pinned_allocate(gpu, size, byref(handle), byref(address)))
        super().__init__(handle, _library().gradplan_pinned_free)
        self.address = address.value or 0
