"""The keywords that `compile` and `compile_function` share."""

import difflib
import numbers
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict

import torch

from . import _native
from ._caller import find_caller
from ._capture import Captured
from ._errors import Error

_MAX_THREADS = 4096
_DEFAULT_STREAMS, _MAX_STREAMS = 4, 64
_DEFAULT_MAX_PLANS = 32
_MAX_REPLICAS = 1 << 14
_OLDEST_GPU = 80


class Keywords(TypedDict, total=False):
    """docs/python.md describes each. None means the default."""

    target: str | torch.device | None
    arch: str | None
    memory_budget: int | str | None
    precision: str | None
    streams: int | None
    replicas: int | None
    shard_optimizer: bool | None
    max_threads: int | None
    check_finite: bool | None
    trace_nan: bool | None
    max_plans: int | None
    replace: Mapping[Callable[..., Any], Callable[..., Any]] | None


@dataclass(frozen=True)
class Options:
    settings: _native.Settings
    max_plans: int
    replicas: int | None
    replace: Mapping[Callable[..., Any], Callable[..., Any]] | None
    follows_flags: bool  # whether PyTorch's flags decide the precision

    def settings_for(self, captured: Captured) -> _native.Settings:
        settings = self.settings
        if self.follows_flags:
            products, convolutions = ("tf32" if allowed else "f32" for allowed in captured.tf32)
            settings = settings._replace(precision=(products, convolutions))
        # A scaler finds its scale by overflowing, and skips those steps itself.
        return settings._replace(checks_finite=settings.checks_finite and not captured.scales_gradients)


def _count(keywords: Mapping[str, Any], name: str, default: int, highest: int | None = None) -> int:
    value = keywords.get(name)
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < 1 or (highest is not None and int(value) > highest):
        raise ValueError(f"{name} must be {f'from 1 to {highest}' if highest else 'positive'}, not {value}")
    return int(value)


def _switch(keywords: Mapping[str, Any], name: str) -> bool:
    if not isinstance(value := keywords.get(name), bool | None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _budget(value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, str):
        return _native.parse_bytes(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"memory_budget must be bytes or text such as '2GiB', not {value!r}")
    if not 0 <= float(value) < 2**63:
        raise ValueError(f"memory_budget must be from 0 to 2^63 bytes, not {value}")
    return int(value) if isinstance(value, numbers.Integral) else int(float(value))


def _arch_of(gpu: torch.device) -> str:
    """The newest that the GPU runs."""
    major, minor = torch.cuda.get_device_capability(gpu)
    for capability in range(10 * major + minor, _OLDEST_GPU - 1, -1):
        with suppress(Error):
            return _native.resolve_arch("cuda", f"sm_{capability}")
    raise Error(
        f"{find_caller()}: {gpu} is an sm_{major}{minor} GPU, and plans need sm_{_OLDEST_GPU} (an A100 or "
        "RTX 30) or newer. Run this step in eager, or move the module to the CPU. To compile for another "
        "GPU, name its arch"
    )


def _settings(keywords: Keywords, gpu: torch.device | None) -> _native.Settings:
    target, arch = keywords.get("target"), keywords.get("arch") or ""
    if target is None:
        target = "cuda" if (arch.startswith("sm_") if arch else gpu is not None) else "cpu"
    max_threads = _count(keywords, "max_threads", _native.describe_host().cores, _MAX_THREADS)
    budget = _budget(keywords.get("memory_budget"))
    streams = _count(keywords, "streams", _DEFAULT_STREAMS, _MAX_STREAMS)
    match str(target).partition(":")[0]:
        case "cpu":
            forces = bool(os.environ.get("GRADPLAN_FORCE_REWRITES"))
            arch = _native.resolve_arch("cpu", arch)
            return _native.Settings("cpu", arch, max_threads, budget, forces_rewrites=forces)
        case "cuda":
            arch = _arch_of(gpu) if gpu is not None and not arch else _native.resolve_arch("cuda", arch)
            return _native.Settings("cuda", arch, 1, budget, streams=streams)
    raise ValueError(f"target must be 'cpu' or 'cuda', not {target!r}")


def resolve(keywords: Keywords, gpu: torch.device | None) -> Options:
    """`gpu` is the one that the step's tensors are on."""
    for name in keywords.keys() - Keywords.__annotations__.keys():
        similar = difflib.get_close_matches(name, Keywords.__annotations__, n=1)
        raise TypeError(f"unknown keyword '{name}'" + (f"; did you mean '{similar[0]}'?" if similar else ""))
    if (precision := keywords.get("precision") or "f32") not in _native.PRECISIONS:
        raise ValueError(f"precision must be 'f32', 'tf32' or 'bf16', not {precision!r}")
    replicas = _count(keywords, "replicas", 0, _MAX_REPLICAS) or None
    if not isinstance(keywords.get("replace") or {}, Mapping):
        raise TypeError("replace must be a dict from each function to its equivalent")
    settings = _settings(keywords, gpu)
    return Options(
        settings._replace(
            checks_finite=_switch(keywords, "check_finite"),
            traces_nan=_switch(keywords, "trace_nan"),
            shards_optimizer=_switch(keywords, "shard_optimizer"),
            precision=(precision, precision),
        ),
        _count(keywords, "max_plans", _DEFAULT_MAX_PLANS),
        replicas,
        keywords.get("replace"),
        follows_flags=settings.target == "cuda" and keywords.get("precision") is None,
    )
