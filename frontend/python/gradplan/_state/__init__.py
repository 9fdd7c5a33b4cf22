"""Saves and loads a model and its optimizer, wherever their values lie."""

from .checkpointing import state_dict
from .loading import load_state
from .naming import gather_state
from .saving import save_state

__all__ = ["gather_state", "load_state", "save_state", "state_dict"]
