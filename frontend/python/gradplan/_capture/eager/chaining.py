"""Makes a result of a call depend, for autograd, on the other results that it was computed from.

All results come from one node, whose backward pass serves them together. A gradient that somebody wants to
see on its way, as with `grad(image, latents)` or a hook, needs the pass to stop there instead.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..base import internals

Stretch = Callable[[int, Mapping[int, Tensor], Tensor], Sequence[Tensor | None]]
"""Takes a result's position, its parents and its cotangent. Gives theirs, and keeps the sources'."""

_captured: list[Collection[tuple[Any, int]]] = []  # for each running pass that names its inputs, their edges


@contextmanager
def capturing(inputs: Sequence[Any]) -> Iterator[None]:
    """Around a backward pass to these tensors or edges."""
    if not inputs:
        yield
        return
    _captured.append(edges := {(x.grad_fn if isinstance(x, Tensor) else x.node, x.output_nr) for x in inputs})
    try:
        yield
    finally:
        _captured.remove(edges)


def is_selective() -> bool:
    """Whether a running pass may need only some gradients."""
    return bool(_captured)


class CompiledResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: tuple[Stretch, int, list[int]], result: Tensor, *parents: Tensor) -> Any:
        ctx.link, ctx.watched = link, (-1, False)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parents)
        return result.detach()

    @staticmethod
    @internals.hidden_from_dynamo
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        stretch, position, parents = ctx.link
        if cotangent is None or not _has_watched_ancestor(ctx):
            return None, cotangent, *[None] * len(parents)
        return None, None, *stretch(position, dict(zip(parents, ctx.saved_tensors, strict=True)), cotangent)


def _has_watched_ancestor(node: Any) -> bool:
    if node.watched[0] != (current := internals.backward_pass_id()):
        edges = node.next_functions[1:]
        try:
            is_hooked = any(x.retains_grad or internals.hooks_of(x, False) for x in node.saved_tensors)
        except RuntimeError:  # one has been written to, or an earlier pass has freed them
            is_hooked = False
        node.watched = (
            current,
            (
                is_hooked
                or any(each in captured for captured in _captured[:] for each in edges)
                or any(_has_watched_ancestor(each) for each, _ in edges if hasattr(each, "watched"))
            ),
        )
    return bool(node.watched[1])


def chain(results: dict[int, Tensor], parents: Mapping[int, list[int]], stretch: Stretch) -> None:
    """`parents` has each result after its own."""
    for position, own in parents.items():
        link, tensors = (stretch, position, own), map(results.__getitem__, own)
        results[position] = internals.apply_natively(CompiledResult, link, results[position], *tensors)
