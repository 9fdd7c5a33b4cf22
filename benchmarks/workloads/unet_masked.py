"""A bilinear U-Net with batch normalisation, trained on the pixels of a region only."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Workload, conv_norm, seeded

CLASSES = 4


class Config(NamedTuple):
    batch: int
    grid: tuple[int, int]
    channels: tuple[int, ...]
    embedding: int


CONFIGS = {
    "tiny": Config(3, (19, 13), (3, 5, 7), 6),
    "bench": Config(2, (128, 128), (32, 64, 128, 256, 512, 1024), 50),
    "full": Config(16, (512, 512), (32, 64, 128, 256, 512, 1024), 50),
}


def block(fan_in: int, fan_out: int) -> nn.Sequential:
    first, second = conv_norm(fan_in, fan_out), conv_norm(fan_out, fan_out)
    return nn.Sequential(*first, nn.ReLU(inplace=True), *second, nn.ReLU(inplace=True))


class MaskedUNet(nn.Module):
    def __init__(self, channels: tuple[int, ...], embedding: int) -> None:
        super().__init__()
        self.stem = block(1, channels[0])
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), block(a, b)) for a, b in pairwise(channels))
        self.up = nn.ModuleList(block(a + b, b) for a, b in pairwise(channels[::-1]))
        self.embed = nn.Conv2d(channels[0], embedding, 1)
        self.head = nn.Conv2d(embedding, CLASSES, 1)
        self.pixel_loss = nn.CrossEntropyLoss(reduction="none")

    def forward(self, image: Tensor, labels: Tensor, region: Tensor) -> Tensor:
        x, skips = self.stem(image), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up in self.up:
            skip = skips.pop()
            x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            if x.shape[2:] != skip.shape[2:]:  # pooling dropped an odd row or column
                x = F.pad(x, (0, skip.size(3) % 2, 0, skip.size(2) % 2))
            x = up(torch.cat([skip, x], dim=1))
        return (self.pixel_loss(self.head(self.embed(x)), labels) * region[:, 0]).sum()


@seeded
def make(size: str) -> Workload:
    c = CONFIGS[size]
    image = torch.randn(c.batch, 1, *c.grid)
    labels = torch.randint(CLASSES, (c.batch, *c.grid))
    region = (torch.rand(c.batch, 1, *c.grid) < 0.6).float()
    module = MaskedUNet(c.channels, c.embedding)
    return Workload(module, (image, labels, region), partial(torch.optim.Adam, lr=1e-4))
