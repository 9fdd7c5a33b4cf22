"""Twin of `stylegan2_pl`.

Modulation scales the activations around one shared convolution. That is the same function as
a grouped convolution with a kernel per sample, and XLA runs it faster.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..stylegan2_pl import EPSILON, GAIN, SLOPE, TARGET_LENGTH, EqualizedLinear, PathLengthPenalty, StyledConv
from .common import Net, conv, upsample


def activate(x: Array) -> Array:
    return GAIN * jax.nn.leaky_relu(x, SLOPE)


def linear(net: Net, layer: EqualizedLinear, x: Array) -> Array:
    return layer.scale * (x @ net.get(layer).T) + net.get(layer, "bias")


def styled(net: Net, layer: StyledConv, x: Array, w: Array, noise: Array | None = None) -> Array:
    kernel, style = net.get(layer), layer.scale * (1 + linear(net, layer.affine, w))
    y = conv(x * style[:, None, None], kernel, padding=len(kernel) // 2)
    if not layer.rgb:
        energy = jnp.square(style) @ jnp.square(kernel).sum((0, 1))
        y = y * lax.rsqrt(energy + EPSILON)[:, None, None] + net.get(layer, "noise_gain") * noise
    return y + net.get(layer, "bias")


def loss(net: Net, module: PathLengthPenalty, z: Array, probe: Array, *noises: Array) -> Array:
    def response(ws: list[Array]) -> Array:
        x = net.get(module, "constant").transpose(1, 2, 0)[None]
        x = activate(styled(net, module.convs[0], x, ws[0], noises[0]))
        image = styled(net, module.to_rgb[0], x, ws[1])
        for level in range(1, len(module.to_rgb)):
            x = upsample(x, 2)
            for i in (2 * level - 1, 2 * level):
                x = activate(styled(net, module.convs[i], x, ws[i], noises[i]))
            image = upsample(image, 2) + styled(net, module.to_rgb[level], x, ws[2 * level + 1])
        return (image * probe).sum()

    w = z * lax.rsqrt(jnp.square(z).mean(1, keepdims=True) + EPSILON)
    for layer in module.mapping:
        w = activate(linear(net, layer, w))
    slopes = jnp.stack(jax.grad(response)([w] * (len(module.convs) + 1)))
    lengths = jnp.sqrt(jnp.square(slopes).sum(2).mean(0))
    return jnp.square(lengths - TARGET_LENGTH).mean()
