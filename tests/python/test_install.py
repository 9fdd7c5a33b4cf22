"""The installed runtime, as a C program outside the checkout uses it."""

import os
import re
import shutil
import subprocess

import pytest

from programs import BUILD_DIR, ROOT

FIT = "y = 3.000 x -1.000, with a loss of 0.000\n"


def output_of(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It has moved since it was installed, and holds a copy of the example with its plan."""
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD_DIR, "--strip", "--prefix", folder / "first")
    prefix = (folder / "first").rename(folder / "second")
    shutil.copytree(ROOT / "examples/c", prefix / "example")
    output_of(prefix / "bin/gradplan", "compile", prefix / "example/line.json", "-o", prefix / "line.gplan")
    return prefix


def library_in(prefix):
    return next(prefix.rglob("libgradplan.so.1"))


def test_the_example_builds_with_cmake_and_trains(prefix, tmp_path):
    output_of("cmake", "-S", prefix / "example", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "train", prefix / "line.gplan") == FIT


def test_the_example_builds_with_pkg_config_as_strict_c(prefix, tmp_path):
    folder = library_in(prefix).parent
    flags = output_of("pkg-config", "--cflags", "--libs", "gradplan", PKG_CONFIG_PATH=f"{folder}/pkgconfig")
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    output_of("cc", *strict, prefix / "example/train.c", *flags.split(), "-o", tmp_path / "train")
    assert output_of(tmp_path / "train", prefix / "line.gplan", LD_LIBRARY_PATH=str(folder)) == FIT


def test_the_library_is_small_and_needs_only_system_libraries(prefix):
    library = library_in(prefix)
    assert library.stat().st_size < 2**20
    needed = set(re.findall(r"NEEDED\s+([\w+]+)", output_of("objdump", "-p", library)))
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "libstdc++", "libz", "ld"}
    exported = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    assert all(name.startswith("gp_") for name in exported)
