"""The state of an optimizer whose own code a plan has replaced, from one call to the next."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..base.traits import Traits, traits_of
from .optimizer_state import Kind, cell_for, dtype_for, entries_of, kept_for, kind_of, unborn
from .sources import Bindings, NumberCell


class OwnState:
    """What it keeps for one parameter. A call may find it all there or, if `may_be_new`, none."""

    def __init__(self, optimizer: Optimizer, parameter: Tensor) -> None:
        self.optimizer, self.parameter = optimizer, parameter
        self.may_be_new = self.is_updated = False
        self._expected: dict[str, Traits | Kind] = {}
        self._numbers: dict[str, NumberCell] = {}

    def _entries(self) -> dict[str, Tensor]:
        return entries_of(self.optimizer.state.get(self.parameter))

    def declare(self, key: str, kind: Kind) -> Traits | None:
        if not isinstance(kind, tuple):
            self._expected[key] = kind
            self._numbers[key] = cell_for(self.optimizer, (id(self.parameter), key), dtype_for(kind)[0])
            return None
        if (tensor := self._entries().get(key)) is not None:
            traits = Traits(*traits_of(tensor))
        else:
            dtype, shape = kind
            is_counter = not shape and (key == "step" or self.parameter.dim() > 0)
            device = torch.device("cpu") if is_counter else self.parameter.device
            traits = Traits(dtype, shape, torch.empty(shape, device="meta").stride(), device, False, 0)
        self._expected[key] = traits
        return traits

    def is_started(self) -> bool:
        return bool(self._entries())

    def fits(self) -> bool:
        entries = self._entries().items()
        found = {key: traits_of(each) if isinstance(each, Tensor) else kind_of(each) for key, each in entries}
        return found == self._expected or (not found and self.may_be_new)

    def fetch(self, key: str, _: Bindings) -> Tensor:
        value = self._entries().get(key)
        if key in self._numbers:
            return self._numbers[key].fill(value or 0)  # type: ignore[arg-type]
        traits = self._expected[key]
        assert isinstance(traits, Traits)
        return unborn(self.optimizer, self.parameter, key, traits) if value is None else value

    def commit(self) -> None:
        """After a call that has stepped the optimizer."""
        for key in self._expected if self.is_updated else ():
            state = self.optimizer.state[self.parameter]
            if key in self._numbers:
                state[key] = self._numbers[key].tensor.item()
            elif state.get(key) is None:
                state[key] = kept_for(self.optimizer).pop((id(self.parameter), key))
