"""What a plan calls the tensors that it finds, and which of them are its state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ..base import internals, trees
from ..base.arguments import ArgumentNames, FlatArguments
from ..base.reachable import Reachable
from ..base.stock_optimizers import STOCK
from ..graph.optimizer_state import fresh_value
from ..graph.sources import INPUT


class Name(NamedTuple):
    text: str
    role: str | None = None  # None for a parameter or a buffer, as the tensor suggests
    fresh: float = 0.0


class Names:
    """It holds no tensor, so that it keeps no proxy alive."""

    def __init__(
        self,
        reachable: Reachable,
        modules: Mapping[str, nn.Module],
        optimizers: Mapping[str, Optimizer],
        arguments: FlatArguments,
        argument_names: ArgumentNames,
    ) -> None:
        """The keys of `modules` and `optimizers` are the prefixes of their state."""
        self.modules = list(modules.values()) or [each for _, each in reachable.of_kind(nn.Module)]
        self.of_modules = {id(each): name for name, each in reachable.of_kind(nn.Module)}
        self.of_modules |= {
            id(x): name for prefix, each in modules.items() for name, x in each.named_modules(prefix=prefix)
        }
        self._prefixes = {id(each): prefix for prefix, each in optimizers.items()}
        self._scalers = [each for _, each in reachable.of_kind(GradScaler)]
        names = self._names = {id(each): Name(name) for name, each in reachable.of_kind(Tensor)}
        listed: dict[int, Name] = {}
        for prefix, module in modules.items():
            for role, named in ("parameter", module.named_parameters), ("buffer", module.named_buffers):
                for name, tensor in named(prefix):
                    listed.setdefault(id(tensor), Name(name, role))
        names |= listed
        found = [each for _, each in reachable.of_kind(Optimizer)]
        self.owned = set(listed) | {
            id(p) for each in (*optimizers.values(), *found) for p in _parameters(each)
        }
        for optimizer in (
            each for each in dict.fromkeys([*optimizers.values(), *found]) if type(each) not in STOCK
        ):
            self._name_state(optimizer)
        for _, tensor in reachable.of_kind(Tensor):
            if type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and tensor.grad is not None:
                names[id(tensor.grad)] = Name(f"grad.{names[id(tensor)].text}", "gradient")

        self.inputs = [argument_names[path] for path in trees.leaf_paths(arguments.structure)]
        """The names of the arguments' tensors and floats, in order."""
        for leaf, name in reversed(list(zip(arguments.leaves, self.inputs, strict=True))):
            if isinstance(leaf, Tensor):
                names[id(leaf)] = (
                    names.get(id(leaf), Name(name)) if id(leaf) in self.owned else Name(name, INPUT)
                )
        self.order = {
            name: index for index, name in enumerate([*self.inputs, *(n.text for n in listed.values())])
        }

    def _name_state(self, optimizer: Optimizer) -> None:
        """Its step is plain Python, which does not tell its state from any other tensor."""
        for parameter in _parameters(optimizer):
            owner, state = self._names.get(id(parameter)), optimizer.state.get(parameter)
            for key, tensor in state.items() if owner and isinstance(state, dict) else ():
                if type(tensor) is Tensor and not tensor.requires_grad:
                    self.add(tensor, self.of_state(optimizer, owner.text, key))  # type: ignore[union-attr]

    def get(self, tensor: Tensor) -> Name | None:
        for number, scaler in enumerate(self._scalers if tensor.numel() == 1 else ()):
            for key, (own, fresh) in internals.scaler_state(scaler).items():
                if own is tensor:
                    return Name(f"scaler.{number}.{key}" if number else f"scaler.{key}", "optimizer", fresh)
        return self._names.get(id(tensor))

    def prefix_of(self, optimizer: Optimizer) -> str:
        count = len(self._prefixes)
        return self._prefixes.setdefault(id(optimizer), f"{count}." if count else "")

    def of_state(self, optimizer: Optimizer, parameter: str, key: str) -> Name:
        text = f"{self.prefix_of(optimizer)}optimizer.{parameter}.{key}"
        return Name(text, "optimizer", fresh_value(optimizer, key))

    def add(self, tensor: Tensor, name: Name) -> None:
        self._names[id(tensor)] = name


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
