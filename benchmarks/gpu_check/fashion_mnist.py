"""The main job: a CNN trains on Fashion-MNIST, on tensor cores, beside the same code in eager."""

import copy
import gzip
import math
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks import precisions

from .session import Figures, Session

_BATCH, _REHEARSAL_BATCH, _REHEARSAL_STEPS = 128, 16, 4
_RATE = 0.02
# Rounding makes two runs drift apart. So the first losses are compared one by one, and later ones as means.
_FIRST_STEPS, _FIRST_BOUND = 5, 2e-2
_WINDOW, _WINDOW_BOUND = 50, 0.1
_LEAST_ACCURACY, _ACCURACY_BOUND = 0.87, 0.015
_OPERANDS_OF_MMA = {"default": "tf32", "tf32": "tf32", "f16": "f16", "bf16": "bf16"}


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for fan_in, fan_out in ((1, 32), (32, 64)):
            convolution = nn.Conv2d(fan_in, fan_out, 3, padding=1, bias=False)
            self.layers.extend([convolution, nn.BatchNorm2d(fan_out), nn.ReLU(), nn.MaxPool2d(2)])
        self.layers.extend([nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(images), labels)


def _read(folder: Path, split: str, count: int | None, device: str) -> tuple[Tensor, Tensor]:
    def values(name: str, header_bytes: int, row_bytes: int) -> Tensor:
        with gzip.open(folder / f"{split}-{name}-ubyte.gz") as file:
            file.read(header_bytes)
            return torch.tensor(np.frombuffer(file.read(count * row_bytes if count else -1), np.uint8))

    images = values("images-idx3", 16, 28 * 28).view(-1, 1, 28, 28)
    return images.to(device) / 255, values("labels-idx1", 8, 1).to(device, torch.int64)


def _epoch(
    step: Callable[..., Tensor], optimizer: Optimizer, batches: list[tuple[Tensor, Tensor]]
) -> list[float]:
    """The rate rises and then falls to zero, so that the end does not depend on the last few batches."""
    losses = []
    for number, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = _RATE * min((number + 1) / 10, 1 - number / len(batches))
        losses.append(step(*batch))
    return [loss.item() for loss in losses]


def _accuracy(network: _Network, images: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        guesses = torch.cat([network.layers.eval()(part).argmax(1) for part in images.split(1000)])
    return (guesses == labels).float().mean().item()


def _departure(ours: list[float], theirs: list[float]) -> str | None:
    spans = [(number, number + 1, _FIRST_BOUND) for number in range(min(_FIRST_STEPS, len(ours)))]
    spans += [(first, first + _WINDOW, _WINDOW_BOUND) for first in range(0, len(ours) - _WINDOW + 1, _WINDOW)]
    for first, end, bound in spans:
        loss, eagers = statistics.fmean(ours[first:end]), statistics.fmean(theirs[first:end])
        if not math.isclose(loss, eagers, rel_tol=bound):
            return f"over steps {first + 1} to {end} the loss is {loss:.4g}, and eager's is {eagers:.4g}"
    return None


def train(session: Session, precision: str) -> Figures:
    """One epoch, or in a rehearsal a few batches."""
    size, count = (
        (_REHEARSAL_BATCH, _REHEARSAL_BATCH * _REHEARSAL_STEPS) if session.is_rehearsal else (_BATCH, None)
    )
    images, labels = _read(session.data, "train", count, session.device)
    batches = list(zip(images.split(size), labels.split(size), strict=True))[: len(labels) // size]
    torch.manual_seed(0)
    precisions.set_flags(precision)
    network = _Network().to(session.device)
    twin = copy.deepcopy(network)
    optimizer, twin_optimizer = (torch.optim.SGD(each.parameters(), _RATE, 0.9) for each in (network, twin))
    step = precisions.compiled_step(network, batches[0], optimizer, precision, target="cuda")
    ours = _epoch(step, optimizer, batches)
    eager = precisions.training_step(twin, twin_optimizer, precision, images.device)
    theirs = _epoch(eager, twin_optimizer, batches)

    plan = session.folder / f"fashion-mnist-{precision}.gplan"
    step.save(plan)
    operands = _OPERANDS_OF_MMA.get(precision)
    mma = plan.read_bytes().count(f".row.col.f32.{operands}.{operands}.f32".encode())
    figures: Figures = {"steps": len(ours), "loss": ours[-1], "eagers_loss": theirs[-1], "mma": mma}
    problems = [
        _departure(ours, theirs),
        f"the plan has no mma of {operands}" if operands and not mma else None,
    ]
    if not session.is_rehearsal:
        test_set = _read(session.data, "t10k", None, session.device)
        accuracy, eagers = _accuracy(network, *test_set), _accuracy(twin, *test_set)
        figures |= {"accuracy": accuracy, "eagers_accuracy": eagers}
        if accuracy < max(_LEAST_ACCURACY, eagers - _ACCURACY_BOUND):
            problems.append("the accuracy is too low")
    return figures | {
        "losses": ours,
        "eagers_losses": theirs,
        "failed": "; ".join(filter(None, problems)) or None,
    }
