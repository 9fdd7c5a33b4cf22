"""The README and the docs do what they say. manual.py has the rules for their code blocks."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import gradplan
from gradplan._options import Keywords
from manual import PAGES, SCRIPT, Block, Reader, blocks_of, commands_in, require_shown
from programs import ROOT, run

START = ROOT / "docs/start.md"
EXCUSED = [block for page in PAGES for block in blocks_of(page) if block.excuse]
OTHERS_PROGRAMS = {"cc", "cd", "cmake", "conda", "git", "mamba", "micromamba", "mkdocs", "pip", "source"}


@pytest.fixture
def reader(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # trainers leave their settings there
    reader = Reader(lambda: capsys.readouterr().out)
    monkeypatch.setitem(sys.modules, reader.script.__name__, reader.script)
    yield reader
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


def runnable(page):
    return [block for block in blocks_of(page) if not block.excuse]


def case_for(page):
    simulates = any("tools/simulate" in block.code for block in runnable(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.cuda] * simulates)


@pytest.mark.parametrize("page", [case_for(page) for page in PAGES if runnable(page) and page != START])
def test_a_page_runs(page, reader):
    reader.follow(runnable(page))


def test_the_first_page_learns_and_names_the_right_line(reader):
    reader.follow(runnable(START))
    printed, script = "".join(reader.printed), Path(SCRIPT).read_text()
    first, *_, last = map(float, re.findall(r"epoch \d+: loss ([\d.]+)", printed))
    assert last < first / 2
    line = script[: script.rindex("F.cross_entropy")].count("\n") + 1
    assert re.search(rf"train.py:{line}: .*12 at index \[5\]", printed), printed


@cache
def text_that_defines(program, first_word):
    """Its help or its source, with that of the benchmark that it starts."""
    if program.startswith("build/"):
        return run(Path(program).name, "--help").stdout
    if program.startswith("gradplan"):
        is_subcommand = program == "gradplan" and first_word.isalpha()
        return run(program, *[first_word] * is_subcommand, "--help").stdout
    if program.startswith(".venv/bin/"):
        command = [Path(sys.prefix, "bin", Path(program).name), "--help"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    source = (ROOT / program).read_text()
    modules = [first_word if "$" in name else name for name in re.findall(r"benchmarks\.(\$?\w+)", source)]
    files = [file for name in modules for file in ROOT.glob(f"benchmarks/{name}*") if name]
    return source + "".join(each.read_text() for file in files for each in [*file.glob("*.py")] or [file])


def require_known(words):
    while Path(words[0]).name in ("python", "python3") and len(words) > 1:
        words = words[2:] if words[1] == "-m" else words[1:]
    for word in words:
        is_ours = Path(word).parts[:1] in [
            (each,) for each in ("benchmarks", "docs", "examples", "tests", "tools")
        ]
        assert not is_ours or any(ROOT.glob(word)), f"there is no {word}"
    program, *arguments = words
    if Path(program).name in OTHERS_PROGRAMS | {"venv"}:
        return
    first_word = "".join(arguments[:1])
    text = text_that_defines(program, first_word)
    names = [each.partition("=")[0] for each in arguments if re.match(r"--\w", each)]
    for name in names + [first_word] * bool(re.fullmatch(r"[a-z_]+", first_word)):
        assert re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text), f"{program} has no {name}"


@pytest.mark.parametrize("block", EXCUSED, ids=lambda block: block.where)
def test_a_block_that_cannot_run_names_what_exists(block):
    assert block.language in ("sh", "text"), "Python and models can always run"
    for words in commands_in(block.code) if block.language == "sh" else ():
        require_known(words)


@pytest.mark.parametrize(
    "command",
    [
        "tools/benchmark pears",
        "tools/benchmark peers --charts docs/speed.png",
        "tools/lint && A=1 gradplan compile --sizes batch=2",
        "gradplan-run --epoch 2",
        "python examples/absent.py",
        "tools/absent",
    ],
)
def test_a_wrong_command_is_noticed(command):
    with pytest.raises(AssertionError):
        list(map(require_known, commands_in(command)))


@pytest.mark.parametrize("shown", ["3 calls in 0.1 s", "2 calls in 0.1 ms", "done\n2 calls in 0.1 s"])
def test_wrong_output_is_noticed(shown):
    printed = "2 calls in 12.5 s\ndone\n"
    require_shown(Block("here", "text", "2 calls ... 0.1 s\ndone\n", None), printed)
    with pytest.raises(AssertionError):
        require_shown(Block("here", "text", shown, None), printed)


def test_the_reference_has_every_public_name_and_option():
    documented = re.findall(r"::: gradplan\.(\w+) ", (ROOT / "docs/api.md").read_text())
    assert set(documented) == set(gradplan.__all__)
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(rows))) == set(Keywords.__annotations__)


def test_the_sources_name_pages_that_exist():
    folders = [each for each in ROOT.glob("[a-z]*/") if each.is_dir() and not each.name.startswith("build")]
    command = ["grep", "-rIoh", r"\bdocs/[a-z-]*\.\(md\|png\)", *folders]
    named = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert [each for each in named if not (ROOT / each).exists()] == []
