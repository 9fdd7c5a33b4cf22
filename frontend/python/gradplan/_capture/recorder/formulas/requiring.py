"""How a formula rejects what eager does."""

from torch import Tensor

from ...base.internals import aten


def require(holds: Tensor, message: str) -> None:
    """The call raises DataError unless it holds everywhere."""
    aten._assert_async.msg(holds.all(), message)
