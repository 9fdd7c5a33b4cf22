"""Operators that neither the compiler nor PyTorch's decompositions cover, with their exact derivatives.

A formula is PyTorch code, which runs on stand-ins. It may decline with NotImplemented.
"""

from collections.abc import Callable
from typing import Any

from . import (
    assorted,
    complex_numbers,
    counting,
    fourier,
    grouped_products,
    linear_systems,
    quantization,
    special_functions,
)

FORMULAS: dict[str, Callable[..., Any]] = {
    name: formula
    for family in (
        assorted,
        complex_numbers,
        counting,
        fourier,
        grouped_products,
        linear_systems,
        quantization,
    )
    for name, formula in family.FORMULAS.items()
}

VALUES: dict[str, Callable[..., Any]] = assorted.VALUES | linear_systems.VALUES | special_functions.VALUES
"""Formulas for values alone. The derivative is PyTorch's."""
