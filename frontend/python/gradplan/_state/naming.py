"""The tensors of some modules and optimizers, by the names that a state file has for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._caller import find_caller
from .._errors import Error
from .._execution import shards
from .._execution.arena import Arena
from .._execution.transport import Transport
from .._program import Modules, Optimizers, Program, listed_optimizers, named_modules


def _program_of(modules: Modules | None, optimizers: Optimizers | None) -> Program:
    """With no code, for the names that a step would give them."""
    return Program(
        lambda: None, named_modules(modules), listed_optimizers(optimizers, "optimizer"), lambda *_: None
    )


class State:
    def __init__(self, modules: Modules | None, optimizers: Optimizers | None) -> None:
        program = _program_of(modules, optimizers)
        self.optimizers = program.prefixed_optimizers()
        self.modules = {
            prefix: each.module if isinstance(each, DistributedDataParallel) else each
            for prefix, each in program.modules.items()
        }
        self.model: dict[str, Tensor] = {}  # a tied tensor has several names
        self.extras: dict[str, Any] = {}  # what `get_extra_state` gives
        for prefix, module in self.modules.items():
            for name, each in module.state_dict(prefix=prefix and f"{prefix}.", keep_vars=True).items():
                (self.model if isinstance(each, Tensor) else self.extras)[name] = each
        self._names = {id(each): name for name, each in reversed(self.model.items())}

    def parameters_of(self, optimizer: Optimizer) -> dict[str, Tensor]:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if any(id(each) not in self._names for each in parameters):
            raise Error(
                f"{find_caller()}: the optimizer has a parameter that the model lacks, so it has no name. "
                "Pass all the modules that it trains, as a list or a dict"
            )
        return {self._names[id(each)]: each for each in parameters}

    def optimizer_entries(self) -> Iterator[tuple[str, Any]]:
        for prefix, optimizer in self.optimizers.items():
            for name, parameter in self.parameters_of(optimizer).items():
                for key, each in sorted(optimizer.state.get(parameter, {}).items()):
                    yield f"{prefix}optimizer.{name}.{key}", each

    def tensors(self) -> dict[str, Tensor]:
        """Each once, in the same order on every rank."""
        own = {name: each for name, each in self.model.items() if self._names[id(each)] == name}
        return own | {name: each for name, each in self.optimizer_entries() if isinstance(each, Tensor)}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No call of a step changes it meanwhile."""
        arena = Arena()
        arena.claim(self.model.values())
        with arena:
            yield

    def transport(self) -> Transport | None:
        """To the ranks that share it."""
        for each in self.tensors().values():
            if isinstance(held := shards.held_by(each), shards.Part) and held.transport:
                return held.transport
        return Transport(dist.group.WORLD) if has_ranks() else None


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gather_state(model: Modules | None, optimizer: Optimizers | None = None) -> None:
    """Makes every sharded or moved tensor whole and readable again. Every rank must call it.

    That needs the memory for the whole tensors, and lasts until the next call of a step that moves them.

    Args:
        model: A module, or a list or dict of modules.
        optimizer: One or several.
    """
    program = _program_of(model, optimizer)
    with State(model, None).locked():
        shards.make_whole(program.parameters())
        for each in program.each_optimizer():
            shards.make_whole(shards.state_of(each))
