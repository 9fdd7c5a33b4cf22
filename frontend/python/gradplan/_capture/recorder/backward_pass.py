"""One backward pass while it is recorded: where it starts, and what the code has made of it on its way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.locations import refuse
from ..graph.nodes import Value, type_of
from .tensors import Tensors

Hook = Callable[[Tensor], Tensor | None]


class BackwardPass:
    """Each gradient that the code gets to see is a `grad` node of its own. The compiler merges their work."""

    def __init__(self, recorder: Tensors, starts: list[tuple[Value, Value]], create_graph: bool) -> None:
        self._recorder, self._create_graph, self._device = recorder, create_graph, recorder.device
        self.starts = starts  # each with its cotangent. An inline backward adds what it has returned
        self.fired: dict[Value, tuple[Tensor, list[Hook]]] = {}  # by activation: its shadow's gradient
        self.passed: dict[Any, Tensor | None] = {}  # the same, by the accumulator that retains it
        self._replaced: dict[Value, Value] = {}  # the gradients that hooks have given to activations

    def gradients_of(self, values: Sequence[Value]) -> dict[Value, Value]:
        replaced, graph = self._replaced, self._recorder.graph
        wanted = [each for each in dict.fromkeys(values) if each not in replaced]
        starts = [pair for pair in self.starts if pair[0] not in replaced]
        if replaced:  # the compiler would merge a clone with its source, and so start beyond that one's cut
            starts = [(graph.add("variable", {"value": a}, [a.type]).value, b) for a, b in starts]
        pairs = [*starts, *replaced.items()]
        args = {"outputs": [a for a, _ in pairs], "cotangents": [b for _, b in pairs], "inputs": wanted}
        if replaced:
            args["cuts"] = list(replaced)
        results = graph.add("grad", args, [each.type for each in wanted]).out if wanted else []
        return replaced | dict(zip(wanted, filter(None, results), strict=True))

    def tensor_for(self, value: Value, shadow: Tensor, like: Tensor) -> Tensor:
        with torch.enable_grad():
            own = shadow.clone() if self._create_graph else torch.empty_like(like, requires_grad=False)
        return self._recorder.wrap(self._recorder.memory.new(own, value), self._device)

    def run_fired_hooks(self) -> None:
        recorder = self._recorder
        while self.fired:
            like, hooks = self.fired.pop(hooked := next(iter(self.fired)))
            given = self.tensor_for(self.gradients_of([hooked])[hooked], like, like)
            if (changed := self.through_hooks(given, hooks)) is not None:
                if self._create_graph:
                    refuse(
                        "autograd",
                        "a hook changes an activation's gradient under create_graph=True",
                        "Change the gradient with an autograd.Function",
                    )
                self._replaced[hooked] = recorder.memory.read_untracked(recorder.record_of(changed))

    def through_hooks(self, grad: Tensor, hooks: Sequence[Hook]) -> Tensor | None:
        """None if they leave it as it is."""
        recorder, result = self._recorder, grad
        for hook in hooks:
            with recorder.interception.resume(), torch.set_grad_enabled(self._create_graph):
                returned = hook(result)
            if returned is not None and type_of(returned) != type_of(grad):
                raise RuntimeError("a hook has changed the shape or dtype of its gradient")
            result = result if returned is None else returned
        return None if result is grad and not recorder.record_of(grad).version else result
