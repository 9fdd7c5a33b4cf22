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
"""Why code is unsupported. docs/troubleshooting.md describes each."""


class Error(Exception):
    """The base of every error that gradplan raises. Other failures, such as of a file, are of this class."""


class CaptureError(Error):
    """Code that cannot be compiled, in a step that may not run in eager.

    The message names the file and line, and a way out. No tensor has changed.

    Attributes:
        reason: A code for the kind of cause, such as `"operator"`. docs/troubleshooting.md lists them.
    """

    def __init__(self, message: str, reason: Reason = "operator") -> None:
        super().__init__(message)
        self.reason = reason


class InternalError(Error):
    """A bug in gradplan or a fatal error in LLVM, and no fault of your code. Please report it."""

    def __str__(self) -> str:
        return f"{self.args[0]}\nThis is a bug in gradplan; please report it."


class DataError(Error):
    """Data that eager rejects too, such as a label out of range, or what `check_finite` or `trace_nan` found.

    The message names the line, the value and its position. No tensor has changed, so training can go on.
    """


class BudgetError(Error):
    """A `memory_budget` that no plan can meet. The message lists the largest tensors with their lines.

    Attributes:
        minimum_bytes: The smallest budget that does compile.
    """

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])


def add_note(error: BaseException, note: str) -> None:
    """Adds it once. Python 3.10 has no `error.add_note`, and its own tracebacks leave notes out."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
