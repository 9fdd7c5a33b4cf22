"""Segmentation from five feature maps, upsampled and concatenated under a checkpoint."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .common import Workload, seeded

STRIDES = (2, 2, 2, 2, 1)
ZOOMS = (2, 4, 8, 8)  # brings every map after the first to the size of the first
CLASSES = 10


class Config(NamedTuple):
    batch: int
    grid: tuple[int, int]  # the finest map and the labels; the image is twice as large
    trunk: int
    channels: int


CONFIGS = {
    "tiny": Config(3, (24, 40), 5, 7),
    "bench": Config(2, (104, 104), 32, 256),
    "full": Config(2, (208, 208), 32, 256),
}


def merge(finest: Tensor, *coarser: Tensor) -> Tensor:
    zoomed = [F.interpolate(x, scale_factor=z, mode="bilinear") for x, z in zip(coarser, ZOOMS, strict=True)]
    return torch.cat([finest, *zoomed], dim=1)


class PyramidSegmenter(nn.Module):
    def __init__(self, trunk: int, channels: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(trunk if i else 3, trunk, 3, stride, 1), nn.ReLU())
            for i, stride in enumerate(STRIDES)
        )
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(trunk, channels, 1), nn.ReLU()) for _ in STRIDES
        )
        self.head = nn.Conv2d(len(STRIDES) * channels, CLASSES, 1)

    def forward(self, image: Tensor, labels: Tensor) -> Tensor:
        x, maps = image, []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            x = stage(x)
            maps.append(lateral(x))
        merged = checkpoint(merge, *maps, use_reentrant=False)
        return F.cross_entropy(self.head(merged), labels)


@seeded
def make(size: str) -> Workload:
    c = CONFIGS[size]
    height, width = c.grid
    image = torch.randn(c.batch, 3, 2 * height, 2 * width)
    labels = torch.randint(CLASSES, (c.batch, height, width))
    optimizer = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    return Workload(PyramidSegmenter(c.trunk, c.channels), (image, labels), optimizer)
