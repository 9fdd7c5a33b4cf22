"""Twin of `monotonic_integral`: a custom VJP that scans over the nodes in both directions."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..monotonic_integral import RULE, MonotonicRegressor
from .common import Arrays, Net


def loss(net: Net, module: MonotonicRegressor, x: Array, context: Array, target: Array) -> Array:
    rule = jnp.asarray(RULE, x.dtype)

    def integrand(params: Arrays, h: Array, t: Array) -> Array:
        bound = replace(net, params=params)
        return jax.nn.elu(bound(module.integrand.layers, jnp.concatenate([t, h], axis=1))) + 1

    @jax.custom_vjp
    def integral(params: Arrays, h: Array, lower: Array, upper: Array) -> Array:
        span = upper - lower

        def add(total: Array, pair: Array) -> tuple[Array, None]:
            node, weight = pair
            return total + weight * integrand(params, h, lower + node * span), None

        return span * lax.scan(add, jnp.zeros_like(span), rule)[0]

    def backward(saved: tuple[Any, ...], grad: Array) -> tuple[Any, ...]:
        params, h, lower, upper = saved
        span = upper - lower

        def add(totals: tuple[Any, ...], pair: Array) -> tuple[tuple[Any, ...], None]:
            node, weight = pair
            _, pull = jax.vjp(lambda p, c: integrand(p, c, lower + node * span), params, h)
            return jax.tree.map(jnp.add, totals, pull(weight * span * grad)), None

        totals, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, (params, h)), rule)
        return *totals, -grad * integrand(params, h, lower), grad * integrand(params, h, upper)

    integral.defvjp(lambda *args: (integral(*args), args), backward)

    h = net(module.conditioner, context)
    params = {name: p for name, p in net.params.items() if name.startswith("integrand.")}
    lower = jnp.broadcast_to(net.get(module, "origin"), x.shape)
    area = integral(params, h, lower, net.get(module, "stretch") * x)
    return jnp.square(area + h[:, :1] - target).mean()
