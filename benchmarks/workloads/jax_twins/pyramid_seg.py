"""Twin of `pyramid_seg`; the concatenated map is built as in PyTorch."""

import jax
import jax.numpy as jnp
from jax import Array

from ..pyramid_seg import ZOOMS, PyramidSegmenter
from .common import Net, cross_entropy, upsample


@jax.checkpoint
def merge(finest: Array, *coarser: Array) -> Array:
    return jnp.concatenate([finest, *map(upsample, coarser, ZOOMS)], axis=-1)


def loss(net: Net, module: PyramidSegmenter, image: Array, labels: Array) -> Array:
    x, maps = image, []
    for stage, lateral in zip(module.stages, module.laterals, strict=True):
        x = net(stage, x)
        maps.append(net(lateral, x))
    return cross_entropy(net(module.head, merge(*maps)), labels).mean()
