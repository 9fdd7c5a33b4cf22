#!/usr/bin/env python3
"""Captures PyTorch's operator database under autocast, and compares the results' dtypes with eager's.

    .venv/bin/python tools/check_autocast.py 'nn.functional.*' --device cpu

It needs no GPU: for cuda, eager runs on fake tensors, without cuDNN. Each sample is tried in both narrow
types, with float32 tensors, narrow ones, and a narrow first one. An entry may be refused with a CaptureError.
Other dtypes or any other error give status 1.
"""

import argparse
import fnmatch
import itertools
import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal import common_methods_invocations as database
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradplan
from gradplan._dry_run.ahead import rehearse
from gradplan._options import Options
from gradplan._program import Program
from gradplan._replay.paths import Paths

NARROW = (torch.float16, torch.bfloat16)
Function = Callable[..., Any]

# The database seeds its random operators within the call, which a compiled step refuses.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # type: ignore[attr-defined]


@contextmanager
def pretending_a_gpu() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False))
        stack.enter_context(mock.patch("torch.cuda.is_bf16_supported", lambda: True))
        stack.enter_context(mock.patch("torch.cuda._lazy_init", lambda: None))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


def without_memory(like: Tensor) -> Tensor:
    """A tensor on cuda:0 that is good for a capture, and for nothing else."""
    native: Any = torch._C
    device = torch.device("cuda", 0)
    native._ensureCUDADeviceGuardSet()
    storage = native._construct_storage_from_data_pointer(0, device, like.nbytes)
    layout = {"size": like.shape, "stride": like.stride(), "storage_offset": 0, "dtype": like.dtype}
    tensor: Tensor = native._construct_CUDA_Tensor_From_Storage_And_Metadata(
        layout | {"device": device}, storage
    )
    return tensor


class _Casts(TorchDispatchMode):
    happened = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.happened |= func is torch.ops.aten._to_copy.default
        return func(*args, **(kwargs or {}))


def rejects_dtypes(function: Function, tensors: Sequence[Tensor], narrow: torch.dtype) -> bool:
    """Fake tensors accept a few dtypes that real ones do not.

    That counts only where autocast casts nothing, since its casts might have made the call right.
    """
    with FakeTensorMode(), _Casts() as casts, torch.autocast("cuda", narrow):
        function(*[torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in tensors])
    try:
        function(*[each.clone() for each in tensors])
    except RuntimeError as error:
        return not casts.happened and bool(re.search("(dtype|scalar type|tensors but got) ", str(error)))
    return False


def captured_dtypes(function: Function, tensors: Sequence[Tensor]) -> list[torch.dtype]:
    """Of its results in a dry run, which compiles nothing."""
    paths = Paths(Program(function, {}, [], lambda *_: None), Options({}, None, True), is_strict=True)
    return rehearse(
        paths, tensors, {}, lambda run, _: [each.dtype for each in run.result], is_pure=False, repeats=0
    )


def compare(
    function: Function, tensors: Sequence[Tensor], device: str, narrow: torch.dtype
) -> tuple[str, str]:
    """Gives a verdict and a note. `tensors` are on the CPU."""

    def under_autocast(*operands: Tensor) -> list[Tensor]:
        with torch.autocast(device, narrow):
            results = tree_leaves(function(*[each.clone() for each in operands]))
        return [each for each in results if isinstance(each, Tensor)]

    is_cuda = device == "cuda"
    try:
        with FakeTensorMode() if is_cuda else nullcontext():
            operands = [torch.empty(t.shape, dtype=t.dtype, device="cuda") if is_cuda else t for t in tensors]
            expected = [each.dtype for each in under_autocast(*operands)]
    except Exception:
        return "not in eager", ""
    try:
        found = captured_dtypes(under_autocast, [without_memory(x) if is_cuda else x for x in tensors])
    except gradplan.CaptureError:
        return "refused", ""
    except Exception as error:
        verdict = "failed", f"{type(error).__name__}: {error}"
    else:
        if found == expected:
            return "matches", ""
        verdict = "wrong", f"{found}, not {expected}"
    return ("not in eager", "") if is_cuda and rejects_dtypes(function, tensors, narrow) else verdict


def variants(tensors: Sequence[Tensor], narrow: torch.dtype) -> Iterator[list[Tensor]]:
    floats = [index for index, each in enumerate(tensors) if each.dtype == torch.float32]
    for narrowed in dict.fromkeys([(), tuple(floats), tuple(floats[:1])]):
        yield [each.to(narrow) if index in narrowed else each for index, each in enumerate(tensors)]


def compare_sample(entry: Any, sample: Any, device: str) -> Iterator[tuple[str, str]]:
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    if any(isinstance(each, Tensor) and each.layout != torch.strided for each in leaves):
        return

    def function(*operands: Tensor) -> Any:
        given = iter(operands)
        filled = [next(given) if isinstance(each, Tensor) else each for each in leaves]
        first, args, kwargs = tree_unflatten(filled, structure)
        return entry.op(first, *args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))

    tensors = [each.detach().contiguous() for each in leaves if isinstance(each, Tensor)]
    for narrow in NARROW if tensors else ():
        for operands in variants(tensors, narrow):
            verdict, note = compare(function, operands, device, narrow)
            yield verdict, note and f"{[each.dtype for each in operands]} in {narrow}: {note}"


def check_entry(entry: Any, device: str, samples: int) -> list[tuple[str, str]]:
    if torch.float32 not in entry.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings(), pretending_a_gpu():
        warnings.simplefilter("ignore")
        offered = list(itertools.islice(entry.sample_inputs("cpu", torch.float32), 64))
        chosen = offered[:: -max(1, -(-len(offered) // samples))]
        return [outcome for sample in chosen for outcome in compare_sample(entry, sample, device)]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="the entries to check; all by default")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--samples", type=int, default=4, help="the most for each entry")
    arguments = parser.parse_args()
    entries = [
        e for e in database.op_db if any(fnmatch.fnmatchcase(e.full_name, p) for p in arguments.patterns)
    ]
    if not entries:
        parser.error("no entry has such a name")
    logging.disable()  # fake tensors log each sample that they reject
    counts: Counter[str] = Counter()
    for entry in entries:
        outcomes = check_entry(entry, arguments.device, arguments.samples)
        counts.update(verdict for verdict, _ in outcomes)
        if notes := list(dict.fromkeys(note for _, note in outcomes if note)):
            print(entry.full_name, *notes, sep="\n    ", flush=True)
    print(
        ", ".join(
            f"{counts[each]} {each}" for each in ("matches", "refused", "not in eager", "wrong", "failed")
        )
    )
    return int(counts["wrong"] + counts["failed"] > 0 or not counts["matches"])


if __name__ == "__main__":
    sys.exit(main())
