"""How gradplan-run finds cuBLASLt, and says that it ran."""

import json
import shutil

import numpy as np
import pytest
import torch

import gradplan
from programs import STAND_INS, gradplan_run

pytestmark = pytest.mark.cuda


def test_pips_copy_is_found_behind_one_that_does_not_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.ones(1024, 1024)
    gradplan.compile_function(lambda x: x @ x, x, target="cuda").save("plan.gplan")
    np.save("x.npy", x.numpy())
    packages = tmp_path / "venv/lib/python3.12/site-packages/nvidia"
    places = {"cuda": "cu13/lib/libcublasLt.so.13", "cublaslt": "cublas/lib/libcublasLt.so.12"}
    for stand_in, place in places.items():
        (packages / place).parent.mkdir(parents=True)
        shutil.copy(STAND_INS / f"libsimulated_{stand_in}.so", packages / place)
    (tmp_path / "venv/bin").mkdir()
    variables = {
        "PATH": str(tmp_path / "venv/bin"),
        "GRADPLAN_CUBLASLT": "",
        "GRADPLAN_CUDA_DRIVER": str(STAND_INS / "libsimulated_cuda.so"),
    }
    done = gradplan_run(
        "plan.gplan", "--input=x=x.npy", "--steps=1", "--trace=trace", "--profile", env=variables
    )
    assert "cuBLASLt ran 1 of the 1 products" in done.stdout + done.stderr
    (event,) = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert event["args"]["cublaslt"] is True
