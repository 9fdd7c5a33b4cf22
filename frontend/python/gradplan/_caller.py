"""Where the user's code called gradplan."""

import inspect
import warnings
from pathlib import Path
from types import FrameType

import torch

# PyTorch's wrappers and a module's __call__ stand between the user's code and ours.
_PACKAGES = (Path(__file__).parent, Path(torch.__file__).parent)


def _first_frame_outside() -> tuple[FrameType, int]:
    """Also gives its distance from this function."""
    frame, distance = inspect.currentframe(), 0
    assert frame is not None
    while frame.f_back is not None and any(map(Path(frame.f_code.co_filename).is_relative_to, _PACKAGES)):
        frame, distance = frame.f_back, distance + 1
    return frame, distance


def find_caller() -> str:
    """As "file:line"."""
    frame, _ = _first_frame_outside()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_first_frame_outside()[1])
