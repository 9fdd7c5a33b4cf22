"""Point-cloud classification: a long sequential sampling loop, then gathers and max pooling."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Workload, dense_stack, seeded


class Config(NamedTuple):
    batch: int
    points: int
    samples: int
    neighbours: int
    widths: tuple[int, ...]
    classes: int


CONFIGS = {
    "tiny": Config(3, 37, 11, 5, (7, 9), 5),
    "bench": Config(2, 2048, 256, 32, (64, 128, 256), 40),
    "full": Config(1, 4096, 1024, 32, (64, 128, 256), 40),
}


def take(cloud: Tensor, index: Tensor) -> Tensor:
    """The points of a (B, P, 3) cloud at a (B, N) index."""
    return cloud.gather(1, index.long().unsqueeze(2).expand(-1, -1, 3))


def farthest_points(cloud: Tensor, batch: np.int32, samples: np.int32) -> Tensor:
    """Start at point 0, then keep adding the point farthest from all those chosen."""
    chosen = torch.zeros(batch, samples, dtype=torch.int32, device=cloud.device)  # type: ignore[call-overload]
    gap = torch.full_like(cloud[..., 0], torch.inf)
    for i in range(1, samples):
        latest = take(cloud, chosen[:, i - 1 : i])
        gap = torch.minimum(gap, (cloud - latest).square().sum(2))
        chosen[:, i] = gap.argmax(1)
    return chosen


class PointClassifier(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.batch, self.samples, self.neighbours = np.array([c.batch, c.samples, c.neighbours], np.int32)
        self.shared = dense_stack((6, *c.widths))
        self.head = dense_stack((c.widths[-1], c.widths[-1], c.classes))

    def forward(self, cloud: Tensor, labels: Tensor) -> Tensor:
        centres = take(cloud, farthest_points(cloud, self.batch, self.samples)).unsqueeze(2)
        distances = (cloud.unsqueeze(1) - centres).square().sum(3)
        nearest = distances.topk(self.neighbours, dim=2, largest=False).indices
        groups = take(cloud, nearest.flatten(1)).view(*nearest.shape, 3)
        features = self.shared(torch.cat([groups - centres, groups], dim=3))
        pooled = features.max(2).values.relu().mean(1)
        return F.cross_entropy(self.head(pooled), labels)


@seeded
def make(size: str) -> Workload:
    c = CONFIGS[size]
    inputs = (2 * torch.rand(c.batch, c.points, 3) - 1, torch.randint(c.classes, (c.batch,)))
    return Workload(PointClassifier(c), inputs, partial(torch.optim.Adam, lr=1e-4))
