"""The checks that run a saved plan under gradplan-run."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradplan
from benchmarks import precisions
from benchmarks.workloads import load

from . import accuracy
from .session import Figures, Session

# cuBLASLt asks the driver for functions that it may lack, and slots are copied with their padding.
SANITIZERS = {
    "memcheck": ["--report-api-errors", "no"],
    "initcheck": ["--check-api-memory-access", "no"],
    "racecheck": [],
    "synccheck": [],
}
_STEPS = 3
_LIBRARY_WIDTH = 1280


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
    (folder / "launches.json").write_text(json.dumps(entry["kernels"]))
    for slot, x in zip(entry["inputs"], inputs, strict=True):
        np.save(folder / f"{slot['name']}.npy", x.cpu().numpy())
    return entry


def _last_step(folder: Path) -> list[dict[str, Any]]:
    """Its events in the trace."""
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [each for each in events if each["ph"] == "X"][
        -json.loads((folder / "launches.json").read_text()) :
    ]


def _library_counts(events: Sequence[dict[str, Any]]) -> Figures:
    products = [each["args"]["cublaslt"] for each in events if "cublaslt" in each["args"]]
    failed = "cuBLASLt never ran" if products and not any(products) else None
    return {"products": len(products), "by_cublaslt": sum(products), "failed": failed}


class _Wide(nn.Module):
    """Its products are large enough for the library."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(_LIBRARY_WIDTH, _LIBRARY_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(self.layer(x).float()).mean(1).sum()


def library_runs(session: Session, precision: str) -> Figures:
    """Its products are right in Python, and gradplan-run finds it with no help."""
    torch.manual_seed(0)
    module, x = _Wide().to(session.device), torch.randn(_LIBRARY_WIDTH, _LIBRARY_WIDTH, device=session.device)
    figures, folder = accuracy.compare(module, [x], precision), _folder(session, "library", precision)

    def evaluate(x: Tensor) -> Tensor:
        with torch.no_grad(), precisions.autocast(precision, x.device):
            return module(x)

    options = precisions.options_for(precision)
    _save(gradplan.compile_function(evaluate, x, modules=module, target="cuda", **options), [x], folder)
    if failure := _run(folder, 1, f"--trace={folder / 'trace.json'}"):
        return figures | failure
    counts = _library_counts(_last_step(folder))
    never_ran = None if counts["by_cublaslt"] else "cuBLASLt never ran"
    return figures | counts | {"failed": never_ran or figures["failed"]}


def save(session: Session, name: str, precision: str, size: str) -> Figures:
    """It also has the driver compile the PTX, which later runs find in the driver's cache."""
    workload, folder = load(name, size), _folder(session, name, precision, size)
    module, inputs = workload.module.to(session.device), [x.to(session.device) for x in workload.inputs]
    optimizer = workload.optimizer(module.parameters())
    entry = _save(
        precisions.compiled_step(module, inputs, optimizer, precision, target="cuda"), inputs, folder
    )
    return {"launches": entry["kernels"], "streams": entry["streams"]} | _run(folder, 0)


def sanitize(session: Session, name: str, precision: str, tool: str) -> Figures:
    """In a rehearsal the simulator is the sanitizer."""
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    prefix = (
        () if session.is_rehearsal else (program, "--tool", tool, "--error-exitcode", "3", *SANITIZERS[tool])
    )
    # These two look only within kernels, so they get ours in the place of the library's.
    variables = {"GRADPLAN_CUBLASLT": os.devnull} if tool in ("racecheck", "synccheck") else {}
    return _run(_folder(session, name, precision, "tiny"), _STEPS, prefix=prefix, **variables)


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
        | {key: by_name[kernel].get(key) for key in ("flops", "bytes", "tiles", "cublaslt", "source")}
        for kernel in sorted(times, key=times.__getitem__, reverse=True)
    ]
    span = max(each["ts"] + each["dur"] for each in events) - min(each["ts"] for each in events)
    return {
        "sum_us": sum(times.values()),
        "span_us": span,
        "longest": kernels[0]["kernel"],
        "kernels": kernels,
    } | _library_counts(events)
