"""Writes one state file from the parts that the ranks hold."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._caller import find_caller
from .._errors import Error
from .._execution import shards
from .._execution.exchanges import digest_of
from .._execution.peers import expect_same
from .._execution.transport import Transport
from .._native import StrPath
from .._program import Modules, Optimizers
from .files import PIECE_BYTES, bytes_of, header_for
from .naming import State

PYTHON_STATE = "gradplan.python"
"""The key of the metadata that holds whatever is no tensor."""


def _python_state(state: State) -> str:
    groups = {
        prefix: [{key: x for key, x in group.items() if key != "params"} for group in each.param_groups]
        for prefix, each in state.optimizers.items()
    }
    entries = {name: each for name, each in state.optimizer_entries() if not isinstance(each, Tensor)}

    def plain(value: Any) -> Any:
        if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
            return value.item()
        raise Error(
            f"{find_caller()}: cannot save {value!r}: besides tensors, a state file holds only what JSON can"
        )

    return json.dumps({"groups": groups, "entries": entries, "extras": state.extras}, default=plain)


def _pieces(tensor: Tensor, transport: Transport | None) -> Iterator[Tensor]:
    """Rank 0 gets all of them, and the others send theirs."""
    rank, count, held = transport.rank if transport else 0, shards.count_of(tensor), shards.held_by(tensor)
    length = len(held.values) if isinstance(held, shards.Part) else count
    dtype, start = tensor.dtype.to_real(), 0
    if rank and not shards.is_sharded(tensor):
        return
    read = shards.reader_of(tensor)
    while start < count:
        owner = start // length
        size = min(PIECE_BYTES // dtype.itemsize, min(count, (owner + 1) * length) - start)
        if rank in (0, owner):
            piece = torch.empty(size, dtype=dtype, device="cpu")
            if rank == owner:
                read(start, piece)
            if transport and owner:
                transport.send_to_first(piece, owner)
            if rank == 0:
                yield piece
        start += size


def _write(path: Path, header: bytes, pieces: Iterator[Tensor]) -> None:
    """The file takes its name only once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(header)
            for piece in pieces:
                file.write(bytes_of(piece))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def save_state(
    path: StrPath,
    model: Modules,
    optimizer: Optimizers | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes a model and its optimizer to one safetensors file of whole tensors. Every rank must call it.

    Rank 0 writes, and never holds more than a few megabytes of another rank's part. It writes beside the path
    and then renames, so a crash leaves the previous file whole. The names are those of the `state_dict`, and
    `optimizer.NAME.KEY` for the optimizer's state. A tied weight is stored once.

    Args:
        path: The file to write.
        model: A module, or a list or dict of modules.
        optimizer: One or several. Their hyperparameters are saved too, but their schedulers are not.
        metadata: Text to store with the tensors, such as a scheduler's state. `load_state` returns it.

    Raises:
        Error: On every rank, if the file cannot be written.
    """
    if any(not isinstance(each, str) for pair in (metadata or {}).items() for each in pair):
        raise TypeError("metadata must be a dict from text to text")
    state = State(model, optimizer)
    # Wider elements go first, so that each is aligned.
    tensors = dict(sorted(state.tensors().items(), key=lambda each: -each[1].itemsize))
    header = header_for(tensors, {"format": "pt", **(metadata or {}), PYTHON_STATE: _python_state(state)})
    transport, failure = state.transport(), None
    if transport:
        layout = [(name, each.dtype, each.shape, shards.is_sharded(each)) for name, each in tensors.items()]
        expect_same(transport, digest_of(layout), "has other state to save than rank 0")
    with state.locked():
        pieces = (piece for each in tensors.values() for piece in _pieces(each, transport))
        if not transport or transport.rank == 0:
            try:
                _write(Path(path), header, pieces)
            except OSError as error:
                failure = error.strerror or str(error)
        for _ in pieces if transport else ():  # the other ranks send theirs, even if the disk is full
            pass
    if failure := transport.gather_json(failure)[0] if transport else failure:
        raise Error(f"{find_caller()}: cannot write '{path}': {failure}")
