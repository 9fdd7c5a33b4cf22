"""Changes to Python objects that can be undone."""

import gc
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial, wraps
from types import CellType, FunctionType
from typing import Any

MISSING: Any = object()
"""The value of an attribute or a key that is not there."""


def put_item(mapping: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def refill(mapping: dict[Any, Any], contents: Mapping[Any, Any]) -> None:
    mapping.clear()
    mapping.update(contents)


def put_attribute(owner: Any, name: str, value: Any) -> None:
    plain: Any = type(owner) if isinstance(owner, type) else object
    if value is MISSING:
        plain.__delattr__(owner, name)
    else:
        plain.__setattr__(owner, name, value)


class SharedContext:
    """For a context that changes what all threads see: the first to come enters it, the last leaves it."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make, self._lock, self._users = make, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._context = self._make()
                self._context.__enter__()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._context.__exit__(None, None, None)


class Patches:
    """Changes to Python objects. They are in force within `with`, which threads may enter side by side."""

    def __init__(self) -> None:
        self._changes: list[tuple[Callable[[Any], None], Callable[[], Any], Any]] = []
        self._originals: list[Any] = []
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._originals = [change[1]() for change in self._changes]
                for (put, _, make), original in zip(self._changes, self._originals, strict=True):
                    put(make(original))

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                for (put, _, _), original in zip(self._changes, self._originals, strict=True):
                    put(original)

    def setting(self, get: Callable[[], Any], put: Callable[[Any], None], value: Any) -> None:
        self._changes.append((put, get, lambda _: value))

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        self.setting(partial(vars(owner).get, name, MISSING), partial(put_attribute, owner, name), value)

    def function(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """The replacement gets the original as its first argument."""

        latest: list[Any] = []  # an original and its patch, which the next `with` can use again

        def make(own: Any) -> Any:
            if not latest or latest[0] is not own:
                original = getattr(owner, name) if own is MISSING else own

                @wraps(original, updated=())
                def patched(*args: Any, **kwargs: Any) -> Any:
                    return replacement(original, *args, **kwargs)

                latest[:] = own, patched
            return latest[1]

        get = partial(vars(owner).get, name, MISSING)
        self._changes.append((partial(put_attribute, owner, name), get, make))

    def _swap(self, put: Callable[[Any], None], get: Callable[[], Any], old: Any, new: Any) -> None:
        """Only for as long as the place still holds the old one."""
        self._changes.append((put, get, lambda now: new if now is old else now))

    def everywhere(self, old: Any, new: Any, spare: object) -> None:
        """In every module, class, object, list and closure that refers to it, but the `spare` dict."""
        # Nothing here may close over `old`, or it would be replaced too.
        holders = gc.get_referrers(old)
        for holder in holders:
            if isinstance(holder, staticmethod):
                self.everywhere(holder, staticmethod(new), spare=holders)
            elif isinstance(holder, CellType):
                put, get = (partial(each, holder, "cell_contents") for each in (setattr, getattr))
                self._swap(put, get, old, new)
            elif isinstance(holder, dict):
                self._in_dict({} if holder is spare else holder, old, new)
            elif isinstance(holder, list):
                for index, item in enumerate(holder):
                    if item is old and holder is not spare:
                        self._swap(
                            partial(holder.__setitem__, index), partial(holder.__getitem__, index), old, new
                        )
            elif type(getattr(holder, "__dict__", None)) is dict:
                self._in_dict(vars(holder), old, new)

    def _in_dict(self, holder: dict[Any, Any], old: Any, new: Any) -> None:
        # Python caches what classes hold, so their dicts must not be written directly.
        owners = gc.get_referrers(holder) if "__module__" in holder else []
        cls = next((each for each in owners if isinstance(each, type)), None)
        for key, item in list(holder.items()):
            if item is old and cls is not None:
                keeps_binding = isinstance(old, (FunctionType, staticmethod))
                self.attribute(cls, key, new if keeps_binding else staticmethod(new))
            elif item is old:
                self._swap(partial(put_item, holder, key), partial(holder.get, key, MISSING), old, new)
