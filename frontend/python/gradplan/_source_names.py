"""What a plan calls its source files. It is made to be shipped, so it holds none of the author's folders."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _short_name(file: str) -> str:
    """Its path within its package, or else its name."""
    path = root = Path(file)
    while root.parent.name and (root.parent / "__init__.py").exists():
        root = root.parent
    return str(path.relative_to(root.parent))


class SourceNames:
    def __init__(self, entries: Sequence[dict[str, Any]]) -> None:
        self._entries = entries
        self._names: dict[str, str] = {}
        uses: Counter[str] = Counter()
        for file in dict.fromkeys(file for entry in entries for file in entry["files"]):
            name = _short_name(file)
            uses[name] += 1
            self._names[file] = name if uses[name] == 1 else f"{name}#{uses[name]}"

    def shortened(self) -> list[dict[str, Any]]:
        """The entries of the trace."""
        return [entry | {"files": [self._names[file] for file in entry["files"]]} for entry in self._entries]

    def restore_in(self, error: Exception) -> None:
        """Gives the lines that an error of the plan names their whole paths again."""
        files = {name.encode(errors="replace").decode(): file for file, name in self._names.items()}
        if files:
            place = rf"(?<![^\s('])(?:{'|'.join(map(re.escape, files))})(?=:\d)"
            error.args = (re.sub(place, lambda found: files[found[0]], error.args[0]), *error.args[1:])
