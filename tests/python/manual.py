"""Reads the code blocks of the README and the docs, and runs a page's blocks as a reader would.

They run in order, in an empty folder that has `examples/`, `build/`, `.venv/` and `tools/simulate`.

    python      Runs as the next part of the page's one script, train.py.
    sh          Runs in bash, and must succeed.
    json, gpir  Must compile as a model.
    text        Must be among what the block before it has printed. A number with a decimal point, or a line's
                number, stands for any other, and "..." for any text within a line.

A block whose first line is a comment with only a file's name is saved as that file, for a later block to use.

A block that cannot run here has `<!-- not run: THE REASON -->` on the line above it.
"""

import os
import re
import shlex
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

from programs import BUILD_DIR, ROOT, gradplan

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
SCRIPT = "train.py"

_BLOCK = re.compile(
    r"(?:^<!-- not run: (?P<excuse>[^\n]+) -->\n+)?^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
_FILE_NAME = re.compile(r"(?:#|//) ([\w-]+\.\w+)\n")
_ANY_NUMBER = re.compile(r"(-?\d[\d,]*\.\d+(?:e[-+]\d+)?|(?<=\.py:)\d+|\.\.\.)")


@dataclass(frozen=True)
class Block:
    where: str
    language: str
    code: str
    excuse: str | None


def blocks_of(page):
    text = page.read_text()
    return [
        Block(
            f"{page.name}:{text.count(chr(10), 0, each.start('code'))}",
            *each.group("language", "code", "excuse"),
        )
        for each in _BLOCK.finditer(text)
    ]


def commands_in(code):
    """The words of each simple command, without the variables that are set before it."""
    for line in code.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="&|;")
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if word.strip("&|;") or not word:
                words += [] if not words and re.match(r"\w+=", word) else [word]
            elif words:
                yield words
                words = []


def require_shown(block, printed):
    lines = iter(" ".join(line.split()) for line in printed.splitlines())
    for shown in filter(str.strip, block.code.splitlines()):
        parts = _ANY_NUMBER.split(" ".join(shown.split()))
        pattern = "".join(
            re.escape(part) if i % 2 == 0 else ".*" if part == "..." else r"[-+,.\de]+"
            for i, part in enumerate(parts)
        )
        assert any(re.fullmatch(pattern, line) for line in lines), (
            f"{block.where} shows {shown!r}, but the block before it printed:\n{printed}"
        )


class Reader:
    """Follows a page in the current folder. `take_output` gives what Python has newly printed."""

    def __init__(self, take_output):
        self.script, self.printed, self._take_output = types.ModuleType("train"), [], take_output
        self._source, self._unused_files = "", set()
        Path("tools").mkdir()
        places = {name: ROOT / name for name in ("examples", "tools/simulate", "tools/common.sh")}
        for name, target in (places | {"build": BUILD_DIR, ".venv": sys.prefix}).items():
            Path(name).symlink_to(target)

    def follow(self, blocks):
        for block in blocks:
            self._unused_files -= set(re.findall(r"[\w.-]+", block.code))
            if named := _FILE_NAME.match(block.code):
                Path(named[1]).write_text(block.code)
                self._unused_files.add(named[1])
            elif block.language == "text":
                require_shown(block, self.printed[-1] if self.printed else "")
            else:
                runner = getattr(self, f"_run_{block.language}", None)
                assert runner, f"{block.where}: give the block a language that runs, or say why it cannot"
                self.printed.append(runner(block))
        assert not self._unused_files, "no block uses these files"

    def _run_python(self, block):
        code = compile("\n" * self._source.count("\n") + block.code, SCRIPT, "exec")
        self._source += block.code
        Path(SCRIPT).write_text(self._source)
        exec(code, vars(self.script))
        return self._take_output()

    def _run_sh(self, block):
        variables = {
            "PATH": os.pathsep.join([f"{BUILD_DIR}/bin", f"{sys.prefix}/bin", os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT / "frontend/python"),
            "GRADPLAN_BUILD_DIR": str(BUILD_DIR),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
        }
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", block.code],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | variables,
            timeout=600,
        )
        assert done.returncode == 0, f"{block.where} failed:\n{done.stdout}"
        return done.stdout

    def _compile_model(self, block):
        model = Path(f"shown.{block.language}")
        model.write_text(block.code)
        return gradplan("compile", model, "-o", "shown.gplan").stdout

    _run_json = _run_gpir = _compile_model
