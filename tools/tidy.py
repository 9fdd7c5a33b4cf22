"""Runs clang-tidy on the sources that are, or that include, the given files. tools/lint calls this.

A source that passed is not checked again until its compile command, a file that it reads, the configuration
or clang-tidy itself changes.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradplan" / "clang-tidy"
SUFFIXES = {".c", ".cpp"}


@dataclass
class Source:
    path: Path
    command: str
    inputs: list[Path]  # Empty if the preprocessor failed; clang-tidy then says why.


@cache
def resolved(name: str) -> Path:
    return Path(name).resolve()


def scan(build_dir: Path, database: Path) -> list[Source]:
    """Lists the project's own sources. Writes `database` with one compile command for each."""
    entries = {
        path: entry
        for entry in json.loads((build_dir / "compile_commands.json").read_text())
        if (path := resolved(entry["file"])).suffix in SUFFIXES and not path.is_relative_to(build_dir)
    }
    database.parent.mkdir(exist_ok=True)
    database.write_text(json.dumps(list(entries.values())))
    options = ["-format=experimental-full", f"-compilation-database={database}"]
    report = subprocess.run(["clang-scan-deps", *options], capture_output=True, text=True, check=False).stdout
    inputs = {
        resolved(command["input-file"]): sorted(map(resolved, command["file-deps"]))
        for unit in json.loads(report or "{}").get("translation-units", [])
        for command in unit["commands"]
    }
    return [Source(path, entry["command"], inputs.get(path, [])) for path, entry in entries.items()]


@cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def version() -> str:
    return subprocess.check_output(["clang-tidy", "--version"], text=True)


def pass_record(source: Source) -> Path:
    """The file that exists if exactly this input has passed, in any checkout."""
    settings = [path for folder in source.path.parents if (path := folder / ".clang-tidy").exists()]
    files = [f"{path} {digest(path)}" for path in (source.path, *settings, *source.inputs)]
    key = "\n".join([version(), source.command, *files]).replace(str(ROOT), "")
    return CACHE / hashlib.sha256(key.encode()).hexdigest()


def check(source: Source, record: Path, database: Path) -> str:
    """What clang-tidy found, or "" if the source is clean."""
    command = ["clang-tidy", "--quiet", f"-p={database.parent}", str(source.path)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        return f"{result.stdout}{result.stderr}{source.path}: clang-tidy exited with {result.returncode}\n"
    # A file that was saved during the run may not be the one that passed.
    if source.inputs and max(path.stat().st_mtime for path in source.inputs) <= database.stat().st_mtime:
        record.touch()
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build_dir", type=resolved)
    parser.add_argument("files", type=resolved, nargs="+")
    arguments = parser.parse_args()
    os.environ["PATH"] = str(arguments.build_dir / "llvm")  # the programs of the LLVM that CMake found
    files = set(arguments.files)
    database = arguments.build_dir / "lint" / "compile_commands.json"
    sources = [s for s in scan(arguments.build_dir, database) if files & {s.path, *s.inputs}]

    # Without the CUDA toolkit some sources are not built. CI has it, so there each one must be checked.
    unbuilt = sorted({path for path in files if path.suffix in SUFFIXES} - {s.path for s in sources})
    for path in unbuilt:
        print(f"{path}: not checked, because the build does not compile it")
    failures = len(unbuilt) if os.environ.get("CI") else 0

    CACHE.mkdir(parents=True, exist_ok=True)
    pending = [(s, record) for s in sources if not (record := pass_record(s)).exists()]
    print(f"{len(pending)} sources to check; {len(sources) - len(pending)} passed before", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [pool.submit(check, source, record, database) for source, record in pending]
        try:
            for job in as_completed(jobs):
                failures += bool(job.result())
                print(job.result(), end="", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
