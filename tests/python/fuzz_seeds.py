"""Makes the files that a fuzz target starts from, out of the project's own.

Usage: fuzz_seeds.py TARGET FOLDER. It also writes FOLDER.dict, the words of the target's format.
"""

import gzip
import io
import json
import re
import struct
import sys
import tempfile
import zipfile
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch

from backends import describe
from operator_cases import CASES
from programs import ROOT, gradplan

LIT = ROOT / "tests" / "lit"
VALUES = np.array([[0, 1, 2], [100, 127, 3]])


def lit_inputs(suffix):
    """Whole files, and the parts that split-file would cut out, without their comments."""
    texts = [path.read_text() for path in sorted(LIT.rglob(f"*{suffix}"))]
    for path in sorted(LIT.rglob("*.test")):
        parts = re.split(r"^//--- (.*)\n", path.read_text(errors="replace"), flags=re.MULTILINE)
        texts += [text for name, text in zip(parts[1::2], parts[2::2], strict=True) if name.endswith(suffix)]
    return [re.sub(r"^\s*//.*\n", "", text, flags=re.MULTILINE) for text in texts]


def operator_descriptions():
    for case in CASES.values():
        yield json.dumps(describe(case.inputs, case.graph, {"run": {"outputs": ["y"]}}))


def description():
    yield from (path.read_text() for path in sorted(ROOT.glob("examples/**/*.json")))
    yield from (path.read_text() for path in sorted(ROOT.glob("tests/fixtures/*.json")))
    yield from lit_inputs(".json")
    yield from operator_descriptions()


def text_ir():
    for text in lit_inputs(".gpir"):
        head, *functions = re.split(r"^(?=func )", text, flags=re.MULTILINE)
        yield from (head + function for function in functions)
    with tempfile.TemporaryDirectory() as folder:
        for text in operator_descriptions():
            Path(folder, "m.json").write_text(text)
            yield gradplan("dump", "m.json", "--after", "frontend", cwd=folder).stdout


def without_ptx(contents):
    """No parser reads it, so it would only dilute the mutations. The target repairs the checksum."""
    tables, constants, code = struct.unpack_from("<3Q", contents, 24)
    start = 56 + tables + constants
    return contents[:40] + bytes(8) + contents[48:start] + contents[start + code :]


def plan():
    line, cuda = ROOT / "examples/c/line.json", ("--target", "cuda")
    models = [LIT / "cli/Inputs/model.json", LIT / "kernels/library.gpir", LIT / "passes/nest_scans.gpir"]
    commands = [(line,), (line, "--replicas", 2), (line, "--check-finite", "--replicas", 2, *cuda)]
    with tempfile.TemporaryDirectory() as folder:
        for command in commands + [(model, *cuda) for model in models]:
            gradplan("compile", *command, "-o", Path(folder, "m.gplan"))
            contents = Path(folder, "m.gplan").read_bytes()
            yield without_ptx(contents) if "cuda" in command else contents
    yield from (path.read_bytes() for path in sorted(ROOT.glob("tests/fixtures/*-cpu.gplan")))


def npy():
    dtypes = ("?", "u1", "<i2", ">u4", "<i8", "<u8", "<f2", ">f4", "<f8")
    for dtype, array, major in product(dtypes, (VALUES, VALUES.T, VALUES[0, 0], VALUES[:0]), (1, 3)):
        file = io.BytesIO()
        np.lib.format.write_array(file, np.asarray(array).astype(dtype), version=(major, 0))
        yield file.getvalue()
    yield gzip.compress(file.getvalue(), mtime=0)


def npz():
    # Python writes the records of a large archive once it passes this limit.
    for save, limit in product((np.savez, np.savez_compressed), (zipfile.ZIP64_LIMIT, 10)):
        file = io.BytesIO()
        with mock.patch.object(zipfile, "ZIP64_LIMIT", limit):
            save(file, VALUES.T, b=VALUES.astype(">f4"), names=np.array(["cat", "dog"]))
        yield file.getvalue()


def idx():
    for code, dtype in {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}.items():
        sizes = np.array(VALUES.shape, ">u4").tobytes()
        contents = bytes([0, 0, code, VALUES.ndim]) + sizes + VALUES.astype(dtype).tobytes()
        yield contents
        yield gzip.compress(contents[:9], mtime=0) + gzip.compress(contents[9:], mtime=0)


def safetensors_files():
    for dtype in (
        torch.bool,
        torch.uint8,
        torch.int16,
        torch.int64,
        torch.bfloat16,
        torch.half,
        torch.double,
    ):
        tensors = {"a": torch.tensor(VALUES).to(dtype), "b.c": torch.tensor(1.5), "d": torch.zeros(0, 2)}
        yield safetensors.torch.save(tensors, {"key": "value"})
    yield gzip.compress(safetensors.torch.save(tensors), mtime=0)


def shard_index():
    shards = {"a": "model-1.safetensors", "b.c": "./parts/../model-2.safetensors"}
    yield json.dumps({"metadata": {"total_size": 8}, "weight_map": shards}, indent=2)


TARGETS = {
    "text_ir": text_ir,
    "description": description,
    "plan": plan,
    "npy": npy,
    "npz": npz,
    "idx": idx,
    "safetensors": safetensors_files,
    "shard_index": shard_index,
}
MANUALS = {"text_ir": "ir.md", "description": "description-format.md"}


def write_seeds(target, folder):
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for number, seed in enumerate(TARGETS[target]()):
        paths.append(folder / f"seed-{number}")
        paths[-1].write_bytes(seed.encode() if isinstance(seed, str) else seed)
    return paths


def dictionary(target):
    """In libFuzzer's syntax. It finds the few words of the binary formats by itself."""
    manual = (ROOT / "docs" / MANUALS[target]).read_text() if target in MANUALS else ""
    return "".join(f'"{word}"\n' for word in sorted({"0", *re.findall(r'[`"](\w+)[`"]', manual, re.ASCII)}))


if __name__ == "__main__":
    _, name, destination = sys.argv
    write_seeds(name, Path(destination))
    Path(f"{destination}.dict").write_text(dictionary(name))
