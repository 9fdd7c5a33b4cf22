"""The exceptions that gradplan raises."""

from typing import Literal

Reason = Literal[
    "operator",
    "dtype",
    "data_dependence",
    "side_effect",
    "aliasing",
    "autograd",
    "optimizer",
    "native_code",
    "replicas",
    "usage",
    "too_many_plans",
]
"""Why code is unsupported. docs/from-pytorch.md describes each."""


class Error(Exception):
    """The base of every error that gradplan raises."""


class CaptureError(Error):
    """Code that gradplan does not support. The message names the file and line, and a way out."""

    def __init__(self, message: str, reason: Reason = "operator") -> None:
        super().__init__(message)
        self.reason = reason


class InternalError(Error):
    """A bug in gradplan, and no fault of the code that was compiled."""

    def __str__(self) -> str:
        return f"{self.args[0]}\nThis is a bug in gradplan; please report it."


class DataError(Error):
    """Data that eager would raise an error for, or what `check_finite` or `trace_nan` found."""


class BudgetError(Error):
    """A memory budget that no plan can meet. `minimum_bytes` is the smallest one that compiles."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])
