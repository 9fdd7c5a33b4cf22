"""A workload's loss, gradients and buffers against eager in float64."""

import copy
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

import gradplan
from benchmarks import precisions
from benchmarks.workloads import load
from benchmarks.workloads.common import without_kinks

from .session import Figures, Session

# An error may be this share of its tensor's largest value, or else a few times eager's own.
_BOUNDS = {"f32": 1e-3, "default": 2e-2, "tf32": 2e-2, "f16": 2e-2, "bf16": 1e-1}
_BOUND_FOR_TINY_F32 = 1e-4
_TIMES_EAGERS = 4
_NOISE = 1e-3  # a tensor is judged as if it were at least this share of the largest of its kind


def _collect(module: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    grads = {f"grad.{name}": p.grad for name, p in module.named_parameters() if p.grad is not None}
    tensors = {"loss": loss, **grads, **dict(module.named_buffers())}
    return {name: tensor.detach().to("cpu", torch.float64) for name, tensor in tensors.items()}


def _differentiate(module: nn.Module, precision: str, *inputs: Tensor) -> Tensor:
    with precisions.autocast(precision, inputs[0].device):
        loss: Tensor = module(*inputs)
    loss.backward()
    return loss.detach()


def _in_eager(module: nn.Module, inputs: Sequence[Tensor], precision: str) -> dict[str, Tensor]:
    """Row-major, since on the CPU PyTorch 2.10 gets some gradients of channels_last convolutions wrong."""
    dtype = torch.float64 if precision == "f64" else torch.float32
    module = copy.deepcopy(module).to(dtype)
    for parameter in module.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    inputs = [(x.to(dtype) if x.is_floating_point() else x).contiguous() for x in inputs]
    return _collect(module, _differentiate(module, precision, *inputs))


def _worst_error(got: dict[str, Tensor], expected: dict[str, Tensor]) -> tuple[float, str]:
    if got.keys() != expected.keys():
        return math.inf, min(got.keys() ^ expected.keys())
    largest = {name: tensor.abs().max().item() for name, tensor in expected.items()}
    noise = _NOISE * max(value for name, value in largest.items() if name.startswith("grad."))
    errors = []
    for name, wanted in expected.items():
        scale = max(largest[name], noise if name.startswith("grad.") else 1e-30)
        errors.append(((got[name] - wanted).abs().nan_to_num(math.inf).max().item() / scale, name))
    return max(errors)


def _ways_taken(step: gradplan.Step) -> Figures:
    choices = [each for plan in gradplan.explain(step).plans for each in plan.choices]
    rejections = [f"{way} at {x.where}: {why}" for x in choices for way, why in x.rejected.items()]
    figures: Figures = {"rejected": len(rejections), "rejections": rejections}
    for kind in ("tiling", "cublaslt", "cudnn"):
        figures[f"by_{kind}"] = sum(each.launches for each in choices if each.way.startswith(kind))
    for library in ("cublaslt", "cudnn"):
        figures[f"for_{library}"] = sum(each.launches for each in choices if each.library == library)
    return figures


def compare(
    module: nn.Module, inputs: Sequence[Tensor], precision: str, bound: float | None = None
) -> Figures:
    """`module(*inputs)` is the loss."""
    precisions.set_flags(precision)
    expected = _in_eager(module, inputs, "f64")
    eagers_error, _ = _worst_error(_in_eager(module, inputs, precision), expected)
    torch.cuda.empty_cache()
    function, options = partial(_differentiate, module, precision), precisions.options_for(precision)
    step = gradplan.compile_function(function, tuple(inputs), modules=module, target="cuda", **options)
    error, worst = _worst_error(_collect(module, step(*inputs)), expected)
    bound = bound or max(_BOUNDS[precision], _TIMES_EAGERS * eagers_error)
    failed = None if error <= bound < math.inf else f"{worst} is off by more than {bound:.2g}"
    return {"error": error, "eagers_error": eagers_error, "failed": failed} | _ways_taken(step)


def against_eager(session: Session, name: str, size: str, precision: str) -> Figures:
    workload = load(name, size)
    module, inputs = workload.module.to(session.device), [x.to(session.device) for x in workload.inputs]
    if (size, precision) == ("tiny", "f32"):
        return compare(module, inputs, precision, _BOUND_FOR_TINY_F32)
    with without_kinks():
        return compare(module, inputs, precision)
