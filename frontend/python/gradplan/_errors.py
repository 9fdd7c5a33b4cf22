"""The exceptions that gradplan raises."""


class Error(Exception):
    """The base of every error that gradplan raises."""


class CaptureError(Error):
    """Code that cannot be compiled. The message names the file and line, and a way out."""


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
