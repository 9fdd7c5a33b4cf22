"""Segmentation that upsamples and concatenates under a checkpoint, inside DataParallel.

In eager PyTorch, this mix has crashed in the threads of the backward pass. In a plan, recomputation is
ordinary scheduled code.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradplan

CLASSES = 3


def merge(finest, *coarser):
    zoomed = [F.interpolate(x, size=finest.shape[2:], mode="bilinear") for x in coarser]
    return torch.cat([finest, *zoomed], dim=1)


class Pyramid(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(fan_in, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU())
            for fan_in, stride in ((3, 1), (width, 2), (width, 2))
        )
        self.head = nn.Conv2d(3 * width, CLASSES, 1)

    def forward(self, image):
        maps = []
        for stage in self.stages:
            image = stage(image)
            maps.append(image)
        return self.head(checkpoint(merge, *maps, use_reentrant=True))


def batch():
    """Smooth colour fields. A pixel's class is its strongest channel."""
    image = F.interpolate(torch.randn(4, 3, 4, 4), size=32, mode="bilinear")
    return image, image.argmax(1)


torch.manual_seed(0)
model = nn.DataParallel(Pyramid())
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
step = gradplan.compile(model, batch(), optimizer=optimizer, loss=nn.CrossEntropyLoss())

for i in range(101):
    loss = step(*batch())
    if i % 20 == 0:
        print(f"step {i}: loss {loss:.4f}")
