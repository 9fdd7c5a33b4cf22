"""Compiled plans on disk.

A plan depends on its trace, its settings and the compiler's build alone, so those are the key. The cache is
only ever a shortcut: an entry that cannot be read is compiled again, and one that cannot be written is not
kept.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._caller import warn
from ._errors import Error
from ._native import Plan, Settings, describe_host, to_json
from ._source_names import SourceNames

SIZE_LIMIT = 1 << 30
_ENTRY_PATTERN = "[0-9a-f]" * 64 + ".gplan"


def _directory() -> Path:
    if chosen := os.environ.get("GRADPLAN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradplan")


def _evict(directory: Path) -> None:
    """Keeps the entries that were used last."""
    entries = []
    for path in directory.glob(_ENTRY_PATTERN):
        with suppress(FileNotFoundError):  # another process may be evicting too
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > SIZE_LIMIT:
            path.unlink(missing_ok=True)


def plan_for(state: list[Any], entries: list[Any], settings: Settings) -> Plan:
    """Takes the two parts of a trace. An entry that has "sizes" comes again for each further sample."""
    sources = SourceNames(entries)
    text = json.dumps(
        {"state": state, "entries": sources.shortened()}, ensure_ascii=False, separators=(",", ":")
    )
    trace = text.encode(errors="replace")  # a file's name need not be Unicode
    key = hashlib.sha256(describe_host().identity.encode() + to_json(settings))
    key.update(trace)
    name = f"{key.hexdigest()}.gplan"
    # Path.home() raises RuntimeError for a user with no home.
    with suppress(Error, RuntimeError):
        plan = Plan.load(_directory() / name)
        with suppress(OSError):
            os.utime(_directory() / name)
        return plan

    try:
        plan = Plan.compile(
            trace, settings, {each["name"]: each["sizes"] for each in entries if "sizes" in each}
        )
    except Error as error:
        sources.restore_in(error)
        raise
    try:
        # Plans hold machine code, so nobody else may write here.
        _directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        plan.save(_directory() / name, is_cached=True)
        _evict(_directory())
    except (Error, OSError, RuntimeError) as error:
        warn(f"gradplan cannot cache its plan (set GRADPLAN_CACHE_DIR): {error}")
    return plan
