"""The arguments that the compiler lacks, of operators that it has.

It would refuse them too, but only for the whole step. Refused here, one operator runs in PyTorch.
"""

from torch import Tensor

from ..base.locations import refuse
from ..base.operators import Arguments, Operator
from ..base.trees import items_of

_PRODUCTS = (
    "matmul",
    "mm",
    "bmm",
    "mv",
    "dot",
    "vdot",
    "addmm",
    "addmv",
    "addbmm",
    "baddbmm",
    "linear",
    "bilinear",
)
_OF_IMAGES = ("conv", "_conv", "upsample", "_upsample", "avg_pool", "max_pool", "adaptive_")


def _lacked(operator: Operator, arguments: Arguments) -> str | None:
    family = operator.family
    if arguments.get("reduce") in ("prod", "multiply"):
        return "a product as its reduction"
    if arguments.get("scale_grad_by_freq"):
        return "scale_grad_by_freq"
    if family == "native_batch_norm" and arguments["training"] and arguments["running_mean"] is not None:
        return "running statistics"
    multiplies = family in _PRODUCTS or (family == "einsum" and len(arguments["tensors"]) > 1)
    if multiplies or family.startswith(_OF_IMAGES):
        return None if items_of(Tensor, arguments)[0].is_floating_point() else "integers"
    return None


def require_within(operator: Operator, arguments: Arguments) -> None:
    if (what := _lacked(operator, arguments)) is not None:
        refuse(
            "operator",
            f"the operator {operator.name} is not supported with {what}",
            "Write it with other operators",
        )
