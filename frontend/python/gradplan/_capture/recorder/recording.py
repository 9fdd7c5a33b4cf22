"""All of the recorder that its handlers may use."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ..base.operators import Arguments, Operator
from ..graph.nodes import Value
from .gradients import Gradients
from .replication import Replication
from .scalars import Scalars
from .shadows import Shadows
from .tensors import Outside, Tensors


class Recording(Tensors):
    def __init__(
        self, admit_unknown: Callable[[Tensor], Outside], replicas: int | None, modules: Iterable[nn.Module]
    ) -> None:
        super().__init__(admit_unknown)
        self.shadows = Shadows()
        self.scalars = Scalars(self)
        self.replication = Replication(self, replicas, modules)
        self.gradients = Gradients(self, self.shadows, self.replication)
        self.decomposing: list[Operator] = []
        self.in_transform = False  # whether the operator comes from beneath one of torch.func's transforms
        self.scales_gradients = False
        self.is_strict = True  # then a sparse gradient may be a dense one, as nothing runs in eager
        self.applications: list[Any] = []  # of custom functions
        self.inlined: set[str] = set()  # the names of those whose backward is recorded inline
        self.new_seed: Callable[[], Value] | None = None  # without it, the plan keeps a seed as its state

    @abstractmethod
    def record(self, operator: Operator, arguments: Arguments, extra: tuple[Tensor | None, ...] = ()) -> Any:
        """Adds the node of an operator that the compiler has. Further results are written to `extra`."""

    def close(self) -> None:
        """Autograd's nodes hide their references from the garbage collector, so those cycles are cut."""
        for application in self.applications:
            vars(application).clear()
        self.gradients.close()
