"""The checks that run a saved plan under gradplan-run."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradplan
from benchmarks import precisions
from benchmarks.cuda_plans import cuda_tool, write_ptx
from benchmarks.gpu_proxies.model import GUESSED, Launch, main_kernels
from benchmarks.gpu_proxies.refit import Measurement, close_share
from benchmarks.gpu_proxies.sass import assemble
from benchmarks.workloads import load
from benchmarks.workloads.common import Workload

from . import accuracy, ways
from .session import Figures, Session

# cuBLASLt asks the driver for functions that it may lack, and slots are copied with their padding.
SANITIZERS = {
    "memcheck": ["--report-api-errors", "no"],
    "initcheck": ["--check-api-memory-access", "no"],
    "racecheck": [],
    "synccheck": [],
}
_STEPS = 3


def _folder(session: Session, *words: str) -> Path:
    folder = session.folder / "-".join(words)
    folder.mkdir(exist_ok=True)
    return folder


def _run(folder: Path, steps: int, *options: str, prefix: tuple[str, ...] = (), **variables: str) -> Figures:
    inputs = [f"--input={path.stem}={path}" for path in folder.glob("*.npy")]
    command = [*prefix, "gradplan-run", str(folder / "step.gplan"), *inputs, f"--steps={steps}", *options]
    # As if it were installed in this Python's environment, or that were activated.
    variables["PATH"] = f"{os.environ['PATH']}:{Path(sys.executable).parent}"
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode == 0:
        return {}
    lines = (done.stdout + done.stderr).strip().splitlines() or [""]
    return {"failed": f"status {done.returncode}: {lines[-1]}", "output": lines[:100]}


def _save(step: gradplan.Step, inputs: Sequence[Tensor], folder: Path) -> dict[str, Any]:
    step.save(folder / "step.gplan")
    entry: dict[str, Any] = step.report["entries"]["train"]
    (folder / "launches.json").write_text(json.dumps(entry["launches"]))
    for slot, x in zip(entry["inputs"], inputs, strict=True):
        np.save(folder / f"{slot['name']}.npy", x.cpu().numpy())
    return entry


def _last_step(folder: Path) -> list[dict[str, Any]]:
    """Its events in the trace."""
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    launches = json.loads((folder / "launches.json").read_text())
    return [each for each in events if each["ph"] == "X"][-sum(each["runs"] for each in launches) :]


def _tuning(folder: Path) -> list[dict[str, Any]]:
    return list(json.loads((folder / "trace.json").read_text())["otherData"].get("tuning", ()))


class _Wide(nn.Module):
    """Its products are large enough for the library."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(self.layer(x).float()).mean(1).sum()


class _Convolutional(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = F.softplus(layer(x))
        return x.float().mean((1, 2, 3)).sum()


def _library_runs(session: Session, library: str, module: nn.Module, x: Tensor, precision: str) -> Figures:
    """It is right in Python, and gradplan-run finds it with no help."""
    folder = _folder(session, library, precision)

    def evaluate(x: Tensor) -> Tensor:
        with torch.no_grad(), precisions.autocast(precision, x.device):
            return module(x)

    options = precisions.options_for(precision)
    with mock.patch.dict(os.environ, GRADPLAN_TUNING=library):
        with ways.as_if_large() if session.is_rehearsal else nullcontext():
            figures = accuracy.compare(module, [x], precision)
            step = gradplan.compile_function(evaluate, x, modules=module, target="cuda", **options)
            _save(step, [x], folder)
        if failure := _run(folder, 1, f"--trace={folder / 'trace.json'}"):
            return figures | failure
    in_program = sum(each["args"].get(library, False) for each in _last_step(folder))
    failed = figures["failed"] or ways.fault_of(library, figures)
    return figures | {"failed": failed or (None if in_program else f"gradplan-run never ran {library}")}


def cublaslt_runs(session: Session, precision: str) -> Figures:
    torch.manual_seed(0)
    width = 64 if session.is_rehearsal else 1280
    x = torch.randn(width, width, device=session.device)
    return _library_runs(session, "cublaslt", _Wide(width).to(session.device), x, precision)


def cudnn_runs(session: Session, precision: str) -> Figures:
    torch.manual_seed(0)
    batch, width, side = (2, 8, 6) if session.is_rehearsal else (32, 128, 28)
    x = torch.randn(batch, width, side, side, device=session.device)
    return _library_runs(session, "cudnn", _Convolutional(width).to(session.device), x, precision)


def cubin_loads(session: Session) -> Figures:
    """It gives the bits of its PTX, and needs no compiler in the driver. The simulator takes only the PTX."""
    if (ptxas := cuda_tool("ptxas")) is None:
        return {"skipped": "there is no ptxas"}
    outputs = []
    for kind, program in ("ptx", ""), ("cubin", ptxas):
        workload, folder = load("mlp", "tiny"), _folder(session, kind)
        with mock.patch.dict(os.environ, GRADPLAN_PTXAS=program):
            _save_step(session, workload, "default", folder)
        if (b"\x7fELF" in (folder / "step.gplan").read_bytes()) != bool(program):
            return {"failed": f"the plan does not hold its {kind} alone"}
        variables = {"CUDA_DISABLE_PTX_JIT": "1"} if program else {}
        if failure := _run(folder, _STEPS, f"--output={folder / 'outputs'}", prefix=(), **variables):
            return failure
        outputs.append((folder / "outputs").read_bytes())
    return {"failed": None if outputs[0] == outputs[1] else "the cubin's results are not those of the PTX"}


def _save_step(
    session: Session, workload: Workload, precision: str, folder: Path, **options: Any
) -> dict[str, Any]:
    module, inputs = workload.module.to(session.device), [x.to(session.device) for x in workload.inputs]
    optimizer = workload.optimizer(module.parameters())
    step = precisions.compiled_step(module, inputs, optimizer, precision, target="cuda", **options)
    return _save(step, inputs, folder)


def save(session: Session, name: str, precision: str, size: str, **options: Any) -> Figures:
    """It also has the driver compile the PTX, which later runs find in the driver's cache."""
    folder = _folder(session, name, precision, size)
    entry = _save_step(session, load(name, size), precision, folder, **options)
    return {"launches": entry["kernels"], "streams": entry["streams"]} | _run(folder, 0)


def save_for_timing(session: Session, name: str, precision: str, size: str) -> Figures:
    """On one stream, each kernel has the GPU to itself."""
    with ways.as_if_large() if session.is_rehearsal else nullcontext():
        return save(session, name, precision, size, streams=1)


def sanitize(session: Session, name: str, precision: str, tool: str) -> Figures:
    """In a rehearsal the simulator is the sanitizer."""
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    prefix = (
        () if session.is_rehearsal else (program, "--tool", tool, "--error-exitcode", "3", *SANITIZERS[tool])
    )
    # These two look only within kernels, so they get ours in the place of the libraries'.
    variables = {"GRADPLAN_TUNING": "kernel"} if tool in ("racecheck", "synccheck") else {}
    return _run(_folder(session, name, precision, "tiny"), _STEPS, prefix=prefix, **variables)


def _measurements(folder: Path, precision: str) -> list[Measurement]:
    """Each distinct launch. A tuned one has two, from its trial: as our kernel, and in its library."""
    reported = json.loads((folder / "launches.json").read_text())
    launches = {each["name"]: Launch.reported(each, precision) for each in reported}
    times = defaultdict(list)
    for each in _last_step(folder):
        times[each["name"]].append(each["dur"])
    for name, launch in launches.items():
        launch.runs, launch.is_library = len(times[name]), False
    if cuda_tool("ptxas") and cuda_tool("cuobjdump"):
        ptx = write_ptx(folder / "step.gplan")
        (arch,) = re.findall(r"^\.target (\w+)", ptx.read_text(), re.MULTILINE)
        for name, loops in assemble(ptx, arch, main_kernels(list(launches.values())))[0].items():
            launches[name].loops = loops
    found = {(name, False): statistics.median(times[name]) for name in launches}
    for choice in _tuning(folder):
        found.pop((choice["kernel"], False), None)
        for attempt in sorted(choice["attempts"], key=itemgetter("us"), reverse=True):
            if not attempt["fault"] and not attempt["way"].startswith("tiling"):
                found[choice["kernel"], attempt["way"] != "kernel"] = attempt["us"]
    return [
        Measurement(replace(launches[name], is_library=is_library), microseconds / 1e6)
        for (name, is_library), microseconds in found.items()
        if microseconds > 0
    ]


def time_kernels(session: Session, name: str, precision: str) -> Figures:
    """Those of the last step, the longest first."""
    folder = _folder(session, name, precision, session.size("full"))
    if failure := _run(folder, _STEPS, f"--trace={folder / 'trace.json'}"):
        return failure
    events = _last_step(folder)
    by_name = {each["name"]: each["args"] for each in events}
    launches = Counter(each["name"] for each in events)
    times = dict.fromkeys(by_name, 0.0)
    for each in events:
        times[each["name"]] += each["dur"]
    kernels = [
        {"kernel": kernel, "launches": launches[kernel], "us": times[kernel]}
        | {key: by_name[kernel].get(key) for key in ("flops", "bytes", "tiles", "way", "source")}
        for kernel in sorted(times, key=times.__getitem__, reverse=True)
    ]
    measurements = _measurements(folder, precision)
    return {
        "sum_us": sum(times.values()),
        "longest": kernels[0]["kernel"],
        "predicted_share": close_share(measurements, GUESSED),
        "kernels": kernels,
        "tuning": _tuning(folder),
        "measurements": [each.record() for each in measurements],
    }
