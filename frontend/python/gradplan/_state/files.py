"""Reads and writes safetensors files a piece at a time."""

import json
import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._caller import find_caller
from .._errors import Error

PIECE_BYTES = 1 << 20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100 << 20


def bytes_of(values: Tensor) -> memoryview:
    """Of a flat tensor on the CPU."""
    return values.view(torch.uint8).numpy().data


class _File:
    """It stays open, so it is still the same file after a save has replaced it."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class Stored(NamedTuple):
    file: _File
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, start: int, out: Tensor) -> None:
        """As a `shards.Reader`. It converts to the dtype of `out`."""
        dtype = self.dtype.to_real()
        for piece in torch.split(out, PIECE_BYTES // dtype.itemsize) if len(out) else ():
            is_direct = piece.is_cpu and piece.dtype == dtype
            room = piece if is_direct else torch.empty(len(piece), dtype=dtype, device="cpu")
            if (
                os.preadv(self.file.descriptor, [bytes_of(room)], self.offset + start * dtype.itemsize)
                != room.nbytes
            ):
                raise Error(f"{find_caller()}: '{self.file.path}' has been cut short since it was opened")
            piece.copy_(room)
            start += len(piece)


class Checkpoint:
    """One file, an index of several, or the one of these that a model's folder holds."""

    def __init__(self, path: Path) -> None:
        self.tensors: dict[str, Stored] = {}
        self.metadata: dict[str, str] = {}
        if path.is_dir():
            found = [*path.glob("*.safetensors.index.json")] or [*path.glob("*.safetensors")]
            if len(found) != 1:
                raise Error(f"{find_caller()}: '{path}' must hold one safetensors file, or one index of them")
            path = found[0]
        try:
            is_index = path.suffix == ".json"
            for name in (
                set(json.loads(path.read_bytes())["weight_map"].values()) if is_index else [path.name]
            ):
                self._add(_File(path.parent / name))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Error(
                f"{find_caller()}: '{path}' is not a safetensors file or an index of them: {error!r}"
            ) from None

    def _add(self, file: _File) -> None:
        size = os.fstat(file.descriptor).st_size
        length = int.from_bytes(os.pread(file.descriptor, _LENGTH_BYTES, 0), "little")
        if length > min(size - _LENGTH_BYTES, _MOST_HEADER_BYTES):
            raise ValueError(f"the header of {file.path.name} does not fit in it")
        header = json.loads(os.pread(file.descriptor, length, _LENGTH_BYTES))
        self.metadata |= header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            begin, end = (_LENGTH_BYTES + length + each for each in entry["data_offsets"])
            stored = self.tensors[name] = Stored(file, begin, DTYPES[entry["dtype"]], tuple(entry["shape"]))
            if (
                begin < _LENGTH_BYTES + length
                or end > size
                or end - begin != math.prod(stored.shape) * stored.dtype.itemsize
            ):
                raise ValueError(f"the data of {name} does not fit in {file.path.name}")


def header_for(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """Their data must follow in that order."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, each in tensors.items():
        if each.dtype not in names or each.is_meta:
            problem = "is on the meta device" if each.is_meta else f"is {each.dtype}"
            raise Error(f"{find_caller()}: cannot save '{name}', which {problem}")
        entries[name] = {
            "dtype": names[each.dtype],
            "shape": each.shape,
            "data_offsets": [end, end + each.nbytes],
        }
        end += each.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
