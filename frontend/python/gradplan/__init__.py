"""gradplan: an ahead-of-time compiler for whole training steps."""

from ._compare import compare
from ._compile import compile, compile_function
from ._errors import BudgetError, CaptureError, DataError, Error, InternalError
from ._explain import explain
from ._jit import jit
from ._state import gather_state, load_state, save_state, state_dict
from ._step import Step, save
from ._version import __version__ as __version__

__all__ = [
    "BudgetError",
    "CaptureError",
    "DataError",
    "Error",
    "InternalError",
    "Step",
    "compare",
    "compile",
    "compile_function",
    "explain",
    "gather_state",
    "jit",
    "load_state",
    "save",
    "save_state",
    "state_dict",
]
