"""The keywords that `jit`, `compile` and `compile_function` share."""

import difflib
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from . import _native
from ._caller import find_caller
from ._capture.base import internals
from ._capture.graph.trace import Trace
from ._errors import Error

_DEFAULT_MAX_PLANS = 32
_OLDEST_GPU = 80
_SHARDING = ("shard_optimizer", "shard_parameters")
_ONLY_IN_PLANS = (*_SHARDING, "check_finite", "trace_nan")


class Keywords(TypedDict, total=False):
    """docs/options.md describes each. None means the default."""

    target: str | torch.device | None
    arch: str | None
    memory_budget: int | str | None
    host_budget: int | str | None
    precision: str | None
    streams: int | None
    replicas: int | None
    shard_optimizer: bool | None
    shard_parameters: bool | None
    max_threads: int | None
    check_finite: bool | None
    trace_nan: bool | None
    max_plans: int | None
    frozen: bool | None
    replace: Mapping[Callable[..., Any], Callable[..., Any]] | None


class Options:
    """The keywords, checked. `gpu` is the one that the step's tensors are on, if that is known by now."""

    def __init__(self, keywords: Keywords, gpu: torch.device | None, is_target_known: bool) -> None:
        for name in keywords.keys() - Keywords.__annotations__.keys():
            similar = difflib.get_close_matches(name, Keywords.__annotations__, n=1)
            raise TypeError(
                f"unknown keyword '{name}'" + (f"; did you mean '{similar[0]}'?" if similar else "")
            )
        self.replace = keywords.get("replace") or {}
        if not isinstance(self.replace, Mapping):
            raise TypeError("replace must be a dict from each function to its equivalent")
        self.replacements = _by_key(self.replace)
        self.frozen = keywords.get("frozen") or False
        if not isinstance(self.frozen, bool):
            raise TypeError(f"frozen must be True or False, not {self.frozen!r}")
        max_plans = keywords.get("max_plans")
        self.max_plans = _DEFAULT_MAX_PLANS if max_plans is None else _count("max_plans", max_plans)
        self.settings = _settings(keywords, gpu)
        self.replicas: int | None = self.settings.get("replicas")
        self.forbidding_eager = ["memory_budget"] if "memory_budget" in self.settings else []
        self.forbidding_eager += filter(self.settings.get, _ONLY_IN_PLANS)
        self.allows_eager = not self.forbidding_eager
        self._moves_state = "memory_budget" in self.settings or any(map(self.settings.get, _SHARDING))
        self._keywords, self._is_target_known = keywords, is_target_known

    def may_move(self, device: torch.device) -> bool:
        """Whether a plan may take the memory of a parameter or of optimizer state on that device."""
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return self._moves_state and (has_ranks or device.type == "cuda")

    def settings_for(self, trace: Trace) -> _native.Settings:
        is_elsewhere = not self._is_target_known and trace.device.type == "cuda"
        settings = _settings(self._keywords, trace.device) if is_elsewhere else dict(self.settings)
        if settings["target"] == "cuda" and "precision" not in settings:
            precisions = ("tf32" if allowed else "f32" for allowed in trace.tf32)
            settings.update(zip(("precision", "convolution_precision"), precisions, strict=True))
        if trace.scales_gradients:  # A scaler finds its scale by overflowing, and skips those steps.
            settings["check_finite"] = False
        return settings


def _by_key(replace: Mapping[Any, Any]) -> dict[Any, Callable[..., Any]]:
    """Under each object by which a function may come to us: `Function.apply` as its class."""
    keys = ((key, new) for old, new in replace.items() for key in internals.keys_for(old))
    return {
        owner if isinstance(owner := getattr(key, "__self__", None), type) else key: new for key, new in keys
    }


def _count(name: str, value: object, highest: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < 1 or (highest is not None and int(value) > highest):
        raise ValueError(f"{name} must be {f'from 1 to {highest}' if highest else 'positive'}, not {value}")
    return int(value)


def _bytes(name: str, value: object) -> int:
    if isinstance(value, str):
        return _native.parse_bytes(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be bytes or text such as '2GiB', not {value!r}")
    if not 0 <= float(value) < 2**63:
        raise ValueError(f"{name} must be from 0 to 2^63 bytes, not {value}")
    return int(value) if isinstance(value, numbers.Integral) else int(float(value))


def _checked(name: str, value: object, option: _native.Option) -> object:
    """The value as JSON can hold it."""
    match option.kind:
        case "count":
            return _count(name, value, option.highest)
        case "bytes":
            return _bytes(name, value)
        case "flag" if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        case "text" if not isinstance(value, str):
            raise TypeError(f"{name} must be text, not {value!r}")
        case "choice" if value not in option.choices:
            *others, last = map(repr, option.choices)
            raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    return value


def _arch_of(gpu: torch.device) -> str:
    """The newest that the GPU runs."""
    major, minor = torch.cuda.get_device_capability(gpu)
    for capability in range(10 * major + minor, _OLDEST_GPU - 1, -1):
        with suppress(Error):
            return _native.resolve_target({"arch": f"sm_{capability}"})["arch"]
    raise Error(
        f"{find_caller()}: {gpu} is an sm_{major}{minor} GPU, and plans need sm_{_OLDEST_GPU} (an A100 or "
        "RTX 30) or newer. Run this step in eager, or move the module to the CPU. To compile for another "
        "GPU, name its arch"
    )


def _settings(keywords: Mapping[str, Any], gpu: torch.device | None) -> dict[str, Any]:
    given = {name: value for name, value in keywords.items() if value is not None}
    if "target" in given:
        given["target"] = str(given["target"]).partition(":")[0]
    elif gpu is not None and not given.get("arch"):
        given["target"] = "cuda"
    declared = _native.options()
    settings = {name: _checked(name, given[name], declared[name]) for name in given if name in declared}
    if gpu is not None and settings.get("target") == "cuda" and not settings.get("arch"):
        settings["arch"] = _arch_of(gpu)
    settings |= _native.resolve_target(settings)
    if settings["target"] == "cpu":
        settings.setdefault("max_threads", _native.describe_host().cores)
    return settings
