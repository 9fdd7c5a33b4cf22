"""Twin of `unet_masked`."""

import jax.numpy as jnp
from jax import Array

from ..unet_masked import MaskedUNet
from .common import Net, cross_entropy, upsample


def loss(net: Net, module: MaskedUNet, image: Array, labels: Array, region: Array) -> Array:
    x, skips = net(module.stem, image), []
    for down in module.down:
        skips.append(x)
        x = net(down, x)
    for up, skip in zip(module.up, reversed(skips), strict=True):
        pads = [(0, 0), (0, skip.shape[1] % 2), (0, skip.shape[2] % 2), (0, 0)]
        x = jnp.pad(upsample(x, 2, align_corners=True), pads)
        x = net(up, jnp.concatenate([skip, x], axis=-1))
    logits = net(module.head, net(module.embed, x))
    return (cross_entropy(logits, labels) * region[..., 0]).sum()
