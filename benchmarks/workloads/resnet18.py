"""ResNet-18 image classification."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Workload, conv_norm, seeded


class Config(NamedTuple):
    batch: int
    grid: tuple[int, int]
    channels: tuple[int, int, int, int]
    classes: int
    reducing_stem: bool  # 7x7 with stride 2 and a max pool, instead of a plain 3x3


CONFIGS = {
    "tiny": Config(3, (45, 39), (5, 7, 9, 11), 7, True),
    "bench": Config(32, (32, 32), (64, 128, 256, 512), 10, False),
    "full": Config(64, (224, 224), (64, 128, 256, 512), 1000, True),
}


class Residual(nn.Module):
    def __init__(self, fan_in: int, fan_out: int, stride: int) -> None:
        super().__init__()
        first, second = conv_norm(fan_in, fan_out, 3, stride), conv_norm(fan_out, fan_out)
        self.branch = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
        self.shortcut = nn.Identity() if stride == 1 else conv_norm(fan_in, fan_out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


class ResNet18(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        width = c.channels[0]
        if c.reducing_stem:
            stem = [*conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        else:
            stem = [*conv_norm(3, width), nn.ReLU(inplace=True)]
        self.stem, self.blocks = nn.Sequential(*stem), nn.Sequential()
        for wider, stride in zip(c.channels, (1, 2, 2, 2), strict=True):
            self.blocks.extend([Residual(width, wider, stride), Residual(wider, wider, 1)])
            width = wider
        self.head = nn.Linear(width, c.classes)

    def forward(self, image: Tensor, labels: Tensor) -> Tensor:
        pooled = self.blocks(self.stem(image)).mean((2, 3))
        return F.cross_entropy(self.head(pooled), labels)


@seeded
def make(size: str) -> Workload:
    c = CONFIGS[size]
    inputs = (torch.randn(c.batch, 3, *c.grid), torch.randint(c.classes, (c.batch,)))
    optimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=5e-4)
    return Workload(ResNet18(c), inputs, optimizer)
