"""Temporary changes to Python objects."""

import gc
import threading
from collections.abc import Callable
from functools import partial, wraps
from types import CellType
from typing import Any

MISSING: Any = object()
"""The value of an attribute or a key that is not there."""


def put_item(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def put_attribute(owner: Any, name: str, value: Any) -> None:
    plain: Any = type(owner) if isinstance(owner, type) else object
    if value is MISSING:
        plain.__delattr__(owner, name)
    else:
        plain.__setattr__(owner, name, value)


class Patches:
    """Changes that can be undone, and made again."""

    def __init__(self) -> None:
        self._changes: list[tuple[Callable[[Any], None], Any, Any]] = []
        self._thread: int | None = threading.get_ident()

    def _change(self, put: Callable[[Any], None], old: Any, new: Any) -> None:
        put(new)
        self._changes.append((put, old, new))

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        self._change(partial(put_attribute, owner, name), vars(owner).get(name, MISSING), value)

    def applies(self) -> bool:
        """Patches are process-wide, but are meant only for the thread that made them."""
        return threading.get_ident() == self._thread

    def function(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """The replacement gets the original as its first argument."""
        original = getattr(owner, name)

        @wraps(original, updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs) if self.applies() else original(*args, **kwargs)

        self.attribute(owner, name, patched)

    def everywhere(self, old: Any, new: Any, spare: object) -> None:
        """In every module, class, object, list and closure that refers to it, but the `spare` dict."""
        # Nothing here may close over `old`, or it would be replaced too.
        holders = gc.get_referrers(old)
        for holder in holders:
            if isinstance(holder, staticmethod):
                self.everywhere(holder, staticmethod(new), spare=holders)
            elif isinstance(holder, CellType):
                self._change(partial(setattr, holder, "cell_contents"), old, new)
            elif isinstance(holder, dict):
                self._in_dict({} if holder is spare else holder, old, new)
            elif isinstance(holder, list):
                for index, item in enumerate(holder):
                    if item is old and holder is not spare:
                        self._change(partial(holder.__setitem__, index), old, new)
            elif type(getattr(holder, "__dict__", None)) is dict:
                self._in_dict(vars(holder), old, new)

    def _in_dict(self, holder: dict[Any, Any], old: Any, new: Any) -> None:
        # Python caches what classes hold, so their dicts must not be written directly.
        owners = gc.get_referrers(holder) if "__module__" in holder else []
        cls = next((each for each in owners if isinstance(each, type)), None)
        for key, item in list(holder.items()):
            if item is old and cls is not None:
                self.attribute(cls, key, new if isinstance(new, staticmethod) else staticmethod(new))
            elif item is old:
                self._change(partial(put_item, holder, key), old, new)

    def undo(self) -> None:
        self._thread = None
        for put, old, _ in reversed(self._changes):
            put(old)

    def redo(self) -> None:
        for put, _, new in self._changes:
            put(new)
        self._thread = threading.get_ident()
