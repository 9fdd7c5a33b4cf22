"""Runs the built programs as a user would.

Each runner takes the program's arguments (anything that `str` accepts) and returns the finished process with
its output as text. It fails the test unless the exit status is `status`, which is 0 by default.

    gradplan("compile", model, "-o", plan)
    assert "label" in gradplan_run(plan, status=1, simulate=True).stderr
"""

import os
import shlex
import subprocess
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("GRADPLAN_BUILD_DIR", ROOT / "build")).resolve()
STAND_INS = BUILD_DIR / "simulator"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def cmake_setting(name):
    """The value of a CMake cache entry of the build, or None."""
    for line in (BUILD_DIR / "CMakeCache.txt").read_text().splitlines():
        if line.startswith(f"{name}:"):
            return line.partition("=")[2]
    return None


def cuda_tool(name):
    """The path of a program, such as ptxas, in the toolkit that the build found, or None."""
    ptxas = cmake_setting("GRADPLAN_PTXAS_PROGRAM")
    return path if ptxas and (path := Path(ptxas).with_name(name)).exists() else None


def program_path(name):
    """The path of a product or test-only program."""
    for directory in (BUILD_DIR / "bin", BUILD_DIR / "tests" / "bin"):
        if (directory / name).exists():
            return directory / name
    raise FileNotFoundError(f"{name} is not built in {BUILD_DIR}: run tools/setup")


def run(name, *arguments, status=0, simulate=False, stdin=None, env=None, cwd=None, timeout=600):
    """Runs a built program, on the simulated GPU if `simulate`. `env` adds to the environment."""
    __tracebackhide__ = True
    command = [str(word) for word in (program_path(name), *arguments)]
    if simulate:
        command.insert(0, str(ROOT / "tools" / "simulate"))
    process = subprocess.run(
        command,
        input=stdin or "",
        capture_output=True,
        text=True,
        errors="replace",
        env={**os.environ, "GRADPLAN_BUILD_DIR": str(BUILD_DIR), **(env or {})},
        cwd=cwd,
        timeout=timeout,
    )
    assert process.returncode == status, (
        f"{shlex.join(command)}\nexited with {process.returncode}, not {status}:\n{process.stderr}"
    )
    return process


gradplan = partial(run, "gradplan")
gradplan_opt = partial(run, "gradplan-opt")
gradplan_run = partial(run, "gradplan-run")
