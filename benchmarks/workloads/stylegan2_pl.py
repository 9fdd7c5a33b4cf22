"""The path-length penalty of a StyleGAN2 generator: double backward through grouped convolutions.

The RGB biases shift the image without changing its Jacobian, so their gradient is None.
"""

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Workload, seeded

SLOPE = 0.2
GAIN = math.sqrt(2)
EPSILON = 1e-8
TARGET_LENGTH = 0.5


class Config(NamedTuple):
    batch: int
    latent: int
    mapping_depth: int
    base: tuple[int, int]  # size of the learned constant; each further level doubles it
    channels: tuple[int, ...]


CONFIGS = {
    "tiny": Config(3, 11, 2, (3, 5), (7, 6, 5)),
    "bench": Config(4, 256, 8, (4, 4), (128, 128, 128, 64, 32)),
    "full": Config(4, 512, 8, (4, 4), (512, 512, 512, 512, 256, 128, 64)),
}


def activate(x: Tensor) -> Tensor:
    return GAIN * F.leaky_relu(x, SLOPE)


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear")


class EqualizedLinear(nn.Module):
    """Unit-variance weights, scaled by the fan-in when used."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(fan_out, fan_in))
        self.bias = nn.Parameter(torch.zeros(fan_out))
        self.scale = fan_in**-0.5

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.scale * self.weight, self.bias)


class StyledConv(nn.Module):
    """One kernel per sample, applied as a single convolution with a group per sample.

    A feature layer is 3x3, demodulated and noisy; an RGB layer is 1x1 and neither.
    """

    def __init__(self, latent: int, fan_in: int, fan_out: int, rgb: bool = False) -> None:
        super().__init__()
        side = 1 if rgb else 3
        self.rgb, self.scale = rgb, (fan_in * side * side) ** -0.5
        self.affine = EqualizedLinear(latent, fan_in)
        self.weight = nn.Parameter(torch.randn(fan_out, fan_in, side, side))
        self.bias = nn.Parameter(torch.zeros(fan_out))
        if not rgb:
            self.noise_gain = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, w: Tensor, noise: Tensor | None = None) -> Tensor:
        batch, _, height, width = x.shape
        style = self.scale * (1 + self.affine(w))
        kernels = self.weight * style.view(batch, 1, -1, 1, 1)
        if not self.rgb:
            kernels = kernels * (kernels.square().sum((2, 3, 4), keepdim=True) + EPSILON).rsqrt()
        stacked = x.reshape(1, -1, height, width)
        y = F.conv2d(stacked, kernels.flatten(0, 1), padding=kernels.size(-1) // 2, groups=batch)
        y = y.view(batch, -1, height, width)
        if noise is not None:
            y += self.noise_gain * noise
        y += self.bias.view(-1, 1, 1)
        return y


class PathLengthPenalty(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.mapping = nn.ModuleList(EqualizedLinear(c.latent, c.latent) for _ in range(c.mapping_depth))
        self.constant = nn.Parameter(torch.randn(c.channels[0], *c.base))
        widths = [width for width in c.channels for _ in range(2)]  # 1 conv, then 2 per level
        self.convs = nn.ModuleList(StyledConv(c.latent, a, b) for a, b in pairwise(widths))
        self.to_rgb = nn.ModuleList(StyledConv(c.latent, n, 3, rgb=True) for n in c.channels)

    def synthesize(self, ws: Tensor, noises: tuple[Tensor, ...]) -> Tensor:
        x = self.constant.expand(ws.size(0), -1, -1, -1)
        x = activate(self.convs[0](x, ws[:, 0], noises[0]))
        image = self.to_rgb[0](x, ws[:, 1])
        for level in range(1, len(self.to_rgb)):
            x = upsample(x)
            for i in (2 * level - 1, 2 * level):
                x = activate(self.convs[i](x, ws[:, i], noises[i]))
            image = upsample(image) + self.to_rgb[level](x, ws[:, 2 * level + 1])
        return image

    def forward(self, z: Tensor, probe: Tensor, *noises: Tensor) -> Tensor:
        w = z * (z.square().mean(1, keepdim=True) + EPSILON).rsqrt()
        for layer in self.mapping:
            w = activate(layer(w))
        ws = w.unsqueeze(1).repeat(1, len(self.convs) + 1, 1)
        response = (self.synthesize(ws, noises) * probe).sum()
        (slopes,) = torch.autograd.grad(response, ws, create_graph=True)
        lengths = slopes.square().sum(2).mean(1).sqrt()
        return (lengths - TARGET_LENGTH).square().mean()


@seeded
def make(size: str) -> Workload:
    c = CONFIGS[size]
    levels = [(i + 1) // 2 for i in range(2 * len(c.channels) - 1)]
    grids = [(c.base[0] << level, c.base[1] << level) for level in levels]
    z = torch.randn(c.batch, c.latent)
    probe = torch.randn(c.batch, 3, *grids[-1]) / math.sqrt(math.prod(grids[-1]))
    noises = [torch.randn(c.batch, 1, *grid) for grid in grids]
    optimizer = partial(torch.optim.Adam, lr=2e-3, betas=(0.0, 0.99))
    return Workload(PathLengthPenalty(c), (z, probe, *noises), optimizer)
