"""Puts an optimizer's scheduler into a saved plan, which then advances it with no Python."""

from .finding import Schedulers, check_schedulers
from .keeping import keep_scheduler

__all__ = ["Schedulers", "check_schedulers", "keep_scheduler"]
