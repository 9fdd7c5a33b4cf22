"""One small classifier in each of our formats, as this build writes them. tools/make-fixtures runs this."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors import safe_open

from programs import ROOT, gradplan, gradplan_run

FOLDER = ROOT / "tests" / "fixtures"
DESCRIPTION = """{
  "format": 1,
  "inputs": {"x": "f32[2,3]", "label": "i64[2]"},
  "graph": [
    {"name": "fc", "op": "linear", "args": ["x"], "out_features": 4},
    {"name": "loss", "op": "cross_entropy", "args": ["fc", "label"]}
  ],
  "entries": {"train": {"minimize": "loss", "optimizer": {"type": "sgd", "lr": 0.5, "momentum": 0.25}}}
}
"""
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
LABEL = np.array([3, 0, 1, 2])


def write_data(folder):
    """Two batches. Gives their options."""
    np.save(folder / "x.npy", X)
    np.save(folder / "label.npy", LABEL)
    return [f"--input={name}={folder / name}.npy" for name in ("x", "label")]


def plan_schema():
    """Without its comments."""
    lines = (re.sub(r"\s*//.*", "", line) for line in (ROOT / "plan/plan.fbs").read_text().splitlines())
    return "".join(f"{line}\n" for line in lines if line)


def write_present_versions(folder):
    """Gives the files' paths. Each name holds its format's version. The state is of the first step."""
    description = folder / f"description-{json.loads(DESCRIPTION)['format']}.json"
    description.write_text(DESCRIPTION)

    text = gradplan("dump", description.name, "--after", "frontend", cwd=folder).stdout
    text_ir = folder / f"text-{text.split()[1]}.gpir"
    text_ir.write_text(text)

    plans = []
    for arch in ("x86-64-v3", "sm_80"):
        gradplan("compile", description.name, "--arch", arch, "--max-threads", 2, "-o", "plan", cwd=folder)
        report = json.loads(gradplan("inspect", "--json", folder / "plan").stdout)
        plans.append((folder / "plan").rename(folder / f"plan-{report['format']}-{report['target']}.gplan"))
    schema = folder / f"plan-{report['format']}.fbs"
    schema.write_text(plan_schema())

    gradplan_run(plans[0], *write_data(folder), "--steps", 1, "--save-state", folder / "state")
    with safe_open(folder / "state", "np") as file:
        version = file.metadata()["gradplan_state_format"]
    state = (folder / "state").rename(folder / f"state-{version}.safetensors")
    return [description, text_ir, *plans, schema, state]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        FOLDER.mkdir(exist_ok=True)
        for path in write_present_versions(Path(scratch)):
            if not (FOLDER / path.name).exists():
                print(shutil.copy(path, FOLDER))
