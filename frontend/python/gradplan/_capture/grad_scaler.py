"""Records a GradScaler's work: it scales, skips and updates inside the plan, on the scaler's own tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from .call import Call
from .captured import Binding
from .internals import ScalerState
from .optimizers import OptimizerCapture, step_unless
from .patching import Patches
from .recorder import Recorder
from .sources import INPUT, NumberCell, Setting, Source

_METHODS = ("scale", "unscale_", "step", "update", "get_scale")


@dataclass
class _Progress:
    """How far one optimizer has come since the last `update()`."""

    stage: OptState
    overflowed: Tensor


class ScalerCapture:
    """Has the methods of one enabled GradScaler, which it leaves unchanged."""

    def __init__(
        self, recorder: Recorder, scaler: GradScaler, name: str, optimizers: Sequence[OptimizerCapture]
    ) -> None:
        self._recorder, self._name, self._optimizers = recorder, name, optimizers
        self._state = state = ScalerState(scaler)
        self._written: list[tuple[Source, Tensor]] = []
        self._found_stages: dict[int, OptState] | None = None  # as the call finds them, if that matters
        self._progress: dict[int, _Progress] = {}  # by the id of the optimizer
        self._scale = self._declare("scale", torch.float32, state.scale, state.first_scale())
        self._tracker = self._declare("growth_tracker", torch.int32, state.growth_tracker, 0)
        self._settings = {key: self._setting(key) for key in ScalerState.SETTINGS}

    def _declare(
        self, key: str, dtype: torch.dtype, get: Callable[[torch.device], Tensor], fresh: float
    ) -> Tensor:
        device = self._recorder.device
        source = self._recorder.sources.add(
            f"{self._name}.{key}", "optimizer", (dtype, ()), lambda _: get(device)
        )
        source.fresh = fresh
        self._written.append((source, self._recorder.new_tensor(source.value)))
        return self._written[-1][1]

    def _setting(self, key: str) -> Any:
        state = self._state
        setting = Setting(lambda _: state.setting(key), state.setting(key))
        cell = state.shared(key, partial(NumberCell, torch.float64))
        source = self._recorder.sources.add_setting(f"{self._name}.{key}", "hyperparameter", cell, setting)
        return self._recorder.new_number(source.value)

    def _resume(self) -> dict[int, _Progress]:
        """Takes up an iteration that eager code or another step has begun."""
        if self._found_stages is None:
            recorder, state = self._recorder, self._state
            self._found_stages = state.stages()
            with recorder.suspended():
                for key, stage in self._found_stages.items():
                    fetch = partial(lambda key, _: state.found_inf(key), key)
                    source = recorder.sources.add(
                        f"{self._name}.found_inf", INPUT, (torch.float32, ()), fetch
                    )
                    found_inf = recorder.new_tensor(recorder.graph.convert(source.value, torch.bool))
                    self._progress[key] = _Progress(stage, found_inf)
        return self._progress

    def scale(self, outputs: Tensor | Iterable[Any]) -> Any:
        if isinstance(outputs, Tensor):
            return outputs * self._scale
        if not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, (list, tuple)) else scaled

    def get_scale(self) -> float:
        return self._scale.item()

    def unscale_(self, optimizer: Optimizer) -> None:
        if (earlier := self._resume().get(id(optimizer))) is not None:
            done = "step()" if earlier.stage is OptState.STEPPED else "unscale_()"
            raise RuntimeError(f"unscale_() comes after {done} on this optimizer, with no update() between")
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if any(grad.dtype == torch.float16 for grad in grads) and not optimizer.defaults.get("fused"):
            raise ValueError("Attempting to unscale FP16 gradients.")
        with torch.no_grad():
            flags = [torch.ones((), dtype=torch.bool), *(grad.isfinite().all() for grad in grads)]
            inverse = self._scale.double().reciprocal().float()
            for grad in grads:
                grad.mul_(inverse)
        self._progress[id(optimizer)] = _Progress(OptState.UNSCALED, ~torch.stack(flags).all())

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        if id(optimizer) not in self._resume():
            self.unscale_(optimizer)
        progress = self._progress[id(optimizer)]
        if progress.stage is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        progress.stage = OptState.STEPPED
        step = partial(optimizer.step, *args, **kwargs)
        return step_unless(self._recorder, self._optimizers, progress.overflowed, step)

    @torch.no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        progress, scale, tracker = self._resume(), self._scale, self._tracker
        if new_scale is not None:
            scale.copy_(torch.as_tensor(new_scale, dtype=torch.float32).reshape(()))
        elif not progress:
            raise RuntimeError("No inf checks were recorded prior to update.")
        else:
            overflowed = torch.stack([each.overflowed for each in progress.values()]).any()
            is_due = (tracker + 1).double() == self._settings["growth_interval"]
            grown = (scale.double() * self._settings["growth_factor"]).float()
            shrunk = (scale.double() * self._settings["backoff_factor"]).float()
            scale.copy_(torch.where(overflowed, shrunk, torch.where(is_due & grown.isfinite(), grown, scale)))
            tracker.copy_(torch.where(overflowed | is_due, 0, tracker + 1))
        progress.clear()

    def conclude(self) -> dict[int, tuple[OptState, Tensor]] | None:
        """Gives the sources their final values.

        Returns what is left for a later `update()`, or None if the step had no part in an iteration.
        """
        recorder = self._recorder
        for source, tensor in self._written:
            if (value := recorder.data_of(tensor)) is not source.value:
                source.final = value
        if self._found_stages is None:
            return None
        flags = {key: recorder.data_of(each.overflowed) for key, each in self._progress.items()}
        return {
            key: (each.stage, recorder.new_tensor(recorder.graph.convert(flags[key], torch.float32)))
            for key, each in self._progress.items()
        }

    @property
    def spans_calls(self) -> bool:
        return bool(self._found_stages or self._progress)

    def guard(self) -> Callable[[Call], str | None]:
        state, found = self._state, self._found_stages
        return lambda _: None if found is None or state.stages() == found else "the GradScaler's stage"

    def hand_over(
        self, outputs: dict[int, tuple[OptState, int]]
    ) -> Callable[[Binding, Sequence[Tensor]], None]:
        """The effect that leaves the scaler as the step would have. It takes the index of each flag."""
        state = self._state
        return lambda _, results: state.set_progress(
            {key: (stage, results[index]) for key, (stage, index) in outputs.items()}
        )


def patch(
    patches: Patches, recorder: Recorder, optimizers: Sequence[OptimizerCapture]
) -> list[ScalerCapture]:
    """Returns a list that grows as the code uses scalers."""
    captures: list[ScalerCapture] = []
    by_scaler: dict[GradScaler, ScalerCapture] = {}

    def call(name: str, original: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, *args, **kwargs)
        if scaler not in by_scaler:
            with recorder.suspended():
                prefix = f"scaler.{len(captures)}" if captures else "scaler"
                captures.append(ScalerCapture(recorder, scaler, prefix, optimizers))
            by_scaler[scaler] = captures[-1]
        return getattr(by_scaler[scaler], name)(*args, **kwargs)

    for name in _METHODS:
        patches.function(GradScaler, name, partial(call, name))
    return captures
