"""A part's findings, one line of JSON for each. They are written at once, so a part may be cut short."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def _line(record: dict[str, Any]) -> str:
    """Lists and tables stay in the file."""
    figures = [
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in record.items()
        if key not in ("check", "name", "failed", "skipped") and not isinstance(value, list | dict)
    ]
    verdict = f"FAILED: {record['failed']}" if record.get("failed") else "ok"
    verdict = f"skipped: {record['skipped']}" if record.get("skipped") else verdict
    return " ".join([f"{record['check']:<9} {record['name']:<28}", *figures, verdict])


@dataclass(frozen=True)
class Results:
    path: Path
    start: int  # what lies before it in the file is from earlier commands

    @staticmethod
    def appending_to(path: Path) -> "Results":
        path.touch()
        return Results(path, path.stat().st_size)

    def add(self, check: str, name: str, failed: str | None = None, **figures: Any) -> None:
        """Any process may call it."""
        record = {"check": check, "name": name, **figures, "failed": failed}
        with self.path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps(record)}\n".encode())
        print(_line(record), flush=True)

    def records(self) -> list[dict[str, Any]]:
        lines = self.path.read_bytes()[self.start :].decode().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def failures(self) -> list[dict[str, Any]]:
        return [each for each in self.records() if each["failed"]]

    def summary(self) -> str:
        records, failures = self.records(), self.failures()
        skipped = [each for each in records if each.get("skipped")]
        headlines = [each for each in records if each["check"] in ("machine", "train", "race")]
        shown = [each for each in headlines if each not in failures + skipped] + failures
        count = f"{len(failures)} of {len(records)} failed, and {len(skipped)} were skipped"
        return "\n".join([*map(_line, shown), count])
