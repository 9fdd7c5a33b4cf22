"""Checks one call of a step against eager."""

from .calls import compare

__all__ = ["compare"]
